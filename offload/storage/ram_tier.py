"""Pinned RAM between a GPU and the disk. Every write lands in RAM, and the oldest spill on from there."""

import errno
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import UntypedStorage

from offload.storage.protocol import Backend, Transfer
from offload.storage.ram_pool import RamPool, Region
from offload.storage.scratch.file import whole_pages

_CANCELLED = (errno.ECANCELED, "the transfer did not finish", None)
# RAM that is pinned on demand comes in slabs of about this size.
_SLAB_BYTES = 64 << 20


class RamBackend(Backend[Any], Protocol):
    """A backend that can also copy between its device and RAM, and write from RAM to the disk."""

    def write_to_ram(self, storage: UntypedStorage, region: Region, after: Sequence[int]) -> Transfer: ...

    def read_from_ram(self, region: Region, after: Sequence[int]) -> tuple[Transfer, UntypedStorage]: ...

    def spill(self, region: Region) -> tuple[Transfer, Any]: ...


class Listener(Protocol):
    """Is told where a storage went."""

    in_ram: bool

    def written(self, transfer: Transfer) -> None: ...


class TierRecord:
    """Where one storage is: in RAM, on disk, or in both while it spills."""

    __slots__ = ("__weakref__", "listener", "on_disk", "region", "spill", "tier")

    def __init__(self, tier: "RamTier", listener: Listener) -> None:
        self.tier = tier
        self.listener = listener
        self.region: Region | None = None
        self.on_disk: object = None
        self.spill: Transfer | None = None


class SharedRam:
    """What all tiers share: the memory, and its contents from oldest to newest."""

    def __init__(self, pool: RamPool) -> None:
        self.lock = threading.RLock()
        self.pool = pool
        self.filled: deque[weakref.ref[TierRecord]] = deque()
        self.spilling: deque[weakref.ref[TierRecord]] = deque()
        self.held: weakref.WeakSet[Region] = weakref.WeakSet()
        """Streamed weights, which are never spilled."""


class RamTier:
    """One device's way into the shared RAM, which it fills up to `limit` bytes.

    It makes progress whenever the engine asks about one of its transfers, and so needs no Python thread.
    """

    def __init__(
        self,
        backend: RamBackend,
        shared: SharedRam,
        limit: int,
        max_rate: float,
        on_error: Callable[[OSError], object],
        grow: Callable[[int], bool] | None = None,
    ) -> None:
        """With `grow`, the RAM is pinned only as it is needed. That adds bytes to the pool, if it can."""
        self.lock = shared.lock
        self._backend = backend
        self._shared = shared
        self._pool = shared.pool
        self._limit = limit if grow else min(limit, shared.pool.capacity)
        self._grow = grow
        self._max_rate = max_rate
        self._on_error = on_error

    def write(
        self, listener: Listener, storage: UntypedStorage, after: Sequence[int]
    ) -> tuple[Transfer, TierRecord]:
        record = TierRecord(self, listener)
        return _Download(record, storage, list(after)), record

    def read(self, record: TierRecord, after: Sequence[int]) -> tuple[Transfer, UntypedStorage]:
        with self.lock:
            self.next_spill()
            if record.region is None:
                return self._backend.read(record.on_disk, after)
            # Backward wants it, so there is no point in spilling it.
            record.spill = record.on_disk = None
            for queue in (self._shared.filled, self._shared.spilling):
                if (reference := weakref.ref(record)) in queue:
                    queue.remove(reference)
            return self._backend.read_from_ram(record.region, after)

    def hold(self, storage: UntypedStorage, after: Sequence[int]) -> tuple[Transfer, Region] | None:
        """Prepares a copy that is never spilled, and lasts as long as its region. `None` if it is full."""
        with self.lock:
            if region := self._take(storage.nbytes()):
                self._shared.held.add(region)
        return (self._backend.write_to_ram(storage, region, after), region) if region else None

    def read_held(self, region: Region, after: Sequence[int]) -> tuple[Transfer, UntypedStorage]:
        return self._backend.read_from_ram(region, after)

    def make_room(self, nbytes: int) -> None:
        """Starts spilling the oldest, until `nbytes` will be free or nothing more can go."""
        with self.lock:
            spilling = (reference() for reference in self._shared.spilling)
            leaving = sum(
                whole_pages(record.region.nbytes) for record in spilling if record and record.region
            )
            missing = nbytes - (self._limit - self._pool.used() + leaving)
            while self._shared.filled and missing > 0:
                missing -= self._spill_oldest()

    def next_spill(self) -> Transfer | None:
        """Frees the regions of finished spills, and returns the first spill that is still running."""
        with self.lock:
            spilling = self._shared.spilling
            while spilling:
                record = spilling[0]()
                if record and record.spill:
                    if not record.spill.done():
                        return record.spill
                    record.tier._finish_spill(record, record.spill)
                spilling.popleft()
            return None

    def start_download(
        self, record: TierRecord, storage: UntypedStorage, after: Sequence[int], urgent: bool
    ) -> Transfer | None:
        """`None` if it has to wait for room. If there never will be any, an `urgent` one goes to disk."""
        nbytes = storage.nbytes()
        if whole_pages(nbytes) <= self._limit - sum(region.nbytes for region in self._shared.held):
            self.next_spill()
            record.region = self._take(nbytes)
            if record.region is None:
                self.make_room(nbytes)
                while self._shared.filled and not self._shared.spilling:  # Enough is free, but in pieces.
                    self._spill_oldest()
                if self._shared.spilling or not urgent:
                    return None
        record.listener.in_ram = record.region is not None
        if record.region is None:
            transfer, record.on_disk = self._backend.write(storage, after)
            transfer.start(self._max_rate)
        else:
            transfer = self._backend.write_to_ram(storage, record.region, after)
            transfer.start(0)
        return transfer

    def mark_filled(self, record: TierRecord) -> None:
        """From now on it may be spilled."""
        if record.region is not None:
            with self.lock:
                filled = self._shared.filled
                while filled and filled[0]() is None:
                    filled.popleft()
                filled.append(weakref.ref(record))

    def _take(self, nbytes: int) -> Region | None:
        """Returns a free region, or `None` if there is none within the limit."""
        pool, pages = self._pool, whole_pages(nbytes)
        if pool.used() + pages > self._limit:
            return None
        if (region := pool.take(nbytes)) or not self._grow:
            return region
        # Storages come in few sizes, so a slab that is a multiple of this one's wastes little.
        count = min(max(1, _SLAB_BYTES // pages), (self._limit - pool.capacity) // pages)
        if count > 0 and not self._grow(count * pages):
            self._limit = min(self._limit, pool.capacity)
        return pool.take(nbytes)

    def _spill_oldest(self) -> int:
        """Returns the bytes that this will free. A storage whose spill fails stays in RAM."""
        record = self._shared.filled.popleft()()
        if record is None or record.region is None:
            return 0
        owner = record.tier  # Its directories and its rate apply, whoever needs the room.
        try:
            spill, on_disk = owner._backend.spill(record.region)
        except OSError as error:
            owner._on_error(error)
            return 0
        spill.start(owner._max_rate)
        record.spill, record.on_disk = spill, on_disk
        self._shared.spilling.append(weakref.ref(record))
        return whole_pages(record.region.nbytes)

    def _finish_spill(self, record: TierRecord, spill: Transfer) -> None:
        try:
            spill.check()
        except OSError as error:
            record.spill = record.on_disk = None
            self._on_error(error)
        else:
            record.spill, record.region, record.listener.in_ram = None, None, False
            record.listener.written(spill)


class _Download:
    """A write that may have to wait for room before it can begin."""

    def __init__(self, record: TierRecord, storage: UntypedStorage, after: list[int]) -> None:
        self._tier = record.tier
        self._request = record, storage, after
        self._transfer: Transfer | None = None
        # Not the exception, whose traceback would keep the storage alive.
        self._failure: tuple[int | None, str | None, str | None] | None = None

    def start(self, max_rate: float, /) -> None:
        self._try_to_begin(urgent=False)

    def done(self) -> bool:
        # The engine asks only about its oldest write, so no earlier download is left that could yet spill.
        self._try_to_begin(urgent=True)
        return self._transfer.done() if self._transfer else self._failure is not None

    def wait(self, seconds: float, /) -> bool:
        if not self.done() and (awaited := self._transfer or self._tier.next_spill()):
            awaited.wait(seconds)
            del awaited  # A spill holds the region that is needed next.
        return self.done()

    def cancel(self) -> bool:
        with self._tier.lock:
            if self._transfer:
                return self._transfer.cancel()
            self._failure = _CANCELLED
            return True

    def hurry(self) -> None:
        pass

    def check(self) -> None:
        if self._transfer is None:
            raise OSError(*(self._failure or _CANCELLED))
        self._transfer.check()
        self._tier.mark_filled(self._request[0])

    def skipped_bytes(self) -> int:
        return 0

    def span(self) -> tuple[float, float]:
        assert self._transfer is not None
        return self._transfer.span()

    def _try_to_begin(self, urgent: bool) -> None:
        with self._tier.lock:
            if self._transfer is None and self._failure is None:
                try:
                    self._transfer = self._tier.start_download(*self._request, urgent)
                except OSError as error:
                    self._failure = error.errno, error.strerror, error.filename
