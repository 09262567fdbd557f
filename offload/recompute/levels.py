"""What each level of recomputation costs a layer, and who chooses the level."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple, Protocol

import torch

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


class InputSize(NamedTuple):
    elements: int
    longest_dimension: int
    """Attention can grow with its square."""


class Choice(NamedTuple):
    level: Level
    measure: Callable[[Hashable, Callable[[], LayerCosts]], None] | None = None
    """If given, it wants the kind of layer and its costs. It asks for those later, when a GPU is done."""
    resume: Callable[[], None] | None = None
    """If given, it wants to know when backward is in this call."""


class LevelChooser(Protocol):
    def choose_level(self, device: torch.device, size: InputSize) -> Choice:
        """For a call of a layer that is about to run in forward."""

    def layer_ends(self) -> None: ...


class FixedLevels:
    """Gives the calls of layers these levels in turn, again and again."""

    def __init__(self, levels: Iterable[Level]) -> None:
        self.levels = itertools.cycle(levels)

    def choose_level(self, device: torch.device, size: InputSize) -> Choice:
        return Choice(next(self.levels))

    def layer_ends(self) -> None:
        pass


def frugal_level(recompute: str) -> Level:
    """The level that saves least, of those that the option allows."""
    return Level.ALL if recompute == "auto" else Level(recompute)
