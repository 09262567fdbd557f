"""Presents a layer to the probe for modules, as a function of matrices that have a row for each *unit*.

A unit is what must not depend on the others: a token, or a few tokens of each of two streams, or a row of the
batch. For example, hidden states of (1, 48, 512) and a rotary table of (48, 64) become matrices of (48, 512)
and (48, 64). The probe cuts and changes their rows, and `FoldedLayer.forward` gives them their shapes back.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offload._torch.dispatch import unobserved
from offload.layer_tiling.arguments import LayerOutput
from offload.layer_tiling.layout import Extent, Layout, layout_of_output
from offload.layer_tiling.plan import CallContext, Cut, CutCall
from offload.layer_tiling.recurrence import new_cache
from offload.layer_tiling.seam import AttentionCall, answering_attention
from offload.model.caches import tensors_in
from offload.tiling.obstacles import MIXES, CannotTile
from offload.tiling.tokens import Leeway, TokenCall

_RECURRENT_ROWS = 8


class FoldedLayer(TokenCall):
    """The call that the probe sees. Give it `forward` as the module's code."""

    def __init__(self, call: CutCall, extent: Extent) -> None:
        self._whole, cut = call, call.cut
        self._by_rows = not cut.streams or cut.recurrence is not None
        # A cache's own slices and counters would look like mixing, so only the comparison has one.
        sample = call.sample(extent)._replace(context=CallContext(None))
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
        return self._whole.shared_tensors()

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
            output, cache = sample._replace(tensors=self._unfolded(matrices, extent)).run_tile()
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


def _as_short_rows(sample: CutCall) -> CutCall:
    """Makes a batch of short rows from one row. Each repeats a token, so that a router treats them alike."""
    cut, length = sample.cut, max(2, sample.extent.lengths[0] // _RECURRENT_ROWS)
    tokens = sample.tensors[cut.hidden][0, :_RECURRENT_ROWS, None]
    tensors = sample.sample(Extent(1, (length,))).tensors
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
