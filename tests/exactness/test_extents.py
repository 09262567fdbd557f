"""The extent allocator against a model that tracks every unit."""

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, invariant, multiple, rule

from offload.storage.scratch.extents import FreeExtents


def units_of(extents):
    return [unit for offset, length in extents for unit in range(offset, offset + length)]


@seed(0)
class Allocator(RuleBasedStateMachine):
    taken = Bundle("taken")

    def __init__(self):
        super().__init__()
        self.extents = FreeExtents()
        self.free = set()
        self.size = 0
        self.grow(30)

    @rule(length=st.integers(1, 12))
    def grow(self, length):
        self.give_back((self.size, length))
        self.size += length

    @rule(target=taken, length=st.integers(1, 12))
    def take(self, length):
        extents = self.extents.take(length)
        if length > len(self.free):
            assert extents is None
            return multiple()
        # The lowest free units, in as few pieces as they allow.
        assert units_of(extents) == sorted(self.free)[:length]
        assert all(length > 0 for _, length in extents)
        assert not {offset for offset, _ in extents} & {sum(extent) for extent in extents}
        self.free -= set(units_of(extents))
        return multiple(*extents)

    @rule(extent=consumes(taken))
    def give_back(self, extent):
        self.extents.add(extent)
        self.free |= set(units_of([extent]))

    @invariant()
    def nothing_is_lost(self):
        assert self.extents.total() == len(self.free)


TestAllocator = Allocator.TestCase
TestAllocator.settings = settings(
    max_examples=40,
    stateful_step_count=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
