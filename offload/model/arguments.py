"""The arguments of a layer's call, taken apart so that their tensors can be saved and brought back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from offload._torch import tree_flatten, tree_unflatten
from offload.model.hugging_face import copy_cache, is_cache

Call = tuple[tuple[Any, ...], dict[str, Any]]


class _Slot(NamedTuple):
    position: int


class Arguments:
    """Positional, keyword and nested arguments, without their tensors. Caches are as at the call."""

    def __init__(self, leaves: Sequence[Any], structure: Any) -> None:
        self.leaves = leaves
        self._structure = structure

    @classmethod
    def split(cls, call: Call) -> tuple["Arguments", list[Tensor]]:
        leaves, structure = flatten(call)
        # A tensor that is passed twice must be one object again: attention modules test `query is key`.
        tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
        slots = {key: _Slot(position) for position, key in enumerate(tensors)}
        rest = [slots.get(id(leaf)) or _unshared(leaf) for leaf in leaves]
        return cls(rest, structure), list(tensors.values())

    @staticmethod
    def others_in(call: Call) -> list[Any]:
        """The arguments that are not tensors, as the layer gets them."""
        return [leaf for leaf in flatten(call)[0] if not isinstance(leaf, Tensor)]

    def join(self, tensors: Sequence[Tensor]) -> Call:
        leaves = [
            tensors[leaf.position] if isinstance(leaf, _Slot) else _unshared(leaf) for leaf in self.leaves
        ]
        call: Call = tree_unflatten(leaves, self._structure)
        return call


def flatten(value: object) -> tuple[list[Any], Any]:
    return tree_flatten(value, is_leaf=lambda part: not isinstance(part, list | tuple | dict))


def _unshared(leaf: Any) -> Any:
    return copy_cache(leaf) if is_cache(leaf) else leaf
