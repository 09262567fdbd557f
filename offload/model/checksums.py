"""Checks by its numbers that a second run computed what the first did.

The second run's tensors go into the first run's graph, so a difference would be a wrong gradient. Snapshots
rule out most causes, and this catches the rest. Nothing here waits for a GPU until backward ends, and then
once.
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
from offload._torch.runtime import is_any_autocast_enabled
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
    "thread-local, or a weight or large buffer that was written to."
)


class Checksums:
    """The checksums of one run's tensors, each under a key of its own.

    If it is `exact`, any bit counts: the extension takes a CRC of a CPU's tensor, and operators sum a GPU's
    bits. Otherwise operators sum the values, and two runs may differ by `rounding`.
    """

    def __init__(self, exact: bool) -> None:
        self.exact = exact
        self.rounding = 0.0
        """The tolerance of the coarsest type that the tensors have, or were computed in under autocast."""
        self.crcs: dict[Hashable, int] = {}
        self.freed: list[Hashable] = []
        """The keys of tensors whose storage has been resized to nothing."""
        self.joined: list[Tensor] = []
        """The tensors' fingerprints, in one piece for each device and type."""
        self.layouts: list[list[tuple[Hashable, int]]] = []
        """For each of those pieces, the keys whose numbers it has, and how many numbers each has."""
        self._parts: defaultdict[tuple[torch.device, torch.dtype], list[Keyed]] = defaultdict(list)

    @staticmethod
    def of_numbers(keys: Sequence[Hashable], numbers: Tensor) -> "Checksums":
        """Returns exact checksums that have one of the numbers under each key."""
        checksums = Checksums(exact=True)
        checksums.layouts, checksums.joined = [[(key, 1) for key in keys]], [numbers]
        return checksums

    def add(self, tensors: list[Keyed], in_full: bool) -> None:
        """`in_full` costs a pass over each tensor. Otherwise a sample is read, which shows a wide change."""
        if {type(tensor) for _, tensor in tensors} != {Tensor}:
            tensors = _checkable_parts_of(tensors)
        if self.exact and tensors and tensors[0][1].is_cpu:
            tensors = add_checksums(self.crcs, tensors, in_full)
        if tensors:
            with unobserved():
                for key, tensor in _checkable_parts_of(tensors):
                    self._add_by_operators(key, tensor, in_full, with_bits=in_full and self.exact)

    def add_masks(self, tensors: list[Keyed]) -> None:
        """Adds what may be attention's additive mask, one of whose infinities would swallow a whole sum."""
        if self.exact:
            self.add(tensors, in_full=True)
            return
        with unobserved():
            for key, tensor in tensors:
                if (part := checkable_part_of(tensor)) is not None:
                    whole = part if tensor.requires_grad else _bits_of(part)  # A learned mask may round.
                    self._add_by_operators(key, whole, in_full=True)
                    self._add_by_operators((key, "sample"), part, in_full=False)

    def finish(self) -> "Checksums":
        """Lets go of the tensors."""
        for parts in self._parts.values():
            with unobserved():
                self.layouts.append([(key, part.numel()) for key, part in parts])
                self.joined.append(torch.cat([part for _, part in parts]))
        self._parts.clear()
        if self.joined and not self.exact and is_any_autocast_enabled():
            device = self.joined[0].device.type
            self._allow_rounding_of(
                torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            )
        return self

    def _add_by_operators(
        self, key: Hashable, tensor: Tensor, in_full: bool, with_bits: bool = False
    ) -> None:
        if not (storage_address(tensor) and tensor.numel()):
            self.freed += [key] if tensor.numel() and not tensor.is_meta else []
            return
        fingerprints = [fingerprint_of(tensor, in_full)]
        # A sum of floats rounds a small change away, and a sum of their bits can wrap around a large one.
        if with_bits and (bits := _bits_of(tensor)) is not tensor:
            fingerprints.append(fingerprint_of(bits, in_full))
        for part in fingerprints:
            self._parts[part.device, part.dtype].append((key, part))
        if not self.exact:
            self._allow_rounding_of(tensor.dtype.to_real())

    def _allow_rounding_of(self, dtype: Any) -> None:
        self.rounding = max(self.rounding, _ROUNDING.get(dtype, 0))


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
    """Raises `error()` when this backward pass ends, if they differ under a key that isn't `ignored` by then.

    The second may lack keys. Outside of backward, it compares them at once.
    """
    if not second.joined and second.crcs.items() <= first.crcs.items():
        return
    comparison = _Comparison(first, second, error, ignored)
    if (backward := current_backward()) == -1:
        _compare([comparison])
    else:
        (_pending.get(backward) or _Pending(backward)).comparisons.append(comparison)


def differing_keys(pairs: Sequence[tuple[Checksums, Checksums]]) -> list[set[Hashable]]:
    """Returns the keys under which each pair's second differs from its first. It waits once for a GPU."""
    values = iter(_on_host([part for pair in pairs for each in pair for part in each.joined]))
    results = []
    for first, second in pairs:
        differing = {key for key, crc in second.crcs.items() if crc != first.crcs.get(key)}
        expected, actual = ([next(values) for _ in each.joined] for each in (first, second))
        if first.layouts != second.layouts or not all(map(np.array_equal, expected, actual)):
            wanted, got = _by_key(first, expected), _by_key(second, actual)
            rounding = first.rounding
            differing |= {key[0] for key in got if not _are_close(wanted.get(key), got[key], rounding)}
        results.append(differing)
    return results


class _Pending:
    """The comparisons of one backward pass. Its callback owns them, so they go if the pass fails."""

    def __init__(self, backward: int) -> None:
        self.comparisons: list[_Comparison] = []
        _pending[backward] = self
        # It is queued twice, to come after DDP's and FSDP's callbacks, for which other ranks wait.
        after_backward(functools.partial(after_backward, self._finish))

    @never_compiled
    def _finish(self) -> None:
        _compare(self.comparisons)


_pending: weakref.WeakValueDictionary[int, _Pending] = weakref.WeakValueDictionary()


def _compare(comparisons: Sequence[_Comparison]) -> None:
    differences = differing_keys([(each.first, each.second) for each in comparisons])
    for comparison, keys in zip(comparisons, differences, strict=True):
        if any(key not in comparison.ignored for key in keys):
            raise comparison.error()


def _by_key(checksums: Checksums, values: Sequence[np.ndarray]) -> dict[tuple[Hashable, Any], np.ndarray]:
    """A tensor may have sums of its values and of its bits, so the key here includes their type."""
    parts: dict[tuple[Hashable, Any], np.ndarray] = {}
    for layout, joined in zip(checksums.layouts, values, strict=True):
        keys, lengths = [(key, joined.dtype) for key, _ in layout], [length for _, length in layout]
        parts.update(zip(keys, np.split(joined, np.cumsum(lengths[:-1], dtype=int)), strict=True))
    return parts


def _on_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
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
