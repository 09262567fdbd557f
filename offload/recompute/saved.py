"""What autograd holds for a recomputed layer's tensors, and which of them show that a second run differs."""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offload._torch import base_of, is_plain, version_of
from offload.autograd.saved import modified_in_place, version_witnesses
from offload.model.checksums import Checksums
from offload.model.saving import SavedTensors

# An operator that saves more is a fused kernel. Its workspaces, such as attention's seed, may be left unset.
_SIMPLE_OPERATOR_SAVES = 2


class Placeholder:
    """For one tensor that a layer has saved."""

    __slots__ = ("__weakref__", "dtype", "index", "kept", "shape", "tensor", "version", "witness")

    def __init__(self, tensor: Tensor, index: int) -> None:
        self.index = index
        self.shape, self.dtype = None if tensor.is_nested else tensor.shape, tensor.dtype
        self.version = version_of(tensor)
        self.witness: Tensor | None = None
        """It shares the version counter of the first run's tensor."""
        self.tensor: Tensor | None = None
        """From a second run."""
        self.kept: SavedTensors | None = None
        """The first run's tensor, if the layer turned out not to be safe to run twice."""

    @property
    def nbytes(self) -> int:
        elements = self.shape.numel() if self.shape is not None else 0
        return elements * self.dtype.itemsize if type(elements) is int else 0

    def is_like(self, tensor: Tensor) -> bool:
        return tensor.dtype == self.dtype and (self.shape is None or tensor.shape == self.shape)

    def check_version(self, witness: Tensor | None) -> None:
        """Hooks switch autograd's own check off."""
        if witness is not None and version_of(witness) != self.version:
            kind = torch.empty(0, dtype=self.dtype, device="cpu").type()
            raise modified_in_place(f"{kind} {list(self.shape or ())}", witness, self.version)


class Save(NamedTuple):
    """One call of the first run's pack hook."""

    placeholder: weakref.ref[Placeholder]
    tensor: Tensor
    node: int
    """The same for all that one operator saves."""


def watch_versions(live: Sequence[tuple[Placeholder, Tensor]]) -> list[tuple[int, Tensor]]:
    """Gives each placeholder its witness. Returns the tensors that aren't weights, by index."""
    computed = []
    for placeholder, tensor in live:
        base = base_of(tensor)
        if isinstance(owner := tensor if base is None else base, nn.Parameter):
            placeholder.witness = owner
        else:
            computed.append((placeholder, tensor))
    plain = [
        (placeholder, tensor) for placeholder, tensor in computed if is_plain(tensor) and not tensor.is_meta
    ]
    for (placeholder, _), witness in zip(plain, version_witnesses([each for _, each in plain]), strict=True):
        placeholder.witness = witness
    return [(placeholder.index, tensor) for placeholder, tensor in computed]


class CheckPlan(NamedTuple):
    """The indices of the saved tensors that both runs take checksums of."""

    sampled: list[int]
    summed: list[int]
    needs_output: bool
    """Whether the last operator to save is fused, so that only the layer's output shows what it did."""

    @classmethod
    def of(cls, saves: Sequence[Save], computed: Sequence[tuple[int, Tensor]], thorough: bool) -> "CheckPlan":
        """A change spreads forward, so unless `thorough`, only the last activation is read in full."""
        saves_of_node = Counter([save.node for save in saves])
        is_simple = [saves_of_node[save.node] <= _SIMPLE_OPERATOR_SAVES for save in saves]
        checked = [index for index, tensor in computed if is_simple[index] or tensor.requires_grad]
        needs_output = bool(computed) and not is_simple[computed[-1][0]]
        if thorough:
            return cls([], checked, needs_output)
        last = next((saves[index].node for index, tensor in reversed(computed) if tensor.requires_grad), -1)
        summed = [index for index in checked if saves[index].node == last]
        return cls([index for index in checked if saves[index].node != last], summed, needs_output)

    def checksums(self, tensors: Sequence[Any], outputs: Sequence[Tensor], exact: bool) -> Checksums:
        checksums = Checksums(exact)
        checksums.add_samples([(index, tensors[index]) for index in self.sampled])
        checksums.add_sums(
            [*((index, tensors[index]) for index in self.summed), *((None, each) for each in outputs)]
        )
        return checksums.finish()
