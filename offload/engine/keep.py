"""`keep="auto"`: a budget that follows the device's free memory."""

import time
from collections.abc import Callable

from offload.storage.free_memory import Memory

# Left free for what can't be foreseen or offloaded: the loss head, gradients, temporaries.
_MARGIN_SHARE = 0.2

# Measuring is too slow for every hook. It is repeated before the margin can be used up, and between steps.
_MEASUREMENTS_PER_MARGIN = 16
_MAX_AGE_SECONDS = 0.1


class AutoKeep:
    def __init__(self, measure: Callable[[], Memory]) -> None:
        self._measure = measure
        self._keep = 0
        self._bytes_until_stale = 0
        self._stale_at = 0.0

    def after(self, nbytes: int, resident_bytes: int) -> int:
        """The budget, after a block of `nbytes` was saved or used, with `resident_bytes` in the engine."""
        self._bytes_until_stale -= nbytes
        if self._bytes_until_stale <= 0 or time.monotonic() >= self._stale_at:
            memory = self._measure()
            margin = int(memory.total * _MARGIN_SHARE)
            self._keep = max(0, resident_bytes + memory.free - margin)
            self._bytes_until_stale = margin // _MEASUREMENTS_PER_MARGIN
            self._stale_at = time.monotonic() + _MAX_AGE_SECONDS
        return self._keep
