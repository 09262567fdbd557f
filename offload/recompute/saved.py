"""What autograd holds for a recomputed layer's tensors."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offload._torch.tensors import base_of, is_plain, ragged_parts_of, version_of, with_ragged_parts
from offload.autograd.saved import modified_in_place, version_witnesses
from offload.model.saving import SavedTensors


class Placeholder:
    """For one tensor that a layer has saved."""

    __slots__ = (
        "__weakref__",
        "dtype",
        "held",
        "index",
        "kept",
        "owner",
        "ragged_parts",
        "requires_grad",
        "shape",
        "tensor",
        "version",
        "witness",
    )

    def __init__(self, tensor: Tensor, index: int) -> None:
        self.index = index
        self.shape, self.dtype = None if tensor.is_nested else tensor.shape, tensor.dtype
        self.ragged_parts = ragged_parts_of(tensor) if self.shape is None else None
        self.version, self.requires_grad = version_of(tensor), tensor.requires_grad
        self.held: Tensor | None = None
        """The first run's tensor, until that run ends and we know whether there can be a second."""
        self.owner: weakref.ref[Tensor] | None = None
        """The tensor that `held` is all or part of, unless that is a weight."""
        self.witness: Tensor | None = None
        """It shares the version counter of the first run's tensor."""
        self.tensor: Tensor | None = None
        """From a second run."""
        self.kept: SavedTensors | None = None
        """The first run's tensor, if the layer turned out not to be safe to run twice."""

    def hold(self, tensor: Tensor) -> None:
        """Not its graph, so that a branch which the layer drops is freed at once, as in plain PyTorch."""
        owner = tensor if (base := base_of(tensor)) is None else base
        if type(owner) is not Tensor and isinstance(owner, nn.Parameter):
            self.held, self.witness = tensor, owner
        else:
            self.held, self.owner = without_graph(tensor), weakref.ref(owner)

    @property
    def nbytes(self) -> int:
        elements = self.shape.numel() if self.shape is not None else 0
        return elements * self.dtype.itemsize if type(elements) is int else 0

    def is_like(self, tensor: Tensor) -> bool:
        return tensor.dtype == self.dtype and (self.shape is None or tensor.shape == self.shape)

    def fill(self, tensor: Tensor) -> None:
        """With a second run's tensor. A jagged one must have the shape that the first run's graph expects."""
        self.tensor = with_ragged_parts(tensor, self.ragged_parts) if self.ragged_parts else tensor

    def check_version(self, witness: Tensor | None) -> None:
        """Hooks switch autograd's own check off."""
        if witness is not None and version_of(witness) != self.version:
            kind = torch.empty(0, dtype=self.dtype, device="cpu").type()
            raise modified_in_place(f"{kind} {list(self.shape or ())}", witness, self.version)


class Save(NamedTuple):
    """One call of the first run's pack hook."""

    placeholder: weakref.ref[Placeholder]
    node: int
    """The same for all that one operator saves."""


def without_graph(tensor: Tensor) -> Tensor:
    """A weight stays itself, since sharding swaps its data."""
    return tensor if tensor.is_leaf else tensor.detach()


class VersionWatch:
    """Gives placeholders their witnesses. Most tensors die with the call, and need none."""

    def __init__(self, held: Sequence[tuple[Placeholder, Tensor]]) -> None:
        self._owners: list[tuple[Placeholder, weakref.ref[Tensor]]] = []
        for placeholder, tensor in held:
            if placeholder.owner is None:
                continue
            if version_of(tensor) == placeholder.version:
                self._owners.append((placeholder, placeholder.owner))
            else:
                _give_witnesses([(placeholder, tensor)])

    def tensors_released(self) -> None:
        """Those that are still alive have left the call, and can be changed later."""
        _give_witnesses(
            [(each, owner) for each, reference in self._owners if (owner := reference()) is not None]
        )


def _give_witnesses(pairs: Sequence[tuple[Placeholder, Tensor]]) -> None:
    """Those for one tensor share theirs."""
    plain = {id(tensor): tensor for _, tensor in pairs if is_plain(tensor) and not tensor.is_meta}
    witnesses = dict(zip(plain, version_witnesses(plain.values()), strict=True))
    for placeholder, tensor in pairs:
        placeholder.witness = witnesses.get(id(tensor))
