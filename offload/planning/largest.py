"""`--seq max` and `--batch max`: the largest step that fits, for each way of training."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from offload.errors import OffloadError
from offload.options import Level
from offload.planning.estimates import Estimate, Estimator, Traces
from offload.planning.hardware import Hardware
from offload.planning.trace import Compute, Event, Trace

_PRECISION = 0.01
_MAX_TRIALS = 12


class SizeSearch:
    """Tracing is slow, so it is done at `base` and at twice that, and other sizes are scaled from those."""

    def __init__(
        self,
        traces_at: Callable[[int], Traces],
        mix_at: Callable[[Sequence[Level], int], Trace],
        hardware: Hardware,
        base: int,
        unit: int,
    ) -> None:
        self.small, self._large = traces_at(base), traces_at(2 * base)
        self._mix_at = mix_at
        self.hardware = hardware
        self._base = base
        self._unit = unit

    def largest(self, name: str) -> tuple[int, Estimate]:
        """The largest multiple of the unit that fits for this row, or else the unit, and its estimate."""
        # At its most frugal, "auto" is "all".
        size = self._search("recompute=all" if name == "recompute=auto" else name)
        while not (estimate := self._estimator(name, size).rows[name]()).fits and size > self._unit:
            size = max(
                self._unit, int(size * (1 - _PRECISION)) // self._unit * self._unit
            )  # A later step is higher.
        return size, estimate

    def _search(self, name: str) -> int:
        """Memory is nearly linear in the size, so each guess follows the line through the last two."""
        trials = {
            size: self._estimator(name, size).first_step(name)
            for size in (self._unit, max(2 * self._unit, self._base))
        }
        for _ in range(_MAX_TRIALS):
            fitting = max((size for size, trial in trials.items() if trial.fits), default=0)
            too_large = min((size for size in trials if size > fitting), default=math.inf)
            if not fitting or too_large - fitting <= max(self._unit, _PRECISION * fitting):
                break
            first, second = (fitting, int(too_large)) if too_large < math.inf else sorted(trials)[-2:]
            low, high = self._fullness(trials[first]), self._fullness(trials[second])
            guess = first + (second - first) * (1 - low) / (high - low) if high > low else 2 * second
            step = max(self._unit, _PRECISION * fitting / 2)
            guess = min(max(guess, fitting + step), too_large - step, 64 * fitting)
            size = max(fitting + self._unit, int(guess) // self._unit * self._unit)
            trials[size] = self._estimator(name, size).first_step(name)
        return max((size for size, trial in trials.items() if trial.fits), default=self._unit)

    def _fullness(self, estimate: Estimate) -> float:
        """Above 1, something is short."""
        hardware = self.hardware
        ram = estimate.host_bytes / max(1, hardware.ram) if estimate.name == "checkpoint+ram" else 0
        disk = estimate.scratch_bytes * hardware.ranks / hardware.drives.room
        return max(estimate._least_peak_bytes / hardware.usable_memory, ram, disk)

    def _estimator(self, name: str, size: int) -> Estimator:
        small, large, factor = self.small, self._large, size / self._base
        plain = _scaled(small.plain, large.plain, factor)
        checkpointed = (
            _scaled(small.checkpointed, large.checkpointed, factor) if "checkpoint" in name else None
        )
        is_auto = name == "recompute=auto"
        levels = {
            level: trace
            for level in Level
            if (is_auto or name == f"recompute={level}")
            and (trace := _scaled(small.levels[level], large.levels[level], factor))
        }
        with_mix = (lambda mix: self._mix_at(mix, size)) if is_auto else None
        traces = Traces(plain, checkpointed, levels, with_mix)
        # Searching for `keep` is slow. At the limit there is no room for any, unless RAM is what is short.
        return Estimator(traces, self.hardware, keep=None if name == "checkpoint+ram" else 0)


def _scaled(small: Trace | None, large: Trace | None, factor: float) -> Trace | None:
    """`large` is of twice the size. Each storage and each operator is taken to grow by a power of its own."""
    if small is None or large is None:
        return None
    if (len(small.sizes), len(small.forward), len(small.backward)) != (
        len(large.sizes),
        len(large.forward),
        len(large.backward),
    ):
        raise OffloadError("this model's operators change with the size of its input, so max can't be found")
    doublings = math.log2(factor)

    def grown(first: float, second: float) -> float:
        return float(first * (second / first) ** doublings) if first else 0.0

    def events(firsts: Sequence[Event], seconds: Sequence[Event]) -> list[Event]:
        return [
            Compute(grown(first.seconds, second.seconds))
            if isinstance(first, Compute) and isinstance(second, Compute)
            else second
            for first, second in zip(firsts, seconds, strict=True)
        ]

    return replace(
        large,
        sizes=[round(grown(first, second)) for first, second in zip(small.sizes, large.sizes, strict=True)],
        forward=events(small.forward, large.forward),
        backward=events(small.backward, large.backward),
    )
