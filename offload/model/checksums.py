"""Checks by its numbers that a second run did what the first did. Nothing here waits for a GPU until
backward ends, and then once.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from offload._native import add_checksums
from offload._torch.autograd import after_backward, current_backward
from offload._torch.dispatch import never_compiled, unobserved
from offload._torch.tensors import storage_address
from offload.errors import OffloadError
from offload.model.checkable import checkable_part_of
from offload.model.fingerprints import fingerprint_of

Keyed = tuple[Hashable, Tensor]

# How far a kernel that adds in any order can move a result, relative to the largest value.
_ROUNDING = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
# Masks use their type's lowest value for minus infinity. It says nothing of the scale.
_MASKED = -3e38
_INTEGERS_BY_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}

LIKELY_CAUSES = (
    "Something that it reads has changed since forward, and can't be put back: a global, a closure, a "
    "thread-local, a generator that it doesn't own, or a weight or large buffer that was written to."
)


class Checksums:
    """Of one run's tensors, each under a key of its own.

    While `exact` is set, which is for the CPU, any bit counts. Otherwise rounding is allowed.
    """

    def __init__(self, exact: bool) -> None:
        self.exact = exact
        self.crcs: dict[Hashable, int] = {}
        self.freed: list[Hashable] = []
        """The keys of tensors whose storage has been resized to nothing."""
        self.joined: list[Tensor] = []
        """The tensors' fingerprints, in one piece for each device and type."""
        self.layouts: list[list[tuple[Hashable, int]]] = []
        """For each of those, whose numbers it has, and how many."""
        self._parts: defaultdict[tuple[torch.device, torch.dtype], list[Keyed]] = defaultdict(list)

    def add(self, tensors: list[Keyed], in_full: bool) -> None:
        """`in_full` costs a pass over each tensor. A few values from all over it show a wide change."""
        if {type(tensor) for _, tensor in tensors} != {Tensor}:
            tensors = _checkable_parts_of(tensors)
        if self.exact:
            tensors = add_checksums(self.crcs, tensors, in_full)
        if tensors:
            self._add_by_operators(_checkable_parts_of(tensors), in_full)

    def add_masks(self, tensors: list[Keyed]) -> None:
        """For what may be attention's additive mask, one of whose infinities would swallow a whole sum."""
        if self.exact:
            self.add(tensors, in_full=True)
            return
        for key, tensor in tensors:
            if (part := checkable_part_of(tensor)) is not None:
                with unobserved():
                    sample = fingerprint_of(part, in_full=False)
                    whole = part if tensor.requires_grad else _bits_of(part)  # A learned one may round.
                self._add_by_operators([(key, whole), ((key, "sample"), sample)], in_full=True)

    def finish(self) -> "Checksums":
        """Lets go of the tensors."""
        for parts in self._parts.values():
            with unobserved():
                self.layouts.append([(key, part.numel()) for key, part in parts])
                self.joined.append(torch.cat([part for _, part in parts]))
        self._parts.clear()
        return self

    def _add_by_operators(self, tensors: Iterable[Keyed], in_full: bool) -> None:
        with unobserved():
            for key, tensor in tensors:
                if storage_address(tensor) and tensor.numel():
                    part = fingerprint_of(tensor, in_full)
                    self._parts[part.device, part.dtype].append((key, part))
                elif tensor.numel() and not tensor.is_meta:
                    self.freed.append(key)


def _checkable_parts_of(tensors: Iterable[Keyed]) -> list[Keyed]:
    return [(key, part) for key, tensor in tensors if (part := checkable_part_of(tensor)) is not None]


def _bits_of(tensor: Tensor) -> Tensor:
    is_viewable = tensor.is_floating_point() and not tensor.is_neg()
    return tensor.view(_INTEGERS_BY_SIZE[tensor.element_size()]) if is_viewable else tensor


class _Comparison(NamedTuple):
    first: Checksums
    second: Checksums
    error: Callable[[], OffloadError]
    ignored: Container[Hashable]


def expect_same(
    first: Checksums, second: Checksums, error: Callable[[], OffloadError], ignored: Container[Hashable] = ()
) -> None:
    """Raises `error()` when this backward pass ends, if they differ under a key that isn't `ignored` then.

    The second may lack keys.
    """
    if not second.joined and second.crcs.items() <= first.crcs.items():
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
        _on_host([part for each in comparisons for part in (*each.first.joined, *each.second.joined)])
    )
    for first, second, error, ignored in comparisons:
        differing = [key for key, crc in second.crcs.items() if crc != first.crcs.get(key)]
        expected, actual = ([next(values) for _ in each.joined] for each in (first, second))
        if first.layouts != second.layouts or not all(map(np.array_equal, expected, actual)):
            rounding = max((_ROUNDING.get(part.dtype, 0) for part in first.joined), default=0)
            wanted, got = _by_key(first, expected), _by_key(second, actual)
            differing += [key for key in got if not _are_close(wanted.get(key), got[key], rounding)]
        if any(key not in ignored for key in differing):
            raise error()


def _by_key(checksums: Checksums, values: Sequence[np.ndarray]) -> dict[Any, np.ndarray]:
    parts: dict[Any, np.ndarray] = {}
    for layout, joined in zip(checksums.layouts, values, strict=True):
        keys, lengths = zip(*layout, strict=True)
        parts.update(zip(keys, np.split(joined, np.cumsum(lengths[:-1], dtype=int)), strict=True))
    return parts


def _on_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """With one wait for each GPU."""
    with unobserved():
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return [(copy.float() if copy.dtype is torch.bfloat16 else copy).numpy() for copy in copies]


def _are_close(expected: np.ndarray | None, actual: np.ndarray, rounding: float) -> bool:
    if expected is None or expected.shape != actual.shape:
        return False
    if expected.dtype.kind != "f" or np.array_equal(expected, actual):
        return np.array_equal(expected, actual)
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    is_number, is_still_number = (np.isfinite(each) & (each > _MASKED) for each in (expected, actual))
    if not np.array_equal(is_number, is_still_number):
        return False
    expected, actual = expected[is_number], actual[is_number]
    return bool(np.abs(expected - actual).max(initial=0) <= rounding * np.abs(expected).max(initial=0))
