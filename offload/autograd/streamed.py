"""Saves a streamed weight for backward without keeping its memory alive."""

from typing import Protocol

import torch
from torch import Tensor, UntypedStorage

from offload._torch.tensors import version_of
from offload.autograd.geometry import Geometry
from offload.autograd.saved import KeptTensor, modified_in_place, version_alias

STREAMED = "_offload_streamed"
"""A streamed storage has an attribute of this name, which is a weak reference to its `Source`.

It is `None` on a storage that isn't streamed now, but may be: see `weights/ownership.py`.
"""


class Source(Protocol):
    """The owner of a streamed storage, which can read it back. `weights/stored.py` has the one class."""

    def use(self) -> UntypedStorage:
        """Brings the bytes into memory, and in backward the rest of their layer too."""


def source_of(storage: UntypedStorage) -> Source | None:
    link = getattr(storage, STREAMED, None)
    source: Source | None = link and link()
    return source


class SavedWeight(KeptTensor):
    """What autograd holds in place of a streamed weight, or of a view of one.

    A Parameter is held itself, since eviction takes its memory away. A view, such as the `weight.t()` that a
    linear layer saves, would keep the memory alive, so it is dropped and rebuilt in backward.
    """

    __slots__ = ("_geometry", "_source")

    def __init__(self, tensor: Tensor, source: Source, order: int) -> None:
        is_view = not isinstance(tensor, torch.nn.Parameter)
        super().__init__(version_alias(tensor) if is_view else tensor, order)
        self._geometry = Geometry.of(tensor) if is_view else None
        self._source = source

    def get(self) -> Tensor:
        if self._geometry and version_of(self._tensor) != self._version:
            description = f"{self._geometry.dtype} {list(self._geometry.shape)}"
            raise modified_in_place(description, self._tensor, self._version)
        storage = self._source.use()
        return self._geometry.on(storage, self._tensor) if self._geometry else super().get()
