"""The placeholders that autograd holds in place of a recomputed layer's saved tensors."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from offload._native import packed_geometry
from offload._torch.autograd import next_sequence_number
from offload._torch.dispatch import unobserved
from offload._torch.tensors import (
    as_dense,
    base_of,
    is_plain,
    ragged_parts_of,
    storage_address,
    version_of,
    with_ragged_parts,
)
from offload.autograd.geometry import Geometry
from offload.autograd.saved import modified_in_place, version_aliases
from offload.model.saving import SavedTensors


class Placeholder:
    """Stands for one saved tensor. A layer has dozens, so the usual path makes few calls."""

    __slots__ = (
        "__weakref__",
        "dtype",
        "fallback",
        "held",
        "index",
        "owner",
        "packed_geometry",
        "ragged_parts",
        "recomputed",
        "requires_grad",
        "sequence_number",
        "unusual_geometry",
        "version",
        "version_alias",
        "weight_offset",
    )

    def __init__(self, tensor: Tensor, index: int) -> None:
        self.index = index
        self.sequence_number = next_sequence_number() - 1
        """The sequence number of the operator that saves it."""
        self.dtype, self.version, self.requires_grad = tensor.dtype, version_of(tensor), tensor.requires_grad
        self.packed_geometry = None if tensor.is_meta else packed_geometry(tensor)
        """The shape and strides as bytes, which compare quickly. It is `None` for an unusual tensor."""
        self.ragged_parts = None
        if self.packed_geometry is None:
            self.unusual_geometry = _shape_and_strides_of(tensor)
            self.ragged_parts = ragged_parts_of(tensor) if tensor.is_nested else None
        self.weight_offset: int | None = None
        """Where it starts in the weight that it is a view of. That weight is then its `version_alias`."""
        self.held: Tensor | None = None
        """The first run's tensor, until that run ends and we know whether there can be a second."""
        self.owner: weakref.ref[Tensor] | None = None
        """The tensor that `held` is all or part of, unless that is a weight."""
        self.version_alias: Tensor | None = None
        """An empty tensor that shares the version counter of the first run's tensor."""
        self.recomputed: Tensor | None = None
        """The second run's tensor, until backward takes it."""
        self.fallback: SavedTensors | None = None
        """The first run's tensor, if the layer turned out not to be safe to run twice."""

    def hold(self, tensor: Tensor) -> None:
        """Holds the tensor without its graph, so that a branch which the layer drops is freed at once."""
        owner = tensor if (base := base_of(tensor)) is None else base
        if type(owner) is not Tensor and isinstance(owner, nn.Parameter):
            self.held, self.version_alias = tensor, owner
            self.weight_offset = 0 if base is None else int(tensor.storage_offset() - base.storage_offset())
        else:
            self.held, self.owner = without_graph(tensor), weakref.ref(owner)

    @property
    def geometry(self) -> Geometry:
        if self.packed_geometry is None:
            return self.unusual_geometry
        numbers = tuple(memoryview(self.packed_geometry).cast("q"))
        return Geometry(self.dtype, 0, numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :])

    def difference_from(self, tensor: Tensor) -> str | None:
        """Returns how a second run's tensor differs in what checksums miss: layout, and which weight."""
        packed = self.packed_geometry
        if tensor.dtype is not self.dtype or packed is None or packed_geometry(tensor) != packed:
            first, second = self.geometry, _shape_and_strides_of(tensor)
            if tensor.dtype is not self.dtype or second.shape != first.shape:
                return "it saved tensors of other shapes or types"
            if second.stride != first.stride and second.dimension_order() != first.dimension_order():
                return "it saved a tensor with its dimensions in another order"
        if self.weight_offset is not None and not self._is_same_weight(tensor, self.weight_offset):
            return "it used another weight, or another part of one"
        return None

    def _is_same_weight(self, tensor: Tensor, offset: int) -> bool:
        weight = self.version_alias
        assert weight is not None
        if tensor is weight:
            return offset == 0
        if base_of(tensor) is weight:
            return bool(tensor.storage_offset() - weight.storage_offset() == offset)
        # FSDP1's views come back as aliases, and accelerate's hooks make new parameters for each call.
        with unobserved():
            if not all(as_dense(each) and storage_address(each) for each in (weight, tensor)):
                return False
            try:
                first = weight.as_strided(
                    tensor.shape, self.geometry.stride, weight.storage_offset() + offset
                )
                return first.data_ptr() == tensor.data_ptr() or torch.equal(first, tensor)
            except RuntimeError:  # It is sharded, or on another device, so this run hasn't used it.
                return False

    def fill(self, tensor: Tensor) -> None:
        """Takes a second run's tensor. A jagged one gets the offsets that the first run's graph expects."""
        self.recomputed = with_ragged_parts(tensor, self.ragged_parts) if self.ragged_parts else tensor

    def check_version(self, version_alias: Tensor) -> None:
        """Raises autograd's error for a change in place, since hooks switch its own check off."""
        if version_of(version_alias) != self.version:
            kind = torch.empty(0, dtype=self.dtype, device="cpu").type()
            raise modified_in_place(f"{kind} {list(self.geometry.shape)}", version_alias, self.version)


def _shape_and_strides_of(tensor: Tensor) -> Geometry:
    """Takes any kind of tensor: a sparse one has no strides, and a nested one no shape either."""
    is_strided = tensor.layout is torch.strided and not tensor.is_nested
    shape = () if tensor.is_nested else tuple(tensor.shape)
    return Geometry(tensor.dtype, 0, shape, tensor.stride() if is_strided else ())


def nbytes_of(tensor: Tensor) -> int:
    """Returns the size that the tensor would have if it were dense, or 0 if that is ragged or symbolic."""
    elements = 0 if tensor.is_nested else tensor.shape.numel()
    return elements * tensor.dtype.itemsize if type(elements) is int else 0


def without_graph(tensor: Tensor) -> Tensor:
    """Detaches an activation. A weight stays the same object, since sharding swaps its data."""
    return tensor if tensor.is_leaf else tensor.detach()


class VersionWatch:
    """Gives a version alias to each placeholder whose tensor outlives the call. Most die with it."""

    def __init__(self, held: Sequence[tuple[Placeholder, Tensor]]) -> None:
        self._owners: list[tuple[Placeholder, weakref.ref[Tensor]]] = []
        for placeholder, tensor in held:
            if placeholder.owner is None:
                continue
            if version_of(tensor) == placeholder.version:
                self._owners.append((placeholder, placeholder.owner))
            else:
                _give_version_aliases([(placeholder, tensor)])

    def tensors_released(self) -> None:
        """Call this once the run holds no tensor. Those that are still alive can be changed later."""
        _give_version_aliases(
            [(each, owner) for each, reference in self._owners if (owner := reference()) is not None]
        )


def _give_version_aliases(pairs: Sequence[tuple[Placeholder, Tensor]]) -> None:
    """Placeholders for the same tensor share one alias."""
    plain = {id(tensor): tensor for _, tensor in pairs if is_plain(tensor) and not tensor.is_meta}
    aliases = dict(zip(plain, version_aliases(plain.values()), strict=True))
    for placeholder, tensor in pairs:
        placeholder.version_alias = aliases.get(id(tensor))
