"""CUDA streams of our own.

`torch.cuda.Stream()` deals out 32 pooled streams in turn, so ours would sooner or later be a user's too, and
each would wait for the other's work.
"""

import os
import weakref
from collections import defaultdict, deque

import torch

from offload import _native
from offload.errors import OffloadError

# By device index. Streams are reused and never destroyed, since torch's allocator may remember them.
_unused_handles: defaultdict[int, deque[int]] = defaultdict(deque)
os.register_at_fork(after_in_child=_unused_handles.clear)


class SideStream:
    """A stream that nobody else uses while this object lives."""

    def __init__(self, device: torch.device) -> None:
        if torch.version.hip:
            raise OffloadError(f"can't offload from {device}: ROCm is not supported")
        unused = _unused_handles[device.index]
        try:
            self.handle = unused.pop()
        except IndexError:
            self.handle = _native.create_stream(device.index)
        weakref.finalize(self, unused.append, self.handle)
        self._stream = torch.cuda.ExternalStream(self.handle, device)

    def make_current(self) -> None:
        """Makes it the calling thread's stream, and its device's context the thread's context."""
        torch.cuda.set_device(self._stream.device)
        torch.cuda.set_stream(self._stream)
        self._stream.query()  # The runtime binds a context only at a call that needs one.

    def synchronize(self) -> None:
        """Sleeps until the stream is idle. `Stream.synchronize` would spin."""
        self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        self.make_current()
        destination.copy_(source, non_blocking=True)
        self.synchronize()
