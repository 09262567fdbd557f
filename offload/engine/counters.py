"""The running totals behind `Stats`, and what feeds them."""

import time
from collections import defaultdict

from offload.engine.timeline import Timeline
from offload.stats import FrozenCounts, Reason, Stats
from offload.storage.protocol import Transfer


class Counters:
    """One offloader's totals."""

    def __init__(self) -> None:
        self.bytes_written = 0
        self.bytes_read = 0
        self.bytes_kept: defaultdict[Reason, int] = defaultdict(int)
        self.peak_resident_bytes = 0
        self.stall_seconds = 0.0
        self.reads = 0
        self.prefetch_misses = 0
        self.weight_bytes_written = self.weight_bytes_read = 0
        self.weight_stall_seconds = 0.0
        self.trace: Timeline | None = None

    def stalled(self, seconds: float) -> None:
        """A stall has just ended."""
        self.stall_seconds += seconds
        if self.trace and seconds:
            now = time.monotonic()
            self.trace.add("stall", now - seconds, now)

    def snapshot(self, backend: str) -> Stats:
        kept = {reason.value: nbytes for reason, nbytes in self.bytes_kept.copy().items() if nbytes}
        return Stats(
            bytes_written=self.bytes_written,
            bytes_read=self.bytes_read,
            bytes_kept=FrozenCounts(kept),
            peak_resident_bytes=self.peak_resident_bytes,
            stall_seconds=self.stall_seconds,
            reads=self.reads,
            prefetch_misses=self.prefetch_misses,
            backend=backend,
            weight_bytes_written=self.weight_bytes_written,
            weight_bytes_read=self.weight_bytes_read,
        )


class BlockStats:
    """One block's part in the counters of the offloader that first saved it.

    Until it is first written, the block counts as kept, under one reason at a time.
    """

    __slots__ = ("_counters", "in_ram", "kept_as", "nbytes")

    def __init__(self, counters: Counters, nbytes: int) -> None:
        self.in_ram = False  # Its transfers end in the RAM tier, not on disk.
        self._counters = counters
        self.nbytes = nbytes
        self.kept_as: Reason | None = Reason.IN_USE
        counters.bytes_kept[Reason.IN_USE] += nbytes

    def kept(self, reason: Reason | None) -> None:
        if self.kept_as is None:
            return
        self._counters.bytes_kept[self.kept_as] -= self.nbytes
        self.kept_as = reason
        if reason is not None:
            self._counters.bytes_kept[reason] += self.nbytes

    def written(self, transfer: Transfer) -> None:
        if self.in_ram:
            self.kept(Reason.HOST)
            return
        self.kept(None)
        nbytes = self.nbytes - transfer.skipped_bytes()
        self._counters.bytes_written += nbytes
        if nbytes and (trace := self._counters.trace):
            trace.add("write", *transfer.span(), nbytes)

    def read(self, transfer: Transfer) -> None:
        if self.in_ram:
            return
        self._counters.bytes_read += self.nbytes
        self._counters.reads += 1
        if trace := self._counters.trace:
            trace.add("read", *transfer.span(), self.nbytes)

    def missed(self) -> None:
        if not self.in_ram:
            self._counters.prefetch_misses += 1
