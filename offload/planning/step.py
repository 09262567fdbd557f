"""A plan for a user's own step, on this machine."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import torch

from offload.engine.machine import describe_device
from offload.errors import ConfigError
from offload.options import Config, parse_with_model, quote
from offload.paths import Directories
from offload.planning.advice import describe_streaming, recommend
from offload.planning.bandwidth import Bandwidth
from offload.planning.estimates import Estimator
from offload.planning.hardware import Drives, Hardware, measure_drives, parse_amount, parse_tbw, usable
from offload.planning.profile import StepProfile
from offload.planning.recorder import Step
from offload.planning.replay import Keep
from offload.planning.report import Plan
from offload.storage.free_memory import host_memory

_Value = TypeVar("_Value")

_BUS_PROBE_BYTES = 64 << 20


def plan_step(
    step: Step, path: Directories, memory: object, speed: object, tbw: object, options: Mapping[str, object]
) -> Plan:
    if not callable(step):
        raise ConfigError(f"step must be a function that returns the loss, not {type(step).__name__}")
    config, for_model = parse_with_model(path, options)
    memory_bytes = _parsed("memory", memory, parse_amount)
    drive_speed = _parsed("drive_speed", speed, parse_amount)
    rating = _parsed("tbw", tbw, parse_tbw)
    keep = config.keep if options.get("keep") is not None else None

    profile = StepProfile(step, config, memory_bytes, for_model)
    return plan_profiled(
        profile, config, replace(_drives(config, profile.device, drive_speed), tbw=rating), keep
    )


def plan_profiled(profile: StepProfile, config: Config, drives: Drives, keep: Keep | None) -> Plan:
    drives = replace(drives, bandwidth=replace(drives.bandwidth, overhead_per_byte=profile.overhead_per_byte))
    hardware = Hardware(memory=profile.memory, drives=drives)
    if profile.device.type == "cuda":
        ram = config.host or usable(host_memory().free)
        hardware = replace(hardware, bus=_measure_bus(profile.device), ram=ram)
    estimates = Estimator(profile.traces, hardware, keep, config.host if hardware.bus else 0).estimate_all()
    return Plan(
        subject=f"this step on {describe_device(profile.device)}",
        memory_bytes=hardware.usable_memory,
        estimates={estimate.name: estimate for estimate in estimates},
        assumptions=(
            *profile.notes,
            *describe_streaming(profile.traces, estimates, hardware),
            *hardware.describe(),
        ),
        recommendation=recommend(estimates, hardware, profile.checkpoint_code, profile.for_model.tile),
    )


def _drives(config: Config, device: torch.device, speed: int | None) -> Drives:
    if speed is None:
        drives = measure_drives(config, device)
    else:
        together = speed * len(config.directories)
        drives = Drives(directories=config.directories, bandwidth=Bandwidth(together, together))
    if config.max_write_rate is not None:
        capped = min(drives.bandwidth.write_speed, config.max_write_rate)
        drives = replace(drives, bandwidth=replace(drives.bandwidth, write_speed=capped))
    return drives if config.disk is None else replace(drives, room=min(drives.room, config.disk))


def _measure_bus(device: torch.device) -> Bandwidth:
    pinned = torch.empty(_BUS_PROBE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    on_device = pinned.to(device)

    def speed(target: torch.Tensor, source: torch.Tensor) -> float:
        began = time.perf_counter()
        target.copy_(source)
        return _BUS_PROBE_BYTES / (time.perf_counter() - began)

    return Bandwidth(speed(pinned, on_device), speed(on_device, pinned))


def _parsed(name: str, value: object, parse: Callable[[object], _Value]) -> _Value | None:
    try:
        return None if value is None else parse(value)
    except ValueError as error:
        raise ConfigError(f"{name}={quote(value)}: {error}") from None
