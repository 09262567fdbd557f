"""Carries out the policy's decisions for one device."""

import errno
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

import torch

from offload.backends import Transfer, open_backend
from offload.block import Block, State
from offload.config import Config
from offload.devices import open_device, wait_for
from offload.errors import Notices, OffloadError
from offload.policy import Entry, Policy
from offload.scratch import Scratch
from offload.sizes import format_size
from offload.stats import Counters, Reason

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def _step(
    method: Callable[Concatenate["Lane", _Args], _Result],
) -> Callable[Concatenate["Lane", _Args], _Result]:
    """Runs a method under the lane's lock, after releasing whatever has finished or died.

    An exception, Ctrl-C included, can leave the policy half updated. The next step then rebuilds it from the
    blocks, which are always right.
    """

    @functools.wraps(method)
    def locked(lane: "Lane", /, *args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        with lane._lock:
            if lane._interrupted:
                lane._rebuild()
            lane._interrupted = True
            lane._collect()
            result = method(lane, *args, **kwargs)
            lane._interrupted = False
            return result

    return locked


class Lane:
    """Refers to blocks weakly, as saved views own them. It never waits for the drive under its lock."""

    def __init__(self, config: Config, device: torch.device, scratch: Scratch, notices: Notices) -> None:
        self.backend = open_backend(config, device, scratch, notices)
        self._device = open_device(device)
        self.policy = Policy(config.keep, self._device.window)
        self._max_rate = config.max_write_rate or 0
        self._scratch = scratch
        self._notices = notices
        self._lock = threading.Lock()
        self._interrupted = False
        self._entries: dict[weakref.ref[Block], Entry] = {}
        self._blocks: dict[Entry, weakref.ref[Block]] = {}
        self._dead: deque[weakref.ref[Block]] = deque()

    def add(self, storage: torch.UntypedStorage, order: int, counters: Counters) -> Block:
        """Makes a block for a storage that is being saved, and pushes older ones out."""
        block, started = self._add(storage, order, counters)
        self._hold_bound(started, counters)
        return block

    @_step
    def add_again(self, block: Block, order: int) -> None:
        if block.state is State.WRITING:
            block.recall_write()
        block.used_on(self._device.current_stream())
        self.policy.packed_again(self._entry_of(block), order)

    def fetch(self, block: Block, order: int, counters: Counters) -> torch.UntypedStorage:
        """The block's storage, ready for the current stream."""
        found, started = self._demand(block, order, counters)
        while not isinstance(found, torch.UntypedStorage):
            counters.stall_seconds += self._device.stall_on(found)
            found = self._claim(block)
        self._hold_bound(started, counters)
        return found

    def follow(self, cursor: int, counters: Counters) -> None:
        """Backward has reached `cursor`, at a tensor that is not one of this lane's blocks."""
        if self.policy.has_away:
            self._hold_bound(self._follow(cursor, counters), counters)
        else:
            self.release_finished()

    def flush(self) -> None:
        self._push_out_everything()
        while (transfer := self._oldest_write()) is not None:
            wait_for(transfer)
            del transfer  # It holds the storage that the next step releases.

    def release_finished(self) -> None:
        # A lock that is taken means that someone is at it, perhaps the very code that a signal interrupted.
        if (self._dead or self.policy.is_writing) and not self._lock.locked():
            self._oldest_write()

    def stop_transfers(self) -> None:
        with self._lock:
            self._rebuild()

    def _hold_bound(self, just_started: int, counters: Counters) -> None:
        while self.policy.must_wait(just_started):
            transfer = self._oldest_write()
            if transfer is not None and self.policy.must_wait(just_started):
                counters.stall_seconds += self._device.stall_on(transfer)
            del transfer

    @_step
    def _add(self, storage: torch.UntypedStorage, order: int, counters: Counters) -> tuple[Block, int]:
        self._poll(counters)
        started = self._push_out(self.policy.push_out_for_new_block())
        block = Block(storage, self._device.current_stream(), counters, self)
        entry = Entry(block.nbytes, order)
        # See "No finalizers" in docs/architecture.md.
        reference = weakref.ref(block, self._dead.append)
        self._entries[reference] = entry
        self._blocks[entry] = reference
        self.policy.held(entry)
        return block, started

    @_step
    def _demand(
        self, block: Block, order: int, counters: Counters
    ) -> tuple[torch.UntypedStorage | Transfer, int]:
        entry = self._entry_of(block)
        if not entry.visited and self.policy.is_held(entry):
            self._is_free(entry)  # If it was let go since the last poll, it no longer counts as in use.
        self.policy.unpacked(entry, order)
        found = self._storage_or_read(block)
        return found, self._advance(order, counters)

    @_step
    def _claim(self, block: Block) -> torch.UntypedStorage | Transfer:
        self.policy.held(self._entry_of(block))
        return self._storage_or_read(block)

    @_step
    def _follow(self, cursor: int, counters: Counters) -> int:
        return self._advance(cursor, counters)

    @_step
    def _push_out_everything(self) -> None:
        self.policy.poll(self._is_free, everything=True)
        self._push_out(self.policy.push_out_everything())
        self.backend.rest()

    @_step
    def _oldest_write(self) -> Transfer | None:
        entry = self.policy.oldest_write()
        block = entry and self._blocks[entry]()
        return block.transfer if block else None

    # The rest runs inside a step.

    def _storage_or_read(self, block: Block) -> torch.UntypedStorage | Transfer:
        stream = self._device.current_stream()
        try:
            if self._bring_back(block, stream):
                block.counters.prefetch_misses += 1
            if block.state is State.READING:
                assert block.transfer is not None
                if not block.transfer.done():
                    block.transfer.hurry()
                    return block.transfer
                block.finish_read()
        except OSError as error:
            raise OffloadError(
                f"Can't read {format_size(block.nbytes)} of saved activations back from "
                f"{self._directory_of(error)}: {error.strerror}. This step's gradients are incomplete."
            ) from error
        assert block.storage is not None
        if block.used_on(stream):
            self._device.share_with_current_stream(block.storage)
        return block.storage

    def _bring_back(self, block: Block, stream: int) -> bool:
        """Returns whether that took a new read."""
        if block.state is State.WRITING:
            block.recall_write()
        if block.state is not State.STORED:
            return False
        block.start_read(self.backend, stream)
        return True

    def _advance(self, cursor: int, counters: Counters) -> int:
        self._poll(counters)
        started = self._push_out(self.policy.push_out_behind(cursor))
        for entry in self.policy.prefetch(cursor):
            if block := self._blocks[entry]():
                try:
                    self._bring_back(block, self._device.current_stream())
                except (torch.OutOfMemoryError, OSError):
                    # There may be room by the time it is needed. If not, that is when to fail.
                    self.policy.written(entry)
                    break
        if not self.policy.has_away:
            self.backend.rest()
        self._note_peak(counters)
        return started

    def _push_out(self, entries: Iterator[Entry]) -> int:
        """Returns how many writes it started."""
        started = 0
        for entry in entries:
            block = self._blocks[entry]()
            if block is None:
                self.policy.forget(entry)
            elif block.state is State.READING:
                block.abandon_read()
                self.policy.written(entry)
            elif not block.is_free():
                self.policy.held(entry)
            else:
                try:
                    block.start_write(self.backend, self._device.current_stream(), self._max_rate)
                except OSError as error:
                    self._keep_after_failure(block, entry, error)
                else:
                    block.count_as_kept(Reason.NEEDED_SOON)
                    started += 1
        return started

    def _poll(self, counters: Counters) -> None:
        self.policy.poll(self._is_free)
        self._note_peak(counters)

    def _is_free(self, entry: Entry) -> bool:
        block = self._blocks[entry]()
        if block is None or not block.is_free():
            return False
        if not entry.visited:
            block.count_as_kept(Reason.KEEP if self.policy.keep else Reason.NEEDED_SOON)
        return True

    def _note_peak(self, counters: Counters) -> None:
        counters.peak_resident_bytes = max(counters.peak_resident_bytes, self.policy.resident_bytes)

    def _collect(self) -> None:
        while self._dead:
            if entry := self._entries.pop(self._dead.popleft(), None):
                del self._blocks[entry]
                self.policy.forget(entry)
                if not self._entries:
                    self.backend.rest()
        while entry := self.policy.oldest_write():
            block = self._blocks[entry]()
            if block is None:
                self.policy.forget(entry)
                continue
            if block.transfer is not None and not block.transfer.done():
                return
            try:
                block.finish_write()
            except OSError as error:
                self._scratch.report_failure(error.filename)
                self._keep_after_failure(block, entry, error)
            else:
                self.policy.written(entry)

    def _keep_after_failure(self, block: Block, entry: Entry, error: OSError) -> None:
        self.policy.stuck(entry)
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        reason = Reason.DISK_FULL if full else Reason.WRITE_FAILED
        block.count_as_kept(reason)
        directory = self._directory_of(error)
        self._notices.add(
            (directory, reason),
            f"Can't write saved activations to {directory}: {error.strerror}. They stay in memory, so "
            "results are exact but more memory is used. Offloading resumes once writes succeed.",
        )

    def _rebuild(self) -> None:
        self.policy = Policy(self.policy.keep, self.policy.window)
        self._entries = {reference: entry for reference, entry in self._entries.items() if reference()}
        self._blocks = {entry: reference for reference, entry in self._entries.items()}
        for reference, entry in self._entries.items():
            entry.place = None
            if block := reference():
                if block.state is State.WRITING:
                    block.recall_write()
                if block.state is State.READING:
                    block.abandon_read()
                block.transfer = None
                (self.policy.written if block.state is State.STORED else self.policy.held)(entry)
        self._interrupted = False

    def _entry_of(self, block: Block) -> Entry:
        return self._entries[weakref.ref(block)]

    def _directory_of(self, error: OSError) -> str:
        return error.filename or ", ".join(drive.directory for drive in self._scratch.drives)
