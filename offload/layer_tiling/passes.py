"""Runs a layer's tiles, in forward and in backward.

Forward goes through each group of rows from its first tile to its last. Each tile saves its input, and its
attention's output, through the hooks in force, so the offloader moves them a tile at a time. Backward goes
from the last tile to the first, computes each again, and takes its gradients at once.

A tile that attends to later ones needs their keys first. Then the other tiles run only as far as their
attention call, and backward ends with a pass of the same kind, for the gradients of their keys and values.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offload._torch.autograd import gradient_hooks_of, keeps_graph
from offload.layer_tiling.arguments import LayerArguments, LayerOutput
from offload.layer_tiling.attention import AttentionResult, NeedsLaterKeys, RowAttention
from offload.layer_tiling.layout import Extent, Tile
from offload.layer_tiling.plan import CallContext, LayerPlan
from offload.layer_tiling.recurrence import new_cache
from offload.layer_tiling.seam import Attend, AttentionCall, answering_attention
from offload.model.checksums import Checksums, expect_same
from offload.model.generators import torch_generators
from offload.model.saving import SavedTensors
from offload.model.wrapping import Forward
from offload.tiling.graphs import TileGraph, TileGraphs, gradients_of, saving_in_memory, saving_nothing
from offload.tiling.obstacles import HOOKS_TENSOR, CannotTile
from offload.tiling.split import add_precisely
from offload.tiling.tiled_call import ran_differently

_OTHER_OUTPUTS = "it doesn't return the same things for each tile"


class _ReachedAttention(BaseException):
    """Ends a run that is only for a tile's keys and values."""


@dataclass
class _SavedTile:
    """What forward leaves for one tile's backward."""

    tile: Tile
    context: CallContext
    saved: SavedTensors | None = None
    """Its activations among the arguments, then its recurrent state, and then its attention's result."""
    state_requires_grad: list[bool] = field(default_factory=list)


@dataclass
class _SavedRows:
    tiles: list[_SavedTile] = field(default_factory=list)
    keys_and_values: SavedTensors | None = None
    looks_ahead: bool = False


class _TileInputs(NamedTuple):
    """The leaves that one run of a tile starts from."""

    arguments: list[Tensor]
    state: list[Tensor]
    wholes: dict[int, Tensor]
    """The whole arguments, by the `id`s of their parts."""


class LayerPasses:
    """One call of a layer in tiles. Run both passes under `running_tiles`."""

    def __init__(
        self,
        layer: nn.Module,
        arguments: LayerArguments,
        context: CallContext,
        plan: LayerPlan,
        tiles: Sequence[Sequence[Tile]],
        stores_attention: bool,
        device: torch.device,
    ) -> None:
        """`tiles` has those of each group of rows."""
        self.captured: list[Tensor] = []
        """What the tiles have used besides the arguments, such as weights."""
        self.last_cache: Any = None
        """The cache as the last tile has left it."""
        self._layer, self._arguments, self._context, self._plan = layer, arguments, context, plan
        self._tiles, self._stores_attention = tiles, stores_attention
        last = tiles[-1][-1]
        self._whole = Extent(last.rows.stop, tuple(each.stop for each in last.tokens))
        self._rows: list[_SavedRows] = []
        self._seeds = _Seeds(device) if plan.has_dropout else None

    # Forward

    def forward(self, forward: Forward, tensors: Sequence[Tensor]) -> tuple[LayerOutput, list[bool]]:
        """Returns the output, which has no graph, and whether each leaf needs one. Raises CannotTile."""
        self._forward, self._graphs = forward, TileGraphs(uses_outer_graph=False)
        self._checksums = Checksums(self._plan.is_exact)
        self._requires_grad = [each.requires_grad for each in tensors]
        self._shapes = [(each.shape, each.dtype) for each in tensors]
        # Activations are saved a tile at a time. Masks and tables, which all layers share, are saved whole.
        cut = self._plan.cut
        self._is_activation = [
            (layout.token_dim if cut.streams else layout.row_dim) is not None
            and (each.requires_grad or number in (cut.streams or [cut.hidden]))
            for number, (each, layout) in enumerate(zip(tensors, cut.layouts, strict=True))
        ]
        tensors = [each.detach() for each in tensors]
        joined = _JoinedOutput(self._plan, self._whole)
        for tiles in self._tiles:
            self._forward_rows(tiles, tensors, joined)
        self._shared: SavedTensors | None = SavedTensors(
            *(
                each
                for each, is_activation in zip(tensors, self._is_activation, strict=True)
                if not is_activation
            )
        )
        self.captured, self._first_checksums = self._graphs.captured, self._checksums.finish()
        del self._graphs
        assert joined.output is not None
        return joined.output, joined.requires_grad

    def _forward_rows(
        self, tiles: Sequence[Tile], tensors: Sequence[Tensor], joined: "_JoinedOutput"
    ) -> None:
        rows, attention = _SavedRows(), RowAttention(self._whole, tiles)
        recurrence = self._plan.cut.recurrence
        context = CallContext(new_cache(recurrence.config)) if recurrence else self._context
        state = self._take_state(context)
        for index, tile in enumerate(tiles):
            saved = _SavedTile(tile, context, state_requires_grad=[each.requires_grad for each in state])
            inputs = self._inputs(saved, tensors, None, state)
            with saving_nothing():
                try:
                    output, cache, result = self._run(saved, index, inputs, attention)
                except NeedsLaterKeys:
                    if recurrence:
                        raise CannotTile("it is recurrent, and also attends to later tokens") from None
                    for later in range(index + 1, len(tiles)):
                        other = _SavedTile(tiles[later], context)
                        attention.add_keys(
                            later, self._run_to_attention(other, self._inputs(other, tensors, None, []))
                        )
                    output, cache, result = self._run(saved, index, inputs, attention)
            self.last_cache = cache
            if recurrence:
                context = CallContext(cache)
                state = self._take_state(context)
            leaves = [*inputs.arguments, *inputs.state]
            if any(map(gradient_hooks_of, leaves)):
                raise CannotTile(HOOKS_TENSOR)
            self._graphs.number(TileGraph(None, self._graphs.inputs_of(*output.leaves, *state)), leaves)
            joined.add(tile, output)
            activations = [
                each for each, flag in zip(inputs.arguments, self._is_activation, strict=True) if flag
            ]
            kept = [*activations, *inputs.state, *(result if result and self._stores_attention else ())]
            saved.saved = SavedTensors(*(each.detach() for each in kept))
            rows.tiles.append(saved)
            del output, result, inputs, leaves, activations, kept
        if self._stores_attention:
            rows.keys_and_values = SavedTensors(*attention.keys_and_values)
        rows.looks_ahead = attention.looks_ahead
        self._rows.append(rows)

    # Backward

    def backward(
        self, forward: Forward, incoming: Sequence[Tensor | None], reusable: Sequence[bool] = ()
    ) -> list[Tensor | None]:
        """Takes the gradients of the output's leaves. Returns those of the arguments and captured tensors.

        A gradient that is `reusable` may be overwritten, a tile at a time, with that of the hidden states.
        """
        self._forward, self._graphs = forward, TileGraphs(uses_outer_graph=False)
        self._checksums = Checksums(self._plan.is_exact)
        assert self._shared is not None
        shared = iter(self._shared.get())
        tensors = [None if is_activation else next(shared) for is_activation in self._is_activation]
        totals: dict[int, Tensor] = {}
        hidden = self._plan.cut.hidden
        like_hidden = self._plan.cut.layouts[hidden], self._shapes[hidden]
        for gradient, layout, is_reusable in zip(incoming, self._plan.output_layouts, reusable, strict=False):
            if (
                is_reusable
                and gradient is not None
                and (layout, (gradient.shape, gradient.dtype)) == like_hidden
            ):
                totals[hidden] = gradient
        remaining = self._rows.copy() if keeps_graph() else self._rows
        while remaining:
            self._backward_rows(remaining.pop(), tensors, incoming, totals)
        if not keeps_graph():
            self._shared = None
        name = type(self._layer).__name__
        expect_same(self._first_checksums, self._checksums.finish(), functools.partial(ran_differently, name))
        dtypes = [*(dtype for _, dtype in self._shapes), *(each.dtype for each in self.captured)]
        return [totals.pop(at).to(dtype) if at in totals else None for at, dtype in enumerate(dtypes)]

    def _backward_rows(
        self,
        rows: _SavedRows,
        tensors: Sequence[Any],
        incoming: Sequence[Tensor | None],
        totals: dict[int, Tensor],
    ) -> None:
        keys_and_values = rows.keys_and_values.get() if rows.keys_and_values else ()
        attention = RowAttention(self._whole, [each.tile for each in rows.tiles], keys_and_values)
        attention.looks_ahead = rows.looks_ahead
        if self._plan.seam is not None and not keys_and_values and len(rows.tiles) > 1:
            for index, saved in enumerate(rows.tiles):
                attention.add_keys(index, self._run_to_attention(saved, self._load(saved, tensors)[0]))

        hidden = self._plan.cut.hidden
        state_gradients: list[Tensor | None] = []
        for index, saved in reversed(list(enumerate(rows.tiles))):
            inputs, stored = self._load(saved, tensors)
            with saving_in_memory():
                output, cache, _ = self._run(saved, index, inputs, attention, stored)
            pairs = [
                (
                    leaf,
                    layout.part(gradient, self._whole, saved.tile).clone(),
                )  # Liger writes into its gradient.
                for leaf, layout, gradient in zip(
                    output.leaves, self._plan.output_layouts, incoming, strict=True
                )
                if layout and gradient is not None
            ]
            if any(each is totals.get(hidden) for each in incoming if each is not None):
                self._plan.cut.layouts[hidden].part(totals[hidden], self._whole, saved.tile).zero_()
            if state_gradients:
                state = self._take_state(CallContext(cache))
                pairs += [
                    (each, gradient)
                    for each, gradient in zip(state, state_gradients, strict=True)
                    if gradient is not None
                ]
            state_gradients = self._differentiate(pairs, inputs, saved.tile, totals)
            if not (keeps_graph() or index in attention.pending or rows.looks_ahead):
                saved.saved = None
            del inputs, stored, output, cache, pairs

        for index in sorted(attention.pending):
            saved = rows.tiles[index]
            inputs = self._load(saved, tensors)[0]
            call = self._run_to_attention(saved, inputs)
            pairs = list(zip((call.key, call.value), attention.take_gradients(index), strict=True))
            self._differentiate(pairs, inputs, saved.tile, totals)
            if not keeps_graph():
                saved.saved = None

    def _load(self, saved: _SavedTile, tensors: Sequence[Any]) -> tuple[_TileInputs, AttentionResult | None]:
        assert saved.saved is not None
        loaded, count, states = saved.saved.get(), sum(self._is_activation), len(saved.state_requires_grad)
        inputs = self._inputs(saved, tensors, loaded[:count], loaded[count : count + states])
        return inputs, AttentionResult(*result) if (result := loaded[count + states :]) else None

    def _differentiate(
        self, pairs: Sequence[tuple[Tensor, Any]], inputs: _TileInputs, tile: Tile, totals: dict[int, Tensor]
    ) -> list[Tensor | None]:
        """Takes results with their gradients, adds to the `totals`, and returns the state's gradients."""
        pairs = [pair for pair in pairs if pair[0].requires_grad]
        results, gradients = tuple(each for each, _ in pairs), tuple(each for _, each in pairs)
        leaves = [*inputs.arguments, *self.captured, *inputs.state]
        numbers = {id(each): number for number, each in enumerate(leaves)}
        used = self._graphs.inputs_of(*results)
        if not all(id(each) in numbers for each in used):
            raise ran_differently(type(self._layer).__name__, "it used other tensors")
        parts = gradients_of(results, {numbers[id(each)]: each for each in used}, gradients)
        for number, layout in enumerate(self._plan.cut.layouts):
            if (part := parts.pop(number, None)) is None:
                continue
            if number not in totals:
                shape, dtype = self._shapes[number]
                is_own = self._is_activation[number] and (layout.row_dim is not None or self._whole.rows == 1)
                totals[number] = part.new_zeros(
                    shape, dtype=dtype if is_own else torch.promote_types(dtype, torch.float32)
                )
            for total, piece in layout.pairs(totals[number], self._whole, part, tile):
                total.add_(piece)
        state_gradients = [
            parts.pop(number, None) for number in range(len(leaves) - len(inputs.state), len(leaves))
        ]
        add_precisely(totals, parts)
        return state_gradients

    # One tile

    def _inputs(
        self,
        saved: _SavedTile,
        tensors: Sequence[Tensor],
        activations: Sequence[Tensor] | None,
        state: Sequence[Tensor],
    ) -> _TileInputs:
        """Forward copies the tile's activations out of the whole arguments, and backward has them saved."""
        parts, wholes, given = [], {}, iter(activations or ())
        for number, (whole, layout) in enumerate(zip(tensors, self._plan.cut.layouts, strict=True)):
            if not self._is_activation[number]:
                part = layout.part(whole, self._whole, saved.tile)
            else:
                part = (
                    layout.part(whole, self._whole, saved.tile).clone()
                    if activations is None
                    else next(given)
                )
            parts.append(part.detach().requires_grad_(self._requires_grad[number]))
            if not self._is_activation[number]:
                wholes[id(parts[-1])] = whole
        flagged = zip(state, saved.state_requires_grad, strict=True)
        return _TileInputs(parts, [each.detach().requires_grad_(flag) for each, flag in flagged], wholes)

    def _take_state(self, context: CallContext) -> list[Tensor]:
        """Takes a recurrent layer's state out of the context, so that it can be saved like an activation."""
        if not self._plan.cut.recurrence:
            return []
        state, context.tensors = context.tensors, []
        return state

    def _run(
        self,
        saved: _SavedTile,
        index: int,
        inputs: _TileInputs,
        attention: RowAttention,
        stored: AttentionResult | None = None,
    ) -> tuple[LayerOutput, Any, AttentionResult | None]:
        """Runs all of the layer. Returns its output, its cache and its attention's result."""
        results: list[AttentionResult] = []
        checked: list[Tensor] = []

        def attend(call: AttentionCall) -> Tensor:
            output, result = attention.attend(index, call, inputs.wholes, stored)
            results.append(result)
            # A stored output would hide a change to the queries, keys or values from the layer's own.
            checked.extend(call[:3])
            return output

        output, cache = self._compute(saved, inputs, attend)
        if len(results) != (self._plan.seam is not None):
            raise CannotTile("it doesn't call its attention for every tile")
        checked += [each for each in output.leaves if isinstance(each, Tensor)]
        start = saved.tile.rows.start
        self._checksums.add(
            [((start, index, at), each.detach()) for at, each in enumerate(checked)], in_full=True
        )
        return output, cache, results[0] if results else None

    def _run_to_attention(self, saved: _SavedTile, inputs: _TileInputs) -> AttentionCall:
        calls: list[AttentionCall] = []

        def stop(call: AttentionCall) -> Tensor:
            calls.append(call)
            raise _ReachedAttention

        with contextlib.suppress(_ReachedAttention), saving_in_memory():
            self._compute(saved, inputs, stop)
            raise CannotTile("it doesn't call its attention for every tile")
        return calls.pop()

    def _compute(self, saved: _SavedTile, inputs: _TileInputs, attend: Attend) -> tuple[LayerOutput, Any]:
        seam, cut = self._plan.seam, self._plan.cut
        run: Callable[..., tuple[LayerOutput, Any]] = functools.partial(
            self._graphs.compute, saved.context.run
        )
        with (
            self._seeds.of(saved.tile) if self._seeds else contextlib.nullcontext(),
            answering_attention(lambda at, _: at == seam, attend),
        ):
            state = inputs.state if cut.recurrence else None
            return run(self._layer, self._forward, self._arguments, inputs.arguments, cut, state)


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
