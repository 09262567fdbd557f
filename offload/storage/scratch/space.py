"""Finding room for a storage on one drive or several."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from offload.storage.scratch.drive import Drive, Lease
from offload.storage.scratch.file import whole_pages
from offload.storage.scratch.folder import FileLease

Space = list[Lease]
"""Room for one storage: its bytes run through the leases' extents in order."""

_Lease = TypeVar("_Lease")
_Take = Callable[[Drive, int, int | None], _Lease]

# Smaller pieces cost more in system calls than a second drive gains.
_STRIPE_BYTES = 256 << 10
# A drive with less room than this gets less in proportion.
_AMPLE_BYTES = 16 << 30
# Even the slowest drive gets a little, so that its speed stays known.
_LEAST_SHARE = 0.02
# How long a drive is passed over after a failed write, if there is another.
_REST_SECONDS = 5.0

# All settings share one file per directory, and one more for a library that has to register it.
_drives: weakref.WeakValueDictionary[str | tuple[str, object], Drive] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Scratch:
    """The drives of one set of settings. `cap` bounds the size of all the process's scratch files."""

    def __init__(self, directories: Sequence[str], cap: int | None = None) -> None:
        with _lock:
            self.drives = [_drives.get(name) or _drives.setdefault(name, Drive(name)) for name in directories]
        self._cap = cap
        self._owed = dict.fromkeys(self.drives, 0.0)

    def use_registered_file(self, directory: str, register: Callable[[int], object]) -> Drive:
        """From now on, room in `directory` comes from a file that `register` has seen under a name.

        It has to be another file, since one that has lost its name can't get one back. Leases on the old
        one stay valid.
        """
        drive = _drives.get((directory, register)) or Drive(directory, register)  # Slow, so not locked.
        with _lock:
            drive = _drives.setdefault((directory, register), drive)
            self.drives = [drive if old.directory == directory else old for old in self.drives]
            self._owed = dict.fromkeys(self.drives, 0.0)
        return drive

    def reserve(self, nbytes: int) -> Space:
        """At least `nbytes`, in whole pages. Raises OSError, naming a directory, if there is no room."""
        if len(self.drives) == 1 and self._cap is None:  # The usual case, and a hook is waiting.
            with _lock:
                if lease := self.drives[0].lease_free_space(whole_pages(nbytes)):
                    return [lease]
        return self._reserve(nbytes, Drive.lease)

    def reserve_files(self, nbytes: int, file_bytes: int) -> list[FileLease]:
        """Like `reserve`, but in named files of at most `file_bytes` each."""
        return self._reserve(nbytes, partial(Drive.lease_files, file_bytes=file_bytes))

    def report_failure(self, directory: str | None) -> None:
        for drive in self.drives:
            if drive.directory == directory:
                drive.failed_at = time.monotonic()

    def _reserve(self, nbytes: int, take: _Take[_Lease]) -> list[_Lease]:
        nbytes = whole_pages(nbytes)
        with _lock:
            rested = time.monotonic() - _REST_SECONDS
            healthy = [drive for drive in self.drives if drive.failed_at < rested]
            if (self._cap_left() or 0) >= 0:
                with contextlib.suppress(OSError):
                    return self._spread(nbytes, healthy or self.drives, take)
            # Files that are left over from other settings may be what takes the room.
            for drive in list(_drives.values()):
                drive.shrink_if_unused()
            return self._spread(nbytes, self.drives, take)

    def _spread(self, nbytes: int, drives: list[Drive], take: _Take[_Lease]) -> list[_Lease]:
        """A drive that refuses its part is offered half as much from then on, until none is left to ask."""
        leases = []
        offers = dict.fromkeys(drives, nbytes)
        while len(offers) > 1 and nbytes:
            for drive, share in self._split(nbytes, list(offers)).items():
                part = min(share, offers[drive])
                try:
                    leases.append(take(drive, part, self._cap_left()))
                    nbytes -= part
                except OSError:
                    offers[drive] = whole_pages(part // 2)
                    if part <= _STRIPE_BYTES and len(offers) > 1:
                        del offers[drive]
        if nbytes:
            (last,) = offers
            leases.append(take(last, nbytes, self._cap_left()))
        return leases

    def _split(self, nbytes: int, drives: list[Drive]) -> dict[Drive, int]:
        """Each drive is owed its share of every storage, and is paid in stripes, largest debt first."""
        for drive, share in zip(drives, _shares(drives), strict=True):
            self._owed[drive] += nbytes * share
        by_debt = sorted(drives, key=self._owed.__getitem__, reverse=True)
        parts = {}
        for drive in by_debt:
            stripes = max(1, round(self._owed[drive] / _STRIPE_BYTES))
            parts[drive] = nbytes if drive is by_debt[-1] else min(nbytes, stripes * _STRIPE_BYTES)
            self._owed[drive] -= parts[drive]
            nbytes -= parts[drive]
            if nbytes == 0:
                break
        return parts

    def _cap_left(self) -> int | None:
        if self._cap is None:
            return None
        return self._cap - sum(drive.size + drive.folder.size() for drive in _drives.values())


def _shares(drives: list[Drive]) -> list[float]:
    speeds = [drive.write_speed() for drive in drives]
    fastest = max(speeds) or 1.0
    weights = [
        (speed or fastest) * min(1.0, (drive.room() + 1) / _AMPLE_BYTES)
        for drive, speed in zip(drives, speeds, strict=True)
    ]
    weights = [max(weight, max(weights) * _LEAST_SHARE) for weight in weights]
    return [weight / sum(weights) for weight in weights]


def _leave_files_to_parent() -> None:
    global _lock
    _lock = threading.Lock()
    # A child that kept them open would keep their space in use after the parent is gone.
    for drive in list(_drives.values()):
        drive.close()
    _drives.clear()


os.register_at_fork(after_in_child=_leave_files_to_parent)
