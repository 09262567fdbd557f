"""Taking turns, and summing up what was measured."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

_Contestant = TypeVar("_Contestant")

_CONFIDENCE = 0.95


def take_turns(contestants: Sequence[_Contestant], rounds: int) -> Iterator[_Contestant]:
    """Every other round runs backwards, so that a machine's drift, and going first, favour nobody."""
    for index in range(rounds):
        yield from reversed(contestants) if index % 2 else contestants


class Estimate(NamedTuple):
    """A median and its 95% confidence interval. With fewer than 9 samples, their whole range."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Iterable[float]) -> "Estimate":
        ordered = sorted(samples)
        outside = _samples_outside(len(ordered))
        return cls(statistics.median(ordered), ordered[outside], ordered[-1 - outside])

    @classmethod
    def of_ratios(cls, samples: Iterable[float], baselines: Iterable[float]) -> "Estimate":
        """Each sample over the baseline of its own round, which ran under much the same conditions."""
        return cls.of(sample / baseline for sample, baseline in zip(samples, baselines, strict=True))

    def format(self, spec: str = ".2f", unit: float = 1) -> str:
        median, low, high = (format(value / unit, spec) for value in self)
        return f"{median} [{low}, {high}]"


def caption(rounds: int) -> str:
    # Even the whole range of a few samples holds their median less often than that.
    spread = f"{_CONFIDENCE:.0%} interval" if 2 / 2**rounds <= 1 - _CONFIDENCE else "range"
    return f"medians of {rounds} round{'s' * (rounds > 1)} [{spread}]"


def summarize(samples: Sequence[float]) -> dict[str, object]:
    """For a JSON report."""
    return {**Estimate.of(samples)._asdict(), "samples": list(samples)}


def _samples_outside(count: int) -> int:
    """How many to drop at each end. Whatever the distribution, those below its median are binomial."""
    outside, ways_to_miss = 0, 1 + count
    while 2 * ways_to_miss / 2**count <= 1 - _CONFIDENCE:
        outside += 1
        ways_to_miss += math.comb(count, outside + 1)
    return outside
