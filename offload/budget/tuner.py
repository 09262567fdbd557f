"""Gives each call of a layer its level under `recompute="auto"`, and tells the target when inputs grow.

In a measuring step every call runs at its most frugal level, and reports what each level would cost. Later
steps follow the mix that `mix.py` chooses from those costs.
"""

import functools
import math
import statistics
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch

from offload.budget.drive_trust import DriveTrust
from offload.budget.headroom import NO_GROWTH, UNLIMITED
from offload.budget.input_size import InputSize, MeasuredSizes
from offload.budget.mix import Transport, choose_mix, growth_of
from offload.budget.target import MemoryTarget
from offload.engine.engine import Engine
from offload.model.layer_call import LayerCall, LayerListener
from offload.options import Level
from offload.recompute.levels import Cost, LayerCosts

# The time that a byte costs training when it goes to the drive and back. On a CPU, page faults, checksums and
# the kernel's I/O take the cores. On a GPU it is nearly free, but not worth wearing the drive for no gain.
SECONDS_PER_BYTE = {"cpu": 0.4e-9, "cuda": 0.02e-9}

_ASSUMED_DRIVE_SPEED = 1e9
_ASSUMED_BUS_SPEED = 20e9
# A step counts as stalled if it waits for this share of its layers' forward time, or 1% of the whole.
_TOLERATED_STALL = 0.03


@dataclass
class _CallHistory:
    """What measuring steps have shown of the n-th layer call in a step."""

    sizes: MeasuredSizes = field(default_factory=MeasuredSizes)
    kind: Hashable = None
    costs: LayerCosts | None = None
    """The costs for the input that saved most, which bound those of the others."""
    new_size: InputSize | None = None
    new_costs: Callable[[], LayerCosts] | None = None
    """Reading a GPU's timers waits for it, so the costs are asked for only when the step is over."""

    def accept_measurement(self) -> None:
        costs, old = self.new_costs() if self.new_costs else None, self.costs
        if self.new_size:
            self.sizes.add(self.new_size, _most_bytes(costs) if costs else 0)
        if costs and (
            old is None or old.levels.keys() != costs.levels.keys() or _most_bytes(costs) >= _most_bytes(old)
        ):
            self.costs = costs
        self.new_size = self.new_costs = None


class Tuner(LayerListener):
    """Serves the layers on one device.

    With a fixed level it chooses nothing, and only watches input sizes.
    """

    def __init__(self, engine: Engine, device: torch.device, target: MemoryTarget, recompute: str) -> None:
        self.device = device
        self._target = target
        self._engine = engine
        self._chooses = recompute == "auto"
        self._indices: weakref.WeakKeyDictionary[LayerCall, int] = weakref.WeakKeyDictionary()
        self._calls: list[_CallHistory] = []
        self._costs: list[LayerCosts] = []
        self._mix: list[Level] = []
        self._next_call = 0
        self._drive = DriveTrust(_ASSUMED_DRIVE_SPEED)
        self._situation: Hashable = None
        self._mix_by_scale: dict[float, list[Level]] = {}
        target.expect(NO_GROWTH)

    @property
    def keeps_everything(self) -> bool:
        """Whether all that this step is expected to save fits in memory."""
        return self._target.allowance == UNLIMITED

    def step_begins(self, last_stall_seconds: float) -> None:
        """`last_stall_seconds` is how long the last step waited for activations to be written or read."""
        self._next_call = 0
        self._target.expect(NO_GROWTH)
        if self._target.measuring:  # The step that was to measure never reached backward.
            return
        speed = self._engine.write_speed() or _ASSUMED_DRIVE_SPEED
        forward_seconds = sum(layer.forward_seconds for layer in self._costs)
        if any(history.new_size for history in self._calls):
            for history in self._calls:
                history.accept_measurement()
            self._costs, self._situation = self._smoothed_costs(), None
            self._drive = self._drive if self._mix else DriveTrust(speed)
        # A mix that saves no more than it must is not to blame for a stall.
        elif last_stall_seconds > _TOLERATED_STALL * forward_seconds and self._saves_extra():
            self._drive.step_stalled()
        else:
            self._drive.step_was_calm(speed)
        self._follow_best_mix()

    def forget_measurements(self) -> None:
        """The costs were measured with other settings. Each call is measured again when it next comes."""
        self._calls = [_CallHistory() for _ in self._calls]
        self._costs, self._mix = [], []

    def pre_forward(self, call: LayerCall) -> None:
        """Chooses the call's level. Where this chooses none, the call gets the most frugal."""
        target, size, index = self._target, InputSize.of(call), self._next_call
        target.layers = self._indices[call] = index
        if index == len(self._calls):
            self._calls.append(_CallHistory())
        history = self._calls[index]
        if not target.measuring and (scale := history.sizes.scale_of(size)) > target.scale:
            target.step_is_larger(scale, is_close=history.sizes.knows_trend)
            self._follow_best_mix()
        self._next_call += 1
        if target.measuring:
            history.new_size = size
        if not self._chooses or target.is_exhausted:
            return
        if target.measuring:
            history.kind = type(call.layer).__qualname__, size
            call.on_measured = functools.partial(setattr, history, "new_costs")
        else:
            call.level = self._mix[index]

    def post_forward(self, call: LayerCall) -> None:
        self._target.layers = self._next_call

    def pre_backward(self, call: LayerCall) -> None:
        # Untiled, what a layer saves replaces what it would recompute. In tiles it comes on top.
        self._target.layers = self._indices[call] + call.runs_in_tiles

    def _follow_best_mix(self) -> None:
        """Chooses the levels of this step's remaining calls, and tells the target what they will save."""
        target, scale = self._target, self._target.scale
        if not (self._chooses and self._costs) or target.measuring:
            return
        # Small changes in the room or the drives' speed are no reason to choose again.
        situation = (
            target.room * 128 // target.target,
            round(math.log(self._drive.speed, 1.2)),
            *target.samples,
        )
        if situation != self._situation:
            self._situation, self._mix_by_scale = situation, {}
        if scale not in self._mix_by_scale:
            # A step in which everything is `scale` times as large is like the measured one with less room.
            weights = Counter(target.weights.bytes_by_place())
            ram = max(0, self._engine.host_bytes - weights["host"]) if self.device.type == "cuda" else 0
            transport = Transport(
                drive_speed=self._drive.speed,
                seconds_per_byte=SECONDS_PER_BYTE[self.device.type],
                ram_bytes=int(ram / scale),
                ram_speed=_ASSUMED_BUS_SPEED,
                weight_bytes=int(weights["drive"] / scale),
            )
            self._mix_by_scale[scale] = choose_mix(
                self._costs, target.samples, int(target.room / scale), transport
            )
        self._mix = self._mix[: self._next_call] + self._mix_by_scale[scale][self._next_call :]
        target.expect(growth_of(self._costs, self._mix))

    def _saves_extra(self) -> bool:
        return bool(self._mix and growth_of(self._costs, self._mix).movable[-1])

    def _smoothed_costs(self) -> list[LayerCosts]:
        """Returns each call's costs. One timing is noisy, so calls of one kind share their median times."""
        by_kind: defaultdict[Hashable, list[LayerCosts]] = defaultdict(list)
        measured = []
        for history in self._calls:
            costs = history.costs or LayerCosts(0.0, {Level.NONE: Cost(0, 0.0)})
            by_kind[history.kind, *costs.levels].append(costs)
            measured.append((costs, by_kind[history.kind, *costs.levels]))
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


def _most_bytes(costs: LayerCosts) -> int:
    return max(cost.nbytes for cost in costs.levels.values())
