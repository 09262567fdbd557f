"""Computes how many saved bytes the engine may hold in memory, which is called its *allowance*.

The *room* is how far a step may grow before it reaches the target. Suppose that it is 10 GiB, and that a
measured step had these two samples:

    in the loss             7 GiB of temporaries    20 GiB saved
    at the end of backward  9 GiB of gradients       0 GiB saved

The first leaves 3 GiB for saved tensors. The second sets no limit, since all that is saved by then fits. So
the allowance is 3 GiB.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

UNLIMITED = 1 << 62


class Sample(NamedTuple):
    """The memory at one point in a step that kept nothing."""

    unmovable: int
    """The bytes that the engine can't move, above what was in use before the step."""
    movable: int
    """The saved bytes that it can move."""
    layers: int
    """The number of layer calls whose activations are among those."""


class Growth(NamedTuple):
    """How many more bytes the first `n` layer calls save than in the measured step, for each `n`."""

    unmovable: Sequence[int] = (0,)
    movable: Sequence[int] = (0,)

    def after(self, layers: int) -> tuple[int, int]:
        index = min(layers, len(self.movable) - 1)
        return self.unmovable[index], self.movable[index]

    def applied_to(self, sample: Sample) -> Sample:
        unmovable, movable = self.after(sample.layers)
        return Sample(sample.unmovable + unmovable, sample.movable + movable, sample.layers)


NO_GROWTH = Growth()


def tightest(samples: Iterable[Sample]) -> list[Sample]:
    """Returns the samples that can limit the allowance, which are those that no other exceeds
    in every way.
    """
    kept: list[Sample] = []
    for sample in sorted(samples, reverse=True):
        if not any(other.movable >= sample.movable and other.layers >= sample.layers for other in kept):
            kept.append(sample)
    return kept


def allowance(samples: Iterable[Sample], room: int, growth: Growth = NO_GROWTH) -> int:
    """Returns the most that the engine may hold, if the step is to grow by no more than `room`."""
    expected = map(growth.applied_to, samples)
    limits = (room - each.unmovable for each in expected if each.unmovable + each.movable > room)
    return max(0, min(limits, default=UNLIMITED))
