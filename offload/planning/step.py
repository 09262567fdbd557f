"""Makes the plan of `offload.plan(step)`, from measurements of the user's own step on this machine."""

import time
from collections.abc import Mapping
from dataclasses import replace

import torch

from offload.api.step_results import StepFunction
from offload.engine.machine import describe_device
from offload.errors import ConfigError
from offload.options import OPTIONS, Config
from offload.parsers import parse_named
from offload.paths import Directories
from offload.planning.advice import Question, describe_streaming, recommend, whole_mebibytes
from offload.planning.bandwidth import Bandwidth
from offload.planning.estimates import ROWS, Estimator
from offload.planning.hardware import (
    Drives,
    Hardware,
    find_drives,
    parse_amount,
    parse_tbw,
    ram_to_pin,
    usable,
)
from offload.planning.profile import StepProfile
from offload.planning.replay import Keep
from offload.planning.report import Plan
from offload.planning.savings import options_for_auto, parse_for_plan
from offload.storage.pinned_ram import host_bytes

_BUS_PROBE_BYTES = 64 << 20


def plan_step(
    step: StepFunction,
    path: Directories,
    memory: object,
    speed: object,
    tbw: object,
    options: Mapping[str, object],
) -> Plan:
    if not callable(step):
        raise ConfigError(f"step must be a function that returns the loss, not {type(step).__name__}")
    asked = parse_for_plan(path, options)
    config = Config.parse(path, {name: options.get(name) for name in OPTIONS})
    memory_bytes = parse_named("memory", memory, parse_amount)
    drive_speed = parse_named("drive_speed", speed, parse_amount)
    rating = parse_named("tbw", tbw, parse_tbw)
    keep = config.keep if options.get("keep") is not None else None

    profile = StepProfile(step, config, memory_bytes, asked)
    auto_options = options_for_auto(asked, options)
    if auto_options and memory_bytes:
        auto_options["memory"] = whole_mebibytes(usable(memory_bytes))
    if auto_options and isinstance(config.host, int) and config.host:
        auto_options["host"] = whole_mebibytes(config.host)
    drives = find_drives(config, profile.device, drive_speed, rating)
    return plan_profiled(
        profile, config, drives, keep, Question(auto_options, leaves_tiles_open=asked.tile == "auto")
    )


def plan_profiled(
    profile: StepProfile, config: Config, drives: Drives, keep: Keep | None, question: Question
) -> Plan:
    drives = replace(drives, bandwidth=replace(drives.bandwidth, overhead_per_byte=profile.overhead_per_byte))
    hardware = Hardware(memory=profile.memory, drives=drives)
    if profile.device.type == "cuda":
        ram = host_bytes(config) or ram_to_pin()
        hardware = replace(hardware, bus=_measure_bus(profile.device), ram=ram)
    estimator = Estimator(profile.traces, hardware, keep, host_bytes(config) if hardware.bus else 0)
    estimates = [estimator.estimate(name) for name in estimator.rows]
    return Plan(
        subject=f"this step on {describe_device(profile.device)}",
        memory_bytes=hardware.usable_memory,
        estimates={estimate.name: estimate for estimate in estimates},
        assumptions=(
            *profile.notes,
            *describe_streaming(profile.traces.get(ROWS[estimator.rows[-1]].mode), estimates, hardware),
            *hardware.describe(),
        ),
        recommendation=recommend(estimates, hardware, profile.checkpoint_code, question),
    )


def _measure_bus(device: torch.device) -> Bandwidth:
    pinned = torch.empty(_BUS_PROBE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    on_device = pinned.to(device)

    def speed(target: torch.Tensor, source: torch.Tensor) -> float:
        began = time.perf_counter()
        target.copy_(source)
        return _BUS_PROBE_BYTES / (time.perf_counter() - began)

    return Bandwidth(speed(pinned, on_device), speed(on_device, pinned))
