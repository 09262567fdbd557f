"""`recompute="auto"` in a real run: measures the layers, and gives each call its level."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch

from offload.config import Level
from offload.engine.engine import Engine
from offload.engine.target import MemoryTarget
from offload.model.mix import Cost, LayerCosts, Transport, choose_mix, extra_bytes

# Seconds for a byte that goes to the drive and back. On a CPU, page faults, checksums and the kernel's I/O
# take the cores from training. On a GPU it is nearly free, but not worth wearing the drive for no gain.
TOLLS = {"cpu": 0.4e-9, "cuda": 0.02e-9}

_ASSUMED_DRIVE_SPEED = 1e9
_ASSUMED_BUS_SPEED = 20e9
_TOLERATED_STALL = 0.01
_BACK_OFF = 0.7

InputSize = tuple[int, int]
"""The elements of a call's tensors, and their longest dimension, since attention can grow with its square."""


@dataclass
class _Call:
    """The n-th call of a layer in a step."""

    size: InputSize
    kind: Hashable = None
    costs: Callable[[], LayerCosts] | LayerCosts | None = None


class Tuner:
    """With a fixed level there is nothing to choose, but it still tells the target when inputs grow."""

    def __init__(self, engine: Engine, device: torch.device, target: MemoryTarget, chooses: bool) -> None:
        self.target = target
        self._engine = engine
        self._device = device
        self._chooses = chooses
        self._calls: list[_Call] = []
        self._mix: list[Level] = []
        self._step = -1
        self._next_call = 0
        self._trust_in_drive = 1.0
        self._drive_speed = 0.0
        self._chosen_for: Hashable = None
        self._costs: list[LayerCosts] = []
        self._stalled_before = 0.0

    def begin_call(self, size: InputSize, stall_seconds: float) -> tuple[int, Level | None]:
        """The call's number in the step, and its level, or `None` if it is to be measured."""
        self.target.forward_begins_if_over()
        if self._step != self.target.steps:
            self._begin_step(stall_seconds)
        index, self._next_call = self._next_call, self._next_call + 1
        self.target.layers = index
        if index == len(self._calls):
            self._calls.append(_Call((0, 0)))
        known = self._calls[index].size
        if size[0] > known[0] or size[1] > known[1]:
            self._calls[index].size = max(size[0], known[0]), max(size[1], known[1])
            self.target.measure_again()
        return index, None if self.target.measuring or index >= len(self._mix) else self._mix[index]

    def measured(self, index: int, kind: Hashable, costs: Callable[[], LayerCosts]) -> None:
        """`costs` is called in a later step, when a GPU's times are long since known."""
        self._calls[index].kind, self._calls[index].costs = (kind, self._calls[index].size), costs
        self._chosen_for = None

    def _begin_step(self, stall_seconds: float) -> None:
        stalled, self._stalled_before = stall_seconds - self._stalled_before, stall_seconds
        self._step, self._next_call = self.target.steps, 0
        if not (self._chooses and self._calls) or self.target.measuring:
            self.target.expect([0])
            return
        if self._chosen_for is None:
            self._costs = self._smoothed_costs()
            self._drive_speed = self._engine.write_speed() or _ASSUMED_DRIVE_SPEED
        elif stalled > _TOLERATED_STALL * 3 * sum(layer.forward_seconds for layer in self._costs):
            self._trust_in_drive = max(0.01, self._trust_in_drive * _BACK_OFF)
        # Small changes in the room, as from fragmentation, are no reason to choose again.
        situation = self.target.room * 128 // self.target.target, self._trust_in_drive
        if situation != self._chosen_for:
            self._chosen_for = situation
            ram = self._engine.config.host if self._device.type == "cuda" else 0
            speed = self._drive_speed * self._trust_in_drive
            transport = Transport(speed, TOLLS[self._device.type], ram, _ASSUMED_BUS_SPEED)
            self._mix = choose_mix(self._costs, self.target.moments, self.target.room, transport)
        self.target.expect(extra_bytes(self._costs, self._mix))

    def _smoothed_costs(self) -> list[LayerCosts]:
        """One timing is noisy, so layers of one kind share the median of theirs."""
        by_kind: defaultdict[Hashable, list[LayerCosts]] = defaultdict(list)
        measured = []
        for call in self._calls:
            if callable(call.costs):
                call.costs = call.costs()
            costs = call.costs or LayerCosts(0.0, {Level.NONE: Cost(0, 0.0)})
            by_kind[call.kind, *costs.levels].append(costs)
            measured.append((costs, by_kind[call.kind, *costs.levels]))
        return [
            LayerCosts(
                statistics.median(peer.forward_seconds for peer in peers),
                {
                    level: Cost(cost.nbytes, statistics.median(peer.levels[level].seconds for peer in peers))
                    for level, cost in costs.levels.items()
                },
            )
            for costs, peers in measured
        ]
