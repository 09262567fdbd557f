"""The sums of the counters over one training step, which the report and the warnings read."""

from collections import Counter
from typing import NamedTuple


class Totals(NamedTuple):
    seconds: float
    stall_seconds: float
    weight_stall_seconds: float
    """The part of `stall_seconds` that was spent waiting for streamed weights."""
    bytes_written: int
    bytes_kept: Counter[str]
    """The saved bytes that stayed in memory, by `Reason`."""
