"""The package's errors and warnings."""

import warnings
from collections import deque
from collections.abc import Hashable


class OffloadError(RuntimeError):
    """Root of every error that offload raises."""


class OffloadWarning(UserWarning):
    """Root of every warning that offload gives. Results stay exact; memory or speed may suffer."""


class ConfigError(OffloadError, ValueError):
    """An option or directory that can't be used."""


class UnknownOptionError(ConfigError, TypeError):
    """Also a TypeError, as for any unexpected keyword argument."""


class PendingWarnings:
    """Warnings to be given once each.

    They are queued first, because a warning can raise or run user code, and neither belongs under a lock.
    """

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._queued: deque[str] = deque()

    def add(self, topic: Hashable, message: str) -> None:
        if topic not in self._seen:
            self._seen.add(topic)
            self._queued.append(message)

    def emit(self) -> None:
        while self._queued:
            try:
                message = self._queued.popleft()
            except IndexError:  # Another thread was quicker.
                return
            warnings.warn(message, OffloadWarning, stacklevel=2)
