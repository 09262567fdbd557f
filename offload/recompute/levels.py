"""What each level of recomputation costs a layer. `budget/` chooses the levels from these costs."""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from offload.model.layer_call import LayerCall, LayerListener
from offload.options import Level


class Cost(NamedTuple):
    nbytes: int
    """The bytes that the layer saves beyond its inputs."""
    seconds: float
    """The time that backward spends on recomputation."""
    unmovable_bytes: int = 0
    """Further saved bytes that have to stay in memory, such as weights that were cast for the call."""


class LayerCosts(NamedTuple):
    forward_seconds: float
    levels: Mapping[Level, Cost]
    """The cost of each level that this layer allows. The step was measured with the first."""


class FixedLevels(LayerListener):
    """Gives the calls of layers these levels in turn, again and again."""

    def __init__(self, levels: Iterable[Level]) -> None:
        self._levels = itertools.cycle(levels)

    def pre_forward(self, call: LayerCall) -> None:
        if not call.is_nested:
            call.level = next(self._levels)


def frugal_level(recompute: str) -> Level:
    """Returns the level that keeps the fewest bytes for backward, of those that `recompute` allows."""
    return Level.ALL if recompute == "auto" else Level(recompute)
