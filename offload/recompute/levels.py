"""What each level of recomputation costs a layer, and who chooses the level."""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from offload.model.layer_call import LayerCall, LayerListener
from offload.options import Level


class Cost(NamedTuple):
    nbytes: int
    """Saved beyond the layer's inputs."""
    seconds: float
    """Spent on recomputation."""
    unmovable_bytes: int = 0
    """Saved on top of `nbytes`, and bound to stay in memory: weights that were cast for the call, say."""


class LayerCosts(NamedTuple):
    forward_seconds: float
    levels: Mapping[Level, Cost]
    """Those that the layer may have. The first is the one that the step was measured with."""


class FixedLevels(LayerListener):
    """Gives the calls of layers these levels in turn, again and again."""

    def __init__(self, levels: Iterable[Level]) -> None:
        self._levels = itertools.cycle(levels)

    def pre_forward(self, call: LayerCall) -> None:
        if not call.is_nested:
            call.level = next(self._levels)


def frugal_level(recompute: str) -> Level:
    """The level that saves least, of those that the option allows."""
    return Level.ALL if recompute == "auto" else Level(recompute)
