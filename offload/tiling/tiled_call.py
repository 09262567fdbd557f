"""Runs one call of a token-wise module a tile at a time, in forward and in backward.

Forward saves only the call's arguments. Backward restores the module to its state at the call, computes each
tile again and takes its gradients. Checksums of the tiles' outputs show that both passes computed the same.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offload._torch.autograd import gradient_hooks_of, keeps_graph
from offload._torch.dispatch import never_compiled
from offload._torch.tensors import is_sole_user, version_of
from offload.autograd.saved import modified_in_place
from offload.errors import OffloadError
from offload.model.arguments import Arguments
from offload.model.call_snapshot import CallSnapshot, ObservedSideEffects
from offload.model.checksums import LIKELY_CAUSES, Checksums, expect_same
from offload.model.contents import leaves_of
from offload.model.saving import SavedTensors
from offload.model.wrapping import Forward
from offload.tiling.graphs import (
    GraphInput,
    TileGraphs,
    gradients_of,
    running_tiles,
    saving_in_memory,
    saving_nothing,
)
from offload.tiling.obstacles import HOOKS_TENSOR, NO_ROWS, CannotTile
from offload.tiling.split import GradientSums, JoinedTiles, TokenSplit
from offload.tiling.tokens import TokenCall, has_a_row_for_each


class TilePlan(NamedTuple):
    """Says how a proven module's call is tiled."""

    module: nn.Module
    side_effects: ObservedSideEffects
    tokens: int
    """The number of tokens in a tile."""
    is_exact: bool
    """Whether two runs give the same bits."""
    uses_outer_graph: bool
    """Whether it uses tensors that were computed outside it. `graphs.py` explains that."""


class TiledCall:
    """One call in tiles. `run` it, and then `connect` its output to the graph."""

    def __init__(self, plan: TilePlan, forward: Forward, call: TokenCall, undoable: bool = False) -> None:
        self._plan = plan
        self._forward = forward
        self._uses_outer_graph = plan.uses_outer_graph
        self._captured: list[Tensor] = []
        self._numbers: dict[int, list[int]] = {}
        """For each tile, the numbers of its graph's inputs."""
        self._is_sampled = self._is_released = False
        self.snapshot = CallSnapshot(plan.module, call.call, plan.side_effects, undoable)
        # A recomputed layer's second run stops at its last saved tensor, so saving first spares it the tiles.
        self.snapshot.save_inputs()

    # Forward

    def run(self, call: TokenCall) -> Tensor:
        """Returns the output, which has no graph yet. Raises CannotTile or UsesOuterGraph."""
        return self._run(call, call.tensors, TokenSplit(call.shape, self._plan.tokens))

    def run_sample(self, call: TokenCall) -> Tensor:
        """Runs only the first token, for an output that may never be read. It stands for every tile."""
        self._is_sampled = True
        return self._run(call, call.first_token(), TokenSplit([1] * len(call.shape), 1))

    def run_cut_from_outer_graph(self, call: TokenCall) -> Tensor:
        """Repeats the run that has raised UsesOuterGraph."""
        self._uses_outer_graph = True
        return self.run_sample(call) if self._is_sampled else self.run(call)

    def _run(self, call: TokenCall, tensors: Sequence[Tensor], split: TokenSplit) -> Tensor:
        graphs, checksums = TileGraphs(self._uses_outer_graph), Checksums(self._plan.is_exact)
        rank, output = len(split.shape), JoinedTiles(split)
        with running_tiles(), saving_nothing():
            for index, tile in split.tiles_of(tensors):
                graph = graphs.build(call.run, self._forward, tile)
                if not has_a_row_for_each(graph.output, tile[0].shape[:rank]):
                    raise CannotTile(NO_ROWS)
                if any(map(gradient_hooks_of, tile)):
                    raise CannotTile(HOOKS_TENSOR)
                self._numbers[index] = graphs.number(graph, tile)
                part = graph.output.detach()
                checksums.add([(index, part)], in_full=True)
                output.add(index, part)
                del graph, part
        self._captured, self._checksums = graphs.captured, checksums.finish()
        return output.take()

    def connect(self, call: TokenCall, output: Tensor) -> Tensor:
        """Makes the output depend on the tokens and on all that the tiles have captured."""
        self.snapshot.first_run_ended()
        captured, self._captured = self._captured, []
        self._dtypes = [each.dtype for each in captured]
        self._outer_tensors = [weakref.ref(each) for each in captured if not each.is_leaf]
        self._versions = WeightVersions(captured, self._plan.side_effects)
        used = set().union(*self._numbers.values())
        tokens = [each if number in used else None for number, each in enumerate(call.tensors)]
        result: Tensor = _Tiled.apply(self, [output], *tokens, *captured)
        return result

    # Backward

    def backward(self, gradient: Tensor | None) -> list[Tensor | None] | None:
        """Returns the gradients of the tokens' tensors and then of the captured ones."""
        check_backward(self._is_released, has_gradient=gradient is not None)
        if gradient is None:
            self._release()
            return None
        self._versions.check()
        inputs = list(map(_without_base, self.snapshot.inputs()))
        self._release()
        with self.snapshot.restored(), running_tiles(), saving_in_memory():
            run = functools.partial(self._run_again, gradient)
            gradients: list[Tensor | None] = self.snapshot.arguments.call(run, inputs)
        return gradients

    def _run_again(self, gradient: Tensor, /, *args: Any, **kwargs: Any) -> list[Tensor | None]:
        call = TokenCall((args, kwargs))
        split = TokenSplit(call.shape, self._plan.tokens)
        sums = GradientSums(split, call.tensors, reusable=list(map(is_sole_user, call.tensors)))
        incoming, checksums = split.split(gradient), Checksums(self._plan.is_exact)
        outer_tensors = [each for ref in self._outer_tensors if (each := ref()) is not None]
        graphs = TileGraphs(self._uses_outer_graph, outer_tensors)
        if self._is_sampled:
            checksums.add([(0, self._compute(graphs, call, call.first_token()))], in_full=True)
        known_numbers, known_inputs = None, {}
        for index, tile in split.tiles_of(call.tensors):
            numbers = self._numbers[0 if self._is_sampled else index]
            output = self._compute(graphs, call, tile)
            if not self._is_sampled:
                checksums.add([(index, output)], in_full=True)
            # Tiles that used the same tensors in forward do so again, or their checksums will differ.
            if numbers != known_numbers or self._is_sampled:
                known_numbers, known_inputs = numbers, self._numbered(graphs.inputs_of(output), numbers)
            inputs = known_inputs | {
                number: each for number, each in enumerate(tile) if number in known_inputs
            }
            sums.add(index, gradients_of(output, inputs, incoming[index]))
            del output
        expect_same(self._checksums, checksums.finish(), functools.partial(ran_differently, self._name))
        gradients = list(map(sums.take, range(len(call.tensors))))
        for dtype in self._dtypes:
            total = sums.take(len(gradients))
            gradients.append(None if total is None else total.to(dtype))
        return gradients

    def _numbered(self, inputs: Sequence[GraphInput], numbers: Sequence[int]) -> dict[int, GraphInput]:
        """Gives a graph's inputs the numbers that they had in forward, by their order.

        They needn't be the same objects: an argument has been saved and read back, for one.
        """
        keys = [id(each) if isinstance(each, Tensor) else (each.node, each.output_nr) for each in inputs]
        pairs = set(zip(numbers, keys, strict=False))
        if len(keys) != len(numbers) or not len(pairs) == len(set(keys)) == len(set(numbers)):
            raise ran_differently(self._name, "it used other tensors")
        return dict(zip(numbers, inputs, strict=True))

    def _compute(self, graphs: TileGraphs, call: TokenCall, tile: list[Tensor]) -> Any:
        try:
            return graphs.compute(call.run, self._forward, tile)
        except (OffloadError, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # This is the module's own code, which got by the first time.
            raise ran_differently(self._name, f"it raised {type(error).__name__}: {error}") from error

    def _release(self) -> None:
        if not keeps_graph():
            self._is_released = True
            self.snapshot.release_inputs()

    @property
    def _name(self) -> str:
        return type(self._plan.module).__name__


class WeightVersions:
    """Does autograd's check for changes in place, for weights that tiles use without saving them."""

    def __init__(self, captured: Sequence[Tensor], side_effects: ObservedSideEffects) -> None:
        bumped = side_effects.bumped_versions
        self._versions = [
            (each, version_of(each)) for each in captured if each.is_leaf and id(each) not in bumped
        ]

    def check(self) -> None:
        for weight, version in self._versions:
            if version_of(weight) != version:
                raise modified_in_place(f"{weight.type()} {list(weight.shape)}", weight, version)


def check_backward(is_released: bool, has_gradient: bool = True) -> None:
    """Raises for the kinds of backward pass that tiles can't serve."""
    if is_released:
        raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
    if has_gradient and torch.is_grad_enabled():
        raise OffloadError("Tiles have no double backward. For create_graph=True, train without them.")


def values_in_tiles(
    function: Callable[..., Any], tensors: Sequence[Tensor], split: TokenSplit
) -> list[Tensor]:
    """Calls the function on each tile of the tensors, with no graph, and joins each of its outputs."""
    outputs: defaultdict[int, JoinedTiles] = defaultdict(lambda: JoinedTiles(split))
    with running_tiles(), torch.no_grad():
        for index, tile in split.tiles_of(tensors):
            for number, part in enumerate(leaves_of(function(*tile))):
                outputs[number].add(index, part)
            del part
    return [output.take() for output in outputs.values()]


def repeat_for_values(plan: TilePlan, forward: Forward, call: TokenCall) -> Tensor:
    """Saves and returns what `TiledCall` did, for a layer's second run, whose graph is never used."""
    SavedTensors(*Arguments(call.call).tensors)
    split = TokenSplit(call.shape, plan.tokens)
    output, requires_grad = JoinedTiles(split), False
    with running_tiles(), saving_nothing():
        for index, tile in split.tiles_of(call.tensors):
            part = call.run(forward, tile)
            requires_grad |= part.requires_grad
            output.add(index, part.detach())
            del part
    # What the rest of the layer saves depends on whether this needs a gradient.
    result: Tensor = _Tiled.apply(
        None, [output.take()], torch.empty(0, device="cpu", requires_grad=requires_grad)
    )
    return result


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiled: TiledCall | None, output: list[Tensor], *_: Tensor | None) -> Tensor:
        ctx.tiled = tiled
        ctx.set_materialize_grads(False)
        return output.pop()  # As an argument, it would come back as a view.

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *(ctx.tiled.backward(gradient) or [None] * (len(ctx.needs_input_grad) - 2))


def _without_base(tensor: Tensor) -> Tensor:
    """Unlike a view, the result doesn't hold the saved tensor, so it can be the sole user of their memory."""
    return tensor.data.requires_grad_(tensor.requires_grad) if type(tensor) is Tensor else tensor


def ran_differently(name: str, what: str = "it computed other values") -> OffloadError:
    return OffloadError(
        f"{name} ran differently when its tiles ran again for backward: {what}. {LIKELY_CAUSES} Keep that as "
        "it is until backward, or train with tile=False. This step's gradients are wrong, so discard them."
    )
