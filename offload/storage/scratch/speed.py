"""How fast a drive takes the writes of Python workers. The extension's queue measures its own."""

import contextlib
import threading
import time
from collections.abc import Iterator

# Older measurements count half each time this much writing has been seen.
_MEMORY_SECONDS = 2.0


class SpeedMeter:
    """Counts only the time in which at least one write is running."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._counted_until = 0.0
        self._totals = (0.0, 0.0)

    def bytes_per_second(self) -> float:
        """0 before the first write."""
        nbytes, seconds = self._totals
        return nbytes / seconds if seconds else 0.0

    @contextlib.contextmanager
    def writing(self, nbytes: int) -> Iterator[None]:
        with self._lock:
            if self._running == 0:
                self._counted_until = time.monotonic()
            self._running += 1
        try:
            yield
        finally:
            with self._lock:
                now = time.monotonic()
                seconds = self._totals[1] + now - self._counted_until
                weight = 0.5 if seconds > _MEMORY_SECONDS else 1.0
                self._totals = ((self._totals[0] + nbytes) * weight, seconds * weight)
                self._running -= 1
                self._counted_until = now
