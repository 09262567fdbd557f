"""Runs Python functions on the stand-in's streams."""

import gc
import itertools
import threading
from collections.abc import Callable

import torch

from tests.harness.standin.library import Kernel, controls

_queued: dict[int, tuple[str, Callable[[], None]]] = {}
_tickets = itertools.count()
_errors: list[tuple[str, Exception]] = []
_running = threading.Lock()


class KernelError(RuntimeError):
    """A simulated kernel raised, some time after it was launched."""


def launch(name: str, kernel: Callable[[], None], device: torch.device) -> None:
    """Queue `kernel` on the device's current stream."""
    ticket = next(_tickets)
    _queued[ticket] = (name, kernel)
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
        name, kernel = _queued.pop(ticket)
        try:
            kernel()
        except Exception as error:
            _errors.append((name, error))
        finally:
            gc.set_threshold(*thresholds)
