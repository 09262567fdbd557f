"""Converts between a tensor as the program sees it and the same values with one row for each token."""

import math
from collections.abc import Sequence

from torch import Tensor

Dims = tuple[int, ...]
"""The dimensions of a tensor that count tokens. They are numbered from the end, as broadcasting aligns."""


def to_rows(tensor: Tensor, dims: Dims) -> Tensor:
    """Moves the tokens' dimensions to the front, and joins them."""
    moved = tensor.movedim(dims, tuple(range(len(dims))))
    return moved.reshape(math.prod(moved.shape[: len(dims)]), *moved.shape[len(dims) :])


def from_rows(rows: Tensor, dims: Dims, tokens: Sequence[int] | None = None) -> Tensor:
    """Undoes `to_rows` for tokens of that shape. By default they are a batch of one, as a tile is."""
    if tokens is None:
        tokens = [*[1] * (len(dims) - 1), len(rows)] if dims else []
    return rows.reshape((*tokens, *rows.shape[1:])).movedim(tuple(range(len(dims))), dims)


def shape_with(shape: Sequence[int], dims: Dims, tokens: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape with other sizes for the tokens. It gets any of their dimensions that it lacks."""
    sizes = [1] * (-min(dims, default=0) - len(shape)) + list(shape)
    for dim, size in zip(dims, tokens, strict=False):
        sizes[dim] = size
    return tuple(sizes)
