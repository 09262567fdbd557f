"""Compares the results of two runs of a step, either bit for bit or within rounding."""

import math
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch

from offload.api.step_results import Result

# Each pair has the largest difference that rounding explains, relative to a result's norm, and a floor for
# that norm, as a share of the largest gradient's. The floor is for a gradient that should be zero, such as
# that of a key's bias, which consists of rounding errors alone.
_ROUNDING, _ROUNDING_IN_HALF = (1e-3, 1e-3), (0.1, 0.03)


def first_difference(expected: list[Result], actual: list[Result]) -> str | None:
    """Returns the name of the first result that has no bitwise equal in the other list, if there is one."""
    # Tiles and checkpoints reorder the graph, so results are matched by name and not by position.
    unmatched = Counter((result.name, result.digest) for result in actual)
    for name, digest, *_ in expected:
        if not unmatched[name, digest]:
            return name
        unmatched[name, digest] -= 1
    return next((name for name, _ in +unmatched), None)


class LargestDifference(NamedTuple):
    distance: float
    name: str
    is_rounding: bool


def largest_difference(untiled: list[Result], tiled: list[Result]) -> LargestDifference:
    """Finds the result that tiles moved furthest for its norm, and whether rounding explains that."""
    counts = Counter(each.name for each in untiled)
    counts.subtract(each.name for each in tiled)
    if missing := next((name for name, count in counts.items() if count), None):
        return LargestDifference(math.inf, missing, False)
    tolerance, floor_share = _ROUNDING_IN_HALF if untiled[0].is_low_precision else _ROUNDING
    norm_floor = floor_share * max(_norm(each.values) for each in untiled[1:])
    by_name = defaultdict(list)  # A tensor outside any model is named by its shape, so names can repeat.
    for each in tiled:
        by_name[each.name].append(each.values)
    distance, name = max(
        (
            min(
                _distance(each.values, got, norm_floor * (each is not untiled[0]))
                for got in by_name[each.name]
            ),
            each.name,
        )
        for each in untiled
    )
    return LargestDifference(distance, name, distance <= tolerance)


def _distance(expected: Any, actual: Any, norm_floor: float) -> float:
    if expected.shape != actual.shape or not torch.equal(expected.isfinite(), actual.isfinite()):
        return math.inf
    return _norm(actual - expected) / max(_norm(expected), norm_floor, 1e-30)


def _norm(values: Any) -> float:
    return float(values.abs().nan_to_num(0, 0, 0).double().norm())
