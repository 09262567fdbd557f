"""Says which part of a layer's arguments and outputs belongs to a tile.

A layer's tokens form one *stream*, or two in a joint attention of text and image. A tile is some rows of the
batch and a slice of each stream. A tensor that is as long as both streams, such as Flux's rotary table, is
cut as their concatenation.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Tile(NamedTuple):
    rows: slice
    tokens: tuple[slice, ...]
    """There is a slice for each stream."""

    @property
    def extent(self) -> "Extent":
        return Extent(self.rows.stop - self.rows.start, tuple(each.stop - each.start for each in self.tokens))


class Extent(NamedTuple):
    """The size of a call or of a tile."""

    rows: int
    lengths: tuple[int, ...]
    """The tokens in a row of each stream. This is empty if only rows are cut."""

    @property
    def whole(self) -> Tile:
        return Tile(slice(0, self.rows), tuple(slice(0, length) for length in self.lengths))

    def tiles(self, rows_in_tile: int, tiles_in_row: int) -> list[list[Tile]]:
        """Returns the tiles of each group of rows, whose lengths differ by at most one token."""
        starts = range(0, self.rows, rows_in_tile)
        slices = [
            tuple(
                slice(at * length // tiles_in_row, (at + 1) * length // tiles_in_row)
                for length in self.lengths
            )
            for at in range(tiles_in_row)
        ]
        return [
            [Tile(slice(at, min(at + rows_in_tile, self.rows)), each) for each in slices] for at in starts
        ]


class Layout(NamedTuple):
    """Says which dimensions of a tensor are the rows and the tokens. Every tile gets all of the others."""

    row_dim: int | None = None
    token_dim: int | None = None
    streams: tuple[int, ...] = ()
    """The streams that lie along `token_dim`, in their order."""
    has_key_dim: bool = False
    """Whether its last dimension has the tokens too, as a mask's does. A tile gets all of those."""
    is_flat: bool = False
    """Whether rows and tokens share its first dimension, as in a router's logits. Only outputs can."""

    def pieces(self, tensor: Tensor, whole: Extent, tile: Tile) -> list[Tensor]:
        """Returns the views of the tensor that belong to the tile: one for each stream."""
        tensor = self.unflattened(tensor, whole)
        if self.row_dim is not None:
            tensor = _sliced(tensor, self.row_dim, tile.rows)
        if self.token_dim is None:
            return [tensor]
        streams = tensor.split([whole.lengths[stream] for stream in self.streams], self.token_dim)
        return [
            _sliced(each, self.token_dim, tile.tokens[stream])
            for each, stream in zip(streams, self.streams, strict=True)
        ]

    def part(self, tensor: Tensor, whole: Extent, tile: Tile) -> Tensor:
        """Returns the tile's part of the tensor, as the layer takes or returns it."""
        pieces = self.pieces(tensor, whole, tile)
        part = pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.token_dim or 0)
        return part.flatten(0, 1) if self.is_flat else part

    def pairs(self, tensor: Tensor, whole: Extent, part: Tensor, tile: Tile) -> list[tuple[Tensor, Tensor]]:
        """Pairs each view of the whole tensor that belongs to the tile with that piece of its `part`."""
        own_pieces = self.pieces(part, tile.extent, tile.extent.whole)
        return list(zip(self.pieces(tensor, whole, tile), own_pieces, strict=True))

    def shape_for(self, shape: Sequence[int], extent: Extent) -> list[int]:
        """Returns the shape that a tensor like this has in a call or a tile of another extent."""
        length = sum(extent.lengths[stream] for stream in self.streams)
        if self.is_flat:
            return [extent.rows * length, *shape[1:]]
        sizes = {self.row_dim: extent.rows, self.token_dim: length}
        return [sizes.get(dim, size) for dim, size in enumerate(shape)]

    def unflattened(self, tensor: Tensor, extent: Extent) -> Tensor:
        return tensor.unflatten(0, (extent.rows, -1)) if self.is_flat else tensor


def layout_of_argument(tensor: Tensor, extent: Extent, order: tuple[int, ...], width: int) -> Layout:
    """Guesses from the sizes, and the proof refuses a wrong guess.

    `order` is that of the streams in a concatenation, and `width` that of the hidden states.
    """
    shape, streams_by_length = tensor.shape, _streams_by_length(extent, order)
    dims = [dim for dim, size in enumerate(shape) if size in streams_by_length]
    ends_in_features = tensor.is_floating_point() and shape[1:][-1:] == (width,)
    if ends_in_features and len(dims) == 1 and dims[0] == tensor.dim() - 1:
        dims = []
    if len(dims) > 1 and dims[0] == 0 and shape[0] == extent.rows:
        del dims[0]
    token_dim = dims[0] if dims else None
    rows = (
        dim for dim, size in enumerate(shape[: 1 if token_dim is None else token_dim]) if size == extent.rows
    )
    row_dim = next(rows, None) if extent.rows > 1 else None
    if token_dim is None:
        return Layout(row_dim)
    has_key_dim = dims == [tensor.dim() - 2, tensor.dim() - 1] and (tensor.dim() == 4 or not ends_in_features)
    return Layout(row_dim, token_dim, streams_by_length[shape[token_dim]], has_key_dim)


def layout_of_output(tensor: Tensor, extent: Extent, order: tuple[int, ...]) -> Layout | None:
    """Returns `None` unless the output begins with the rows and the tokens."""
    if not extent.lengths:
        return Layout(0) if tensor.shape[:1] == (extent.rows,) else None
    for length, streams in _streams_by_length(extent, order).items():
        if tensor.shape[:2] == (extent.rows, length):
            return Layout(0, 1, streams)
        if tensor.dim() == 2 and len(tensor) == extent.rows * length:
            return Layout(0, 1, streams, is_flat=True)
    return None


def key_slices(tiles: Sequence[Tile]) -> list[slice]:
    """Returns where each tile's tokens lie if the tiles of a row are put one after another."""
    ends = list(itertools.accumulate((sum(tile.extent.lengths) for tile in tiles), initial=0))
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def tiles_in_row(lengths: Sequence[int], tile_tokens: int) -> int:
    """No tile gets a single token of a stream, for which a model would take its path for decoding."""
    return max(1, min(math.ceil(sum(lengths) / tile_tokens), min(lengths, default=0) // 2))


def _streams_by_length(extent: Extent, order: tuple[int, ...]) -> dict[int, tuple[int, ...]]:
    alone = {length: (stream,) for stream, length in reversed(list(enumerate(extent.lengths)))}
    return {sum(extent.lengths): order} | alone if extent.lengths else {}


def _sliced(tensor: Tensor, dim: int, part: slice) -> Tensor:
    return tensor.narrow(dim, part.start, part.stop - part.start)
