"""Interleaves the things that are compared, and summarizes their noisy samples."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

_Item = TypeVar("_Item")

_CONFIDENCE = 0.95


def take_turns(items: Sequence[_Item], rounds: int) -> Iterator[_Item]:
    """Yields each item once a round. Every other round runs backwards, so that drift favours none of them."""
    for index in range(rounds):
        yield from reversed(items) if index % 2 else items


class Estimate(NamedTuple):
    """A median and its 95% confidence interval. With fewer than 9 samples, the interval is their range."""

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
        """Divides each sample by the baseline of its own round, which ran under much the same conditions."""
        return cls.of(sample / baseline for sample, baseline in zip(samples, baselines, strict=True))

    def format(self, spec: str = ".2f", unit: float = 1) -> str:
        median, low, high = (format(value / unit, spec) for value in self)
        return f"{median} [{low}, {high}]"


def caption(rounds: int) -> str:
    """Says what the figures and brackets of a table mean."""
    # Even the whole range of a few samples holds their median less often than that.
    spread = f"{_CONFIDENCE:.0%} interval" if 2 / 2**rounds <= 1 - _CONFIDENCE else "range"
    return f"medians of {rounds} round{'s' * (rounds > 1)} [{spread}]"


def summarize(samples: Sequence[float]) -> dict[str, object]:
    """Returns the estimate and the samples, for a JSON report."""
    return {**Estimate.of(samples)._asdict(), "samples": list(samples)}


def _samples_outside(count: int) -> int:
    """Returns how many samples lie outside the interval at each end.

    Whatever the distribution, the number of samples below its median is binomial.
    """
    outside, ways_to_miss = 0, 1 + count
    while 2 * ways_to_miss / 2**count <= 1 - _CONFIDENCE:
        outside += 1
        ways_to_miss += math.comb(count, outside + 1)
    return outside
