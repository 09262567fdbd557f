"""A stand-in for the CUDA driver and runtime, which lets real `torch.cuda` run with no GPU.

It has two devices. Torch's allocator, streams, events and autograd threads are the real ones. Each stream
is a thread, and each kernel is the operator's CPU version, run later on that thread, so a missing wait
gives wrong numbers just as it would on a GPU. The functions here steer it from a test.
"""

import contextlib
from collections.abc import Iterator

import torch

from tests.harness.standin.kernels import simulate_kernels
from tests.harness.standin.launch import raise_kernel_errors
from tests.harness.standin.library import DEVICE_COUNT, controls, environment, is_loaded, why_unavailable

__all__ = [
    "capturing",
    "device_synchronizations",
    "driver_copies",
    "environment",
    "fail_host_registration",
    "hold",
    "hold_side_streams",
    "is_loaded",
    "limit_device_memory",
    "occupy",
    "pose_as_old_driver",
    "registered_bytes",
    "reset",
    "simulate_kernels",
    "slow_down",
    "slow_down_side_streams",
    "why_unavailable",
]


def occupy(stream: torch.cuda.Stream, seconds: float) -> None:
    """Queue that much busy time on `stream`."""
    controls().standin_occupy(stream.device_index, stream.cuda_stream, seconds)


def slow_down(stream: torch.cuda.Stream, seconds: float) -> None:
    """Make each kernel and copy that is queued on `stream` from now on start that much later."""
    controls().standin_slow_down(_brake_of(stream), seconds)


def slow_down_side_streams(seconds: float) -> None:
    """`slow_down` for every stream but the default ones, including streams that are made later."""
    for brake in _side_brakes():
        controls().standin_slow_down(brake, seconds)


def hold(stream: torch.cuda.Stream) -> contextlib.AbstractContextManager[None]:
    """Nothing that is queued on `stream` inside the block runs before the block ends."""
    return _holding([_brake_of(stream)])


def hold_side_streams() -> contextlib.AbstractContextManager[None]:
    """`hold` for every stream but the default ones, including streams that are made later."""
    return _holding(_side_brakes())


def fail_host_registration(fails: bool = True) -> None:
    """Make `cuMemHostRegister` report that it is out of memory."""
    controls().standin_fail_registration(fails)


def pose_as_old_driver() -> None:
    """Refuse `cuCtxRecordEvent`, which came with CUDA 12.5."""
    controls().standin_record_contexts(False)


def limit_device_memory(nbytes: int) -> None:
    """Give each device this much memory in all. Torch takes it in segments of 2 MiB, 20 MiB or more."""
    controls().standin_limit_memory(nbytes)


def registered_bytes() -> int:
    """Host memory that `cuMemHostRegister` has pinned and that is still pinned."""
    return controls().standin_registered_bytes()


def device_synchronizations() -> int:
    """Calls to `cudaDeviceSynchronize` and `cuCtxSynchronize` since the last reset."""
    return sum(controls().standin_synchronizations(device) for device in range(DEVICE_COUNT))


def driver_copies() -> int:
    """Copies between host and device that were made through the driver API, as the extension's are."""
    return sum(controls().standin_copies(device) for device in range(DEVICE_COUNT))


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Make waits for events fail as they do during a graph capture, except on threads that have opted out."""
    controls().standin_capture(True)
    try:
        yield
    finally:
        controls().standin_capture(False)


def reset() -> None:
    """Undo every control, let the streams finish, revive the devices, and raise what their kernels raised."""
    controls().standin_reset()
    raise_kernel_errors()


def _brake_of(stream: torch.cuda.Stream) -> int:
    return controls().standin_stream_brake(stream.device_index, stream.cuda_stream)


def _side_brakes() -> list[int]:
    return [controls().standin_side_brake(device) for device in range(DEVICE_COUNT)]


@contextlib.contextmanager
def _holding(brakes: list[int]) -> Iterator[None]:
    for brake in brakes:
        controls().standin_hold(brake)
    try:
        yield
    finally:
        for brake in brakes:
            controls().standin_release(brake)
