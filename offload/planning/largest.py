"""Searches for the largest size that fits, for `--seq max` and `--batch max`."""

import math
from collections.abc import Callable

PRECISION = 0.01
_MAX_TRIALS = 12
_MOST_GROWTH = 64
# A guess aims just below the limit, so that it is likely to be the last.
_AIM = 1 - PRECISION / 4


def largest_size(fullness: Callable[[int], float], empty: float, first: int, unit: int) -> int:
    """Returns the largest multiple of `unit` whose fullness is at most 1, or `unit` if there is none.

    Each trial records a trace, which is slow. So the search assumes that the fullness above `empty` grows as
    a power of the size, and tries next where that curve reaches 1.
    """
    if empty >= 1:
        return unit
    trials, size = {}, first
    for _ in range(_MAX_TRIALS):
        trials[size] = max((fullness(size) - empty) / (1 - empty), 1 / _MOST_GROWTH)
        fitting = max((each for each, share in trials.items() if share <= 1), default=0)
        too_large = min((each for each in trials if each > fitting), default=math.inf)
        limit = _limit(trials)
        step = max(unit, PRECISION * fitting)
        if too_large <= fitting + step or (len(trials) > 1 and fitting <= limit < fitting + step):
            break
        if not fitting < limit < too_large:
            limit = min((fitting + too_large) / 2, 2 * fitting or math.inf)
        size = max(fitting + unit, int(min(limit * _AIM, too_large - 1)) // unit * unit)
    return fitting or unit


def _limit(trials: dict[int, float]) -> float:
    """Returns the size at which a power curve through the two trials nearest to 1 reaches it."""
    nearest, *others = sorted(trials, key=lambda size: abs(math.log(trials[size])))
    power = math.log(trials[others[0]] / trials[nearest]) / math.log(others[0] / nearest) if others else 1
    growth = -math.log(trials[nearest]) / (power if power > 0 else 1)
    return nearest * math.exp(min(growth, math.log(_MOST_GROWTH)))
