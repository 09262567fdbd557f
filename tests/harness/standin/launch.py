"""Runs Python functions on the stand-in's streams.

One that raises is a device-side assert, as when a real kernel meets an index out of range. From then on its
device runs no kernel, and every launch, copy, wait and query on it fails. Only `standin.reset()` revives it.
"""

import gc
import itertools
import sys
import threading
from collections.abc import Callable

import torch

from tests.harness.standin.library import Kernel, controls

_queued: dict[int, tuple[str, Callable[[], None], int]] = {}
_tickets = itertools.count()
_errors: list[tuple[str, Exception]] = []
_running = threading.Lock()


class KernelError(RuntimeError):
    """A simulated kernel raised, some time after it was launched."""


def launch(name: str, kernel: Callable[[], None], device: torch.device) -> None:
    """Queue `kernel` on the device's current stream."""
    if controls().standin_has_asserted(device.index):
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")
    ticket = next(_tickets)
    _queued[ticket] = (name, kernel, device.index)
    controls().standin_launch(device.index, torch.cuda.current_stream(device).cuda_stream, _run, ticket)


def raise_kernel_errors() -> None:
    if _errors:
        name, first = _errors[0]
        _errors.clear()
        raise KernelError(f"{name} failed on its stream: {first}") from first


@Kernel
def _run(ticket: int) -> None:
    with _running:
        # A garbage collection here could run a finalizer that waits for this very stream.
        thresholds = gc.get_threshold()
        gc.set_threshold(0)
        name, kernel, device_index = _queued.pop(ticket)
        try:
            if not controls().standin_has_asserted(device_index):
                with torch.inference_mode():  # Otherwise tensors that were made in it would be read-only.
                    kernel()
        except Exception as error:
            print(f"Device-side assert in {name}: {error}", file=sys.stderr)
            _errors.append((name, error))
            controls().standin_assert(device_index)
        finally:
            gc.set_threshold(*thresholds)
