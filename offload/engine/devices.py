"""How the engine keeps in step with computation on each kind of device."""

import resource
import sys
import time

import torch

from offload._native import allocated_bytes, keep_heap_below, trim_heap
from offload._torch.runtime import current_stream_handle, profiler_range
from offload.errors import ConfigError
from offload.storage import Transfer
from offload.storage.free_memory import (
    Memory,
    Usage,
    cuda_bytes_ever_allocated,
    cuda_fragmented_bytes,
    cuda_memory,
    cuda_usage,
    has_allocator_statistics,
    host_memory,
    host_usage,
)
from offload.storage.native import as_bytes

# Waits return to Python this often, so that Ctrl-C is seen.
_WAIT_SLICE_SECONDS = 0.05
_DRAIN_POLL_SECONDS = 0.001

# Enough for a request from each of a drive's workers.
_WORKERS_PER_DRIVE, _REQUEST_BYTES = 8, 4 << 20
_WINDOW_PER_FURTHER_DRIVE = _WORKERS_PER_DRIVE * _REQUEST_BYTES

# Torch's allocator takes a segment of this size for a tensor of 1 to 10 MiB.
_SEGMENT_BYTES = 20 << 20
# Asking the driver what is free is too slow for every hook.
_CAPACITY_LASTS_SECONDS = 0.1


def wait_for(transfer: Transfer) -> None:
    while not transfer.wait(_WAIT_SLICE_SECONDS):
        pass


class Device:
    """The CPU, where an operation has finished when its call returns. All work is on stream 0."""

    window = 32 << 20
    """Bytes of transfers that may be in flight in each direction."""
    allows_bursts = False
    """Whether a burst may exceed the window. A CPU computes so slowly that its waits hardly count."""

    def __init__(self, drives: int = 1) -> None:
        self.window += (drives - 1) * _WINDOW_PER_FURTHER_DRIVE

    @property
    def blocks_ahead(self) -> int:
        """The most blocks to prefetch. On a CPU, one for each of the drives' workers hides the reads.

        A window full of small blocks, such as a layer's tiles, would only take memory.
        """
        return sys.maxsize if self.allows_bursts else max(_WORKERS_PER_DRIVE, self.window // _REQUEST_BYTES)

    def current_stream(self) -> int:
        return 0

    def memory(self) -> Memory:
        return host_memory()

    def usage(self) -> Usage:
        return host_usage()

    def growth_count(self) -> int | None:
        """While it stays the same, `usage` hasn't risen. Far quicker to read. `None` if there is none."""
        counts = resource.getrusage(resource.RUSAGE_SELF)
        return counts.ru_minflt + counts.ru_majflt or None  # Some sandboxes count no page faults.

    def bytes_ever_allocated(self) -> int:
        """Freed or not. 0 where nobody counts them."""
        return 0

    def require_exact_usage(self) -> None:
        """Raises ConfigError unless `usage` falls when a tensor is freed, as a memory target needs."""

    def usage_limit(self) -> int:
        """How far `usage` can rise, as things stand, before an allocation fails."""
        return sys.maxsize  # Linux overcommits, so on the host none does.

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

    def reclaim_in_background(self, ceiling: int, seconds: float) -> bool:
        """Does so for a while, whenever `usage` passes `ceiling`. Returns whether it lately has."""
        return self.hoards_freed_memory() and keep_heap_below(ceiling, seconds)

    def can_share_between_streams(self) -> bool:
        """Whether `share_with_current_stream` has any effect."""
        return True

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
    allows_bursts = True

    def __init__(self, device: torch.device, drives: int = 1) -> None:
        super().__init__(drives)
        self._device = device
        self._capacity, self._capacity_expires = 0, 0.0

    def current_stream(self) -> int:
        return current_stream_handle(self._device.index)

    def memory(self) -> Memory:
        return cuda_memory(self._device)

    def usage(self) -> Usage:
        return cuda_usage(self._device)

    def growth_count(self) -> int | None:
        return None

    def bytes_ever_allocated(self) -> int:
        return cuda_bytes_ever_allocated(self._device)

    def require_exact_usage(self) -> None:
        if not has_allocator_statistics():
            raise ConfigError(
                "`memory` and recompute='auto' need torch's memory statistics, which a pluggable CUDA "
                "allocator such as RMM's lacks. Use `keep` and a fixed `recompute`, or torch's own allocator."
            )

    def usage_limit(self) -> int:
        # A run dies when reserved memory meets what the context, libraries and other programs have left.
        if self.clock() >= self._capacity_expires:
            self._capacity = self.usage().now + self.memory().free
            self._capacity_expires = self.clock() + _CAPACITY_LASTS_SECONDS
        return self._capacity - cuda_fragmented_bytes(self._device) - _SEGMENT_BYTES

    def can_share_between_streams(self) -> bool:
        return has_allocator_statistics()  # A pluggable allocator ignores `record_stream`.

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
