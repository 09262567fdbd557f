"""Makes CUDA streams slow, in the same way on the stand-in and on a real GPU.

A missing wait shows only when the stream that should have been waited for is behind. So each CUDA test
runs twice: once with the default streams slow, and once with all the others slow.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.harness import standin

SLOW_COMPUTE = "slow-compute"
SLOW_SIDE = "slow-side"
SCHEDULES = (SLOW_COMPUTE, SLOW_SIDE)

# Several times what the host needs to launch a simulated kernel. Side streams get far fewer tasks.
_SECONDS_PER_COMPUTE_TASK = 0.001
_SECONDS_PER_SIDE_TASK = 0.005
_SECONDS_PER_GPU_OPERATOR = 0.001


def delay(stream: torch.cuda.Stream, seconds: float) -> None:
    """Queue that much busy time on `stream`, without making the host wait."""
    if standin.is_loaded():
        standin.occupy(stream, seconds)
    else:
        cycles = int(seconds * _cycles_per_second(stream.device))
        with torch.cuda.stream(stream):
            torch.cuda._sleep(cycles)


@contextlib.contextmanager
def scheduled(schedule: str | None) -> Iterator[None]:
    """Run the block under one of `SCHEDULES`, or at full speed, and leave the devices idle and clean."""
    try:
        with _slow_standin(schedule) if standin.is_loaded() else _slow_gpu(schedule):
            yield
    finally:
        _tidy_devices()


def _default_streams() -> list[torch.cuda.Stream]:
    return [torch.cuda.default_stream(index) for index in range(torch.cuda.device_count())]


def _tidy_devices() -> None:
    for stream in reversed(_default_streams()):  # Ends with the first device current.
        torch.cuda.set_stream(stream)
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    # A cached block might hold the very bytes that the next test fails to copy into it.
    torch.cuda.empty_cache()


@contextlib.contextmanager
def _slow_standin(schedule: str | None) -> Iterator[None]:
    standin.reset()
    if schedule == SLOW_COMPUTE:
        for stream in _default_streams():
            standin.slow_down(stream, _SECONDS_PER_COMPUTE_TASK)
    elif schedule == SLOW_SIDE:
        standin.slow_down_side_streams(_SECONDS_PER_SIDE_TASK)
    try:
        yield
    finally:
        standin.reset()


def _slow_gpu(schedule: str | None) -> contextlib.AbstractContextManager:
    side_streams = _track_side_streams()
    if schedule is None:
        return contextlib.nullcontext()
    return _DelayAtEachOperator(_default_streams if schedule == SLOW_COMPUTE else side_streams.copy)


class _DelayAtEachOperator(TorchDispatchMode):
    def __init__(self, streams: Callable[[], Iterable[torch.cuda.Stream]]) -> None:
        super().__init__()
        self._streams = streams

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and not torch.cuda.is_current_stream_capturing():
            for stream in self._streams():
                delay(stream, _SECONDS_PER_GPU_OPERATOR)
        return operator(*args, **(kwargs or {}))


@functools.cache
def _track_side_streams() -> set[torch.cuda.Stream]:
    """A set that every stream made by `torch.cuda.Stream(...)` joins from now on."""
    streams = set()
    create = torch.cuda.Stream.__new__

    def create_and_track(cls, *args, **kwargs):
        stream = create(cls, *args, **kwargs)
        if "stream_id" not in kwargs:  # With an id, it only wraps a stream that exists.
            streams.add(stream)
        return stream

    torch.cuda.Stream.__new__ = staticmethod(create_and_track)
    return streams


@functools.cache
def _cycles_per_second(device: torch.device) -> float:
    cycles = 20_000_000
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.device(device):
        torch.cuda._sleep(cycles)  # Loads the kernel and raises the clock.
        start.record()
        torch.cuda._sleep(cycles)
        end.record()
        end.synchronize()
    return cycles / (start.elapsed_time(end) / 1000)
