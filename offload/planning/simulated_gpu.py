"""Runs operators on meta tensors, and estimates the time that each would take on a GPU."""

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from offload._torch.operators import Operator, count_flops, is_view, makes_only_new_tensors, name_of
from offload.planning.gpus import Gpu
from offload.planning.known_values import are_known, note_recipe, run_on_values
from offload.planning.models.kernels import attention_flops
from offload.planning.recorder import Fetch, tensors_in
from offload.planning.thread_time import LAUNCH_SECONDS, OPERATOR_SECONDS, TILE_SECONDS
from offload.planning.trace import Compute


class _Kernel(NamedTuple):
    seconds: float
    layout: tuple[torch.Size, tuple[int, ...], torch.dtype] | None
    """The shape, strides and dtype of the result, if that is one new tensor."""


class SimulatedGpu:
    """Implements `recorder.Executor`."""

    def __init__(self, gpu: Gpu) -> None:
        self.total = Compute(0.0)
        """The sum of all the times that have been given out."""
        self._gpu = gpu
        self._unspent_seconds = 0.0
        self._repeats = 1
        self._thread_seconds = 0.0  # The training thread's time since it launched the last kernel.
        self._kernels: dict[Hashable, _Kernel] = {}

    def begin_step(self) -> None:
        """Forgets the training thread's time for any warm-up."""
        self._thread_seconds = 0.0

    def visit_tiles(self, tiles: range) -> Iterator[int]:
        """Yields the first tile, and then one whose time is multiplied to stand for all the others."""
        self._thread_seconds += len(tiles) * TILE_SECONDS
        yield tiles[0]
        self._repeats = len(tiles) - 1
        try:
            yield tiles[0]
        finally:
            self._repeats = 1

    def spend(self, seconds: float, launch_seconds: float) -> None:
        """Puts into the trace the time of operators that haven't run."""
        self._unspent_seconds, self._thread_seconds = seconds, self._thread_seconds + launch_seconds
        torch.empty(0, device="meta")  # The recorder asks for a time only when an operator runs.

    def run(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, Compute | None]:
        self._thread_seconds += self._repeats * OPERATOR_SECONDS
        if _has_kernel(operator):
            result, seconds = self._run_kernel(operator, args, kwargs)
        else:
            result, seconds = operator(*args, **kwargs), 0.0
        note_recipe(operator, args, kwargs, result)
        seconds, self._unspent_seconds = self._repeats * seconds + self._unspent_seconds, 0.0
        if not seconds:
            return result, None
        launching, self._thread_seconds = self._thread_seconds + self._repeats * LAUNCH_SECONDS, 0.0
        self.total = Compute(self.total.seconds + seconds, self.total.launch_seconds + launching)
        return result, Compute(seconds, launching)

    def stash_copy(self, storage: UntypedStorage) -> Fetch:
        return functools.partial(UntypedStorage, storage.nbytes(), device="meta")

    def _run_kernel(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, float]:
        """Returns the result and the time.

        Both are cached, since meta kernels are slow and layers are alike.
        """
        call = operator, _signature(args), _signature(tuple(kwargs.items()))
        kernel = self._kernels.get(call)
        if kernel and kernel.layout:
            size, stride, dtype = kernel.layout
            return torch.empty_strided(size, stride, dtype=dtype, device="meta"), kernel.seconds
        try:
            result = operator(*args, **kwargs)
        except RuntimeError:
            if not are_known(args, kwargs):
                raise
            return run_on_values(operator, args, kwargs), 0.0
        if kernel is None:
            touched = sum(map(_distinct_bytes, tensors_in(*args, *kwargs.values(), result)))
            flops = count_flops(operator, args, kwargs, result)
            seconds = self._gpu.seconds_for(flops, attention_flops(operator, args), touched)
            is_new = isinstance(result, Tensor) and result.is_meta and makes_only_new_tensors(operator)
            layout = (result.size(), result.stride(), result.dtype) if is_new else None
            kernel = self._kernels[call] = _Kernel(seconds, layout)
        return result, kernel.seconds


@functools.cache
def _has_kernel(operator: Operator) -> bool:
    return not (is_view(operator) or "empty" in name_of(operator))


def _signature(value: object) -> Hashable:
    if isinstance(value, Tensor):
        # The values of a real tensor can decide a shape, so such a call equals no other.
        return (value.size(), value.stride(), value.dtype) if value.is_meta else object()
    if isinstance(value, (list, tuple)):
        return tuple(map(_signature, value))
    return type(value), value


def _distinct_bytes(tensor: Tensor) -> int:
    """Returns the bytes that a kernel reads of a tensor, which are fewer than its size if it is expanded."""
    lengths = (length for length, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return math.prod(lengths) * tensor.element_size()
