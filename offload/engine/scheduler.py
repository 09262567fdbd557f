"""Carries out the policy's decisions for one device."""

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar, TypeVarTuple

from torch import OutOfMemoryError, UntypedStorage

from offload.engine.block import Block, State
from offload.engine.counters import Counters
from offload.engine.devices import Device, wait_for
from offload.engine.entries import Entry
from offload.engine.keep import Budget
from offload.engine.policy import Policy
from offload.engine.route import Route
from offload.stats import Reason
from offload.storage import Transfer

_Args = TypeVarTuple("_Args")
_Result = TypeVar("_Result")


def _step(
    method: Callable[["DeviceScheduler", *_Args], _Result],
) -> Callable[["DeviceScheduler", *_Args], _Result]:
    """Runs a method under the scheduler's lock, after releasing whatever has finished or died.

    An exception, Ctrl-C included, can leave the policy half updated. The next step then rebuilds it from the
    blocks, which are always right.
    """

    @functools.wraps(method)
    def locked(scheduler: "DeviceScheduler", *args: *_Args) -> _Result:
        with scheduler._lock:
            if scheduler._interrupted:
                scheduler._rebuild()
            scheduler._interrupted = True
            if scheduler._dead or scheduler.policy.writes or scheduler.route.tier:
                scheduler._collect()
            result = method(scheduler, *args)
            scheduler._interrupted = False
            return result

    return locked


class DeviceScheduler:
    """Its public methods alternate short steps under a lock with waits outside it."""

    def __init__(self, device: Device, route: Route, budget: Budget) -> None:
        self.route = route
        self.writes_finished = 0
        self.budget = budget
        self.device = device
        self.policy = Policy(budget.keep, device.window, device.allows_bursts, device.blocks_ahead)
        # By the `id` of the weak reference to their block, which saved views own. See "No finalizers" in
        # docs/architecture.md.
        self._entries: dict[int, Entry] = {}
        self._dead: deque[weakref.ref[Block]] = deque()
        self._note_death = self._dead.append
        self._has_read = False  # Since the backend last released its buffers.
        self._lock = threading.Lock()
        self._interrupted = False

    def add(self, storage: UntypedStorage, order: int, counters: Counters) -> Block:
        """Makes a block for a storage that is being saved, and pushes older ones out."""
        if self._has_read:
            self.route.backend.recycle(None)
        block, started = self._add(storage, order, counters)
        if self.policy.writes:
            self._hold_bound(started, counters)
        return block

    @_step
    def add_again(self, block: Block, order: int) -> None:
        if block.state is State.WRITING:
            block.recall_write()
        block.may_have_changed = True
        block.used_on(self.device.current_stream())
        self.policy.packed_again(block.entry, order)

    def fetch(
        self, block: Block, order: int, counters: Counters, for_one_operator: bool = False
    ) -> UntypedStorage:
        """The block's storage, ready for the current stream.

        `for_one_operator` says that the next hook comes right after it is dropped, so a read can have it.
        """
        found, started = self._demand(block, order, counters)
        while not isinstance(found, UntypedStorage):
            counters.stalled(self.device.stall_on(found))
            found = self._claim(block)
        if self._has_read:
            self.route.backend.recycle(found if for_one_operator else None)
        if self.policy.writes:
            self._hold_bound(started, counters)
        return found

    def follow(self, cursor: int, counters: Counters) -> None:
        """Backward has reached `cursor`, at a tensor that is not one of this scheduler's blocks."""
        if self.policy.has_away and cursor not in self.policy.prepared:
            self._hold_bound(self._follow(cursor, counters), counters)
        self.release_finished()

    @_step
    def find_free(self) -> None:
        """Asks of every held storage whether it has been let go, where a hook asks only a few."""
        self.policy.poll(self._is_free, everything=True)

    def flush(self) -> None:
        self._push_out_everything()
        while transfer := self._oldest_write() or (self.route.tier and self.route.tier.next_spill()):
            wait_for(transfer)
            del transfer  # It holds the memory that the next step releases.
        self.device.reclaim_freed_memory()

    def release_finished(self) -> None:
        if self._has_read:
            self.route.backend.recycle(None)
        # A lock that is taken means that someone is at it, perhaps the very code that a signal interrupted.
        if (self._dead or self.policy.writes or self.route.tier) and not self._lock.locked():
            self._oldest_write()

    def stop_transfers(self) -> None:
        with self._lock:
            self._rebuild()

    def _hold_bound(self, just_started: int, counters: Counters) -> None:
        while self._must_wait(just_started):
            transfer = self._oldest_write()
            if transfer is not None and self._must_wait(just_started):
                counters.stalled(self.device.stall_on(transfer))
            del transfer

    def _must_wait(self, just_started: int) -> bool:
        with self._lock:  # The policy looks through the writes, which another thread may end.
            return self.policy.must_wait(just_started)

    @_step
    def _add(self, storage: UntypedStorage, order: int, counters: Counters) -> tuple[Block, int]:
        block = Block(storage, self.device.current_stream(), counters, self)
        self._poll(block.nbytes, counters)
        started = self._push_out(self.policy.push_out_for_new_block())
        if self.route.tier:
            self.route.tier.make_room(self.policy.bytes_still_to_leave)
        block.entry = Entry(block.nbytes, order, weakref.ref(block, self._note_death))
        self._entries[id(block.entry.block)] = block.entry
        self.policy.held(block.entry)
        block.link()
        return block, started

    @_step
    def _demand(self, block: Block, order: int, counters: Counters) -> tuple[UntypedStorage | Transfer, int]:
        entry = block.entry
        if not entry.visited and self.policy.is_held(entry):
            self._is_free(entry)  # If it was let go since the last poll, it no longer counts as in use.
        self.policy.unpacked(entry, order)
        found = self._storage_or_read(block)
        self._poll(block.nbytes, counters)
        return found, self._advance(order, counters)

    @_step
    def _claim(self, block: Block) -> UntypedStorage | Transfer:
        self.policy.held(block.entry)
        return self._storage_or_read(block)

    @_step
    def _follow(self, cursor: int, counters: Counters) -> int:
        self._poll(0, counters)
        return self._advance(cursor, counters)

    @_step
    def _push_out_everything(self) -> None:
        self.policy.poll(self._is_free, everything=True)
        self._push_out(self.policy.push_out_everything())
        self.route.backend.release_buffers()

    @_step
    def _oldest_write(self) -> Transfer | None:
        entry = self.policy.oldest_write()
        block = entry and entry.block()
        return block.transfer if block else None

    # The rest runs inside a step.

    def _storage_or_read(self, block: Block) -> UntypedStorage | Transfer:
        stream = self.device.current_stream()
        if block.is_being_read_for_another(stream) and not self.device.can_share_between_streams():
            block.abandon_read()
        try:
            if block.state in (State.WRITING, State.STORED) and block.bring_back(self.route, stream):
                self._has_read = True
                block.stats.missed()
            if block.state is State.READING:
                assert block.transfer is not None
                if not block.transfer.done():
                    block.transfer.hurry()
                    return block.transfer
                block.finish_read()
        except OSError as error:
            raise self.route.failures.read_failed(error, block.nbytes) from error
        assert block.storage is not None
        if block.used_on(stream):
            self.device.share_with_current_stream(block.storage)
        return block.storage

    def _advance(self, cursor: int, counters: Counters) -> int:
        """Returns how many writes it started."""
        started = 0
        if self.policy.has_moves_in_backward:
            started = self._push_out(self.policy.push_out_behind(cursor))
            self._prefetch(cursor)
            self._note_peak(counters)
        if self._has_read and not self.policy.has_away:
            self._has_read = False
            self.route.backend.release_buffers()
        return started

    def _prefetch(self, cursor: int) -> None:
        for entry in self.policy.prefetch(cursor):
            if block := entry.block():
                self._has_read = True
                try:
                    block.bring_back(self.route, self.device.current_stream())
                except (OutOfMemoryError, OSError):
                    # There may be room by the time it is needed. If not, that is when to fail.
                    self.policy.written(entry)
                    return

    def _push_out(self, entries: Iterator[Entry]) -> int:
        """Returns how many writes it started."""
        started = 0
        for entry in entries:
            block = entry.block()
            if block is None:
                self.policy.forget(entry)
            elif block.state is State.READING:
                block.abandon_read()
                self.policy.written(entry)
            elif not block.is_free():
                self.policy.held(entry)
            elif block.drop_if_on_disk():
                self.policy.written(entry)
            else:
                try:
                    block.start_write(self.route, self.device.current_stream())
                    started += 1
                except OSError as error:
                    self._keep_after_failure(block, entry, error)
        return started

    def _poll(self, nbytes: int, counters: Counters) -> None:
        self.budget.adjust(self.policy, nbytes)
        if self.policy.poll(self._is_free):
            self._note_peak(counters)

    def _is_free(self, entry: Entry) -> bool:
        block = entry.block()
        if block is None or not block.is_free():
            return False
        if not entry.visited:
            block.stats.kept(Reason.KEEP if self.policy.keep else Reason.NEEDED_SOON)
        return True

    def _note_peak(self, counters: Counters) -> None:
        if (resident := self.policy.resident_bytes) > counters.peak_resident_bytes:
            counters.peak_resident_bytes = resident

    def _collect(self) -> None:
        while self._dead:
            if dead := self._entries.pop(id(self._dead.popleft()), None):
                self.policy.forget(dead)
            if not self._entries:
                self.route.backend.release_buffers()
        if self.route.tier:
            self.route.tier.next_spill()
        while self.policy.writes and (entry := self.policy.oldest_write()):
            block = entry.block()
            if block is None:
                self.policy.forget(entry)
                continue
            if block.transfer is not None and not block.transfer.done():
                return
            try:
                block.finish_write()
                self.writes_finished += 1
                self.policy.written(entry)
            except OSError as error:
                self._keep_after_failure(block, entry, error)

    def _keep_after_failure(self, block: Block, entry: Entry, error: OSError) -> None:
        self.policy.stuck(entry)
        block.stats.kept(self.route.failures.write_failed(error))

    def _rebuild(self) -> None:
        self.policy.forget_everything()
        self._entries = {key: entry for key, entry in self._entries.items() if entry.block()}
        for entry in self._entries.values():
            entry.place = None
            if block := entry.block():
                block.stop_transfer()
                (self.policy.written if block.state is State.STORED else self.policy.held)(entry)
        self._interrupted = False
