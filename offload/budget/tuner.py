"""`recompute="auto"` in a real run: measures the layers, and gives each call its level."""

import functools
import statistics
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from offload.budget.headroom import NO_GROWTH, UNLIMITED
from offload.budget.mix import Transport, choose_mix, growth_of
from offload.budget.target import MemoryTarget
from offload.engine.engine import Engine
from offload.model.layer_call import LayerCall, LayerListener
from offload.options import Level
from offload.recompute.levels import Cost, LayerCosts

# For a byte that goes to the drive and back. On a CPU, page faults, checksums and the kernel's I/O take the
# cores from training. On a GPU it is nearly free, but not worth wearing the drive for no gain.
SECONDS_PER_BYTE = {"cpu": 0.4e-9, "cuda": 0.02e-9}

_ASSUMED_DRIVE_SPEED = 1e9
_ASSUMED_BUS_SPEED = 20e9
_TOLERATED_STALL = 0.01
_BACK_OFF = 0.7


class InputSize(NamedTuple):
    elements: int
    longest_dimension: int
    """Attention can grow with its square."""

    @staticmethod
    def of(call: LayerCall) -> "InputSize":
        shapes = [tensor.shape for tensor in call.input_tensors() if not tensor.is_nested]
        lengths = (length for shape in shapes for length in shape[:-1])
        return InputSize(sum(shape.numel() for shape in shapes), max(lengths, default=0))


@dataclass
class _Call:
    """The n-th call of a layer in a step."""

    size: InputSize
    kind: Hashable = None
    costs: Callable[[], LayerCosts] | LayerCosts | None = None


class Tuner(LayerListener):
    """With a fixed level there is nothing to choose, but it still tells the target when inputs grow."""

    def __init__(self, engine: Engine, device: torch.device, target: MemoryTarget, recompute: str) -> None:
        self.device = device
        self._target = target
        self._engine = engine
        self._chooses = recompute == "auto"
        self._indices: weakref.WeakKeyDictionary[LayerCall, int] = weakref.WeakKeyDictionary()
        self._calls: list[_Call] = []
        self._mix: list[Level] = []
        self._next_call = 0
        self._trust_in_drive = 1.0
        self._drive_speed = 0.0
        self._chosen_for: Hashable = None
        self._costs: list[LayerCosts] = []
        target.expect(NO_GROWTH)

    @property
    def keeps_everything(self) -> bool:
        """Whether all that this step is expected to save fits in memory."""
        return self._target.allowance == UNLIMITED

    def step_begins(self, last_stall_seconds: float) -> None:
        target, self._next_call = self._target, 0
        if not (self._chooses and self._calls) or target.measuring:
            target.expect(NO_GROWTH)
            return
        if self._chosen_for is None:
            self._costs = self._smoothed_costs()
            self._drive_speed = self._engine.write_speed() or _ASSUMED_DRIVE_SPEED
        elif last_stall_seconds > _TOLERATED_STALL * 3 * sum(layer.forward_seconds for layer in self._costs):
            self._trust_in_drive = max(0.01, self._trust_in_drive * _BACK_OFF)
        # Small changes in the room, as from fragmentation, are no reason to choose again.
        situation = target.room * 128 // target.target, self._trust_in_drive, tuple(target.samples)
        if situation != self._chosen_for:
            self._chosen_for = situation
            weights = Counter(target.weights.bytes_by_place())
            ram = max(0, self._engine.config.host - weights["host"]) if self.device.type == "cuda" else 0
            speed = self._drive_speed * self._trust_in_drive
            transport = Transport(
                speed, SECONDS_PER_BYTE[self.device.type], ram, _ASSUMED_BUS_SPEED, weights["drive"]
            )
            self._mix = choose_mix(self._costs, target.samples, target.room, transport)
        target.expect(growth_of(self._costs, self._mix))

    def pre_forward(self, call: LayerCall) -> None:
        """Chooses the call's level. Where this chooses none, the call gets the most frugal."""
        index, self._next_call = self._next_call, self._next_call + 1
        self._target.layers = self._indices[call] = index
        if index == len(self._calls):
            self._calls.append(_Call(InputSize(0, 0)))
        known = self._calls[index]
        if (largest := InputSize(*map(max, InputSize.of(call), known.size))) != known.size:
            known.size = largest
            self._target.measure_again()
        if not self._chooses or self._target.is_exhausted:
            return
        if self._target.measuring or index >= len(self._mix):
            call.on_measured = functools.partial(self._measured, known, type(call.layer).__qualname__)
        else:
            call.level = self._mix[index]

    def post_forward(self, call: LayerCall) -> None:
        self._target.layers = self._next_call

    def pre_backward(self, call: LayerCall) -> None:
        self._target.layers = self._indices[call]

    def _measured(self, call: _Call, kind: Hashable, costs: Callable[[], LayerCosts]) -> None:
        call.kind, call.costs = (kind, call.size), costs
        self._chosen_for = None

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
                    level: cost._replace(
                        seconds=statistics.median(peer.levels[level].seconds for peer in peers)
                    )
                    for level, cost in costs.levels.items()
                },
            )
            for costs, peers in measured
        ]
