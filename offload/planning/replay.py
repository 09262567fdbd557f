"""Plays a trace to the engine's own policy, with modelled transfers in place of real ones.

`_Replay` makes the same calls as the scheduler, in the same order.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from offload.engine.block import State
from offload.engine.devices import open_device
from offload.engine.policy import Entry, Policy
from offload.planning.link import Link, Queue, Transfer
from offload.planning.trace import Allocate, Compute, Drop, Event, Pack, Release, Trace, Unpack


class Curve(NamedTuple):
    """Memory over time: each size holds from its moment until the next."""

    seconds: list[float]
    nbytes: list[int]


@dataclass
class Outcome:
    """Of one step, once training has settled."""

    seconds: float = 0.0
    bytes_written: int = 0
    peak_away_bytes: int = 0
    peak_bytes: int = 0
    """On the device, with weights, gradients and optimizer state."""
    memory: Curve = field(default_factory=lambda: Curve([], []))


def replay(trace: Trace, link: Link, keep: int) -> Outcome:
    """Reports the second step, since the policy learns from the first. Both must fit, though."""
    policy = Policy(keep, open_device(trace.device).window)
    first = _Replay(trace, link, policy).run()
    second = _Replay(trace, link, policy).run()
    second.peak_bytes = max(first.peak_bytes, second.peak_bytes)
    return second


def replay_plain(trace: Trace) -> Outcome:
    """With a budget that nothing can exceed, no byte moves."""
    return _Replay(trace, Link(0, 0), Policy(sum(trace.sizes), window=0)).run()


@dataclass(eq=False)
class _Block:
    storage: int
    entry: Entry
    views: int = 1
    state: State = State.HELD
    transfer: Transfer = field(default_factory=lambda: Transfer(0.0))


class _Replay:
    def __init__(self, trace: Trace, link: Link, policy: Policy) -> None:
        self._trace = trace
        self._queue = Queue(link)
        self._policy = policy
        self._outcome = Outcome()
        self._by_order: dict[int, _Block] = {}
        self._by_storage: dict[int, _Block] = {}
        self._by_entry: dict[Entry, _Block] = {}
        self._in_use: set[int] = set()
        self._resident: set[int] = set()
        self._resident_bytes = trace.weight_bytes + trace.optimizer_bytes
        self._away_bytes = 0

    def run(self) -> Outcome:
        self._sample()
        for event in (*self._trace.forward, *self._trace.backward):
            self._play(event)
        self._sample()
        for entry in self._by_entry:
            self._policy.forget(entry)
        self._outcome.seconds = self._queue.now
        self._outcome.peak_bytes = max(self._outcome.memory.nbytes)
        return self._outcome

    def _play(self, event: Event) -> None:
        match event:
            case Compute(seconds):
                self._queue.elapse(seconds)
            case Allocate(storage):
                self._in_use.add(storage)
                self._account_for(storage)
            case Release(storage):
                self._in_use.discard(storage)
                self._account_for(storage)
            case Pack(order, storage):
                self._collect()
                if storage is not None and self._trace.sizes[storage]:
                    self._pack(order, storage)
            case Unpack(order):
                self._collect()
                if order in self._by_order:
                    self._fetch(self._by_order[order], order)
                elif self._policy.has_away and order not in self._policy.prepared:
                    self._hold_bound(self._advance(order))
            case Drop(order):
                if order in self._by_order:
                    self._drop(self._by_order.pop(order))

    def _pack(self, order: int, storage: int) -> None:
        if block := self._by_storage.get(storage):
            block.views += 1
            self._policy.packed_again(block.entry, order)
        else:
            self._policy.poll(self._is_free)
            started = self._push_out(self._policy.push_out_for_new_block())
            block = _Block(storage, Entry(self._trace.sizes[storage], order))
            self._by_storage[storage] = self._by_entry[block.entry] = block
            self._policy.held(block.entry)
            self._hold_bound(started)
        self._by_order[order] = block

    def _fetch(self, block: _Block, order: int) -> None:
        self._policy.unpacked(block.entry, order)
        self._bring_back(block)
        self._in_use.add(block.storage)
        if block.state is State.READING:
            self._queue.hurry(block.transfer)
        started = self._advance(order)
        if block.state is State.READING:
            self._queue.wait(block.transfer)
            self._collect()
            self._enter(block, State.HELD)
        self._hold_bound(started)

    def _drop(self, block: _Block) -> None:
        block.views -= 1
        if not block.views:
            del self._by_storage[block.storage], self._by_entry[block.entry]
            self._policy.forget(block.entry)
            self._enter(block, State.HELD)

    def _advance(self, cursor: int) -> int:
        self._policy.poll(self._is_free)
        started = self._push_out(self._policy.push_out_behind(cursor))
        for entry in self._policy.prefetch(cursor):
            self._bring_back(self._by_entry[entry])
        return started

    def _bring_back(self, block: _Block) -> None:
        if block.state is State.WRITING:
            self._enter(block, State.HELD)
        elif block.state is State.STORED:
            self._enter(block, State.READING)
            block.transfer = self._queue.read(block.entry.nbytes)

    def _push_out(self, entries: Iterator[Entry]) -> int:
        started = 0
        for entry in entries:
            block = self._by_entry[entry]
            if block.state is State.READING:
                self._enter(block, State.STORED)
                self._policy.written(entry)
            elif not self._is_free(entry):
                self._policy.held(entry)
            else:
                self._enter(block, State.WRITING)
                block.transfer = self._queue.write(entry.nbytes)
                started += 1
        return started

    def _hold_bound(self, just_started: int) -> None:
        while self._policy.must_wait(just_started) and (entry := self._policy.oldest_write()):
            self._queue.wait(self._by_entry[entry].transfer)
            self._collect()

    def _collect(self) -> None:
        while (entry := self._policy.oldest_write()) and not self._by_entry[entry].transfer.seconds_left:
            self._enter(self._by_entry[entry], State.STORED)
            self._policy.written(entry)
            self._outcome.bytes_written += entry.nbytes

    def _is_free(self, entry: Entry) -> bool:
        block = self._by_entry[entry]
        return block.state is State.HELD and block.storage not in self._in_use

    def _enter(self, block: _Block, state: State) -> None:
        """Any change of state ends the block's transfer. Only a held block takes no scratch space."""
        self._queue.cancel(block.transfer)
        self._away_bytes += block.entry.nbytes * ((block.state is State.HELD) - (state is State.HELD))
        self._outcome.peak_away_bytes = max(self._outcome.peak_away_bytes, self._away_bytes)
        block.state = state
        self._account_for(block.storage)

    def _account_for(self, storage: int) -> None:
        block = self._by_storage.get(storage)
        resident = storage in self._in_use or (block is not None and block.state is not State.STORED)
        if resident != (storage in self._resident):
            self._resident ^= {storage}
            self._resident_bytes += self._trace.sizes[storage] * (1 if resident else -1)
            self._sample()

    def _sample(self) -> None:
        self._outcome.memory.seconds.append(self._queue.now)
        self._outcome.memory.nbytes.append(self._resident_bytes)
