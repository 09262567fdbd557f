"""How the engine keeps in step with computation on each kind of device."""

import time

import torch

from offload._native import allocated_bytes, trim_heap
from offload._torch import current_stream_handle, profiler_range
from offload.storage import Transfer
from offload.storage.free_memory import Memory, Usage, cuda_memory, cuda_usage, host_memory, host_usage
from offload.storage.native import as_bytes

# Waits return to Python this often, so that Ctrl-C is seen.
_WAIT_SLICE_SECONDS = 0.05
_DRAIN_POLL_SECONDS = 0.001

# Enough for a request from each of a drive's workers.
_WINDOW_PER_FURTHER_DRIVE = 32 << 20


def wait_for(transfer: Transfer) -> None:
    while not transfer.wait(_WAIT_SLICE_SECONDS):
        pass


class Device:
    """The CPU, where an operation has finished when its call returns. All work is on stream 0."""

    window = 32 << 20
    """Bytes of transfers that may be in flight in each direction."""

    def __init__(self, drives: int = 1) -> None:
        self.window += (drives - 1) * _WINDOW_PER_FURTHER_DRIVE

    def current_stream(self) -> int:
        return 0

    def memory(self) -> Memory:
        return host_memory()

    def usage(self) -> Usage:
        return host_usage()

    def hoards_freed_memory(self) -> bool:
        """Whether `usage` counts freed memory until `reclaim_freed_memory` is called."""
        return True

    def allocated_bytes(self) -> int:
        """What is in use, apart from a constant, even while freed memory is hoarded."""
        return allocated_bytes() if self.hoards_freed_memory() else self.usage().now

    def clock(self) -> float:
        return time.monotonic()

    def reclaim_freed_memory(self) -> None:
        """Makes what has been freed available to whatever needs memory next."""
        trim_heap()

    def share_with_current_stream(self, storage: torch.UntypedStorage) -> None:
        """Stops the allocator from reusing `storage` while the current stream still reads it."""

    def stall_on(self, transfer: Transfer) -> float:
        """Waits for the transfer, and returns for how many seconds computation stood still."""
        began = time.monotonic()
        with profiler_range("offload::stall"):
            wait_for(transfer)
        return time.monotonic() - began


class CudaDevice(Device):
    window = 128 << 20  # A layer saves several large tensors at once.

    def __init__(self, device: torch.device, drives: int = 1) -> None:
        super().__init__(drives)
        self._device = device

    def current_stream(self) -> int:
        return current_stream_handle(self._device.index)

    def memory(self) -> Memory:
        return cuda_memory(self._device)

    def usage(self) -> Usage:
        return cuda_usage(self._device)

    def hoards_freed_memory(self) -> bool:
        return False

    def reclaim_freed_memory(self) -> None:
        """The caching allocator reuses it as it is."""

    def share_with_current_stream(self, storage: torch.UntypedStorage) -> None:
        as_bytes(storage).record_stream(torch.cuda.current_stream(self._device))

    def stall_on(self, transfer: Transfer) -> float:
        # The host runs ahead, so it waits even when the drive is hidden. Only an idle GPU is a stall.
        compute = torch.cuda.current_stream(self._device)
        while not compute.query():
            if transfer.wait(_DRAIN_POLL_SECONDS):
                return 0.0
        return super().stall_on(transfer)


def open_device(device: torch.device, drives: int = 1) -> Device:
    return CudaDevice(device, drives) if device.type == "cuda" else Device(drives)
