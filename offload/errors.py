"""The package's errors, and the queue that gives each warning once."""

import os
import sys
import sysconfig
import warnings
from collections import deque
from collections.abc import Hashable
from types import FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(__file__) + os.sep
_LIBRARIES = (_PACKAGE, "<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))


class OffloadError(RuntimeError):
    """The base class of every error that offload raises."""


class OffloadWarning(UserWarning):
    """The class of every warning that offload gives. Results stay exact, but memory or speed may suffer."""


class ConfigError(OffloadError, ValueError):
    """An option, model or directory that can't be used. The message names it and says what is expected."""


class UnknownOptionError(ConfigError, TypeError):
    """A misspelt option. It is also a TypeError, as for any unexpected keyword argument."""


class _Line(NamedTuple):
    file: str
    number: int
    module: str


def _innermost_line_outside(folders: tuple[str, ...]) -> _Line | None:
    """Returns the innermost line on this thread's stack whose file is in none of these folders."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(folders):
        frame = frame.f_back
    if frame is None:
        return None
    return _Line(frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", ""))


class PendingWarnings:
    """Queues warnings, and gives one for each topic, attributed to the line of user code that is running.

    Giving a warning can raise or run user code, which must not happen under a lock. So code that holds a lock
    only calls `add`, and `emit` is called later.
    """

    def __init__(self) -> None:
        self.queued: deque[tuple[Hashable, str]] = deque()
        self._seen: set[Hashable] = set()
        # A GPU's backward thread has no user code on its stack, so its warnings are attributed to this line.
        self._created_at = _innermost_line_outside(_LIBRARIES) or _innermost_line_outside((_PACKAGE,))

    def add(self, topic: Hashable, message: str) -> None:
        if topic not in self._seen:
            self._seen.add(topic)
            self.queued.append((topic, message))

    def take_over(self, shared: "PendingWarnings") -> None:
        """Moves another queue's warnings here. That queue forgets them, so the next run to share it is told
        too.
        """
        while warning := shared._next():
            shared._seen.discard(warning[0])
            self.add(*warning)

    def emit(self) -> None:
        while warning := self._next():
            line = _innermost_line_outside(_LIBRARIES) or self._created_at or _Line(_PACKAGE, 0, "offload")
            # With no registry, Python doesn't hide the same warning about a second model.
            warnings.warn_explicit(warning[1], OffloadWarning, *line)

    def _next(self) -> tuple[Hashable, str] | None:
        try:
            return self.queued.popleft() if self.queued else None
        except IndexError:  # Another thread was quicker.
            return None
