"""Computes the values of integer meta tensors, where they follow from shapes alone.

Models branch on positions and masks, as in `if mask.all():`, which raises for a meta tensor. So each integer
or boolean tensor remembers the call that made it. If it derives only from operators such as `arange` and
`ones`, those calls are repeated on the CPU when its values are needed.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offload._torch.operators import Operator, name_of
from offload._torch.trees import tree_flatten, tree_unflatten
from offload.planning.recorder import tensors_in

_RECIPE = "_offload_recipe"


class _Recipe(NamedTuple):
    """The call that made a meta tensor. It holds no meta tensor, since that would change its lifetime."""

    operator: Operator
    leaves: list[Any]
    structure: Any

    def compute(self) -> Any:
        args, kwargs = tree_unflatten([_on_cpu(leaf) for leaf in self.leaves], self.structure)
        return self.operator(*args, **kwargs)


def note_recipe(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], result: object) -> None:
    """Remembers the call on its result, if that is an integer or boolean tensor. It computes nothing."""
    if not isinstance(result, Tensor) or result.is_floating_point() or not result.is_meta:
        return
    recipe = None if "empty" in name_of(operator) else _recipe_of(operator, args, kwargs)
    setattr(result, _RECIPE, recipe)


def are_known(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return all(getattr(each, _RECIPE, None) for each in tensors_in(*args, *kwargs.values()) if each.is_meta)


def run_on_values(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs an operator that needs values, such as `item` or `nonzero`, on inputs that `are_known`."""
    recipe = _recipe_of(operator, args, kwargs)
    assert recipe is not None
    result = recipe.compute()
    if not isinstance(result, Tensor) or kwargs.get("device") == torch.device("cpu"):
        return result
    return torch.empty_like(result, device="meta")


def _recipe_of(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Recipe | None:
    if not are_known(args, kwargs):
        return None
    leaves, structure = tree_flatten((args, dict(kwargs)))
    return _Recipe(operator, [getattr(leaf, _RECIPE, leaf) for leaf in leaves], structure)


def _on_cpu(leaf: object) -> object:
    if isinstance(leaf, _Recipe):
        return leaf.compute()
    if isinstance(leaf, torch.device):
        return torch.device("cpu")
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
