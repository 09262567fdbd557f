"""A timeline of writes, reads and stalls, in the JSON that Perfetto and chrome://tracing open."""

import json
import os
import threading
import weakref
from collections import deque
from typing import Literal

from offload.errors import ConfigError

Kind = Literal["write", "read", "stall"]

_KINDS: tuple[Kind, ...] = ("write", "read", "stall")
_MAX_EVENTS = 20_000
# Slices on one track must not overlap, so each kind has several.
_MAX_TRACKS = 100
_SCHEMA_VERSION = 1


class Timeline:
    """Keeps the newest events. Times are seconds on the clock of `time.monotonic`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._events: deque[str] = deque(maxlen=_MAX_EVENTS)
        self._busy_until: dict[Kind, list[float]] = {kind: [0.0] for kind in _KINDS}
        self._pid = os.getpid()
        self._changed = True
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self.save()
        except OSError as error:
            raise ConfigError(f"trace={path!r}: can't write there: {error.strerror}") from error

    @staticmethod
    def at(path: str) -> "Timeline":
        """Offloaders that name the same file add to one timeline."""
        key = os.getpid(), path
        return _traces.get(key) or _traces.setdefault(key, Timeline(path))

    def add(self, kind: Kind, began: float, ended: float, nbytes: int | None = None) -> None:
        tracks = self._busy_until[kind]
        track = next((index for index, until in enumerate(tracks) if until <= began), len(tracks))
        track = min(track, _MAX_TRACKS - 1)
        tracks[track : track + 1] = [ended]
        times = {"ts": round(began * 1e6, 3), "dur": round((ended - began) * 1e6, 3)}
        event: dict[str, object] = {"ph": "X", "name": kind, **times}
        self._events.append(self._encode(event, kind, track, {} if nbytes is None else {"bytes": nbytes}))
        self._changed = True

    def save(self) -> None:
        """Replaces the file in one step, so that it is always whole."""
        if not self._changed or os.getpid() != self._pid:
            return
        self._changed = False
        names = [
            self._encode({"ph": "M", "name": "thread_name"}, kind, track, {"name": f"{kind}s {track + 1}"})
            for kind, tracks in self._busy_until.items()
            for track in range(len(tracks))
        ]
        events = ",\n".join([*names, *self._events.copy()])
        draft = f"{self.path}.{threading.get_native_id()}.tmp"
        try:
            with open(draft, "w", encoding="utf-8") as file:
                file.write(f'{{"schema": {_SCHEMA_VERSION}, "traceEvents": [\n{events}\n]}}\n')
            os.replace(draft, self.path)
        finally:
            if os.path.exists(draft):
                os.unlink(draft)

    def _encode(self, event: dict[str, object], kind: Kind, track: int, details: dict[str, object]) -> str:
        thread = 1 + _KINDS.index(kind) * _MAX_TRACKS + track
        return json.dumps({**event, "pid": self._pid, "tid": thread, "args": details})


_traces: weakref.WeakValueDictionary[tuple[int, str], Timeline] = weakref.WeakValueDictionary()
