"""Copies of tensors' values, for the small tensors that a call may write to."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from offload._torch.dispatch import unobserved
from offload._torch.tensors import is_plain, set_versions, version_of
from offload.autograd.geometry import Geometry
from offload.model.contents import COPIED_BYTES


class TensorValues:
    """A snapshot of tensors' bytes. They go back into the same memory, so that every alias sees them."""

    def __init__(self, tensors: Iterable[Tensor], device: str | None = None) -> None:
        """The copies stay on each tensor's own device, unless another is given."""
        self._device = device
        self._copies: list[tuple[Tensor, Tensor]] = []
        for tensor in tensors:
            self.add(tensor)

    def __bool__(self) -> bool:
        return bool(self._copies)

    def add(self, tensor: Tensor) -> None:
        if is_plain(tensor) and not tensor.is_meta:
            with unobserved():
                self._copies.append((tensor, _bytes_under(tensor).to(self._device, copy=True)))

    def restore(self) -> None:
        with unobserved():
            for tensor, values in reversed(self._copies):  # Of two copies of one tensor, the older wins.
                memory = _bytes_under(tensor)
                # What is unchanged may be mapped read-only. On a GPU, comparing would wait for it.
                if memory.shape == values.shape and not (memory.is_cpu and torch.equal(memory, values)):
                    memory.copy_(values)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Inside the block the tensors have the copied values. Afterwards they are as before the block."""
        tensors = [tensor for tensor, _ in self._copies]
        present, versions = TensorValues(tensors, self._device), list(map(version_of, tensors))
        try:
            self.restore()
            yield
        finally:
            present.restore()
            set_versions(tensors, versions)  # Or graphs that saved them would refuse their backward.


def is_small(tensor: Tensor) -> bool:
    """Whether the tensor is cheap enough to copy at every call."""
    return is_plain(tensor) and tensor.untyped_storage().nbytes() <= COPIED_BYTES


def _bytes_under(tensor: Tensor) -> Tensor:
    """Returns the memory from the tensor's first element to its last, with a version counter of its own."""
    start, storage = int(tensor.storage_offset()) * tensor.element_size(), tensor.untyped_storage()
    nbytes = min(Geometry.of(tensor).span() * tensor.element_size(), max(0, storage.nbytes() - start))
    return Geometry(torch.uint8, start if nbytes else 0, (nbytes,), (1,)).view_of(storage)
