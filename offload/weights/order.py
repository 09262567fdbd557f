"""Predicts which layers run next, and chooses those worth keeping. The planner uses the same code."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Literal, NamedTuple

LAYERS_AHEAD = 2
"""This many layers are read while one runs. With only one, the drive would idle after each slow layer."""

# Generation runs each layer once for every token, and all of those calls are alike.
_MOST_REPEATS = 8

PassKind = Literal["inference", "forward", "backward"]


class Visit(NamedTuple):
    """One use of a layer's weights."""

    layer: int
    phase: PassKind


class LayerOrder:
    """Predicts that each visit is followed by the one that followed it last time.

    Until it has seen that, it predicts the model's own order in forward, and the reverse in backward.
    """

    def __init__(self, layer_count: int) -> None:
        self.latest: Visit | None = None
        self._last_layer = layer_count - 1
        # How often each layer has run in this phase, which tells a step's first forward from its second.
        self._repeats: Counter[int] = Counter()
        self._followers: dict[tuple[Visit, int], Visit] = {}

    def visit(self, visit: Visit) -> None:
        if visit != self.latest:
            if self.latest:
                self._followers[self.latest, self._repeats[self.latest.layer]] = visit
            _count(self._repeats, self.latest, visit)
            self.latest = visit

    def upcoming(self) -> Iterator[Visit]:
        """Yields the predicted visits, for as long as a forward and a backward would take."""
        visit, repeats = self.latest, self._repeats.copy()
        for _ in range(2 * (self._last_layer + 1)):
            if visit:
                follower = self._followers.get((visit, repeats[visit.layer])) or self._usual_follower(visit)
                _count(repeats, visit, follower)
                yield (visit := follower)

    def layers_ahead(self, kept: Container[int]) -> list[int]:
        """Returns the next layers that have to be read, which leaves out those that are `kept` in memory."""
        ahead: list[int] = []
        for layer, _ in self.upcoming():
            if layer not in kept and layer not in ahead and self.latest and layer != self.latest.layer:
                ahead.append(layer)
            if len(ahead) == LAYERS_AHEAD:
                break
        return ahead

    def _usual_follower(self, visit: Visit) -> Visit:
        layer, phase = visit
        if phase == "backward":
            return Visit(layer - 1, phase) if layer else Visit(0, "forward")
        if layer < self._last_layer:
            return Visit(layer + 1, phase)
        return Visit(layer, "backward") if phase == "forward" else Visit(0, phase)


def _count(repeats: Counter[int], before: Visit | None, visit: Visit) -> None:
    if before and before.phase != visit.phase:
        repeats.clear()
    repeats[visit.layer] = min(repeats[visit.layer] + 1, _MOST_REPEATS)


def spread_out(layer_count: int) -> list[int]:
    """Orders the layers so that any first few are evenly spaced: 0, 4, 2, 6, 1, 5, 3, 7 for eight.

    If those few are kept in memory, the drive has time to read the others while they run.
    """
    bits = max(1, (layer_count - 1).bit_length())
    return sorted(range(layer_count), key=lambda layer: f"{layer:0{bits}b}"[::-1])


def layers_that_fit(sizes: Sequence[int], room: int, taken: Container[int] = ()) -> set[int]:
    """Returns evenly spaced layers that fit in `room` together, and aren't among those `taken`."""
    chosen = set()
    for layer in spread_out(len(sizes)):
        if layer not in taken and 0 < sizes[layer] <= room:
            chosen.add(layer)
            room -= sizes[layer]
    return chosen


def layers_to_keep(sizes: Sequence[int], room: int) -> tuple[set[int], int]:
    """Returns the layers that fit in `room` beside those being read, and how much of it they take."""
    # If all layers stay, none is being read, and that memory is free for them too.
    extra_for_all = sum(sorted(filter(None, sizes))[LAYERS_AHEAD + 1 :])
    if room > 0 and extra_for_all <= room:
        return {layer for layer, size in enumerate(sizes) if size}, extra_for_all
    chosen = layers_that_fit(sizes, room)
    return chosen, sum(sizes[layer] for layer in chosen)
