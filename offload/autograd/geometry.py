"""The one record of how a tensor lies on its storage, from which it can be built again."""

from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from offload._torch.dispatch import swapping_data, unobserved


class Geometry(NamedTuple):
    """Describes a strided view, and holds no memory."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        # A plain tuple of numbers, unlike a `torch.Size`, is no work for the garbage collector.
        return cls(tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())  # type: ignore[arg-type]

    def span(self) -> int:
        """Returns how many elements lie between the view's first and its last, both included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((length - 1) * step for length, step in zip(self.shape, self.stride, strict=True))

    def dimension_order(self) -> list[int]:
        """Returns the dimensions from the innermost in memory. A compact copy of a slice has the same."""
        dims = (dim for dim, step in enumerate(self.stride) if step and self.shape[dim] > 1)
        return sorted(dims, key=self.stride.__getitem__)

    def view_of(self, storage: UntypedStorage) -> Tensor:
        """Builds the view, with operators that autograd and dispatch modes can see."""
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self[1:])

    def on(self, storage: UntypedStorage, version_alias: Tensor | None = None) -> Tensor:
        """Builds the view unobserved. With a `version_alias`, it shares that tensor's version counter."""
        with torch.inference_mode(False), unobserved():
            view = self.view_of(storage)
            return view if version_alias is None else with_version_counter(view, version_alias)


def with_version_counter(view: Tensor, version_alias: Tensor) -> Tensor:
    """Returns a tensor that has the memory of `view` and the version counter of `version_alias`."""
    with swapping_data():
        tensor = version_alias.detach()
        tensor.data = view
    return tensor
