"""What each way of training would cost on given hardware."""

from dataclasses import dataclass, field
from typing import Literal

from offload.planning.hardware import Hardware
from offload.planning.link import Link
from offload.planning.replay import Curve, Outcome, replay, replay_plain
from offload.planning.trace import Trace

_KEEP_STEPS = 64
_SECONDS_A_DAY = 24 * 3600
_TERABYTE = 1e12


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """One way of training. docs/will-it-help.md explains each field."""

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
    _memory: Curve = field(repr=False, compare=False)


def estimate_all(
    plain: Trace | None, checkpointed: Trace | None, hardware: Hardware, keep: int | None = None
) -> list[Estimate]:
    """From the simplest way to the most involved. Slowdowns are against the first."""
    traces = {name: trace for name, trace in (("plain", plain), ("checkpoint", checkpointed)) if trace}
    estimator = _Estimator(hardware, next(iter(traces.values())).seconds, keep)
    estimates = [estimator.in_memory(name, trace) for name, trace in traces.items()]
    if plain:
        estimates.append(estimator.on_disk("offload", plain))
    if checkpointed and hardware.bus:
        estimates.append(estimator.in_ram("checkpoint+ram", checkpointed, hardware.bus))
    if checkpointed:
        estimates.append(estimator.on_disk("checkpoint+offload", checkpointed))
    return estimates


@dataclass(frozen=True)
class _Estimator:
    hardware: Hardware
    baseline_seconds: float
    keep: int | None

    def in_memory(self, name: str, trace: Trace) -> Estimate:
        return self._estimate(name, replay_plain(trace))

    def in_ram(self, name: str, trace: Trace, bus: Link) -> Estimate:
        keep, outcome = self._replay(trace, bus)
        return self._estimate(name, outcome, keep, host=outcome.peak_away_bytes)

    def on_disk(self, name: str, trace: Trace) -> Estimate:
        keep, outcome = self._replay(trace, self.hardware.path_to_disk)
        return self._estimate(
            name, outcome, keep, scratch=outcome.peak_away_bytes, written=outcome.bytes_written
        )

    def _replay(self, trace: Trace, link: Link) -> tuple[int, Outcome]:
        """With the largest `keep` that fits. If none fits, or none is needed, with 0: the lowest peak."""
        if self.keep is not None:
            return self.keep, replay(trace, link, self.keep)
        memory = self.hardware.usable_memory
        outcome = replay(trace, link, 0)
        if outcome.peak_bytes > memory or replay_plain(trace).peak_bytes <= memory:
            return 0, outcome
        spare = memory - trace.weight_bytes - trace.optimizer_bytes
        unit = 1 << (spare // _KEEP_STEPS).bit_length()
        fitting, too_many = 0, spare // unit + 1
        while too_many - fitting > 1:
            units = (fitting + too_many) // 2
            trial = replay(trace, link, units * unit)
            if trial.peak_bytes <= memory:
                fitting, outcome = units, trial
            else:
                too_many = units
        return fitting * unit, outcome

    def _estimate(
        self,
        name: str,
        outcome: Outcome,
        keep: int | None = None,
        *,
        host: int = 0,
        scratch: int = 0,
        written: int = 0,
    ) -> Estimate:
        hardware, drives = self.hardware, self.hardware.drives
        short_of: Literal["memory", "ram", "disk"] | None = None
        if outcome.peak_bytes > hardware.usable_memory:
            short_of = "memory"
        elif host > hardware.ram:
            short_of = "ram"
        elif scratch > drives.room:
            short_of = "disk"
        daily = written / outcome.seconds * _SECONDS_A_DAY / _TERABYTE
        return Estimate(
            name=name,
            peak_bytes=outcome.peak_bytes,
            fits=short_of is None,
            short_of=short_of,
            step_seconds=outcome.seconds,
            slowdown=outcome.seconds / self.baseline_seconds,
            keep_bytes=keep,
            host_bytes=host,
            scratch_bytes=scratch,
            bytes_written=written,
            terabytes_per_day=daily,
            drive_life_days=drives.tbw * len(drives.directories) / daily if drives.tbw and daily else None,
            _memory=outcome.memory,
        )
