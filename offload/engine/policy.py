"""What to push out and what to prefetch, for one device. Pure: no torch, no I/O, no clock.

Time is counted in packs: every saved tensor gets the next number, its *order*. Backward visits the orders
roughly downwards, and the one that it last unpacked is its *cursor*.

Transfers in flight are bounded by a *window* of bytes. A *burst* is the few blocks that one pack pushes out,
such as a layer's input, its attention's output and the logsumexp. Backward wants them together too. On a GPU
a burst may be in flight as a whole, however large it is, so that it moves while the next layer computes.
Otherwise a hook would wait for one part of it before that layer's kernels were queued.
"""

import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator
from operator import attrgetter

from offload.engine.entries import ByArrival, ByOrder, Entry, Place
from offload.engine.revisits import RetainedGraph, Routes

# However large they are, so that a transfer can overlap the making of the next.
_BLOCKS_IN_FLIGHT = 2

# More blocks than this are no burst but a backlog, such as a cache that was dropped, and drain to the window.
_BLOCKS_PER_BURST = 8

# A step that saves little prefetches only this fraction of it at a time, or offloading would free nothing.
_WINDOWS_PER_STEP = 8

# Most storages are let go within a few packs. The rest are asked in turn, so that a hook's cost stays flat.
_FRESH_POLLED = 4
_LINGERING_POLLED = 2


class Policy:
    """The caller reports what happens, and carries out each yielded decision before it takes the next.

    An entry yielded for pushing out counts as being written until `written`, `stuck` or `held` is called.
    """

    def __init__(
        self, keep: int, window: int, allows_bursts: bool = False, blocks_ahead: int = sys.maxsize
    ) -> None:
        """Beyond `keep`, no more than `blocks_ahead` are prefetched, even if the window has room."""
        self.keep = keep
        self.window = window
        self._allows_bursts, self._blocks_ahead = allows_bursts, blocks_ahead
        self.strict = False
        """Never exceed `keep + window`, even if that leaves no transfer to overlap with computation."""
        self.prefetches_into_keep = True
        """Off under a target on the CPU, where reads don't land in the memory that kept blocks have freed."""
        self._routes: Routes = {}
        self._retained: RetainedGraph[Entry] | None = None  # That of the running backward.
        self.forget_everything()

    def forget_everything(self) -> None:
        self._fresh = ByArrival()  # Someone else may still hold the storage.
        self._lingering = ByArrival()  # The same, and it has been so for several packs.
        self._idle = ByOrder()  # Nothing else holds it, and backward hasn't used it yet.
        self._visited = ByOrder()  # Already unpacked, but the graph still holds it (`retain_graph`).
        self._stuck = ByArrival()  # Could leave memory, but its write failed.
        self._away = ByOrder()  # On disk or on the way there.
        self._writing = ByArrival()  # The part of `_away` that is still in memory.
        self._ahead = ByOrder()  # Prefetched or on the way back.
        self.writes = self._writing.entries
        """Oldest first. Not to be changed from outside."""
        self._saved_bytes = 0  # At the latest pack, resident or not.
        # What was saved, and what was away, when the last backward began. Passes without one don't count.
        self._expected_bytes = self._expected_away = 0
        self._backward_began = False
        self._foreseen: list[Entry] | None = None  # What is wanted next, where the cursor doesn't tell.
        self.prepared = range(0)
        """Cursors for which there is nothing more to prefetch just now."""

    @property
    def resident_bytes(self) -> int:
        """Bytes in memory that nothing else holds."""
        return self._waiting_bytes() + self._writing.nbytes + self._stuck.nbytes

    @property
    def movable_bytes(self) -> int:
        """Bytes that nothing else holds, in memory or not."""
        return self._waiting_bytes() + self._away.nbytes

    @property
    def held_bytes(self) -> int:
        return self._fresh.nbytes + self._lingering.nbytes

    @property
    def live_bytes(self) -> int:
        return self.movable_bytes + self.held_bytes + self._stuck.nbytes

    @property
    def has_away(self) -> bool:
        return bool(self._away.entries)

    @property
    def has_moves_in_backward(self) -> bool:
        """Whether `push_out_behind` or `prefetch` could decide anything."""
        return bool(self._away.entries or self._ahead.entries or self._visited.entries)

    @property
    def bytes_still_to_leave(self) -> int:
        """In this step, going by the last."""
        return self._expected_away - self._away.nbytes

    def is_held(self, entry: Entry) -> bool:
        return entry.place is self._fresh or entry.place is self._lingering

    def oldest_write(self) -> Entry | None:
        return next(iter(self.writes), None)

    def must_wait(self, just_started: int) -> bool:
        """Whether a hook must wait for the oldest write to hold the bound. It never waits for its own."""
        if self.strict:
            return (
                bool(self.writes) and self._waiting_bytes() + self._writing.nbytes > self.keep + self.window
            )
        over_keep = self._writing.nbytes + min(self._idle.nbytes, self.keep) - self.keep
        return (
            len(self.writes) > max(_BLOCKS_IN_FLIGHT, just_started)
            and over_keep > self.window
            # Half a window is for the small tensors that are saved right after a burst.
            and over_keep > self._largest_burst() + self.window // 2
        )

    # What happened

    def held(self, entry: Entry) -> None:
        fresh = self._fresh
        self._move(entry, fresh)
        if len(fresh.entries) > _FRESH_POLLED:
            self._move(next(iter(fresh.entries)), self._lingering)

    def packed_again(self, entry: Entry, order: int) -> None:
        self.held(entry)  # First, since the place that it leaves may be sorted by its order.
        entry.packs.append(order)
        entry.order, entry.visited, entry.graph = order, False, None

    def backward_begins(self, keeps_graph: bool) -> None:
        self._retained = RetainedGraph(self._routes) if keeps_graph else None

    def unpacked(self, entry: Entry, cursor: int) -> None:
        if not self._backward_began:
            self._expected_bytes = min(self._saved_bytes, self.movable_bytes)
            self._expected_away = self._away.nbytes + self._ahead.nbytes
        self.held(entry)
        # Its next pack further down, or else its last, where another backward would meet it first.
        entry.order = entry.packs[bisect_left(entry.packs, cursor) - 1]
        entry.visited = self._backward_began = True
        self._foreseen = None
        if entry.graph is None:
            if retained := self._retained:
                retained.add(entry)
                entry.graph = retained
        elif entry.graph is not self._retained:
            self._foreseen = entry.graph.revisit(entry)

    def written(self, entry: Entry) -> None:
        if entry in self.writes:
            self._writing.remove(entry)
        else:
            self._move(entry, self._away)

    def stuck(self, entry: Entry) -> None:
        self._move(entry, self._stuck)

    def forget(self, entry: Entry) -> None:
        self._move(entry, None)

    def poll(self, is_free: Callable[[Entry], bool], everything: bool = False) -> bool:
        """Asks which held storages have been let go, and returns whether any has."""
        found = list(filter(is_free, self._fresh.entries))
        if lingering := self._lingering.entries:
            misses = len(lingering) if everything else _LINGERING_POLLED
            missed: list[Entry] = []
            for entry in lingering:
                (found if is_free(entry) else missed).append(entry)
                if len(missed) == misses:
                    break
            for entry in missed:
                lingering.move_to_end(entry)
        for entry in found:
            self._move(entry, self._visited if entry.visited else self._idle)
        return bool(found)

    # What to do

    def push_out_for_new_block(self) -> Iterator[Entry]:
        """Oldest first: what exceeds `keep`, and early on what the last step says will exceed it."""
        idle, ahead = self._idle, self._ahead
        self._backward_began, self._foreseen = False, None
        while self._visited.entries:
            self._move(self._visited.entries[-1], idle)
        self._saved_bytes = idle.nbytes + ahead.nbytes + self._away.nbytes

        burst = []
        while idle.entries and (
            idle.nbytes > self.keep or self._away.nbytes < self._expected_bytes - self.keep
        ):
            burst.append(idle.entries[0])
            yield self._push_out(idle.entries[0])
        if self._allows_bursts and len(burst) <= _BLOCKS_PER_BURST:
            burst_bytes = sum(entry.nbytes for entry in burst)
            for entry in burst:
                entry.burst_bytes = burst_bytes
        while len(ahead.entries) > 1 and self._waiting_bytes() > self.keep + self.window:
            yield self._push_out(ahead.entries[0])

    def push_out_behind(self, cursor: int) -> Iterator[Entry]:
        """What backward has left alive or passed over, needed last first, once it outgrows the window."""
        ahead = self._ahead.entries
        if self._foreseen is None:
            while ahead and ahead[-1].order > cursor:
                self._move(ahead[-1], self._visited)
        else:
            for entry in [entry for entry in ahead if entry not in self._foreseen]:
                self._move(entry, self._visited)
        visited = self._visited.entries
        while (
            len(visited) > _BLOCKS_IN_FLIGHT
            and self._visited.nbytes > self.window
            and self._waiting_bytes() > self.keep + self.window
        ):
            yield self._push_out(visited[-1] if visited[-1].order > cursor else visited[0])

        # Prefetches for an older graph give way to the one whose backward is running.
        if len(ahead) > 1 and self._foreseen is None and (wanted := self._away.last_before(cursor)):
            while len(ahead) > 1 and ahead[0].order < wanted.order and not self._has_room_for(wanted):
                yield self._push_out(ahead[0])

    def push_out_everything(self) -> Iterator[Entry]:
        places: list[Place] = [self._stuck, self._idle, self._visited, self._ahead]
        for entry in [entry for place in places for entry in place.entries]:
            yield self._push_out(entry)

    def prefetch(self, cursor: int) -> Iterator[Entry]:
        """Newest first. The next block always comes; more fill the window, a burst or the rest of `keep`."""
        if self._foreseen is not None:
            yield from self._prefetch_foreseen(self._foreseen)
            return
        ahead = self._ahead.entries
        while entry := self._away.last_before(cursor):
            is_next = not self.strict and (not ahead or ahead[-1].order < entry.order)
            if not (is_next or self._has_room_for(entry)):
                break
            self._move(entry, self._ahead)
            yield entry
        self.prepared = range(ahead[-1].order if ahead else 0, cursor + 1)

    def _prefetch_foreseen(self, foreseen: list[Entry]) -> Iterator[Entry]:
        self.prepared = range(0)
        for entry in foreseen:
            if entry.place is self._away:
                is_next = not self.strict and entry is foreseen[0]
                if not (is_next or self._has_room_for(entry)):
                    return
                self._move(entry, self._ahead)
                yield entry

    def _has_room_for(self, entry: Entry) -> bool:
        window = self.window
        # The first backward may prefetch before it unpacks a block, which is when a step's size is noted.
        if step_bytes := self._expected_bytes or self._saved_bytes:
            window = min(window, max(window, step_bytes) // _WINDOWS_PER_STEP)
        if self.strict:
            is_wanted = self.prefetches_into_keep or 2 * self._ahead.nbytes <= window
            return is_wanted and self._waiting_bytes() + entry.nbytes <= self.keep + self.window
        if len(self._ahead.entries) >= self._blocks_ahead:
            return self._waiting_bytes() + entry.nbytes <= self.keep
        return (
            self._ahead.nbytes + entry.nbytes <= max(window, entry.burst_bytes)
            # A large block would otherwise start only when backward is about to ask for it.
            or self._ahead.nbytes < window < 2 * entry.nbytes
            or self._waiting_bytes() + entry.nbytes <= self.keep + window
        )

    def _largest_burst(self) -> int:
        return max(map(attrgetter("burst_bytes"), self.writes), default=0)

    def _waiting_bytes(self) -> int:
        return self._idle.nbytes + self._visited.nbytes + self._ahead.nbytes

    def _push_out(self, entry: Entry) -> Entry:
        self._move(entry, self._away)
        self._writing.add(entry)
        self.prepared = range(0)
        return entry

    def _move(self, entry: Entry, place: Place | None) -> None:
        if (previous := entry.place) is not None:
            previous.remove(entry)
            if previous is self._away and entry in self.writes:
                self._writing.remove(entry)
        if place is not None:
            place.add(entry)
        entry.place = place
