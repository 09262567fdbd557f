"""Makes one call of a layer in tiles a node of the graph, with the snapshot and checks of a second run."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from offload._torch.autograd import keeps_graph
from offload._torch.dispatch import dispatch_modes_off, never_compiled
from offload._torch.tensors import holders_of, is_sole_user
from offload.layer_tiling.arguments import LayerOutput
from offload.layer_tiling.layout import Tile
from offload.layer_tiling.passes import LayerPasses
from offload.layer_tiling.plan import CutCall
from offload.model.call_snapshot import CallSnapshot
from offload.model.layer_call import LayerCall
from offload.tiling.graphs import UsesOuterGraph, gradients_of, running_tiles, saving_in_memory
from offload.tiling.obstacles import USES_OUTER_GRAPH, CannotTile
from offload.tiling.probe import ProbeResult, undone_if_unsafe
from offload.tiling.profile import ModuleProfile
from offload.tiling.tiled_call import WeightVersions, check_backward, ran_differently


class TiledLayer:
    """The graph keeps this object alive, for as long as backward may reach the call."""

    def __init__(self, call: LayerCall, passes: LayerPasses) -> None:
        self._call = call
        self._passes = passes
        self._is_released = False

    def run(
        self, cut_call: CutCall, tiles: Sequence[Sequence[Tile]], profile: ModuleProfile, result: ProbeResult
    ) -> LayerOutput:
        """Returns the output with its graph. If the tiles fail, they are undone, and CannotTile is raised."""
        layer, trains = self._call.layer, torch.is_grad_enabled()
        self._snapshot = CallSnapshot(layer, ((), {}), profile.side_effects, undoable=True)
        try:
            with (
                undone_if_unsafe(layer, self._snapshot, result),
                running_tiles(),
                torch.set_grad_enabled(trains),
            ):
                output, requires_grad = self._passes.forward(cut_call, tiles)
        except UsesOuterGraph:
            raise CannotTile(USES_OUTER_GRAPH) from None
        self._snapshot.first_run_ended()
        self._versions = WeightVersions(self._passes.captured, profile.side_effects)
        leaves = _TiledLayer.apply(
            self, output.leaves, requires_grad, *cut_call.tensors, *self._passes.captured
        )
        return output._replace(leaves=list(leaves))

    def backward(self, incoming: Sequence[Tensor | None], holders: Sequence[object]) -> list[Tensor | None]:
        check_backward(self._is_released)
        self._versions.check()
        self._is_released = not keeps_graph()
        self._call.enter_backward()
        alone, pairs = _holders_of_unshared_gradient(), zip(incoming, holders, strict=True)
        reusable = [type(each) is Tensor and count == alone and is_sole_user(each) for each, count in pairs]
        try:
            with self._snapshot.restored(), running_tiles():
                return self._call.run_with(
                    functools.partial(self._passes.backward, incoming=incoming, reusable=reusable)
                )
        except CannotTile as obstacle:
            raise ran_differently(type(self._call.layer).__name__, str(obstacle)) from None


class _TiledLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tiled: TiledLayer, leaves: list[Any], requires_grad: list[bool], *_: Tensor
    ) -> tuple[Any, ...]:
        ctx.tiled = tiled
        ctx.set_materialize_grads(False)
        pairs = zip(leaves, requires_grad, strict=True)
        ctx.mark_non_differentiable(*(leaf for leaf, flag in pairs if leaf is not None and not flag))
        return tuple(leaves)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        holders = [None if each is None else holders_of(each) for each in incoming]
        return None, None, None, *ctx.tiled.backward(incoming, holders)


def _holders_of_unshared_gradient() -> object:
    """Finds by trial how many references a gradient has in `_TiledLayer.backward` if only autograd holds it.

    Any more are a hook's that has kept it, or another node's: an addition gives both inputs one gradient.
    The count is higher while Dynamo watches frames, so each backward needs a trial of its own.
    """
    found: list[object] = []

    def record(_: object, holders: Sequence[object]) -> list[None]:
        found.extend(holders)
        return [None]

    recorder = SimpleNamespace(backward=record)
    with dispatch_modes_off(), saving_in_memory(), torch.enable_grad():
        leaf = torch.zeros(1, device="cpu", requires_grad=True)
        (output,) = _TiledLayer.apply(recorder, [torch.zeros_like(leaf)], [True], leaf)
        gradients_of(output.neg(), {0: leaf}, torch.zeros_like(leaf))
    return found[0]
