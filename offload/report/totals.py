"""What a step has done."""

from collections import Counter
from typing import NamedTuple


class Totals(NamedTuple):
    seconds: float
    stall_seconds: float
    bytes_written: int
    bytes_kept: Counter[str]
    """By reason."""
