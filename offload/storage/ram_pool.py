"""Hands out regions of the RAM tier's memory."""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from offload.storage.scratch.extents import Extent, FreeExtents
from offload.storage.scratch.file import whole_pages


class Memory(Protocol):
    address: int


class Slab:
    """One unbroken piece of the pool."""

    def __init__(self, memory: Memory, nbytes: int) -> None:
        self.memory = memory
        self.nbytes = nbytes
        self.free = FreeExtents()
        self.free.add((0, nbytes))


class Region:
    """Page-aligned space for one storage of `nbytes`. It is free again once this object is gone."""

    __slots__ = ("__weakref__", "_slab", "address", "nbytes")

    def __init__(self, slab: Slab, offset: int, nbytes: int) -> None:
        self._slab = slab  # Keeps the memory mapped.
        self.address = slab.memory.address + offset
        self.nbytes = nbytes


class RamPool:
    """Not thread-safe, except that a region may be dropped anywhere."""

    def __init__(self, slabs: Sequence[Slab] = ()) -> None:
        self.slabs = list(slabs)
        self._taken: dict[weakref.ref[Region], tuple[Slab, Extent]] = {}
        self._dropped: deque[weakref.ref[Region]] = deque()

    @property
    def capacity(self) -> int:
        return sum(slab.nbytes for slab in self.slabs)

    def used(self) -> int:
        self._reclaim()
        return self.capacity - sum(slab.free.total() for slab in self.slabs)

    def take(self, nbytes: int) -> Region | None:
        """`None` if no unbroken range is large enough."""
        self._reclaim()
        for slab in self.slabs:
            if extent := slab.free.take_unbroken(whole_pages(nbytes)):
                region = Region(slab, extent[0], nbytes)
                # See "No finalizers" in docs/architecture.md.
                self._taken[weakref.ref(region, self._dropped.append)] = slab, extent
                return region
        return None

    def _reclaim(self) -> None:
        while self._dropped:
            if taken := self._taken.pop(self._dropped.popleft(), None):
                slab, extent = taken
                slab.free.add(extent)
