"""Goes through a layer's tiles, in forward and in backward.

Forward takes each group of rows from its first tile to its last. Each tile saves its input, and its
attention's output, through the hooks in force, so the offloader moves them a tile at a time. Backward goes
from the last tile to the first, computes each again, and takes its gradients at once.

A tile that attends to later ones needs their keys first. Then the other tiles run only as far as their
attention call, and backward ends with a pass of the same kind, for the gradients of their keys and values.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from offload._torch.autograd import gradient_hooks_of, keeps_graph
from offload.layer_tiling.arguments import LayerOutput
from offload.layer_tiling.attention import NeedsLaterKeys, RowAttention
from offload.layer_tiling.layout import Extent, Tile
from offload.layer_tiling.plan import CallContext, CutCall, LayerPlan
from offload.layer_tiling.recurrence import new_cache
from offload.layer_tiling.tiles import TileInputs, TileOrder, TileRecord, TileRunner
from offload.model.checksums import expect_same
from offload.model.saving import SavedTensors
from offload.model.wrapping import Forward
from offload.tiling.graphs import TileGraph, gradients_of, saving_in_memory, saving_nothing
from offload.tiling.obstacles import HOOKS_TENSOR, CannotTile
from offload.tiling.split import add_precisely
from offload.tiling.tiled_call import ran_differently

_OTHER_OUTPUTS = "it doesn't return the same things for each tile"


@dataclass
class _RowsRecord:
    """What forward leaves for the backward of one group of rows."""

    tiles: Sequence[Tile]
    order: TileOrder
    records: dict[int, TileRecord] = field(default_factory=dict)
    keys_and_values: SavedTensors | None = None
    looks_ahead: bool = False


class LayerPasses:
    """One call of a layer in tiles. Run both passes under `running_tiles`."""

    def __init__(self, call: CutCall, plan: LayerPlan, stores_attention: bool) -> None:
        self.captured: list[Tensor] = []
        """What the tiles have used besides the arguments, such as weights."""
        self.last_cache: Any = None
        """The cache as the last tile has left it."""
        self._runner = TileRunner(call, plan)
        self._name, self._whole = type(call.layer).__name__, call.extent
        self._plan, self._cut, self._stores_attention = plan, call.cut, stores_attention
        self._shapes = [(each.shape, each.dtype) for each in call.tensors]
        self._rows: dict[int, _RowsRecord] = {}
        self._shared: SavedTensors | None = None

    # Forward

    def forward(self, call: CutCall, tiles: Sequence[Sequence[Tile]]) -> tuple[LayerOutput, list[bool]]:
        """Takes the tiles of each group of rows, and raises CannotTile if one shows that it must.

        It returns the output, which has no graph, and for each leaf of that whether it needs one.
        """
        runner, joined = self._runner, _JoinedOutput(self._plan, self._whole)
        runner.begin_pass(call.forward)
        tensors = [each.detach() for each in call.tensors]
        self._order = TileOrder(len(tiles))
        for group in self._order.saving():
            context = (
                CallContext(new_cache(self._cut.recurrence.config)) if self._cut.recurrence else call.context
            )
            self._rows[group] = self._forward_rows(tiles[group], tensors, context, joined)
        self._shared = SavedTensors(*itertools.compress(tensors, (not each for each in runner.is_activation)))
        self.captured, self._checksums = runner.graphs.captured, runner.checksums.finish()
        assert joined.output is not None
        return joined.output, joined.requires_grad

    def _forward_rows(
        self, tiles: Sequence[Tile], tensors: Sequence[Tensor], context: CallContext, joined: "_JoinedOutput"
    ) -> _RowsRecord:
        runner, attention = self._runner, RowAttention(self._whole, tiles)
        rows = _RowsRecord(tiles, TileOrder(len(tiles)))
        state: list[Tensor] = []
        for index in rows.order.saving():
            record = TileRecord(tiles[index], context, [each.requires_grad for each in state])
            inputs = runner.cut_inputs(record, tensors, state)
            with saving_nothing():
                try:
                    output, self.last_cache, result = runner.run(record, index, inputs, attention)
                except NeedsLaterKeys:
                    if self._cut.recurrence:
                        raise CannotTile("it is recurrent, and also attends to later tokens") from None
                    for later in (each for each in rows.order.computing() if each > index):
                        other = TileRecord(tiles[later], context)
                        attention.add_keys(
                            later, runner.run_to_attention(other, runner.cut_inputs(other, tensors, []))
                        )
                    output, self.last_cache, result = runner.run(record, index, inputs, attention)
            if self._cut.recurrence:
                self._expect_use_of(inputs.state, output)
                context = CallContext(self.last_cache)
                state = context.take_tensors()
            self._find_captured([*output.leaves, *state], [*inputs.arguments, *inputs.state])
            joined.add(record.tile, output)
            runner.save(record, inputs, result if self._stores_attention else None)
            rows.records[index] = record
            del output, result, inputs
        if self._stores_attention:
            rows.keys_and_values = SavedTensors(*attention.keys_and_values)
        rows.looks_ahead = attention.looks_ahead
        return rows

    def _expect_use_of(self, state: Sequence[Tensor], output: LayerOutput) -> None:
        """Mamba 1 starts its scan from zero in each tile. With a weak state, that can pass for rounding."""
        used = set(map(id, self._runner.graphs.inputs_of(*output.leaves)))
        if any(each.requires_grad and id(each) not in used for each in state):
            raise CannotTile("it ignores its cached state when it gets more than one token")

    def _find_captured(self, results: Sequence[Any], leaves: Sequence[Tensor]) -> None:
        if any(map(gradient_hooks_of, leaves)):
            raise CannotTile(HOOKS_TENSOR)
        graphs = self._runner.graphs
        graphs.number(TileGraph(results, graphs.inputs_of(*results)), leaves)

    # Backward

    def backward(
        self, forward: Forward, incoming: Sequence[Tensor | None], reusable: Sequence[bool] = ()
    ) -> list[Tensor | None]:
        """Takes the gradients of the output's leaves. Returns those of the arguments and captured tensors.

        A gradient that is `reusable` may be overwritten, a tile at a time, with that of the hidden states.
        """
        self._runner.begin_pass(forward)
        assert self._shared is not None
        shared = iter(self._shared.get())
        tensors = [None if is_activation else next(shared) for is_activation in self._runner.is_activation]
        totals: dict[int, Tensor] = {}
        hidden = self._cut.hidden
        like_hidden = self._cut.layouts[hidden], *self._shapes[hidden]
        for gradient, layout in itertools.compress(
            zip(incoming, self._plan.output_layouts, strict=True), reusable
        ):
            if gradient is not None and (layout, gradient.shape, gradient.dtype) == like_hidden:
                totals[hidden] = gradient

        remaining = self._rows.copy() if keeps_graph() else self._rows
        for group in self._order.loading(reverse=True, is_last=True):
            self._backward_rows(remaining.pop(group), tensors, incoming, totals)
        if not keeps_graph():
            self._shared = None
        expect_same(
            self._checksums, self._runner.checksums.finish(), functools.partial(ran_differently, self._name)
        )
        dtypes = [*(dtype for _, dtype in self._shapes), *(each.dtype for each in self.captured)]
        return [totals.pop(at).to(dtype) if at in totals else None for at, dtype in enumerate(dtypes)]

    def _backward_rows(
        self,
        rows: _RowsRecord,
        tensors: Sequence[Any],
        incoming: Sequence[Tensor | None],
        totals: dict[int, Tensor],
    ) -> None:
        runner, keys_and_values = self._runner, rows.keys_and_values.get() if rows.keys_and_values else ()
        attention = RowAttention(self._whole, rows.tiles, keys_and_values)
        attention.looks_ahead = rows.looks_ahead
        if self._plan.seam is not None and not keys_and_values and len(rows.tiles) > 1:
            for index in rows.order.loading():
                record = rows.records[index]
                attention.add_keys(
                    index, runner.run_to_attention(record, runner.load_inputs(record, tensors)[0])
                )

        for_state: list[Tensor | None] = []
        for index in rows.order.loading(reverse=True, is_last=not rows.looks_ahead):
            record = rows.records[index]
            inputs, stored = runner.load_inputs(record, tensors)
            with saving_in_memory():
                output, cache, _ = runner.run(record, index, inputs, attention, stored)
            results = [*output.leaves, *(CallContext(cache).tensors if for_state else ())]
            gradients = [*self._take_parts(incoming, record.tile, totals), *for_state]
            for_state = self._differentiate(zip(results, gradients, strict=True), inputs, record.tile, totals)
            if not (keeps_graph() or rows.looks_ahead or index in attention.pending):
                record.saved = None
            del inputs, stored, output, cache, results, gradients

        for index in (each for each in rows.order.loading(is_last=True) if each in attention.pending):
            record = rows.records[index]
            inputs, _ = runner.load_inputs(record, tensors)
            call = runner.run_to_attention(record, inputs)
            pairs = zip((call.key, call.value), attention.take_gradients(index), strict=True)
            self._differentiate(pairs, inputs, record.tile, totals)
            if not keeps_graph():
                record.saved = None

    def _take_parts(
        self, incoming: Sequence[Tensor | None], tile: Tile, totals: dict[int, Tensor]
    ) -> list[Tensor | None]:
        """Copies the tile's part of each incoming gradient, since Liger's kernels write into theirs."""
        parts: list[Tensor | None] = []
        for gradient, layout in zip(incoming, self._plan.output_layouts, strict=True):
            part = layout.part(gradient, self._whole, tile) if layout and gradient is not None else None
            parts.append(None if part is None else part.clone())
            if part is not None and gradient is totals.get(self._cut.hidden):
                part.zero_()  # From now on, this memory adds up the gradient of the tile's input.
        return parts

    def _differentiate(
        self,
        pairs: Iterable[tuple[Any, Tensor | None]],
        inputs: TileInputs,
        tile: Tile,
        totals: dict[int, Tensor],
    ) -> list[Tensor | None]:
        """Takes results with their gradients, adds to the `totals`, and returns the state's gradients."""
        given = [
            (result, gradient) for result, gradient in pairs if gradient is not None and result.requires_grad
        ]
        results, gradients = tuple(each for each, _ in given), tuple(each for _, each in given)
        leaves = [*inputs.arguments, *self.captured, *inputs.state]
        numbers = {id(each): number for number, each in enumerate(leaves)}
        used = self._runner.graphs.inputs_of(*results)
        if not all(id(each) in numbers for each in used):
            raise ran_differently(self._name, "it used other tensors")
        parts = gradients_of(results, {numbers[id(each)]: each for each in used}, gradients)
        for number in parts.keys() & range(len(inputs.arguments)):
            self._add_to_argument(totals, number, parts.pop(number), tile)
        for_state = [parts.pop(numbers[id(each)], None) for each in inputs.state]
        add_precisely(totals, parts)
        return for_state

    def _add_to_argument(self, totals: dict[int, Tensor], number: int, part: Tensor, tile: Tile) -> None:
        layout, (shape, dtype) = self._cut.layouts[number], self._shapes[number]
        if number not in totals:
            # An argument that several tiles share gets a sum, which needs float32.
            is_shared = not self._runner.is_activation[number] or (
                layout.row_dim is None and self._whole.rows > 1
            )
            totals[number] = part.new_zeros(
                shape, dtype=torch.promote_types(dtype, torch.float32) if is_shared else dtype
            )
        for total, piece in layout.pairs(totals[number], self._whole, part, tile):
            total.add_(piece)


class _JoinedOutput:
    """Copies the tiles' outputs into whole tensors."""

    def __init__(self, plan: LayerPlan, whole: Extent) -> None:
        self.output: LayerOutput | None = None
        self.requires_grad = [False] * len(plan.output_layouts)
        self._layouts, self._whole = plan.output_layouts, whole

    def add(self, tile: Tile, output: LayerOutput) -> None:
        if [isinstance(each, Tensor) for each in output.leaves] != [
            each is not None for each in self._layouts
        ]:
            raise CannotTile(_OTHER_OUTPUTS)
        pairs = list(zip(output.leaves, self._layouts, strict=True))
        if self.output is None:
            wholes = [
                part.new_empty(layout.shape_for(part.shape, self._whole)) if layout else part
                for part, layout in pairs
            ]
            self.output = output._replace(leaves=wholes)
        for number, ((part, layout), whole) in enumerate(zip(pairs, self.output.leaves, strict=True)):
            fits = list(part.shape) == layout.shape_for(whole.shape, tile.extent) if layout else part == whole
            if not fits or output[1:] != self.output[1:]:
                raise CannotTile(_OTHER_OUTPUTS)
            if layout:
                self.requires_grad[number] |= part.requires_grad
                for place, piece in layout.pairs(whole, self._whole, part.detach(), tile):
                    place.copy_(piece)
