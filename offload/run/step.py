"""One training step: every forward pass up to a backward, and every backward up to the next forward."""

import time
from collections import Counter

from offload.engine.counters import Counters
from offload.report.totals import Totals
from offload.stats import Stats


class Step:
    """Sums the counters of the offloaders that take part in one step."""

    def __init__(self) -> None:
        self.backward_began = False
        self.optimized_weights: set[int] = set()
        """The `id` of each weight that an optimizer has updated after this step."""
        self._began = time.monotonic()
        # With a fresh `to_ssd` for each forward, a step spans several offloaders.
        self._counters_at_start: dict[Counters, tuple[Stats, float]] = {}

    @property
    def has_forward(self) -> bool:
        return bool(self._counters_at_start)

    def count_in(self, counters: Counters) -> None:
        if counters not in self._counters_at_start:
            self._counters_at_start[counters] = counters.snapshot(""), counters.weight_stall_seconds

    def next(self) -> "Step":
        """Returns the following step, for a `with` block that spans several."""
        step = Step()
        for counters in list(self._counters_at_start):
            step.count_in(counters)
        return step

    def totals(self) -> Totals:
        """Returns what the step has done so far."""
        written, stalled, for_weights, kept = 0, 0.0, 0.0, Counter[str]()
        for counters, (before, for_weights_before) in list(self._counters_at_start.items()):
            now = counters.snapshot("")
            written += now.bytes_written - before.bytes_written
            stalled += now.stall_seconds - before.stall_seconds
            for_weights += counters.weight_stall_seconds - for_weights_before
            kept += Counter(now.bytes_kept) - Counter(before.bytes_kept)
        return Totals(time.monotonic() - self._began, stalled, for_weights, written, kept)
