"""Computes one tile's attention over the keys and values of all tiles of its rows, a block at a time.

A kernel returns a block's output and the logsumexp of its scores, and those are enough to merge blocks
exactly. In backward, the kernel is given the merged ones, and returns that block's share of each gradient.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offload._torch.attention import attention_backward, attention_forward
from offload.layer_tiling.layout import Extent, Tile, key_slices
from offload.layer_tiling.masks import UNKNOWN_MASK, DenseMask, Overlap, Visibility, key_ranges_of, visible_in
from offload.layer_tiling.seam import AttentionCall
from offload.model.layer_call import current
from offload.tiling.obstacles import CannotTile

# Longer blocks need fewer merges, and more memory for their keys' gradients.
_TILES_IN_BLOCK = 4
# This is the logsumexp of a query that sees no key. Minus infinity would give NaN when two are merged.
_NO_KEYS = -1e30
# The memory-efficient kernel needs the rows of its bias to be a multiple of this apart.
_BIAS_ALIGNMENT = 16


class NeedsLaterKeys(BaseException):
    """A tile attends to one that hasn't run yet. Like all that unwinds a layer, this isn't an `Exception`."""


class AttentionResult(NamedTuple):
    output: Tensor
    logsumexp: Tensor


class _Block(NamedTuple):
    keys: slice
    overlap: Overlap
    tiles: range
    """The numbers of the tiles that these keys are of."""


class RowAttention:
    """The attention within one group of rows, for one pass over their tiles."""

    def __init__(self, whole: Extent, tiles: Sequence[Tile], keys_and_values: Sequence[Tensor] = ()) -> None:
        self.keys_and_values = list(keys_and_values)
        """Those of all tiles, in the tiles' order."""
        self.looks_ahead = False
        """Whether a tile has attended to a later one."""
        self.pending: set[int] = set()
        """The tiles whose keys and values have gradients that haven't been taken."""
        self._whole, self._rows, self._slices = whole, tiles[0].rows, key_slices(tiles)
        self._known = self._slices[-1].stop if keys_and_values else 0
        self._gradients: list[Tensor] = []
        self._ranges: Visibility | None = None

    def add_keys(self, index: int, call: AttentionCall) -> None:
        """Takes the keys and values of the next tile, unless they are known already."""
        own, rows = self._slices[index], self._rows.stop - self._rows.start
        if call.key.shape[:3:2] != (rows, own.stop - own.start):
            raise CannotTile("its attention isn't over the tokens of each row")
        if own.stop > self._known:
            if not self.keys_and_values:
                self.keys_and_values = [_like(each, self._slices[-1].stop) for each in (call.key, call.value)]
            for whole, part in zip(self.keys_and_values, (call.key, call.value), strict=True):
                whole[:, :, own] = part.detach()
            self._known = own.stop

    def attend(
        self, index: int, call: AttentionCall, wholes: Mapping[int, Tensor], stored: AttentionResult | None
    ) -> tuple[Tensor, AttentionResult]:
        """Returns the tile's output as a part of its graph, and what a later pass can take as `stored`.

        `wholes` has the layer's whole arguments by the `id`s of this tile's parts of them.
        """
        self.add_keys(index, call)
        visibility, queries = self._visibility(call, wholes), self._slices[index]
        blocks = _blocks(self._slices, visibility.overlaps(queries, self._slices))
        self.looks_ahead |= any(block.keys.stop > queries.stop for block in blocks)
        if any(block.keys.stop > self._known for block in blocks):
            raise NeedsLaterKeys
        query = call.query.detach()
        bias_of = functools.partial(_bias, visibility, queries, query.dtype)
        result = stored or self._forward(query, blocks, bias_of, call.scale)
        backward = functools.partial(self._backward, index, query, blocks, bias_of, call.scale, result)
        # The layer may change its attention's output in place, so it gets a copy.
        return _Attention.apply([result.output.clone()], backward, call.query, call.key, call.value), result

    def take_gradients(self, index: int) -> list[Tensor]:
        """Returns what has been added up for one tile's keys and values, and starts again from zero."""
        self.pending.discard(index)
        parts = [each[:, :, self._slices[index]] for each in self._gradients]
        gradients = [each.to(self.keys_and_values[0].dtype, copy=True) for each in parts]
        for each in parts:
            each.zero_()
        return gradients

    def _visibility(self, call: AttentionCall, wholes: Mapping[int, Tensor]) -> Visibility:
        def whole_of(part: Tensor) -> Tensor:
            if id(part) not in wholes:
                raise CannotTile(UNKNOWN_MASK)
            return wholes[id(part)]

        mask, length = call.mask, self._slices[-1].stop
        # Two streams' tokens are in another order here than in the layer, which only matters to a mask.
        if len(self._whole.lengths) > 1 and (mask is not None or call.is_causal or call.is_flash):
            raise CannotTile("its joint attention has a mask")
        if mask is None or call.is_flash:
            self._ranges = self._ranges or key_ranges_of(call, self._whole, self._rows, whole_of)
            return self._ranges
        if mask.shape[-1] != length:  # It has a dimension only for the keys, which was taken for the tokens'.
            mask = whole_of(mask)
            mask = mask[self._rows] if mask.dim() == 4 and len(mask) > 1 else mask
            if mask.shape[-2:] != (1, length):
                raise CannotTile(UNKNOWN_MASK)
        if call.is_causal:
            raise CannotTile(UNKNOWN_MASK)
        return DenseMask(mask)

    def _forward(
        self,
        query: Tensor,
        blocks: Sequence[_Block],
        bias_of: Callable[[_Block], Tensor | None],
        scale: float,
    ) -> AttentionResult:
        output = _like(query, query.shape[2], _precise(query)).zero_()
        logsumexp = output.new_full(query.shape[:3], _NO_KEYS)
        for block in _visit(blocks):
            key, value = (each[:, :, block.keys] for each in self.keys_and_values)
            bias = bias_of(block)
            part, part_sum = attention_forward(
                query, key, value, bias, block.overlap is Overlap.TRIANGLE, scale
            )
            if bias is not None:  # Kernels differ in what they give a query that sees none of the block.
                sees_none = bias.amax(-1) == -torch.inf
                part, part_sum = (
                    part.masked_fill(sees_none[..., None], 0),
                    part_sum.masked_fill(sees_none, _NO_KEYS),
                )
            logsumexp = torch.logaddexp(logsumexp, part_sum)
            output.lerp_(part.to(output.dtype), (part_sum - logsumexp).exp_()[..., None])
        return AttentionResult(output.to(query.dtype), logsumexp.contiguous())

    def _backward(
        self,
        index: int,
        query: Tensor,
        blocks: Sequence[_Block],
        bias_of: Callable[[_Block], Tensor | None],
        scale: float,
        result: AttentionResult,
        gradient: Tensor,
    ) -> list[Tensor | None]:
        precise = _precise(query)
        self._gradients = self._gradients or [
            torch.zeros_like(each, dtype=precise) for each in self.keys_and_values
        ]
        for_query, gradient = (
            torch.zeros_like(query, dtype=precise),
            torch.empty_like(result.output).copy_(gradient),
        )
        for block in _visit(blocks):
            key, value = (each[:, :, block.keys] for each in self.keys_and_values)
            totals = for_query, *(each[:, :, block.keys] for each in self._gradients)
            is_causal = block.overlap is Overlap.TRIANGLE
            parts = attention_backward(
                gradient, (query, key, value), *result, bias_of(block), is_causal, scale
            )
            for total, part in zip(totals, parts, strict=True):
                total.add_(part)
        self.pending.update(*(block.tiles for block in blocks))
        # Backward goes from the last tile to the first. Unless one looks ahead, this one's sums are complete.
        return [
            for_query.to(query.dtype),
            *([None, None] if self.looks_ahead else self.take_gradients(index)),
        ]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: list[Tensor], backward: Callable[[Tensor], Any], *_: Tensor) -> Tensor:
        ctx.backward_of_blocks = backward
        return output.pop()  # As an argument, it would come back as a view.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.backward_of_blocks(gradient)


def _blocks(key_tiles: Sequence[slice], overlaps: Sequence[Overlap]) -> list[_Block]:
    """Leaves out the tiles that are hidden, and joins neighbours that need no mask."""
    blocks: list[_Block] = []
    for index, (keys, overlap) in enumerate(zip(key_tiles, overlaps, strict=True)):
        if index % _TILES_IN_BLOCK and overlap is overlaps[index - 1] is Overlap.ALL:
            last = blocks[-1]
            blocks[-1] = _Block(
                slice(last.keys.start, keys.stop), overlap, range(last.tiles.start, index + 1)
            )
        elif overlap is not Overlap.NONE:
            blocks.append(_Block(keys, overlap, range(index, index + 1)))
    return blocks


def _visit(blocks: Sequence[_Block]) -> Iterator[_Block]:
    """Yields every block. The planner gets a sample, and always the last two, which may be smaller."""
    if alike := range(len(blocks) - 2):
        yield from (blocks[index] for index in current.visit_tiles(alike))
    yield from blocks[-2:]


def _bias(visibility: Visibility, queries: slice, dtype: torch.dtype, block: _Block) -> Tensor | None:
    """Returns what to add to the block's scores, or `None` if the kernel needs nothing."""
    if block.overlap is not Overlap.SOME:
        return None
    mask = visibility.mask(queries, block.keys)
    *others, keys = mask.shape
    bias = mask.new_zeros((*others, keys + -keys % _BIAS_ALIGNMENT), dtype=dtype)[..., :keys]
    return (bias.copy_(mask) if mask.is_floating_point() else bias).masked_fill_(
        ~visible_in(mask), -torch.inf
    )


def _like(tensor: Tensor, tokens: int, dtype: torch.dtype | None = None) -> Tensor:
    """Returns an empty tensor with so many tokens, which come before the heads in memory, as kernels like."""
    rows, heads, _, width = tensor.shape
    return tensor.new_empty((rows, tokens, heads, width), dtype=dtype).transpose(1, 2)


def _precise(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
