"""A transfer whose pieces Python workers carry."""

import errno
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch

from offload.storage import throttle
from offload.storage.crew import Crew, Kit

_Failure = tuple[int, str, str | None]
_UNFINISHED: _Failure = (errno.ECANCELED, "the transfer did not finish", None)


class Piece(NamedTuple, Generic[Kit]):
    crew: Crew[Kit]
    directory: str
    nbytes: int
    move: Callable[[Kit], None]
    """Returns once the bytes have arrived. It owns the memory and the scratch space that it touches."""


class ThreadedTransfer(Generic[Kit]):
    """Implements `Transfer`. No piece moves before the events in `after` have passed.

    Workers refer to it weakly, except while they move a piece. So dropping it abandons the other pieces, and
    its memory outlives all I/O. `on_success` runs on a worker, once it is too late to cancel.
    """

    def __init__(
        self,
        pieces: Sequence[Piece[Kit]],
        after: Sequence[torch.cuda.Event],
        on_success: Callable[[], None] | None = None,
    ) -> None:
        self._pieces = pieces
        self._on_success = on_success
        self._progress = _Progress(len(pieces))
        self._after = after
        self._can_hurry = False

    def start(self, max_rate: float, /) -> None:
        self._submit(max_rate, urgent=False)
        self._can_hurry = not max_rate

    def done(self) -> bool:
        return self._progress.is_done()

    def wait(self, seconds: float, /) -> bool:
        return self._progress.wait(seconds)

    def cancel(self) -> bool:
        return self._progress.stop(_UNFINISHED)

    def hurry(self) -> None:
        if self._can_hurry:
            self._can_hurry = False
            # Each piece then has two tickets, and the first to be served counts.
            self._submit(0, urgent=True)

    def check(self) -> None:
        if not self._progress.succeeded:
            raise OSError(*(self._progress.failure or _UNFINISHED))

    def span(self) -> tuple[float, float]:
        return self._progress.began, self._progress.ended

    def _submit(self, max_rate: float, urgent: bool) -> None:
        order = _Order(weakref.ref(self), self._progress, self._after, max_rate, time.monotonic())
        for index, piece in enumerate(self._pieces):
            piece.crew.submit(_Ticket(order, index, piece.directory, piece.nbytes), urgent)


class _Progress:
    """What workers and callers share. It holds no tensor memory."""

    def __init__(self, pieces: int) -> None:
        self.succeeded = False
        self.failure: _Failure | None = None
        self.began = self.ended = 0.0
        self._unclaimed = set(range(pieces))
        self._unmoved = pieces
        self._running = 0
        self._lock = threading.Lock()
        # Unlike an Event, a bare lock can't be left in a state that blocks a worker by Ctrl-C.
        self._latch = threading.Lock()
        self._latch.acquire()
        self._opened = False

    def is_done(self) -> bool:
        with self._lock:
            return self._open_if_done()

    def wait(self, seconds: float) -> bool:
        if not self.is_done() and self._latch.acquire(timeout=max(0, seconds)):
            self._latch.release()
        return self.is_done()

    def stop(self, failure: _Failure) -> bool:
        with self._lock:
            if not self.succeeded:
                self.failure = self.failure or failure
                self._open_if_done()
            return not self.succeeded

    def wants(self, index: int) -> bool:
        return self.failure is None and index in self._unclaimed

    def begin_piece(self, index: int) -> bool:
        with self._lock:
            if not self.wants(index):
                return False
            self._unclaimed.remove(index)
            self._running += 1
            self.began = self.began or time.monotonic()
            return True

    def count_as_moved(self) -> bool:
        """Returns whether that made the transfer a success."""
        with self._lock:
            self._unmoved -= 1
            self.succeeded = self._unmoved == 0 and self.failure is None
            return self.succeeded

    def end_piece(self) -> None:
        with self._lock:
            self._running -= 1
            self.ended = time.monotonic()
            self._open_if_done()

    def _open_if_done(self) -> bool:
        done = self._running == 0 and (self.succeeded or self.failure is not None)
        if done and not self._opened:
            self._opened = True
            self._latch.release()
        return done


@dataclass(frozen=True)
class _Order(Generic[Kit]):
    transfer: weakref.ref[ThreadedTransfer[Kit]]
    progress: _Progress
    after: Sequence[torch.cuda.Event]
    max_rate: float
    queued: float


@dataclass(frozen=True)
class _Ticket(Generic[Kit]):
    """One piece's place in a crew's queue."""

    order: _Order[Kit]
    index: int
    directory: str
    nbytes: int

    _NAP_SECONDS = 0.05

    def run(self, kit: Kit, /) -> None:
        progress = self.order.progress
        self._attempt(self._await_turn)
        if progress.begin_piece(self.index):
            self._attempt(lambda: self._move(kit))
            # Only now, with every reference to the memory gone from this thread, may the transfer be done.
            progress.end_piece()

    def abandon(self) -> None:
        self.order.progress.stop(_UNFINISHED)

    def _attempt(self, step: Callable[[], None]) -> None:
        # The exception itself is not kept: its traceback holds the storage.
        try:
            step()
        except OSError as error:
            self.order.progress.stop((error.errno or errno.EIO, error.strerror or str(error), self.directory))
        except Exception as error:
            self.order.progress.stop((errno.EIO, f"{type(error).__name__}: {error}", self.directory))

    def _await_turn(self) -> None:
        order = self.order
        for event in order.after:
            if self._is_wanted():
                event.synchronize()
        while order.max_rate and self._is_wanted():
            seconds = throttle.admit(self.nbytes, order.max_rate, order.queued)
            if seconds == 0:
                return
            time.sleep(min(seconds, self._NAP_SECONDS))

    def _is_wanted(self) -> bool:
        return self.order.progress.wants(self.index) and self.order.transfer() is not None

    def _move(self, kit: Kit) -> None:
        transfer = self.order.transfer()
        if transfer is None:
            return self.abandon()
        transfer._pieces[self.index].move(kit)
        if self.order.progress.count_as_moved() and transfer._on_success:
            transfer._on_success()
