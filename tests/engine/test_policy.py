"""The policy as a state machine: any sequence of events must keep its promises."""

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from offload.engine.entries import Entry
from offload.engine.policy import Policy

WINDOW = 10
sizes = st.integers(1, 2 * WINDOW)
picks = st.integers(0, 1000)


class PolicyMachine(RuleBasedStateMachine):
    """Drives a policy as a scheduler does, and keeps its own account of where every block is."""

    @initialize(keep=st.sampled_from([0, 5, 40]))
    def begin(self, keep):
        self.policy = Policy(keep, WINDOW)
        self.where = {}  # held, free, writing, stored, fetched or stuck
        self.found_free = set()
        self.order = 0

    def entries(self, *places):
        return [entry for entry, place in self.where.items() if place in places]

    def total(self, *places):
        return sum(entry.nbytes for entry in self.entries(*places))

    def pick(self, index, *places):
        entries = self.entries(*places) if places else list(self.where)
        return entries[index % len(entries)]

    def is_free(self, entry):
        assert self.where[entry] in ("held", "free")
        if self.where[entry] == "free":
            self.found_free.add(entry)
        return entry in self.found_free

    def push_out(self, decisions):
        pushed = []
        for entry in decisions:
            assert self.where[entry] in ("free", "fetched", "stuck"), "only what nobody else holds may leave"
            self.found_free.discard(entry)
            if self.where[entry] == "fetched":
                self.where[entry] = "stored"
                self.policy.written(entry)
            else:
                self.where[entry] = "writing"
                pushed.append(entry)
        return pushed

    def hold_bound(self, started):
        while self.policy.must_wait(len(started)):
            assert self.policy.oldest_write() not in started, "a hook never waits for its own write"
            self.finish_write(True)
        in_flight = len(self.entries("writing"))
        assert in_flight <= max(2, len(started)) or self.total("writing") <= self.policy.keep + WINDOW

    @rule(nbytes=sizes)
    def pack_new(self, nbytes):
        self.policy.poll(self.is_free)
        waiting = set(self.found_free)
        started = self.push_out(self.policy.push_out_for_new_block())
        stayed = waiting & self.found_free
        assert all(gone.order < entry.order for gone in started for entry in stayed), "oldest first"
        self.hold_bound(started)
        # Prefetches that were passed over count as waiting too, so this is an upper bound.
        assert sum(entry.nbytes for entry in stayed) <= self.policy.keep

        self.order += 1
        entry = Entry(nbytes, self.order)
        self.where[entry] = "held"
        self.policy.held(entry)

    @precondition(lambda self: self.entries("held"))
    @rule(index=picks)
    def pack_again(self, index):
        self.order += 1
        self.policy.packed_again(self.pick(index, "held"), self.order)

    @precondition(lambda self: self.entries("held"))
    @rule(index=picks, everything=st.booleans())
    def let_go(self, index, everything):
        for entry in self.entries("held") if everything else [self.pick(index, "held")]:
            self.where[entry] = "free"

    @precondition(lambda self: self.entries("writing"))
    @rule(succeeds=st.booleans())
    def finish_write(self, succeeds):
        entry = self.policy.oldest_write()
        assert self.where[entry] == "writing"
        self.where[entry] = "stored" if succeeds else "stuck"
        (self.policy.written if succeeds else self.policy.stuck)(entry)

    @precondition(lambda self: self.where)
    @rule(index=picks, view=picks)
    def unpack(self, index, view):
        entry = self.pick(index)
        cursor = entry.packs[view % len(entry.packs)]
        self.where[entry] = "held"
        self.found_free.discard(entry)
        self.policy.unpacked(entry, cursor)
        self.policy.poll(self.is_free)
        started = self.push_out(self.policy.push_out_behind(cursor))

        wanted = sorted(self.entries("writing", "stored"), key=lambda entry: -entry.order)
        wanted = [entry for entry in wanted if entry.order < cursor]
        fetched = list(self.policy.prefetch(cursor))
        assert fetched == wanted[: len(fetched)], "newest first, with no gaps"
        if wanted and not fetched:
            assert any(wanted[0].order < other.order < cursor for other in self.entries("fetched"))
        if sum(entry.nbytes for entry in fetched) > self.policy.keep + WINDOW:
            *others, last = fetched
            assert sum(entry.nbytes for entry in others) < WINDOW < 2 * last.nbytes, (
                "only a large one overhangs"
            )
        self.where.update(dict.fromkeys(fetched, "fetched"))
        self.hold_bound([entry for entry in started if entry not in fetched])

    @precondition(lambda self: self.where)
    @rule(index=picks)
    def drop(self, index):
        entry = self.pick(index)
        del self.where[entry]
        self.found_free.discard(entry)
        self.policy.forget(entry)

    @rule()
    def flush(self):
        self.policy.poll(self.is_free, everything=True)
        self.push_out(self.policy.push_out_everything())
        assert self.entries("free", "fetched", "stuck") == []

    @invariant()
    def the_accounts_agree(self):
        found = sum(entry.nbytes for entry in self.found_free)
        assert self.policy.resident_bytes == found + self.total("writing", "fetched", "stuck")
        assert self.policy.has_away == bool(self.entries("writing", "stored"))


TestPolicy = PolicyMachine.TestCase
TestPolicy.settings = settings(
    max_examples=150,
    stateful_step_count=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)


@pytest.mark.parametrize(
    ("newest_first", "expected"),
    [([4, 4, 4], [4, 4]), ([1, 30, 1], [1, 30]), ([8, 8, 8], [8, 8]), ([30, 30], [30]), ([5, 5, 30], [5, 5])],
)
def test_a_large_block_is_prefetched_while_the_window_has_any_room(newest_first, expected):
    policy = Policy(0, WINDOW)
    for order, nbytes in enumerate(reversed(newest_first)):
        policy.written(Entry(nbytes, order))
    assert [entry.nbytes for entry in policy.prefetch(len(newest_first))] == expected


def test_polling_stays_short_however_much_is_held():
    policy, asked = Policy(0, WINDOW), []
    for order in range(1000):
        policy.poll(asked.append)
        policy.held(Entry(1, order))
    assert len(asked) < 12 * 1000


def test_a_crowd_that_is_let_go_at_once_is_found_at_once():
    policy = Policy(0, WINDOW)
    for order in range(100):
        policy.held(Entry(1, order))
    policy.poll(lambda entry: True)
    assert [entry.order for entry in policy.push_out_for_new_block()] == list(range(100))


@pytest.mark.parametrize(("blocks", "expected"), [(32, 4), (160, 16)])
def test_a_step_that_saves_little_prefetches_an_eighth_of_it(blocks, expected):
    policy, entries = Policy(keep=0, window=16), [Entry(1, order) for order in range(blocks + 1)]
    for entry in entries:
        policy.written(entry)
    assert list(policy.push_out_for_new_block()) == []
    policy.unpacked(entries[-1], blocks)
    assert len(list(policy.prefetch(blocks))) == expected


def test_the_first_prefetch_is_as_small_when_it_comes_before_any_unpack():
    policy = Policy(keep=0, window=16)
    for order in range(32):
        policy.written(Entry(1, order))
    assert list(policy.push_out_for_new_block()) == []
    assert len(list(policy.prefetch(32))) == 4
