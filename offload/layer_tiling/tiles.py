"""Runs the layer on one tile, the same way in every pass."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offload.layer_tiling.arguments import LayerOutput
from offload.layer_tiling.attention import AttentionResult, RowAttention
from offload.layer_tiling.layout import Tile
from offload.layer_tiling.plan import CallContext, CutCall, LayerPlan
from offload.layer_tiling.seam import Attend, AttentionCall, answering_attention
from offload.model.checksums import Checksums
from offload.model.generators import torch_generators
from offload.model.saving import SavedTensors
from offload.model.wrapping import Forward
from offload.tiling.graphs import TileGraphs, saving_in_memory
from offload.tiling.obstacles import CannotTile

_SKIPS_ATTENTION = "it doesn't call its attention for every tile"


class _ReachedAttention(BaseException):
    """Ends a run that is only for a tile's keys and values."""


@dataclass
class TileRecord:
    """What forward leaves for one tile's backward."""

    tile: Tile
    context: CallContext
    state_requires_grad: list[bool] = field(default_factory=list)
    saved: SavedTensors | None = None
    """Its activations among the arguments, then its recurrent state, and then its attention's result."""


class TileOrder:
    """Gives the numbers of the tiles for each pass over them. The planner's subclass gives only a sample."""

    def __init__(self, count: int) -> None:
        self._all = range(count)

    def computing(self) -> Iterator[int]:
        """Is for a pass that neither saves nor loads anything."""
        return iter(self._all)

    def saving(self) -> Iterator[int]:
        return iter(self._all)

    def loading(self, *, reverse: bool = False, is_last: bool = False) -> Iterator[int]:
        """Is for a pass that reads what the tiles have saved. The last such pass also lets go of it."""
        return reversed(self._all) if reverse else iter(self._all)


class TileInputs(NamedTuple):
    """The leaves that one run of a tile starts from."""

    arguments: list[Tensor]
    state: list[Tensor]
    wholes: dict[int, Tensor]
    """The whole arguments, by the `id`s of their parts."""


class TileRunner:
    """Serves all tiles of one call. It holds none of the call's tensors."""

    def __init__(self, call: CutCall, plan: LayerPlan) -> None:
        cut = call.cut
        self.whole = call.extent
        self.is_activation = [
            (layout.token_dim if cut.streams else layout.row_dim) is not None
            and (each.requires_grad or number in (cut.hidden, *cut.streams))
            for number, (each, layout) in enumerate(zip(call.tensors, cut.layouts, strict=True))
        ]
        """Which arguments are saved by tiles. Masks and tables, which layers share, are saved whole."""
        self._call, self._plan = call._replace(tensors=[]), plan
        self._requires_grad = [each.requires_grad for each in call.tensors]
        self._seeds = _Seeds(call.tensors[cut.hidden].device) if plan.has_dropout else None

    def begin_pass(self, forward: Forward) -> None:
        self._call = self._call._replace(forward=forward)
        self.graphs = TileGraphs(uses_outer_graph=False)
        self.checksums = Checksums(self._plan.is_exact)

    def cut_inputs(
        self, record: TileRecord, tensors: Sequence[Tensor], state: Sequence[Tensor]
    ) -> TileInputs:
        """Copies the tile's activations out of the whole arguments, so that each can be saved by itself."""
        activations = [
            layout.part(whole, self.whole, record.tile).clone()
            for whole, layout, is_activation in zip(
                tensors, self._call.cut.layouts, self.is_activation, strict=True
            )
            if is_activation
        ]
        return self._inputs(record, tensors, activations, state)

    def load_inputs(
        self, record: TileRecord, tensors: Sequence[Any]
    ) -> tuple[TileInputs, AttentionResult | None]:
        """Reads back what `save` has saved. `tensors` needs only the arguments that are no activations."""
        assert record.saved is not None
        loaded, state_start = record.saved.get(), sum(self.is_activation)
        state_end = state_start + len(record.state_requires_grad)
        inputs = self._inputs(record, tensors, loaded[:state_start], loaded[state_start:state_end])
        return inputs, AttentionResult(*loaded[state_end:]) if loaded[state_end:] else None

    def save(self, record: TileRecord, inputs: TileInputs, result: AttentionResult | None) -> None:
        activations = itertools.compress(inputs.arguments, self.is_activation)
        record.saved = SavedTensors(
            *(each.detach() for each in (*activations, *inputs.state, *(result or ())))
        )

    def _inputs(
        self,
        record: TileRecord,
        tensors: Sequence[Tensor],
        activations: Sequence[Tensor],
        state: Sequence[Tensor],
    ) -> TileInputs:
        inputs, remaining = TileInputs([], [], {}), iter(activations)
        for number, (whole, layout) in enumerate(zip(tensors, self._call.cut.layouts, strict=True)):
            is_activation = self.is_activation[number]
            part = next(remaining) if is_activation else layout.part(whole, self.whole, record.tile)
            inputs.arguments.append(part.detach().requires_grad_(self._requires_grad[number]))
            if not is_activation:
                inputs.wholes[id(inputs.arguments[-1])] = whole
        for each, requires_grad in zip(state, record.state_requires_grad, strict=True):
            inputs.state.append(each.detach().requires_grad_(requires_grad))
        return inputs

    def run(
        self,
        record: TileRecord,
        index: int,
        inputs: TileInputs,
        attention: RowAttention,
        stored: AttentionResult | None = None,
    ) -> tuple[LayerOutput, Any, AttentionResult | None]:
        """Runs all of the layer. Returns its output, its cache and its attention's result."""
        results: list[AttentionResult] = []
        checked: list[Tensor] = []

        def attend(call: AttentionCall) -> Tensor:
            output, result = attention.attend(index, call, inputs.wholes, stored)
            results.append(result)
            # A stored output would keep a change to these from showing in the layer's output.
            checked.extend((call.query, call.key, call.value))
            return output

        output, cache = self._compute(record, inputs, attend)
        if self._plan.seam is not None and not results:
            raise CannotTile(_SKIPS_ATTENTION)
        checked += [each for each in output.leaves if isinstance(each, Tensor)]
        place = record.tile.rows.start, index
        self.checksums.add([((place, at), each.detach()) for at, each in enumerate(checked)], in_full=True)
        return output, cache, results[0] if results else None

    def run_to_attention(self, record: TileRecord, inputs: TileInputs) -> AttentionCall:
        """Runs the layer only as far as its attention call, and returns that with its graph."""
        calls: list[AttentionCall] = []

        def stop(call: AttentionCall) -> Tensor:
            calls.append(call)
            raise _ReachedAttention

        with contextlib.suppress(_ReachedAttention), saving_in_memory():
            self._compute(record, inputs, stop)
            raise CannotTile(_SKIPS_ATTENTION)
        return calls.pop()

    def _compute(self, record: TileRecord, inputs: TileInputs, attend: Attend) -> tuple[LayerOutput, Any]:
        call = self._call._replace(context=record.context, tensors=inputs.arguments)
        with (
            self._seeds.of(record.tile) if self._seeds else contextlib.nullcontext(),
            answering_attention(lambda position, _: position == self._plan.seam, attend),
        ):
            result: tuple[LayerOutput, Any] = self.graphs.compute(call.run_tile, inputs.state or None)
        return result


class _Seeds:
    """Gives each tile random numbers of its own, which don't depend on the order in which tiles run."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch_generators([device])[-1]
        self._base = hashlib.sha256(self._generator.get_state().numpy().tobytes())
        torch.rand(1, device=device)  # The next call must find another state.

    @contextlib.contextmanager
    def of(self, tile: Tile) -> Iterator[None]:
        state, seed = self._generator.get_state(), self._base.copy()
        seed.update(repr(tile).encode())
        try:
            self._generator.manual_seed(int.from_bytes(seed.digest()[:8]))
            yield
        finally:
            self._generator.set_state(state)
