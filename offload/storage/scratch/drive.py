"""One directory's scratch file, and leases on its extents."""

import contextlib
import errno
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from offload._native import IoQueue
from offload.storage.scratch.extents import Extent, FreeExtents
from offload.storage.scratch.file import open_named_scratch_file, open_scratch_file, sweep_named_files
from offload.storage.scratch.folder import FileLease, Folder, sweep

_GROWTH_BYTES = 64 << 20

# Scratch leaves this much of a file system to checkpoints and logs, whichever is less.
_HEADROOM_BYTES = 1 << 30
_HEADROOM_SHARE = 0.01


class Lease:
    """Extents of one drive, which are free again once this object is gone."""

    __slots__ = ("__weakref__", "drive", "extents")

    def __init__(self, drive: "Drive", extents: list[Extent]) -> None:
        self.drive = drive
        self.extents = extents


class Drive:
    """Not thread-safe, except that a lease may be dropped anywhere."""

    def __init__(self, directory: str, register: Callable[[int], Any] | None = None) -> None:
        """`register` gets the file's descriptor while the file is empty and still has a name."""
        self.directory = directory
        with (open_named_scratch_file if register else open_scratch_file)(directory) as file:
            self.registration: Any = register(file.fileno()) if register else None
            # A bare descriptor, since workers may use it until exit, where a file object would warn.
            self.descriptor = os.dup(file.fileno())
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self.close.atexit = False
        self.queue = IoQueue(self.descriptor, os.fsencode(directory))
        sweep(directory)
        sweep_named_files(directory)
        self.folder = Folder(directory)
        self.size = 0
        self.failed_at = float("-inf")
        self._free = FreeExtents()
        self._leased: dict[weakref.ref[Lease], list[Extent]] = {}
        self._expired: deque[weakref.ref[Lease]] = deque()

    def lease(self, nbytes: int, may_grow_by: int | None) -> Lease:
        """`nbytes` is a whole number of pages. Raises OSError if there is no room."""
        while (lease := self.lease_free_space(nbytes)) is None:
            self._grow(nbytes - self._free.total(), may_grow_by)
        return lease

    def lease_free_space(self, nbytes: int) -> Lease | None:
        """`None` if the file would have to grow."""
        self._reclaim()
        if (extents := self._free.take(nbytes)) is None:
            return None
        lease = Lease(self, extents)
        # See "No finalizers" in docs/architecture.md.
        self._leased[weakref.ref(lease, self._expired.append)] = extents
        return lease

    def lease_files(self, nbytes: int, may_grow_by: int | None, file_bytes: int) -> FileLease:
        """Like `lease`, but for files of their own, of at most `file_bytes` each."""
        self._require_cap_allows(nbytes, may_grow_by)
        self._require_room(nbytes)
        return self.folder.lease(nbytes, file_bytes)

    def write_speed(self) -> float:
        """Recent bytes a second, or 0 before the first write."""
        return self.queue.write_speed()

    @contextlib.contextmanager
    def timing_write(self, nbytes: int) -> Iterator[None]:
        """Counts a write that is made from Python towards `write_speed`."""
        self.queue.begin_write()
        try:
            yield
        finally:
            self.queue.end_write(nbytes)

    def room(self) -> float:
        """Bytes that could still be leased."""
        self._reclaim()
        return self._free.total() + self._room_to_grow()

    def shrink_if_unused(self) -> None:
        self.folder.tidy()
        self._reclaim()
        if self.size and not self._leased:
            self._free, self.size = FreeExtents(), 0
            self._cut_to_size()

    def _reclaim(self) -> None:
        while self._expired:
            for extent in self._leased.pop(self._expired.popleft(), ()):
                self._free.add(extent)

    def _grow(self, needed: int, limit: int | None) -> None:
        self._require_cap_allows(needed, limit)
        if limit is None and needed < _GROWTH_BYTES:
            with contextlib.suppress(OSError):
                return self._extend(_GROWTH_BYTES)
        self._extend(needed)

    def _extend(self, nbytes: int) -> None:
        self._require_room(nbytes)
        try:
            self.queue.allocate(self.size, nbytes)
        except OSError:
            self._cut_to_size()  # A failed fallocate keeps the blocks that it did get.
            raise
        self.size += nbytes
        self._free.add((self.size - nbytes, nbytes))

    def _require_cap_allows(self, nbytes: int, limit: int | None) -> None:
        if limit is not None and nbytes > limit:
            raise OSError(errno.EDQUOT, "the `disk` cap is reached", self.directory)

    def _require_room(self, nbytes: int) -> None:
        if nbytes > self._room_to_grow():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self.directory)

    def _room_to_grow(self) -> float:
        usage = os.fstatvfs(self.descriptor)
        if usage.f_blocks == 0:  # Some network and FUSE file systems don't say.
            return float("inf")
        headroom = min(_HEADROOM_BYTES, usage.f_blocks * usage.f_frsize * _HEADROOM_SHARE)
        return max(0, usage.f_bavail * usage.f_frsize - headroom)

    def _cut_to_size(self) -> None:
        with contextlib.suppress(OSError):
            os.ftruncate(self.descriptor, self.size)
