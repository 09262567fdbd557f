"""The `offload/` metrics that every trainer logs."""

from offload.api.offloader import Offloader
from offload.stats import Stats

TOTAL_WRITTEN = "offload/total_bytes_written"


class Meter:
    """Turns an offloader's running totals into figures for one optimizer step."""

    def __init__(self, offloader: Offloader) -> None:
        self._offloader = offloader
        self._previous = offloader.stats

    def read(self, steps: int, written_before: float) -> dict[str, float]:
        """Returns means over the `steps` since the last reading, and the total from `written_before` on."""
        previous, current = self._previous, self._offloader.stats
        self._previous = current
        metrics = {}
        if steps:
            before, after = _totals(previous), _totals(current)
            metrics = {name: (after.get(name, 0) - before.get(name, 0)) / steps for name in before | after}
        return metrics | {TOTAL_WRITTEN: written_before + current.bytes_written - previous.bytes_written}


def _totals(stats: Stats) -> dict[str, float]:
    return {
        "offload/bytes_written": stats.bytes_written,
        "offload/bytes_read": stats.bytes_read,
        "offload/stall_seconds": stats.stall_seconds,
        "offload/prefetch_misses": stats.prefetch_misses,
        "offload/bytes_kept": sum(stats.bytes_kept.values()),
        **{f"offload/bytes_kept_{reason}": nbytes for reason, nbytes in stats.bytes_kept.items()},
    }
