"""A plan for a user's own step, on this machine."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import torch

from offload.config import Config
from offload.engine.machine import describe_device
from offload.errors import ConfigError
from offload.paths import Directories
from offload.planning.advice import recommend
from offload.planning.estimates import estimate_all
from offload.planning.hardware import Drives, Hardware, measure_drives, parse_amount, parse_tbw, usable
from offload.planning.link import Link
from offload.planning.recorder import Step
from offload.planning.report import Plan
from offload.planning.study import Study
from offload.storage.free_memory import host_memory

_Value = TypeVar("_Value")

_BUS_PROBE_BYTES = 64 << 20


def plan_step(
    step: Step, path: Directories, memory: object, speed: object, tbw: object, options: Mapping[str, object]
) -> Plan:
    if not callable(step):
        raise ConfigError(f"step must be a function that returns the loss, not {type(step).__name__}")
    config = Config.parse(path, options)
    memory_bytes = _parsed("memory", memory, parse_amount)
    drive_speed = _parsed("drive_speed", speed, parse_amount)
    rating = _parsed("tbw", tbw, parse_tbw)
    keep = config.keep if options.get("keep") is not None and isinstance(config.keep, int) else None

    study = Study(step, config, memory_bytes)
    return plan_study(study, config, replace(_drives(config, study.device, drive_speed), tbw=rating), keep)


def plan_study(study: Study, config: Config, drives: Drives, keep: int | None) -> Plan:
    drives = replace(drives, link=replace(drives.link, toll=study.toll))
    hardware = Hardware(memory=study.memory, drives=drives)
    if study.device.type == "cuda":
        ram = config.host or usable(host_memory().free)
        hardware = replace(hardware, bus=_measure_bus(study.device), ram=ram)
    estimates = estimate_all(study.plain, study.checkpointed, hardware, keep)
    return Plan(
        subject=f"this step on {describe_device(study.device)}",
        memory_bytes=hardware.usable_memory,
        estimates={estimate.name: estimate for estimate in estimates},
        assumptions=(*study.notes, *hardware.describe()),
        recommendation=recommend(estimates, hardware, study.checkpoint_code),
    )


def _drives(config: Config, device: torch.device, speed: int | None) -> Drives:
    if speed is None:
        drives = measure_drives(config, device)
    else:
        together = speed * len(config.directories)
        drives = Drives(directories=config.directories, link=Link(together, together))
    if config.max_write_rate is not None:
        capped = min(drives.link.write_speed, config.max_write_rate)
        drives = replace(drives, link=replace(drives.link, write_speed=capped))
    return drives if config.disk is None else replace(drives, room=min(drives.room, config.disk))


def _measure_bus(device: torch.device) -> Link:
    pinned = torch.empty(_BUS_PROBE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    on_device = pinned.to(device)

    def speed(target: torch.Tensor, source: torch.Tensor) -> float:
        began = time.perf_counter()
        target.copy_(source)
        return _BUS_PROBE_BYTES / (time.perf_counter() - began)

    return Link(speed(pinned, on_device), speed(on_device, pinned))


def _parsed(name: str, value: object, parse: Callable[[object], _Value]) -> _Value | None:
    try:
        return None if value is None else parse(value)
    except ValueError as error:
        raise ConfigError(f"{name}={value!r}: {error}") from None
