"""Pinned RAM between a GPU and the disk. Every write lands in RAM, and the oldest spill on from there."""

import errno
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence

from torch import UntypedStorage

from offload._native import write_host
from offload.engine.counters import BlockStats
from offload.storage.cuda import CudaBackend
from offload.storage.native import Record
from offload.storage.pinned_ram import Room
from offload.storage.protocol import Transfer

_CANCELLED = (errno.ECANCELED, "the transfer did not finish", None)


class Parcel:
    """The tier's record of one storage: in RAM, on disk, or in RAM while it spills."""

    __slots__ = ("__weakref__", "on_disk", "room", "spill", "stats")

    def __init__(self, stats: BlockStats) -> None:
        self.stats = stats
        self.room: Room | None = None
        self.on_disk: Record | None = None
        self.spill: Transfer | None = None


class RamTier:
    """It moves on whenever the engine asks about one of its transfers, and so needs no Python thread."""

    def __init__(
        self, staged: CudaBackend, nbytes: int, max_rate: float, on_error: Callable[[OSError], object]
    ) -> None:
        self.lock = threading.RLock()
        self._staged = staged
        self._ram = staged.pin(nbytes)
        self._max_rate = max_rate
        self._on_error = on_error
        self._filled: deque[weakref.ref[Parcel]] = deque()
        self._spilling: deque[weakref.ref[Parcel]] = deque()

    def write(
        self, stats: BlockStats, storage: UntypedStorage, after: Sequence[int]
    ) -> tuple[Transfer, Parcel]:
        parcel = Parcel(stats)
        return _Download(self, parcel, storage, list(after)), parcel

    def read(self, parcel: Parcel, after: Sequence[int]) -> tuple[Transfer, UntypedStorage]:
        with self.lock:
            self.next_spill()
            if parcel.room is None:
                assert parcel.on_disk is not None
                return self._staged.read(parcel.on_disk, after)
            # It is wanted, so it spills no more.
            parcel.spill = parcel.on_disk = None
            for line in (self._filled, self._spilling):
                if (reference := weakref.ref(parcel)) in line:
                    line.remove(reference)
            return self._staged.read_from_ram(parcel.room, after)

    def make_room(self, nbytes: int) -> None:
        """Starts spilling the oldest, until `nbytes` will be free or nothing more can go."""
        with self.lock:
            leaving = sum(parcel.room.layout.image_bytes for parcel in _alive(self._spilling) if parcel.room)
            missing = nbytes - (self._ram.capacity - self._ram.used() + leaving)
            while self._filled and missing > 0:
                missing -= self._spill_oldest()

    def next_spill(self) -> Transfer | None:
        """Frees the rooms of finished spills, and returns the first that is still running."""
        with self.lock:
            while self._spilling:
                parcel = self._spilling[0]()
                if parcel and parcel.spill:
                    if not parcel.spill.done():
                        return parcel.spill
                    self._finish_spill(parcel, parcel.spill)
                self._spilling.popleft()
            return None

    def place(
        self, parcel: Parcel, storage: UntypedStorage, after: Sequence[int], urgent: bool
    ) -> Transfer | None:
        """Starts the download if there is room. If there never will be, an `urgent` one goes to disk."""
        nbytes = storage.nbytes()
        if nbytes <= self._ram.capacity:
            self.next_spill()
            parcel.room = self._ram.take(nbytes)
            if parcel.room is None:
                self.make_room(nbytes)
                while self._filled and not self._spilling:  # Enough is free, but in pieces.
                    self._spill_oldest()
                if self._spilling or not urgent:
                    return None
        parcel.stats.in_ram = parcel.room is not None
        if parcel.room is None:
            transfer, parcel.on_disk = self._staged.write(storage, after)
            transfer.start(self._max_rate)
        else:
            transfer = self._staged.write_to_ram(storage, parcel.room, after)
            transfer.start(0)
        return transfer

    def mark_filled(self, parcel: Parcel) -> None:
        if parcel.room is not None:
            with self.lock:
                while self._filled and self._filled[0]() is None:
                    self._filled.popleft()
                self._filled.append(weakref.ref(parcel))

    def _spill_oldest(self) -> int:
        """Returns the bytes that this will free. A parcel whose spill fails stays in RAM."""
        parcel = self._filled.popleft()()
        if parcel is None or parcel.room is None:
            return 0
        try:
            record = self._staged.reserve(parcel.room.layout.nbytes)
        except OSError as error:
            self._on_error(error)
            return 0
        spill = write_host(record.layout, parcel.room.address, (parcel.room, record))
        spill.start(self._max_rate)
        parcel.spill, parcel.on_disk = spill, record
        self._spilling.append(weakref.ref(parcel))
        return record.layout.image_bytes

    def _finish_spill(self, parcel: Parcel, spill: Transfer) -> None:
        try:
            spill.check()
        except OSError as error:
            parcel.spill = parcel.on_disk = None
            self._on_error(error)
        else:
            parcel.spill, parcel.room, parcel.stats.in_ram = None, None, False
            parcel.stats.written(spill)


class _Download:
    """A write that may have to wait for room before it can begin."""

    def __init__(self, tier: RamTier, parcel: Parcel, storage: UntypedStorage, after: list[int]) -> None:
        self._tier = tier
        self._request = parcel, storage, after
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
            del awaited  # A spill holds the room that is needed next.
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

    def span(self) -> tuple[float, float]:
        assert self._transfer is not None
        return self._transfer.span()

    def _try_to_begin(self, urgent: bool) -> None:
        with self._tier.lock:
            if self._transfer is None and self._failure is None:
                try:
                    self._transfer = self._tier.place(*self._request, urgent)
                except OSError as error:
                    self._failure = error.errno, error.strerror, error.filename


def _alive(line: deque[weakref.ref[Parcel]]) -> list[Parcel]:
    return [parcel for reference in line if (parcel := reference())]
