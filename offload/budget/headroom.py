"""How much room a step leaves for saved activations. Pure, so the planner shares it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

UNLIMITED = 1 << 62


class Sample(NamedTuple):
    """The memory at one point in a step that kept nothing."""

    unmovable: int
    """What the engine can't move, above what was in use before the step."""
    movable: int
    """Saved bytes that it can move."""
    layers: int
    """How many of the model's layers have their activations among those."""


class Growth(NamedTuple):
    """For each `n`, how much more the first `n` layers save than when the samples were taken."""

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
    """Without those that another sample exceeds in every way."""
    kept: list[Sample] = []
    for sample in sorted(samples, reverse=True):
        if not any(other.movable >= sample.movable and other.layers >= sample.layers for other in kept):
            kept.append(sample)
    return kept


def allowance(samples: Iterable[Sample], room: int, growth: Growth = NO_GROWTH) -> int:
    """The most that the engine may hold, if the step is to grow by no more than `room`.

    A sample sets no limit if all that is saved by then fits, as at the end of backward, when gradients are
    largest.
    """
    expected = map(growth.applied_to, samples)
    limits = (room - each.unmovable for each in expected if each.unmovable + each.movable > room)
    return max(0, min(limits, default=UNLIMITED))
