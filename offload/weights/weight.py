"""Switches one streamed tensor between resident and evicted. See [Note: resident and evicted weights]."""

from collections.abc import Sequence

import torch
from torch import Tensor

from offload._torch.dispatch import swapping_data, unobserved
from offload._torch.tensors import has_one_owner, version_of
from offload.autograd.geometry import Geometry
from offload.autograd.saved import version_alias
from offload.errors import OffloadError
from offload.weights.checksum import have_equal_bytes
from offload.weights.evicted import Location, evicted_twin, is_evicted, swap_in, swap_out
from offload.weights.stored import StreamedStorage


class Weight:
    """A tensor that the pool streams. The Python object keeps its attributes, hooks and version counter."""

    _twin: Tensor
    """While the weight is evicted, this is the ordinary tensor that it was, with its data taken away."""

    def __init__(self, tensor: Tensor, stored: StreamedStorage, name: str, layers: Sequence[int]) -> None:
        self.tensor = tensor
        self.name = name
        self.layers = layers
        self._locate_on(stored)

    @property
    def stored(self) -> StreamedStorage:
        return self.location.stored

    @property
    def is_resident(self) -> bool:
        return not is_evicted(self.tensor)

    def move_to(self, stored: StreamedStorage) -> None:
        """Records that the resident tensor now lies on another storage, as after `weight.data = other`."""
        self.stored.weights.discard(self)
        self._locate_on(stored)

    def accept_version(self) -> None:
        """Takes the present version as one that needs no look for a write."""
        self._version = version_of(self.location.version_alias)

    def has_new_version(self) -> bool:
        return version_of(self.location.version_alias) != self._version

    def has_other_data(self) -> bool:
        """Returns whether `.data = ...` or the like has put the resident tensor on other memory."""
        return (
            self.tensor.untyped_storage() is not self.stored.storage
            or Geometry.of(self.tensor) != self.location.geometry
        )

    def has_equal_data(self) -> bool:
        """Returns whether that other memory has the same bytes, as after a cast from fp8 and back."""
        return Geometry.of(self.tensor) == self.location.geometry and have_equal_bytes(
            self.tensor.untyped_storage(), self.stored.load()
        )

    def reset_data(self) -> None:
        """Puts the resident tensor back on its streamed storage."""
        _set_data(self.tensor, self.location.values())

    def make_resident(self) -> None:
        if self.is_resident:
            return
        if self.tensor.requires_grad and not has_one_owner(self.tensor):
            raise OffloadError(
                f"{self.name} needs a gradient, and something such as DistributedDataParallel took hold of "
                "it while it was streamed. Freeze the model's weights before attach."
            )
        _set_data(self._twin, self.location.values())
        swap_in(self.tensor, self._twin, self.location)
        self.accept_version()

    def evict(self) -> bool:
        """Returns False, and does nothing, while a view, a gradient or a graph without our hooks needs it."""
        if self.is_resident:
            if not has_one_owner(self.tensor) or self.tensor.grad is not None:
                return False
            self._twin = evicted_twin(self.tensor)
            swap_out(self.tensor, self._twin, self.location)
        with torch.inference_mode(False), unobserved():
            _set_data(self._twin, torch.empty(0, dtype=self.location.geometry.dtype, device="cpu"))
        return True

    def _locate_on(self, stored: StreamedStorage) -> None:
        stored.weights.add(self)
        with torch.inference_mode(False), unobserved():
            self.location = Location(stored, Geometry.of(self.tensor), version_alias(self.tensor))
        self.accept_version()


def _set_data(tensor: Tensor, data: Tensor) -> None:
    with unobserved(), swapping_data():
        tensor.data = data
