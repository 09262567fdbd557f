"""Splits tensors into tiles of tokens, and puts the tiles' outputs and gradients together again."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from offload._torch.tensors import add_to_each
from offload.model.layer_call import current


class TokenSplit:
    """Splits tensors whose first dimensions are `shape` into tiles of `size` tokens.

    A tile is a batch of one, since modules may expect the rank that they were called with. So a tensor of
    shape (2, 5, features) and a size of 4 give tiles of (1, 4, features), (1, 4, features), (1, 2, features).
    """

    def __init__(self, shape: Sequence[int], size: int) -> None:
        self.shape = shape
        count = math.prod(shape)
        self._sizes = [min(size, count - start) for start in range(0, count, size)]
        self._one_row = (*[1] * (len(shape) - 1), count)

    def split(self, tensor: Tensor) -> Sequence[Tensor]:
        """Returns the tiles, which are views if the tensor is contiguous."""
        rank = len(self.shape)
        if tensor.shape[:rank] != self._one_row:
            tensor = tensor.reshape(self._one_row + tensor.shape[rank:])
        return tensor.split_with_sizes(self._sizes, dim=rank - 1)

    def tiles_of(self, tensors: Sequence[Tensor]) -> Iterator[tuple[int, list[Tensor]]]:
        """Yields each tile's index, and its part of each tensor as a leaf."""
        columns = [(self.split(each.detach()), each.requires_grad) for each in tensors]
        for index in current.visit_tiles(range(len(self._sizes))):
            yield index, [parts[index].requires_grad_(requires_grad) for parts, requires_grad in columns]


class JoinedTiles:
    """Copies the tiles' outputs into one tensor."""

    def __init__(self, split: TokenSplit) -> None:
        self._split = split
        self._whole: Tensor | None = None

    def add(self, index: int, part: Tensor) -> None:
        if self._whole is None:
            self._whole = part.new_empty(*self._split.shape, *part.shape[len(self._split.shape) :])
            self._tiles = self._split.split(self._whole)
        self._tiles[index].copy_(part)

    def take(self) -> Tensor:
        """Returns the tensor, and keeps no reference to it."""
        whole, self._whole = self._whole, None
        assert whole is not None
        del self._tiles
        return whole


class GradientSums:
    """Collects the tiles' gradients: side by side for the tokens' tensors, and summed for captured ones.

    The tensors are numbered as by `TileGraphs.number`.
    """

    def __init__(self, split: TokenSplit, tensors: Sequence[Tensor], reusable: Sequence[bool]) -> None:
        """If a tensor is `reusable`, nothing needs a tile of it afterwards, so its gradient overwrites it."""
        self._split = split
        self._tensors = tensors
        self._reusable = reusable
        self._totals: dict[int, Tensor] = {}
        self._tiles: dict[int, Sequence[Tensor]] = {}

    def add(self, index: int, parts: Mapping[int, Tensor]) -> None:
        """Takes the gradients of the tile with this index."""
        captured = dict(parts)
        for number in range(len(self._tensors)):
            if number in captured:
                (self._tiles.get(number) or self._allocate(number, index))[index].copy_(captured.pop(number))
            elif number in self._tiles:
                self._tiles[number][index].zero_()
        add_precisely(self._totals, captured)

    def take(self, number: int) -> Tensor | None:
        """Returns a tensor's whole gradient, or `None` if no tile gave it one."""
        self._tiles.pop(number, None)
        return self._totals.pop(number, None)

    def _allocate(self, number: int, first_tile: int) -> Sequence[Tensor]:
        tensor = self._tensors[number]
        self._totals[number] = tensor.data if self._reusable[number] else tensor.new_empty(tensor.shape)
        tiles = self._tiles[number] = self._split.split(self._totals[number])
        for tile in tiles[:first_tile]:
            tile.zero_()
        return tiles


def add_precisely(totals: dict[int, Tensor], parts: Mapping[int, Tensor]) -> None:
    """Adds each part to its total, in float32 or better: bfloat16 would lose most digits over many tiles."""
    if known := [number for number in parts if number in totals]:
        add_to_each([totals[number] for number in known], [parts[number] for number in known])
    for number in parts.keys() - known:
        totals[number] = parts[number].to(torch.promote_types(parts[number].dtype, torch.float32), copy=True)
