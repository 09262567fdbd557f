"""Finds out whether a call has written to a tensor that outlasts it.

A version counter shows an ordinary write. One through `.data`, NumPy or a raw pointer shows only in the
values, or in the operator that does it:

    self.mean.data.lerp_(batch_mean, 0.1)   # `self.mean._version` stays as it is.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from offload._native import add_checksums
from offload._torch.dispatch import unobserved
from offload._torch.operators import Operator, is_mutating, name_of, written_arguments
from offload._torch.tensors import is_plain, norm_of_each, storage_address, version_of
from offload.errors import OffloadError
from offload.model.checksums import Checksums, differing_keys, expect_same
from offload.model.contents import leaves_of
from offload.model.fingerprints import fingerprint_of
from offload.model.state import ExternalState, ModuleState
from offload.model.tensor_values import is_small

_SAMPLED_FROM_ARRAY = 1024
_DTYPE = attrgetter("dtype")
_SUMMED_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def is_rebinding(operator: Operator) -> bool:
    """Whether the operator bumps a version and writes no value, as PEFT's adapters on experts have it do."""
    return name_of(operator) == "aten::set_"


def storages_written_by(
    operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[UntypedStorage, Tensor]:
    writes = is_mutating(operator) and not is_rebinding(operator)
    return by_storage(leaves_of(written_arguments(operator, args, kwargs)) if writes else ())


def by_storage(values: Iterable[object]) -> dict[UntypedStorage, Tensor]:
    """Returns the plain tensors among the values, each under its storage."""
    return {each.untyped_storage(): each for each in values if isinstance(each, Tensor) and is_plain(each)}


class WriteWatch:
    """Notices writes to weights and large buffers with no operator watched. Make it just before the call.

    It reads a small tensor in full, and a sample of a large one.
    """

    def __init__(self, state: ModuleState, shared: ExternalState, gpu: torch.device | None) -> None:
        self._tensors = state.large_tensors + shared.large_tensors
        self._arrays = state.large_arrays + shared.large_arrays
        self._versions, self._samples = list(map(version_of, self._tensors)), self._sample_arrays()
        # A module may cast a weight's `.data`, which is no write.
        self._dtypes = list(map(_DTYPE, self._tensors))
        on_gpu = (each for each in self._tensors if each.device == gpu and _is_summable(each))
        self._on_gpu = list(on_gpu) if gpu else []
        self._on_cpu: list[Any] = [pair for pair in enumerate(self._tensors) if _is_plain_on_cpu(pair[1])]
        self._crcs, self._norms = self._take_crcs(), self._take_norms()
        self._unanswered: tuple[Checksums, Checksums] | None = None

    def bumped(self) -> list[Tensor]:
        """Returns the tensors whose version has moved."""
        if (versions := list(map(version_of, self._tensors))) == self._versions:
            return []
        rows = zip(self._tensors, versions, self._versions, strict=True)
        return [tensor for tensor, now, then in rows if now != then]

    def changed_array(self) -> bool:
        """Whether one of the large NumPy arrays has changed."""
        return self._sample_arrays() != self._samples

    def changed_values(self, known: Container[int], waits_for_gpu: bool) -> list[Tensor]:
        """Returns the tensors whose values have changed, without those whose `id` is `known` to.

        Unless it waits, a GPU's answer is left for `expect_none_on_gpu`.
        """
        changed = []
        if (crcs := self._take_crcs()) != self._crcs:
            places = (at for at, crc in crcs.items() if crc != self._crcs.get(at, crc))
            changed = [self._tensors[at] for at in places if self._tensors[at].dtype is self._dtypes[at]]
        is_comparable = self._on_gpu and list(map(_DTYPE, self._tensors)) == self._dtypes
        # ZeRO-3 takes a weight's memory away when its module has run.
        if self._norms and is_comparable and all(map(_is_summable, self._on_gpu)):
            self._unanswered, self._known = (self._norms, self._take_norms() or self._norms), known
        if self._unanswered and waits_for_gpu:
            (keys,), self._unanswered = differing_keys([self._unanswered]), None
            changed += [each for each in self._on_gpu if id(each) in keys]
        return [each for each in changed if id(each) not in known]

    def expect_none_on_gpu(self, error: Callable[[], OffloadError]) -> None:
        """Raises `error()` when this backward pass ends, if the call has written to a weight on a GPU."""
        if self._unanswered:
            expect_same(*self._unanswered, error, ignored=self._known)

    def _take_crcs(self) -> dict[Any, int]:
        crcs: dict[Any, int] = {}
        add_checksums(crcs, self._on_cpu, False)
        return crcs

    def _take_norms(self) -> Checksums | None:
        """This takes a few kernels, however many small tensors there are."""
        if not self._on_gpu:
            return None
        with unobserved():
            parts = [each if is_small(each) else fingerprint_of(each, False).clone() for each in self._on_gpu]
            return Checksums.of_numbers(list(map(id, self._on_gpu)), torch.stack(norm_of_each(parts)))

    def _sample_arrays(self) -> list[bytes]:
        return [array.flat[:: max(1, array.size // _SAMPLED_FROM_ARRAY)].tobytes() for array in self._arrays]


def _is_plain_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and is_plain(tensor)


def _is_summable(tensor: Tensor) -> bool:
    is_float = is_plain(tensor) and tensor.dtype in _SUMMED_TYPES
    return is_float and bool(storage_address(tensor) and tensor.numel())
