"""CUDA streams and events, as Python workers use them."""

from collections.abc import Sequence

import torch


def events_after(device: torch.device, streams: Sequence[int]) -> list[torch.cuda.Event]:
    """Events that pass once the work now queued on these streams has. None for the CPU."""
    if device.type == "cpu":
        return []
    return [_stream_from_handle(device, handle).record_event(_sleeping_event()) for handle in streams]


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class SideStream:
    """One worker's own stream, so that waiting for it never means waiting for another worker."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._drained = _sleeping_event()
        self.handle: int = self._stream.cuda_stream

    def enter(self) -> None:
        """Makes it the calling thread's stream, and its device's context the thread's context."""
        torch.cuda.set_device(self._stream.device)
        torch.cuda.set_stream(self._stream)
        self._stream.query()  # The runtime binds a context only at a call that needs one.

    def drain(self) -> None:
        self._drained.record(self._stream)
        self._drained.synchronize()

    def copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        self.enter()
        destination.copy_(source, non_blocking=True)
        self.drain()


def _sleeping_event() -> torch.cuda.Event:
    return torch.cuda.Event(blocking=True)


def _stream_from_handle(device: torch.device, handle: int) -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
