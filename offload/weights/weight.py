"""One streamed tensor, which is ordinary while its layer runs and hollow otherwise."""

from collections.abc import Sequence

import torch
from torch import Tensor

from offload._torch.dispatch import swapping_data, unobserved
from offload._torch.tensors import has_one_owner, version_of
from offload.autograd.saved import version_alias
from offload.autograd.streamed import Geometry
from offload.errors import OffloadError
from offload.weights.checksum import have_equal_bytes
from offload.weights.hollow import Place, hollow_twin, is_hollow, make_hollow, make_whole
from offload.weights.stored import Stored


class Weight:
    """The Python object stays the same throughout, with its attributes, hooks and version counter."""

    _twin: Tensor
    """While the weight is hollow: the ordinary tensor, emptied."""

    def __init__(self, tensor: Tensor, stored: Stored, name: str, layers: Sequence[int]) -> None:
        self.tensor = tensor
        self.name = name
        self.layers = layers
        self.move_to(stored)

    @property
    def stored(self) -> Stored:
        return self.place.stored

    @property
    def is_whole(self) -> bool:
        return not is_hollow(self.tensor)

    def move_to(self, stored: Stored) -> None:
        """It is whole, and lies on that storage."""
        with torch.inference_mode(False), unobserved():
            self.place = Place(stored, Geometry.of(self.tensor), version_alias(self.tensor))
        self.accept_version()

    def accept_version(self) -> None:
        self._version = version_of(self.place.witness)

    def has_new_version(self) -> bool:
        return version_of(self.place.witness) != self._version

    def has_other_data(self) -> bool:
        """Whether `.data = ...` or the like has put it on other memory, while it was whole."""
        return (
            self.tensor.untyped_storage() is not self.stored.storage
            or Geometry.of(self.tensor) != self.place.geometry
        )

    def has_equal_data(self) -> bool:
        """As after a cast from fp8 and back, which diffusers does in every forward."""
        return Geometry.of(self.tensor) == self.place.geometry and have_equal_bytes(
            self.tensor.untyped_storage(), self.stored.load()
        )

    def reset_data(self) -> None:
        _set_data(self.tensor, self.place.values())

    def make_whole(self) -> None:
        if self.is_whole:
            return
        if self.tensor.requires_grad and not has_one_owner(self.tensor):
            raise OffloadError(
                f"{self.name} needs a gradient, and something such as DistributedDataParallel took hold of "
                "it while it was streamed. Freeze the model's weights before attach."
            )
        _set_data(self._twin, self.place.values())
        make_whole(self.tensor, self._twin, self.place)
        self.accept_version()

    def make_hollow(self) -> bool:
        """Returns False while a view, a gradient or a graph without our hooks still needs it as it is."""
        if self.is_whole:
            if not has_one_owner(self.tensor) or self.tensor.grad is not None:
                return False
            self._twin = hollow_twin(self.tensor)
            make_hollow(self.tensor, self._twin, self.place)
        with torch.inference_mode(False), unobserved():
            _set_data(self._twin, torch.empty(0, dtype=self.place.geometry.dtype, device="cpu"))
        return True


def _set_data(tensor: Tensor, data: Tensor) -> None:
    with unobserved(), swapping_data():
        tensor.data = data
