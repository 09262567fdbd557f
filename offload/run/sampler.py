"""Samples a device's memory usage for the target and the report.

The device's peak counter belongs to the user, so it is never reset. It therefore shows a peak between two
samples only if that is the process's highest so far. Where another peak matters, as in a loss outside the
model, a GPU's is bounded by the bytes allocated meanwhile, and a CPU's is polled from a thread.
"""

import threading
from collections.abc import Callable

from offload.engine.devices import Device
from offload.storage.free_memory import Usage

_POLL_SECONDS = 0.0005


class MemorySampler:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._known_peak = device.usage().peak
        self._unsampled_bytes = 0
        self._growth_count: int | None = None
        self._poller: _Poller | None = None
        self._usage_less_allocations: int | None = None
        self.peak_bound = 0
        """An upper bound on the peak before the last sample, or 0 if none was needed."""

    def is_due(self, nbytes: int, bytes_per_sample: int) -> bool:
        """Counts a tensor, and returns whether to sample.

        That takes tens of microseconds, so small ones share.
        """
        self._unsampled_bytes += nbytes
        return self._unsampled_bytes >= bytes_per_sample

    def may_have_grown(self) -> bool:
        """Returns whether usage may have grown since the last call.

        The sample that was due counts as taken.
        """
        before, self._growth_count = self._growth_count, self._device.growth_count()
        self._unsampled_bytes = 0
        return before is None or before != self._growth_count

    def sample(self) -> Usage:
        """Returns the usage now, and the peak since the last sample as far as that is known."""
        poller, self._poller, self._unsampled_bytes = self._poller, None, 0
        watched_peak = poller.stop() if poller else 0
        now, peak = self._device.usage()
        is_record, self._known_peak = peak > self._known_peak, peak
        offset, self._usage_less_allocations = self._usage_less_allocations, None
        is_unknown = offset is not None and not is_record
        self.peak_bound = min(peak, (offset or 0) + self._device.bytes_ever_allocated()) if is_unknown else 0
        return Usage(now, peak if is_record else max(now, watched_peak))

    def watch_until_next_sample(self, is_wanted: Callable[[], object]) -> None:
        """Watches for a peak in a stretch in which none of our hooks runs."""
        # A GPU's tensors come and go faster than a thread can poll, but its allocator counts them.
        if allocated := self._device.bytes_ever_allocated():
            self._usage_less_allocations = self._device.usage().now - allocated
        elif self._poller is None:
            self._poller = _Poller(self._device, is_wanted)


class _Poller:
    """A thread that records the highest usage, until it is stopped or no longer wanted."""

    def __init__(self, device: Device, is_wanted: Callable[[], object]) -> None:
        self._peak = 0
        self._stopped = threading.Event()
        threading.Thread(
            target=self._poll, args=(device, is_wanted), name="offload-sampler", daemon=True
        ).start()

    def stop(self) -> int:
        self._stopped.set()
        return self._peak

    def _poll(self, device: Device, is_wanted: Callable[[], object]) -> None:
        while not self._stopped.wait(_POLL_SECONDS) and is_wanted():
            self._peak = max(self._peak, device.usage().now)
