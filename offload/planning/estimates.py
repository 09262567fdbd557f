"""Computes the rows of a plan: what each way of training would cost on given hardware.

A row combines a *mode*, which is how the step was run when it was traced, with a destination for the
activations that it saves. `ROWS` lists them. The figures come from replaying that mode's trace.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from offload.budget.headroom import NO_GROWTH, UNLIMITED
from offload.budget.mix import Transport, choose_mix, growth_of
from offload.budget.tuner import SECONDS_PER_BYTE
from offload.options import Level, ModelConfig
from offload.planning.hardware import Hardware
from offload.planning.replay import Destinations, Keep, Replay, ReplayResult, replay, replay_plain
from offload.planning.simulated_storage import Curve
from offload.planning.trace import Trace
from offload.recompute.levels import Cost, LayerCosts

Mode = Literal["plain", "checkpoint"] | Level | tuple[Level, ...]
"""Plain training, the model's own checkpointing, or `attach` with one level or a level for each call."""

# The search for the largest `keep` that fits tells about this many sizes apart.
_KEEP_RESOLUTION = 64
_SECONDS_A_DAY = 24 * 3600
_TERABYTE = 1e12


class Row(NamedTuple):
    mode: Mode
    destination: Literal["device", "drive", "ram", "target"]
    """Where saved activations go. With "target", the `memory` option spreads them over the other three."""


AUTO = "recompute=auto"
ROWS = {
    "plain": Row("plain", "device"),
    "checkpoint": Row("checkpoint", "device"),
    "offload": Row("plain", "drive"),
    "checkpoint+ram": Row("checkpoint", "ram"),
    "checkpoint+offload": Row("checkpoint", "drive"),
    **{f"recompute={level}": Row(level, "target") for level in Level},
    AUTO: Row(Level.ALL, "target"),  # Its first step recomputes everything.
}
"""The rows by name, from the simplest to the most involved."""


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The figures for one row of a plan. docs/will-it-help.md explains each field."""

    name: str
    peak_bytes: int
    fits: bool
    short_of: Literal["memory", "ram", "disk"] | None
    step_seconds: float
    slowdown: float
    keep_bytes: int | None
    host_bytes: int
    scratch_bytes: int
    bytes_written: int
    terabytes_per_day: float
    drive_life_days: float | None
    recompute: str | None = None
    mix: Mapping[str, int] | None = None
    seq: int | None = None
    batch: int | None = None
    tile: bool | int | str = False
    tile_layers: bool = False
    streams_weights: bool = False
    weight_bytes_read: int = 0
    weight_stall_seconds: float = 0.0
    thread_wait_seconds: float = 0.0
    _memory: Curve = field(repr=False, compare=False)


class Traces(NamedTuple):
    """The traces of one step in several modes."""

    modes: Collection[Mode]
    """The modes that get rows. `Level.NONE` is among them only if it differs from plain training."""
    get: Callable[[Mode], Trace]
    """Returns the trace in a mode, and may record it first."""
    settings: ModelConfig = ModelConfig()
    """The tiles with which the levels of `recompute` were traced."""


def levels_with(settings: ModelConfig) -> list[Level]:
    """Returns the levels that get rows. Without tiles or streaming, "none" would repeat plain training."""
    if settings.tile_layers:
        return [Level.ALL_BUT_ATTENTION, Level.ALL]
    return [level for level in Level if settings.tile or settings.stream_weights or level is not Level.NONE]


class Estimator:
    """Estimates the rows for one step. Without a `keep` of the user's, it finds the largest that fits."""

    def __init__(self, traces: Traces, hardware: Hardware, keep: Keep | None = None, host: int = 0) -> None:
        self._traces = traces
        self._hardware = hardware
        self._keep = keep
        drives = Destinations(hardware.path_to_disk, hardware.bus, host, len(hardware.drives.directories))
        self._destinations = {
            "drive": drives,
            "ram": replace(drives, host=UNLIMITED),
            "target": replace(drives, host=hardware.ram if hardware.bus else 0),
        }
        self.rows = [
            name
            for name, row in ROWS.items()
            if row.mode in traces.modes
            and (hardware.bus or row.destination != "ram")
            and (name != AUTO or Level.ALL_BUT_ATTENTION in traces.modes)
        ]

    def estimate(self, name: str) -> Estimate:
        mode, destination = ROWS[name]
        trace = self._traces.get(mode)
        if destination == "device":
            return self._describe(name, trace, replay_plain(trace))
        if destination != "target":
            return self._describe(
                name, trace, *self._replay_with_keep(trace, self._destinations[destination])
            )
        simulation = self._new_replay(trace, "target")
        simulation.step(trace)  # The target measures the first step.
        growth, counts = NO_GROWTH, None
        if name == AUTO:
            costs = _layer_costs(self._traces)
            mix = self._choose_mix(simulation, costs, trace)
            trace = self._traces.get(mix[0] if len(set(mix)) == 1 else tuple(mix))
            growth, counts = growth_of(costs, mix), dict(Counter(level.value for level in mix))
        simulation.step(trace, growth)  # The prefetcher learns from the second.
        estimate = self._describe(name, trace, simulation.step(trace, growth))
        tile, tile_layers = self._traces.settings.tile, bool(self._traces.settings.tile_layers)
        return replace(
            estimate, recompute=name.partition("=")[2], mix=counts, tile=tile, tile_layers=tile_layers
        )

    def fullness(self, name: str) -> float:
        """Returns the share that a row needs of memory, RAM or scratch space, whichever is the largest.

        It replays only a first step that keeps nothing, so it is several times quicker than `estimate`.
        """
        (mode, destination), hardware = ROWS[name], self._hardware
        trace, memory = self._traces.get(mode), hardware.usable_memory
        in_memory = destination == "device"
        result = replay_plain(trace) if in_memory else self._new_replay(trace, destination).step(trace)
        # What doesn't fit in RAM can be kept in whatever the device has to spare.
        ram = (result.peak_bytes + result.peak_host_bytes) / (memory + hardware.ram)
        disk = result.peak_scratch_bytes * hardware.ranks / hardware.drives.room
        return max(result.peak_bytes / memory, ram if destination == "ram" else 0, disk)

    def _new_replay(self, trace: Trace, destination: str) -> Replay:
        keep = None if destination == "target" else 0
        return Replay(trace, self._destinations[destination], keep, self._hardware.usable_memory)

    def _choose_mix(self, simulation: Replay, costs: list[LayerCosts], trace: Trace) -> list[Level]:
        """Chooses the levels as the tuner would at the start of the second step."""
        assert simulation.target is not None
        simulation.begin_step()
        disk, bus, weights = (
            self._hardware.path_to_disk,
            self._hardware.bus,
            simulation.weights.bytes_by_place(),
        )
        transport = Transport(
            drive_speed=disk.write_speed,
            seconds_per_byte=2 * disk.overhead_per_byte or SECONDS_PER_BYTE[trace.device.type],
            ram_bytes=self._hardware.ram - weights["host"] if bus else 0,
            ram_speed=bus.write_speed if bus else 1,
            weight_bytes=weights["drive"],
        )
        return choose_mix(costs, simulation.target.samples, simulation.target.room, transport)

    def _replay_with_keep(self, trace: Trace, destinations: Destinations) -> tuple[ReplayResult, int | None]:
        """Replays with the largest `keep` that fits, or with 0 if none fits or none is needed."""
        if self._keep is not None:
            result = replay(trace, destinations, self._keep, self._hardware.memory)
            return result, None if self._keep == "auto" else self._keep
        memory = self._hardware.usable_memory
        result = replay(trace, destinations, 0)
        if result.peak_bytes > memory or replay_plain(trace).peak_bytes <= memory:
            return result, 0
        spare = memory - trace.weight_bytes - trace.optimizer_bytes
        unit = 1 << (spare // _KEEP_RESOLUTION).bit_length()
        fitting, too_many = 0, spare // unit + 1
        while too_many - fitting > 1:
            units = (fitting + too_many) // 2
            trial = replay(trace, destinations, units * unit)
            if trial.peak_bytes <= memory:
                fitting, result = units, trial
            else:
                too_many = units
        return result, fitting * unit

    def _describe(self, name: str, trace: Trace, result: ReplayResult, keep: int | None = None) -> Estimate:
        hardware, drives = self._hardware, self._hardware.drives
        short_of: Literal["memory", "ram", "disk"] | None = None
        if result.peak_bytes > hardware.usable_memory:
            short_of = "memory"
        elif result.peak_host_bytes > hardware.ram:
            short_of = "ram"
        elif result.peak_scratch_bytes > drives.room / hardware.ranks:
            short_of = "disk"
        daily = hardware.ranks * result.bytes_written / result.seconds * _SECONDS_A_DAY / _TERABYTE
        baseline = self._traces.get(ROWS[self.rows[0]].mode)
        return Estimate(
            name=name,
            peak_bytes=result.peak_bytes,
            fits=short_of is None,
            short_of=short_of,
            step_seconds=result.seconds,
            slowdown=result.seconds / baseline.seconds,
            keep_bytes=keep,
            host_bytes=result.peak_host_bytes,
            scratch_bytes=result.peak_scratch_bytes,
            bytes_written=result.bytes_written,
            terabytes_per_day=daily,
            drive_life_days=drives.tbw * len(drives.directories) / daily if drives.tbw and daily else None,
            streams_weights=bool(trace.streamed),
            weight_bytes_read=result.weight_bytes_read,
            weight_stall_seconds=result.weight_stall_seconds,
            thread_wait_seconds=trace.thread_wait_seconds,
            _memory=result.memory,
        )


def _layer_costs(traces: Traces) -> list[LayerCosts]:
    """Derives from each level's trace the costs that a real run would measure for each layer call.

    A trace shows only a level's total time, so its recomputation is shared out by the calls' forward times.
    """
    allowed = levels_with(traces.settings) if traces.settings.tile_layers else list(Level)
    by_level = {level: traces.get(level).by_layer() for level in reversed(allowed)}
    forward_seconds = sum(seconds for _, seconds in by_level[allowed[0]])
    # A layer in tiles always runs again, and under "all" that takes as long as its forward.
    without_recomputing = (
        traces.get(Level.NONE).seconds
        if Level.NONE in allowed
        else traces.get(Level.ALL).seconds - forward_seconds
    )
    costs = []
    for index, (_, seconds) in enumerate(by_level[allowed[0]]):
        levels = {}
        for level, calls in by_level.items():
            recomputing = max(0.0, traces.get(level).seconds - without_recomputing)
            beyond_inputs = calls[index][0] - by_level[Level.ALL][index][0]
            levels[level] = Cost(beyond_inputs, recomputing * seconds / forward_seconds)
        costs.append(LayerCosts(seconds, levels))
    return costs
