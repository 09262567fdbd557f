"""Checks by its numbers that a second run did what the first did. Nothing here waits for a GPU until
backward ends, and then once.
"""

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offload._torch import (
    after_backward,
    as_dense,
    current_backward,
    local_part_of,
    never_compiled,
    unobserved,
)
from offload.errors import OffloadError

# Primes, so that they line up with no row of a tensor, and values that change places change the result.
_SAMPLED, _SUMS = 31, 251

# How far a kernel that adds in any order can move a result, relative to the largest value.
_ROUNDING = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
# Bytes are left out: kernels save workspaces as those, which they never fill.
_CHECKED_TYPES = {*_ROUNDING, torch.bool, torch.int32, torch.int64}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

LIKELY_CAUSES = (
    "Something that it reads has changed since forward, and can't be put back: a global, a closure, a "
    "thread-local, a generator that it doesn't own, or a weight or large buffer that was written to."
)


class Checksums:
    """Of one run's tensors, each under a key. With `exact`, any bit counts; without, rounding is allowed."""

    def __init__(self, exact: bool) -> None:
        self.exact = exact
        self._parts: defaultdict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
        self._keys: defaultdict[tuple[torch.device, torch.dtype], list[Hashable]] = defaultdict(list)
        self._lengths: list[list[int]] = []
        self._joined: list[Tensor] = []

    def add_samples(self, tensors: Iterable[tuple[Hashable, Tensor]]) -> None:
        """A few values from all over each tensor. It is cheap, and sees any change that is widespread."""
        with unobserved():
            for key, tensor in tensors:
                if tensor.dtype in _CHECKED_TYPES and (plain := _plain(tensor)) is not None:
                    self._add(key, plain.as_strided(*_spread(plain.shape, plain.stride())))

    def add_sums(self, tensors: Iterable[tuple[Hashable, Tensor]]) -> None:
        """Every value counts, at the cost of one pass over each tensor."""
        with unobserved():
            for key, tensor in tensors:
                if tensor.dtype in _CHECKED_TYPES and (plain := _plain(tensor)) is not None:
                    for part in _sums_of(plain, self.exact):
                        self._add(key, part)

    def finish(self) -> "Checksums":
        """Lets go of the tensors."""
        self._lengths = [[part.numel() for part in parts] for parts in self._parts.values()]
        with unobserved():
            self._joined = [torch.cat(parts) for parts in self._parts.values()]
        self._parts.clear()
        return self

    def _add(self, key: Hashable, part: Tensor) -> None:
        group = part.device, part.dtype
        self._parts[group].append(part)
        self._keys[group].append(key)


class _Comparison(NamedTuple):
    first: Checksums
    second: Checksums
    error: Callable[[], OffloadError]
    ignored: Container[Hashable]


def expect_same(
    first: Checksums, second: Checksums, error: Callable[[], OffloadError], ignored: Container[Hashable] = ()
) -> None:
    """Raises `error()` when this backward pass ends, if they differ under a key that isn't `ignored` then."""
    if first._keys != second._keys or first._lengths != second._lengths:
        raise error()
    with unobserved():
        if all(a.is_cpu and torch.equal(a, b) for a, b in zip(first._joined, second._joined, strict=True)):
            return
    comparison = _Comparison(first, second, error, ignored)
    if (backward := current_backward()) == -1:
        _compare([comparison])
    else:
        (_pending.get(backward) or _Pending(backward)).comparisons.append(comparison)


class _Pending:
    """One backward pass's comparisons. Its callback owns them, so they go if it fails."""

    def __init__(self, backward: int) -> None:
        self.comparisons: list[_Comparison] = []
        _pending[backward] = self
        # Queued twice, to come after DDP's and FSDP's callbacks, for which other ranks wait.
        after_backward(functools.partial(after_backward, self._finish))

    @never_compiled
    def _finish(self) -> None:
        _compare(self.comparisons)


_pending: weakref.WeakValueDictionary[int, _Pending] = weakref.WeakValueDictionary()


def _compare(comparisons: Sequence[_Comparison]) -> None:
    values = iter(
        _on_host([part for each in comparisons for part in (*each.first._joined, *each.second._joined)])
    )
    for first, _, error, ignored in comparisons:
        expected, actual = ([next(values) for _ in first._joined] for _ in range(2))
        rounding = 0 if first.exact else max(_ROUNDING.get(dtype, 0) for _, dtype in first._keys)
        for keys, lengths, wanted, got in zip(
            first._keys.values(), first._lengths, expected, actual, strict=True
        ):
            if any(keys[index] not in ignored for index in _differing(wanted, got, lengths, rounding)):
                raise error()


def _on_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """With one wait for each GPU."""
    with unobserved():
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return [(copy.float() if copy.dtype is torch.bfloat16 else copy).numpy() for copy in copies]


def _differing(expected: np.ndarray, actual: np.ndarray, lengths: list[int], rounding: float) -> np.ndarray:
    """The numbers of the parts that differ."""
    starts = np.cumsum([0, *lengths[:-1]])
    if expected.dtype.kind != "f":
        return np.flatnonzero(np.add.reduceat(expected != actual, starts))
    # A mask's infinities say nothing of the scale. Gradient scaling lets a step with NaNs go by.
    expected, actual = (
        np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (expected, actual)
    )
    distance = np.maximum.reduceat(np.abs(expected - actual), starts)
    return np.flatnonzero(distance > rounding * np.maximum.reduceat(np.abs(expected), starts))


def _plain(tensor: Tensor) -> Tensor | None:
    if type(tensor) is not Tensor:
        tensor = local_part_of(tensor)
    return tensor if as_dense(tensor) is not None and tensor.numel() else None


@functools.lru_cache(maxsize=4096)
def _spread(shape: Sequence[int], strides: Sequence[int]) -> tuple[tuple[int], tuple[int]]:
    """The size and stride of a line through a tensor, from its first element to near its last."""
    elements = math.prod(shape)
    if _is_gapless(shape, strides):
        step = max(1, (elements - 1) // (_SAMPLED - 1))
        while math.gcd(step, elements) > 1:
            step -= 1
        return (min(_SAMPLED, elements),), (step,)
    count = min(_SAMPLED, max(shape))
    return (count,), (sum(step * ((n - 1) // (count - 1)) for n, step in zip(shape, strides, strict=True)),)


@functools.lru_cache(maxsize=4096)
def _is_gapless(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether it is a contiguous tensor with its dimensions in some order."""
    expected = 1
    for step, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and step != expected:
            return False
        expected *= length
    return True


def _sums_of(tensor: Tensor, exact: bool) -> list[Tensor]:
    if exact or not tensor.is_floating_point():
        tensor = tensor.view(_BITS[tensor.element_size()])  # Sums of integers wrap around, and lose no bit.
    # Float16 would overflow. Only a GPU can sum into a wider type without making a wider copy first.
    dtype = (
        torch.float32 if tensor.is_cuda and tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype
    )
    if not _is_gapless(tensor.shape, tensor.stride()):
        # A slice: one sum for each place along its longest dimension.
        longest = tensor.shape.index(max(tensor.shape))
        others = [dim for dim in range(tensor.dim()) if dim != longest]
        return [tensor.sum(others, dtype=dtype) if others else tensor.clone()]
    rows, rest = divmod(tensor.numel(), _SUMS)
    parts = [tensor.as_strided((rows, _SUMS), (_SUMS, 1)).sum(0, dtype=dtype)] if rows else []
    if rest:
        parts.append(tensor.as_strided((rest,), (1,), tensor.storage_offset() + rows * _SUMS).clone())
    return parts
