"""Cuts tensors into tiles of tokens, and puts the tiles' outputs and gradients together again."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from offload._torch.tensors import add_to_each
from offload.model.layer_call import current


class Cut:
    """Tiles of `size` tokens, for tensors whose first dimensions are `shape`."""

    def __init__(self, shape: Sequence[int], size: int) -> None:
        self.shape = shape
        count = math.prod(shape)
        self._sizes = [min(size, count - start) for start in range(0, count, size)]
        # A tile is a batch of one, since modules may expect the rank that they were called with.
        self._one_row = (*[1] * (len(shape) - 1), count)

    def split(self, tensor: Tensor) -> Sequence[Tensor]:
        """Views, if the tensor is contiguous."""
        rank = len(self.shape)
        if tensor.shape[:rank] != self._one_row:
            tensor = tensor.reshape(self._one_row + tensor.shape[rank:])
        return tensor.split_with_sizes(self._sizes, dim=rank - 1)

    def tiles_of(self, tensors: Sequence[Tensor]) -> Iterator[tuple[int, list[Tensor]]]:
        """Each tile's index, and its part of each tensor as a leaf."""
        columns = [(self.split(each.detach()), each.requires_grad) for each in tensors]
        for index in current.visit_tiles(range(len(self._sizes))):
            yield index, [parts[index].requires_grad_(requires_grad) for parts, requires_grad in columns]


class JoinedTiles:
    """Puts the tiles' outputs side by side."""

    def __init__(self, cut: Cut) -> None:
        self._cut = cut
        self._whole: Tensor | None = None

    def add(self, index: int, part: Tensor) -> None:
        if self._whole is None:
            self._whole = part.new_empty(*self._cut.shape, *part.shape[len(self._cut.shape) :])
            self._places = self._cut.split(self._whole)
        self._places[index].copy_(part)

    def take(self) -> Tensor:
        whole, self._whole = self._whole, None
        assert whole is not None
        del self._places
        return whole


class GradientSums:
    """Collects the tiles' gradients: side by side for the tokens, and summed for what they captured.

    They are numbered as by `TileGraphs.number`.
    """

    def __init__(self, cut: Cut, tensors: Sequence[Tensor], reusable: Sequence[bool]) -> None:
        """Where `reusable`, a tile of the tensor is dead once used, and its gradient takes its place."""
        self._cut = cut
        self._tensors = tensors
        self._reusable = reusable
        self._totals: dict[int, Tensor] = {}
        self._places: dict[int, Sequence[Tensor]] = {}

    def add(self, index: int, parts: Mapping[int, Tensor]) -> None:
        totals, addends = [], []
        for number, part in parts.items():
            if number < len(self._tensors):
                (self._places.get(number) or self._make_room(number, index))[index].copy_(part)
            elif number in self._totals:
                totals.append(self._totals[number])
                addends.append(part)
            else:  # In bfloat16, a sum over a hundred tiles would lose most of its digits.
                self._totals[number] = part.to(torch.promote_types(part.dtype, torch.float32), copy=True)
        if totals:
            add_to_each(totals, addends)
        for number, places in self._places.items():
            if number not in parts:
                places[index].zero_()

    def take(self, number: int) -> Tensor | None:
        self._places.pop(number, None)
        return self._totals.pop(number, None)

    def _make_room(self, number: int, first_tile: int) -> Sequence[Tensor]:
        tensor = self._tensors[number]
        self._totals[number] = tensor.data if self._reusable[number] else tensor.new_empty(tensor.shape)
        places = self._places[number] = self._cut.split(self._totals[number])
        for place in places[:first_tile]:
            place.zero_()
        return places
