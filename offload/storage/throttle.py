"""`max_write_rate` for the writes of Python workers."""

import os
import threading
import time

# A worker that wakes late may make up this much; a longer pause earns no burst.
_CATCH_UP_SECONDS = 0.02

_lock = threading.Lock()
_last_admitted = 0.0


def admit(nbytes: int, rate: float, queued: float) -> float:
    """Books the write and returns 0, or else returns how many seconds to wait before asking again."""
    global _last_admitted
    with _lock:
        now = time.monotonic()
        due = max(_last_admitted, queued) + nbytes / rate
        if due > now:
            return due - now
        _last_admitted = max(due, now - _CATCH_UP_SECONDS)
        return 0


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
