"""How much room a step leaves for saved activations. Pure, so the planner shares it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

UNLIMITED = 1 << 62


class Moment(NamedTuple):
    """One point in a step that kept nothing in memory."""

    other: int
    """Memory that the engine can't move, above what was in use before the step."""
    saved: int
    """Saved bytes that it can move."""
    layers: int
    """How many of the model's layers have their activations among those."""


def tightest(moments: Iterable[Moment]) -> list[Moment]:
    """Without those that another moment exceeds in every way."""
    kept: list[Moment] = []
    for moment in sorted(moments, reverse=True):
        if not any(other.saved >= moment.saved and other.layers >= moment.layers for other in kept):
            kept.append(moment)
    return kept


def allowance(moments: Iterable[Moment], room: int, extra: Sequence[int] = (0,)) -> int:
    """The most that the engine may hold, if the step is to grow by no more than `room`.

    `extra[n]` is how much more the first `n` layers will save than when the moments were measured. A moment
    sets no limit if all that is saved by then fits, as at the end of backward, when gradients are largest.
    """
    limits = (
        room - moment.other
        for moment in moments
        if moment.other + moment.saved + extra[min(moment.layers, len(extra) - 1)] > room
    )
    return max(0, min(limits, default=UNLIMITED))
