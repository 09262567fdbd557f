"""Traces and times a user's real step on this machine, for `profile.py`."""

import contextlib
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage

from offload._torch.autograd import innermost_hooks
from offload._torch.dispatch import not_intercepted
from offload._torch.operators import Operator
from offload.api.offloader import Offloader
from offload.api.step_results import StepFunction
from offload.engine.machine import synchronize
from offload.errors import OffloadWarning
from offload.model.reachable import Reachable
from offload.planning.recorder import Fetch, record, tensors_in
from offload.planning.trace import Compute, Trace
from offload.storage.native import as_bytes

_TIMINGS = 3

# These warnings would be about trials that the user never asked for. The plan gives better advice.
_ADVICE = "A step spent most|Nothing was offloaded|Of .* of saved|About .* of activations"


class Timing(NamedTuple):
    """The seconds of each pass, without the waits for the drive."""

    forward: float
    backward: float
    bytes_moved: float

    @property
    def seconds(self) -> float:
        return self.forward + self.backward


class LiveStep:
    """Runs a user's step. Each trial starts with no gradients, and leaves the user's state as it was."""

    def __init__(self, step: StepFunction, ssd: Offloader, min_bytes: int) -> None:
        self._step = step
        self._ssd = ssd
        self._min_bytes = min_bytes
        self._reachable = Reachable(step)
        self.models = self._reachable.models

    def trace(self, layers: Sequence[torch.nn.Module] = ()) -> Trace:
        with self._restoring_state():
            return record(self._step, _RealExecutor(self._ssd), self._min_bytes, layers)

    def time(self, device: torch.device, offloaded: bool) -> Timing:
        """Returns the fastest of a few timings, since a cold allocator and other processes only add time."""
        timings = [self.time_once(device, offloaded) for _ in range(_TIMINGS)]
        return min(timings, key=lambda timing: timing.seconds)

    def time_once(self, device: torch.device, offloaded: bool) -> Timing:
        def clock() -> float:
            synchronize(device)
            return time.perf_counter() - self._ssd.stats.stall_seconds

        with self._restoring_state():
            moved, began = self._bytes_moved(), clock()
            with self._ssd if offloaded else contextlib.nullcontext():
                loss = self._step()
            turned = clock()
            loss.backward()
            return Timing(turned - began, clock() - turned, self._bytes_moved() - moved)

    def _bytes_moved(self) -> int:
        stats = self._ssd.stats
        return stats.bytes_written + stats.bytes_read

    @contextlib.contextmanager
    def _restoring_state(self) -> Iterator[None]:
        with self._reachable.undone(), torch.enable_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", _ADVICE, OffloadWarning)
            yield


class _RealExecutor:
    """Times each operator, and has the engine hold the recorder's copies, so that they go to disk."""

    def __init__(self, ssd: Offloader) -> None:
        with ssd:
            hooks = innermost_hooks()
        assert hooks is not None
        self._pack, self._unpack = hooks

    def run(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Compute]:
        began = time.perf_counter()
        result = operator(*args, **kwargs)
        for tensor in tensors_in(result):
            synchronize(tensor.device)
        return result, Compute(time.perf_counter() - began)

    def stash_copy(self, storage: UntypedStorage) -> Fetch:
        with not_intercepted():
            packed = self._pack(as_bytes(storage).clone())

        def fetch() -> UntypedStorage:
            with not_intercepted():
                copy: torch.Tensor = self._unpack(packed).clone()
            return copy.untyped_storage()

        return fetch
