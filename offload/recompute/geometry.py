"""A saved tensor's shape and strides, which checksums don't show, since they read in memory order."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Geometry(NamedTuple):
    shape: tuple[int, ...] | None
    """`None` for a nested tensor."""
    strides: tuple[int, ...]
    """Empty unless it is strided."""

    @staticmethod
    def of(tensor: Tensor) -> "Geometry":
        if tensor.is_nested:
            return Geometry(None, ())
        return Geometry(tensor.shape, tensor.stride() if tensor.layout is torch.strided else ())

    @staticmethod
    def unpacked(packed: bytes) -> "Geometry":
        """From the extension's `packed_geometry`, which is several times as quick to take and to compare."""
        numbers: Sequence[int] = memoryview(packed).cast("q")
        dimensions = len(numbers) // 2
        return Geometry(tuple(numbers[:dimensions]), tuple(numbers[dimensions:]))

    def order(self) -> list[int]:
        """Of its dimensions in memory. A compact copy of a slice has the same."""
        dims = (dim for dim, step in enumerate(self.strides) if step and self.shape and self.shape[dim] > 1)
        return sorted(dims, key=self.strides.__getitem__)
