"""Rooms in one piece of pinned memory."""

import weakref
from collections import deque

from offload._native import IoQueue, Layout, PinnedMemory
from offload.storage.scratch.extents import Extent, FreeExtents
from offload.storage.scratch.file import whole_pages


class Room:
    """Unbroken, page-aligned space for one storage. It is free again once this object is gone."""

    __slots__ = ("__weakref__", "address", "layout", "ram")

    def __init__(self, ram: "Ram", extent: Extent, nbytes: int) -> None:
        self.ram = ram
        self.address = ram.memory.address + extent[0]
        self.layout = Layout([(ram.queue, *extent)], 0, nbytes, False)


class Ram:
    """Not thread-safe, except that a room may be dropped anywhere."""

    def __init__(self, memory: PinnedMemory, nbytes: int) -> None:
        self.memory = memory
        self.queue = IoQueue()  # Its own, so that copies never wait behind the disk.
        self.capacity = nbytes
        self._free = FreeExtents()
        self._free.add((0, nbytes))
        self._taken: dict[weakref.ref[Room], Extent] = {}
        self._vacated: deque[weakref.ref[Room]] = deque()

    def take(self, nbytes: int) -> Room | None:
        self._reclaim()
        extent = self._free.take_unbroken(whole_pages(nbytes))
        if extent is None:
            return None
        room = Room(self, extent, nbytes)
        self._taken[weakref.ref(room, self._vacated.append)] = extent
        return room

    def used(self) -> int:
        self._reclaim()
        return self.capacity - self._free.total()

    def _reclaim(self) -> None:
        while self._vacated:
            if extent := self._taken.pop(self._vacated.popleft(), None):
                self._free.add(extent)
