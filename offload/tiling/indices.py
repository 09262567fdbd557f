"""Keeps a probe from giving a kernel indices or lengths that point outside its sample.

A probe cuts the tokens down to a sample, but it can't cut what refers to them, such as a graph's edges or the
`cu_seqlens` of packed sequences. A CPU would raise IndexError. On a GPU an index out of range is an assert
that ends the process, and a kernel that trusts a length overwrites memory. There are three defences:

- Integers that come with each token, such as experts' numbers, are wrapped around to fit the sample.
- `IndexGuard` refuses a module that has any other tensor of integers that could refer to the tokens. This
  also protects kernels that no operator shows, such as Triton's.
- `check_bounds` checks the indices of torch's own operators, however the module computed them.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from offload._torch.dispatch import unobserved
from offload._torch.operators import Operator, arguments_by_name, name_of
from offload._torch.tensors import is_plain
from offload.tiling.obstacles import INDEXES_TOKENS, CannotTile


def is_index_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int64, torch.int32)


def wrapped_around(tensor: Tensor, limit: int) -> Tensor:
    """Returns the tensor with each integer below `limit`. Negative ones, which mark padding, are kept."""
    return torch.where(tensor < limit, tensor, tensor % limit) if is_index_tensor(tensor) else tensor


class IndexGuard:
    """Tells by their values whether integers could refer to tokens that a sample lacks."""

    def __init__(self, sample_tokens: int, all_tokens: int, tensors: Iterable[Tensor]) -> None:
        """The dimensions of `tensors`, such as the module's weights, are its numbers of features."""
        self._sample_tokens = sample_tokens
        self._all_tokens = all_tokens
        self._feature_counts = {size for each in tensors if each.is_floating_point() for size in each.shape}

    def check(self, tensor: Tensor) -> None:
        if not (is_index_tensor(tensor) and is_plain(tensor) and tensor.numel()) or tensor.is_meta:
            return
        with unobserved():
            lowest, highest = map(int, tensor.aminmax())
        if tensor.dim() == 0:  # A single number is more often a count of steps than a length.
            lowest = highest = highest if highest == self._all_tokens else 0
        # Packed weights have far larger numbers, and a table such as GPTQ's has an entry for each feature.
        is_table = tensor.dim() == 1 and highest < len(tensor) and len(tensor) in self._feature_counts
        if self._sample_tokens <= max(highest, -lowest) <= self._all_tokens and not is_table:
            raise CannotTile(INDEXES_TOKENS)


def check_bounds(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raises CannotTile if this call of one of torch's indexing operators would reach out of range."""
    for indices, size in _indices_and_sizes(name_of(operator), arguments_by_name(operator, args, kwargs)):
        has_values = is_index_tensor(indices) and not indices.is_meta
        if has_values and ((indices >= size) | (indices < -size)).any():
            raise CannotTile(INDEXES_TOKENS)


def _indices_and_sizes(name: str, given: Mapping[str, Any]) -> list[tuple[Any, int]]:
    """Pairs each tensor of indices with the size of the dimension that it indexes."""
    if "embedding" in name and "weight" in given:
        return [(given.get("indices"), len(given["weight"]))]
    if not isinstance(indexed := given.get("self"), Tensor) or not indexed.dim():
        return []
    if "index" in given:  # As for `gather`. `take` and `put` have no `dim`.
        return [(given["index"], indexed.shape[given["dim"]] if "dim" in given else indexed.numel())]
    pairs, dim = [], 0
    for indices in given["indices"] if isinstance(given.get("indices"), list | tuple) else ():
        pairs.append((indices, indexed.shape[dim]))
        dim += indices.dim() if indices is not None and not is_index_tensor(indices) else 1
    return pairs
