"""Proves on a sample of a call that a layer in tiles gives the layer's own results.

There are two steps. First the attention seam is replaced by something token-wise, and the probe for modules
must then find the whole layer token-wise. Then the real tiles run on the sample, with the real seams, and
are compared with the layer as it is.

A layer that is cut only between rows needs just the first step, with a row as the probe's token. A recurrent
layer isn't token-wise even without its attention, so its first step is by rows too.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offload._torch.dispatch import outside_inference_mode, unobserved
from offload._torch.interception import intercepted_by
from offload._torch.operators import Operator
from offload.layer_tiling.arguments import LayerArguments, LayerOutput
from offload.layer_tiling.layout import Extent, Layout, layout_of_output
from offload.layer_tiling.passes import LayerPasses
from offload.layer_tiling.plan import CallContext, Cut, LayerPlan
from offload.layer_tiling.recurrence import new_cache
from offload.layer_tiling.seam import AttentionCall, answering_attention
from offload.model.caches import tensors_in
from offload.model.state import ModuleState
from offload.model.variables import NamedVariables
from offload.model.wrapping import Forward
from offload.tiling.graphs import gradients_of, saving_in_memory
from offload.tiling.obstacles import MIXES, USES_OUTER_GRAPH, CannotTile
from offload.tiling.probe import ProbeResult, probe
from offload.tiling.sampling import (
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    Projector,
    expect_close,
    finite_norm,
    leaving_no_trace,
)
from offload.tiling.switches import Switches
from offload.tiling.tokens import Leeway, TokenCall
from offload.tiling.watcher import dropout_as_identity

TILES_IN_SAMPLE = 3

_RECURRENT_ROWS = 8
# In half precision, rounding sends a few tokens to other experts. One token in so many may differ.
_TOKENS_FOR_EACH_OUTLIER = 8


class Sample(NamedTuple):
    """A call, or its first rows and tokens."""

    layer: nn.Module
    forward: Forward
    arguments: LayerArguments
    context: CallContext
    cut: Cut
    tensors: list[Tensor]

    @property
    def extent(self) -> Extent:
        return self.cut.extent_of(self.tensors)

    def first(self, extent: Extent) -> "Sample":
        """Returns a copy of the first rows and tokens, cut off from the graph."""
        tensors = []
        for tensor, layout in zip(self.tensors, self.cut.layouts, strict=True):
            part = layout.part(tensor.detach(), self.extent, extent.whole)
            tensors.append((part[..., : part.shape[-2]] if layout.has_key_dim else part).clone())
        return self._replace(arguments=self.arguments.for_first_tokens(sum(extent.lengths)), tensors=tensors)


@outside_inference_mode()
def prove(
    call: Sample, tokens: int, state: ModuleState, variables: NamedVariables, switches: Switches
) -> tuple[LayerPlan, ProbeResult]:
    """Raises CannotTile if the layer fails. The sample has `tokens` in a row of its shortest stream."""
    cut, rows = call.cut, min(call.extent.rows, 2)
    # Streams of different lengths can't be mistaken for one another.
    lengths = tuple(tokens * factor for factor in range(len(cut.streams), 0, -1))
    folded = _FoldedLayer(call, Extent(1 if cut.streams else rows, lengths))
    result = probe(folded.forward, folded, state, variables, switches, (folded.units,), proves=True)
    if result.uses_outer_graph:
        raise CannotTile(USES_OUTER_GRAPH)
    if len(folded.seams) > 1:
        raise CannotTile(MIXES)
    plan = LayerPlan(cut, folded.output_layouts, folded.seams.pop(), result.has_dropout, result.is_exact)
    if cut.streams:
        with (
            leaving_no_trace(state, variables),
            saving_in_memory(),
            intercepted_by(_without_dropout, plain_only=True)
            if result.has_dropout
            else contextlib.nullcontext(),
        ):
            _compare_with_whole(
                call.first(Extent(rows, lengths)), plan._replace(has_dropout=False), result.epsilon
            )
    return plan, result._replace(saved_per_token=result.saved_per_token / folded.tokens_in_unit)


class _FoldedLayer(TokenCall):
    """Presents a layer to the probe as a function of matrices, which have a row for each *unit*.

    A unit is what must not depend on the others: a row of the batch, or a token, or for two streams a few
    tokens of each.
    """

    def __init__(self, call: Sample, extent: Extent) -> None:
        self._whole, cut = call, call.cut
        self._by_rows = not cut.streams or cut.recurrence is not None
        # A cache's own slices and counters would look like mixing, so only the comparison has one.
        sample = call.first(extent)._replace(context=CallContext(None))
        if cut.recurrence:
            sample = _as_short_rows(sample)
        self._sample, self._extent = sample, sample.extent
        self.units = self._extent.rows if self._by_rows else min(extent.lengths)
        self.tokens_in_unit = sample.tensors[cut.hidden].shape[:-1].numel() / self.units
        self.seams: set[int | None] = set()
        """Which attention call has been the seam, in any run."""
        self.output_layouts: tuple[Layout | None, ...] = ()
        folded = [
            self._unit_major(*pair, self._extent)
            for pair in zip(sample.tensors, sample.cut.layouts, strict=True)
        ]
        self._shapes = [[piece.shape[1:] for piece in pieces] for pieces in folded]
        super().__init__((tuple(piece.reshape(self.units, -1) for pieces in folded for piece in pieces), {}))
        self.count = call.extent.rows * (sum(call.extent.lengths) or 1)

    @property
    def leeway(self) -> Leeway:
        # A limit on the tokens that an expert takes shows only if all of a sample's tokens can be made equal.
        return Leeway(may_route=bool(self._sample.cut.streams), tokens_are_rows=self._by_rows)

    def shared_tensors(self) -> list[Tensor]:
        pairs = zip(self._whole.tensors, self._whole.cut.layouts, strict=True)
        return [tensor for tensor, layout in pairs if layout == Layout()]

    def has_length_argument(self) -> bool:
        lengths = {self.count, *self._whole.extent.lengths} - {1}
        return any(type(each) is int and each in lengths for each in self._whole.arguments.settings)

    def forward(self, *matrices: Tensor) -> Tensor:
        sample, units = self._sample, len(matrices[0])
        extent = (
            self._extent._replace(rows=units)
            if self._by_rows
            else Extent(1, tuple(length * units // self.units for length in self._extent.lengths))
        )
        seams: list[int] = []

        def is_seam(position: int, key: Tensor) -> bool:
            is_first = not seams and key.shape[-2] == sum(extent.lengths)
            seams.extend([position] if is_first else [])
            return is_first

        with answering_attention(is_seam, _token_wise_attention):
            tensors = self._unfolded(matrices, extent)
            output, cache = sample.context.run(
                sample.layer, sample.forward, sample.arguments, tensors, sample.cut
            )
        if sample.cut.recurrence and not any(each.dim() > 1 for each in tensors_in(cache)):
            raise CannotTile(MIXES)  # It has no state, so it must pass the stricter proof by tokens.
        self.seams.add(seams[0] if seams else None)
        self.output_layouts = self.output_layouts or _layouts_of(output, extent, sample.cut)
        pairs = (pair for pair in zip(output.leaves, self.output_layouts, strict=True) if pair[1])
        pieces = (piece for leaf, layout in pairs for piece in self._unit_major(leaf, layout, extent))
        return torch.cat([piece.reshape(units, -1) for piece in pieces], 1)

    def _unit_dim(self, layout: Layout) -> int | None:
        return layout.row_dim if self._by_rows else None if layout.has_key_dim else layout.token_dim

    def _unit_major(self, tensor: Tensor, layout: Any, extent: Extent) -> list[Tensor]:
        """Returns the tensor's piece for each stream with the units first, or none if it has no units."""
        if (dim := self._unit_dim(layout)) is None:
            return []
        pieces = (
            [layout.unflattened(tensor, extent)]
            if self._by_rows
            else layout.pieces(tensor, extent, extent.whole)
        )
        return [piece.movedim(dim, 0) for piece in pieces]

    def _unfolded(self, matrices: Sequence[Tensor], extent: Extent) -> list[Tensor]:
        remaining, tensors, length = iter(matrices), [], sum(extent.lengths)
        for tensor, layout, shapes in zip(
            self._sample.tensors, self._sample.cut.layouts, self._shapes, strict=True
        ):
            if (dim := self._unit_dim(layout)) is not None:
                parts = [next(remaining).reshape(-1, *shape).movedim(0, dim) for shape in shapes]
                tensor = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
            elif layout.has_key_dim:
                with unobserved():  # The probe would take this slice for the layer's own use of positions.
                    tensor = tensor[..., :length, :length]
            tensors.append(tensor)
        return tensors


def _as_short_rows(sample: Sample) -> Sample:
    """Makes a batch of short rows from one row. Each repeats a token, so that a router treats them alike."""
    cut, length = sample.cut, max(2, sample.extent.lengths[0] // _RECURRENT_ROWS)
    tokens = sample.tensors[cut.hidden][0, :_RECURRENT_ROWS, None]
    tensors = sample.first(Extent(1, (length,))).tensors
    tensors[cut.hidden] = tokens.repeat(1, length, 1)
    layouts = tuple(Layout(0) if number == cut.hidden else Layout() for number in range(len(tensors)))
    assert cut.recurrence is not None
    context = CallContext(new_cache(cut.recurrence.config))
    return sample._replace(context=context, cut=cut._replace(layouts=layouts), tensors=tensors)


def _token_wise_attention(call: AttentionCall) -> Tensor:
    """Depends on each token's own query, key and value, and has the layout of the real seam's output."""
    output = call.query + (call.key + call.value).mean(1, keepdim=True)
    return output.transpose(1, 2).contiguous().transpose(1, 2)


def _layouts_of(output: LayerOutput, extent: Extent, cut: Cut) -> tuple[Layout | None, ...]:
    layouts = [
        layout_of_output(each, extent, cut.order) if type(each) is Tensor else None for each in output.leaves
    ]
    if not all(layout or each is None for layout, each in zip(layouts, output.leaves, strict=True)):
        raise CannotTile("it returns something that has no row for each token")
    return tuple(layouts)


def _without_dropout(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    result = dropout_as_identity(operator, args)
    return operator(*args, **kwargs) if result is None else result


def _compare_with_whole(sample: Sample, plan: LayerPlan, epsilon: float) -> None:
    """Compares the outputs, and the gradient that the last tile's outputs give each tile's input.

    An earlier tile gets that gradient only through a seam, so a fault there isn't drowned by the residual.
    """
    cut, extent, tensors = sample.cut, sample.extent, sample.tensors
    # Real padding could keep a recurrent state at zero. A gap shows whether a later tile heeds the mask.
    if cut.recurrence and (mask := sample.arguments.padding_mask) is not None and tensors[mask].dim() == 2:
        tensors[mask].fill_(1)[:, extent.lengths[0] // 3 : extent.lengths[0] // 2] = 0
    hidden, tiles = tensors[cut.hidden].requires_grad_(), extent.tiles(1, TILES_IN_SAMPLE)
    projector = Projector(hidden.device)

    def run_whole() -> list[Any]:
        return sample.context.run(sample.layer, sample.forward, sample.arguments, tensors, None)[0].leaves

    expected, incoming = run_whole(), []
    for leaf, layout in zip(expected, plan.output_layouts, strict=True):
        gradient = torch.zeros_like(leaf) if layout and leaf.requires_grad else None
        for rows in tiles if layout and gradient is not None else ():
            for piece in layout.pieces(gradient, extent, rows[-1]):  # type: ignore[union-attr, arg-type]
                piece.copy_(projector.direction(piece.numel()).view(piece.shape))
        incoming.append(gradient)
    pairs = [
        (leaf, gradient.clone())
        for leaf, gradient in zip(expected, incoming, strict=True)
        if gradient is not None
    ]
    leaves, gradients = zip(*pairs, strict=True)
    expected_gradient = gradients_of(leaves, {0: hidden}, gradients)[0]

    passes = LayerPasses(sample.layer, sample.arguments, sample.context, plan, tiles, True, hidden.device)
    output, _ = passes.forward(sample.forward, tensors)
    for wanted, got in zip(expected, output.leaves, strict=True):
        if wanted is not None and wanted.is_floating_point():
            _expect_most_close(projector.project(wanted), projector.project(got), epsilon)
    gradient, noise = (
        passes.backward(sample.forward, incoming)[cut.hidden],
        1e-6 * finite_norm(expected_gradient),
    )
    assert gradient is not None
    for tile in tiles[0]:
        wanted, got = (each[:, tile.tokens[0]].float() for each in (expected_gradient, gradient))
        expect_close(wanted, got, GRADIENT_TOLERANCE, epsilon, noise)

    if extent.rows > 1:  # The probe has seen only one row.
        hidden.detach()[0] = math.nan
        for wanted, got, layout in zip(expected, run_whole(), plan.output_layouts, strict=True):
            if layout and not torch.equal(
                *(layout.unflattened(each, extent)[1].isnan() for each in (wanted, got))
            ):
                raise CannotTile("one row of its batch depends on another")


def _expect_most_close(expected: Tensor, actual: Tensor, epsilon: float) -> None:
    outliers = len(expected) // _TOKENS_FOR_EACH_OUTLIER if epsilon > torch.finfo(torch.float32).eps else 0
    closest = (expected - actual).abs().argsort()[: len(expected) - outliers]
    expect_close(expected[closest], actual[closest], OUTPUT_TOLERANCE, epsilon)
