"""`Stats`, the counters that `ssd.stats` and `handle.stats` return."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NoReturn

from offload.sizes import format_size


class Reason(StrEnum):
    """A reason why saved bytes stayed in memory. docs/reference.md explains each."""

    PARAMETER = "parameter"
    SMALL = "small"
    IN_USE = "in_use"
    KEEP = "keep"
    HOST = "host"
    NEEDED_SOON = "needed_soon"
    RECOMPUTED = "recomputed"
    UNSUPPORTED = "unsupported"
    PINNED = "pinned"
    FOREIGN = "foreign"
    DISK_FULL = "disk_full"
    WRITE_FAILED = "write_failed"


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A snapshot of one offloader's counters, from its creation on."""

    bytes_written: int
    """Bytes that reached the disk and left memory."""

    bytes_read: int
    """Bytes that came back from the disk."""

    bytes_kept: Mapping[str, int]
    """Saved bytes that stayed in memory, by reason."""

    peak_resident_bytes: int
    """The most saved bytes on one device that nothing but the engine held, transfers in flight included."""

    stall_seconds: float
    """Time for which computation stood still, waiting for the drive."""

    reads: int
    """Storages that came back from the disk."""

    prefetch_misses: int
    """Storages whose read had not been started when backward asked for them."""

    backend: str
    """The name of the I/O backend that moves the bytes."""

    weight_bytes_written: int = 0
    """Streamed weights that were written to the disk. `bytes_written` counts only activations."""

    weight_bytes_read: int = 0
    """Streamed weights that were read from the disk."""

    def __str__(self) -> str:
        by_size = sorted(self.bytes_kept.items(), key=lambda item: -item[1])
        reasons = ", ".join(f"{reason} {format_size(nbytes)}" for reason, nbytes in by_size)
        reads = f"{self.reads} reads, {self.prefetch_misses} not prefetched"
        rows = {
            "backend": self.backend,
            "written": format_size(self.bytes_written),
            "read": f"{format_size(self.bytes_read)} in {reads}",
            "kept": format_size(sum(self.bytes_kept.values())) + (f" ({reasons})" if reasons else ""),
            "peak resident": format_size(self.peak_resident_bytes),
            "stalled": f"{self.stall_seconds:.3f} s",
        }
        if self.weight_bytes_written:
            written, read = format_size(self.weight_bytes_written), format_size(self.weight_bytes_read)
            rows["weights"] = f"{written} written, {read} read"
        return "\n".join(f"{label:<15}{value}" for label, value in rows.items())


class FrozenCounts(dict[str, int]):
    """A read-only dictionary. Unlike a mapping proxy, it can be pickled, copied and dumped as JSON."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("stats are a frozen snapshot")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[str, int]]]:
        return type(self), (dict(self),)
