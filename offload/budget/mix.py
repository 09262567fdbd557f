"""Chooses the *mix*, which is a level of recomputation for each layer call in a step.

It is a pure function of measured costs, so a real run and the planner choose alike.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from offload.budget.headroom import Growth, Sample, allowance
from offload.options import Level
from offload.recompute.levels import Cost, LayerCosts

# A drive's speed varies, so only this much of it is counted on.
_USABLE_BANDWIDTH = 0.8
# A stall is less predictable than recomputation, and so weighs more.
_STALL_WEIGHT = 2
_BACKWARD_OVER_FORWARD = 2
LEAST_GAIN_FROM_WRITING = 0.05
"""Writes wear a drive out, so they must shorten the step by this share."""


class Transport(NamedTuple):
    """The drives and the pinned RAM, which take the saved bytes that don't fit on the device."""

    drive_speed: float
    seconds_per_byte: float
    """The time that computation loses for each byte that goes there and back."""
    ram_bytes: int = 0
    ram_speed: float = 1.0
    weight_bytes: int = 0
    """Streamed weights that the drive also has to read, in forward and again in backward."""


class _Candidate(NamedTuple):
    mix: list[Level]
    seconds: float
    """The estimated time of all layers, in forward and backward."""
    bytes_written: float


def choose_mix(
    layers: Sequence[LayerCosts], samples: Sequence[Sample], room: int, transport: Transport
) -> list[Level]:
    """Returns the fastest levels for a step that may grow by `room` bytes.

    The search starts with every call at its most frugal level. It then relaxes one call at a time: where a
    byte saves the most time, and among equals the latest call, whose tensors backward needs first. The
    fastest mix along that path wins, unless it writes more than another and gains little by that.
    """
    mix = [next(iter(layer.levels)) for layer in layers]
    candidates = [_evaluate(layers, mix, samples, room, transport)]
    upgrades = [
        (gain, index, level) for index, layer in enumerate(layers) for gain, level in _upgrades(layer.levels)
    ]
    for _, index, level in sorted(upgrades, key=lambda upgrade: upgrade[:2], reverse=True):
        mix[index] = level
        if (candidate := _evaluate(layers, mix, samples, room, transport)).seconds < math.inf:
            candidates.append(candidate)
    candidates.reverse()  # Among equals, the one that recomputes least wins.
    fastest = min(candidates, key=lambda each: each.seconds)
    sparing = min(candidates, key=lambda each: (each.bytes_written, each.seconds))
    return (fastest if fastest.seconds <= (1 - LEAST_GAIN_FROM_WRITING) * sparing.seconds else sparing).mix


def growth_of(layers: Sequence[LayerCosts], mix: Sequence[Level]) -> Growth:
    """Returns how many more bytes the layers save at these levels than at those they were measured with."""
    costs = [
        (layer.levels[level], next(iter(layer.levels.values())))
        for layer, level in zip(layers, mix, strict=True)
    ]
    unmovable = (chosen.unmovable_bytes - measured.unmovable_bytes for chosen, measured in costs)
    movable = (chosen.nbytes - measured.nbytes for chosen, measured in costs)
    return Growth([0, *itertools.accumulate(unmovable)], [0, *itertools.accumulate(movable)])


def _upgrades(levels: Mapping[Level, Cost]) -> Iterator[tuple[float, Level]]:
    """Yields a layer's next levels towards recomputing less, each with the seconds that it
    saves for a byte.
    """
    (_, current), *ahead = levels.items()
    while ahead := [(level, cost) for level, cost in ahead if cost.seconds < current.seconds]:
        gains = [(current.seconds - cost.seconds) / max(1, _size(cost) - _size(current)) for _, cost in ahead]
        level, current = ahead[gains.index(max(gains))]
        yield max(gains), level


def _size(cost: Cost) -> int:
    return cost.nbytes + cost.unmovable_bytes


def _evaluate(
    layers: Sequence[LayerCosts],
    mix: Sequence[Level],
    samples: Sequence[Sample],
    room: int,
    transport: Transport,
) -> _Candidate:
    """Estimates a mix's time, from its recomputation and from the stalls on the bytes that must move."""
    recomputing = sum(layer.levels[level].seconds for layer, level in zip(layers, mix, strict=True))
    growth = growth_of(layers, mix)
    if any(growth.applied_to(sample).unmovable > room for sample in samples):
        return _Candidate(list(mix), math.inf, math.inf)
    extra = growth.movable
    measured = max((sample.movable for sample in samples), default=0)
    held = allowance(samples, room, growth)
    moved = max(0, measured + extra[-1] - held)

    # The oldest bytes leave first, and none can be written before its layer has run.
    clock = drive_done = 0.0
    unwritten = to_disk = max(0, moved - transport.ram_bytes)
    speed = transport.drive_speed * _USABLE_BANDWIDTH
    for index, layer in enumerate(layers):
        nbytes = min(unwritten, measured // len(layers) + extra[index + 1] - extra[index])
        drive_done = max(drive_done, clock) + (nbytes + transport.weight_bytes / len(layers)) / speed
        clock += layer.forward_seconds
        unwritten -= nbytes
    stall = max(0.0, drive_done - clock)
    if transport.ram_bytes:
        stall = max(stall, moved / transport.ram_speed - clock)
    # With no room for a layer's input in flight, computation waits for each write and each read.
    exposed = max(0.0, 1 - held / max(1, measured // len(layers)))
    stall = max(stall, exposed * to_disk / transport.drive_speed)

    # Backward recomputes while it would wait for reads, so only the longer of the two counts.
    waiting_for_reads = (to_disk + transport.weight_bytes) / speed - _BACKWARD_OVER_FORWARD * clock
    lost = max(recomputing, waiting_for_reads) + moved * transport.seconds_per_byte + _STALL_WEIGHT * stall
    return _Candidate(list(mix), (1 + _BACKWARD_OVER_FORWARD) * clock + lost, to_disk)
