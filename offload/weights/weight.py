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
from offload.weights.evicted import (
    Location,
    evict_in_place,
    evicted_twin,
    is_evicted,
    recorded_by_profiler,
    restore_in_place,
    swap_in,
    swap_in_values,
    swap_out,
)
from offload.weights.stored import StreamedStorage


class Weight:
    """A tensor that the pool streams. The Python object keeps its attributes, hooks and version counter."""

    _twin: Tensor | None = None
    """While the weight is evicted, this is the ordinary tensor that it was, with its data taken away.

    It is `None` after `evict_in_place`.
    """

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

    def was_written(self, may_wait: bool) -> bool:
        """Returns whether the layer's forward wrote to it. See [Note: writes to streamed weights]."""
        is_worth_a_look = may_wait or self.stored.device.type == "cpu" or self.has_new_version()
        if self.stored.may_have_changed or not is_worth_a_look:
            return False
        self.accept_version()  # PEFT's adapters on experts bump it, with no write.
        return self.stored.differs_from_checksum()

    def make_resident(self) -> None:
        """A tensor that the profiler has recorded stays evicted, and fetches its values at each use."""
        if self.is_resident:
            return
        if self.tensor.requires_grad and not has_one_owner(self.tensor):
            raise OffloadError(
                f"{self.name} needs a gradient, and something such as DistributedDataParallel took hold of "
                "it while it was streamed. Freeze the other weights before attach, and attach before "
                "wrapping the model."
            )
        values = self.location.values()
        if self._twin is None:
            restore_in_place(self.tensor, values)
        else:
            _set_data(self._twin, values)
            # The profiler may have recorded the twin just now, but it can't have recorded a new one.
            if swap_in(self.tensor, self._twin, self.location) or swap_in_values(self.tensor, values):
                self._twin = None
            elif self.tensor.requires_grad:
                raise recorded_by_profiler()
        self.accept_version()

    def evict(self) -> bool:
        """Returns False, and does nothing, while a view, a gradient or a graph without our hooks needs it."""
        if self.is_resident:
            if not has_one_owner(self.tensor) or self.tensor.grad is not None:
                return False
            self._twin = twin = evicted_twin(self.tensor)
            if not swap_out(self.tensor, twin, self.location):
                self._twin = None
                evict_in_place(self.tensor, twin)
        if self._twin is not None:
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
