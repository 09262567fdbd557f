"""Makes the plan of `offload.plan(step)`, from measurements of the user's own step on this machine."""

import time
from collections.abc import Mapping
from dataclasses import replace

import torch

from offload.api.verification import StepFunction
from offload.engine.machine import describe_device
from offload.errors import ConfigError
from offload.options import Config, parse_named, parse_with_model
from offload.paths import Directories
from offload.planning.advice import describe_streaming, recommend
from offload.planning.bandwidth import Bandwidth
from offload.planning.estimates import ROWS, Estimator
from offload.planning.hardware import Drives, Hardware, find_drives, parse_amount, parse_tbw, usable
from offload.planning.profile import StepProfile
from offload.planning.replay import Keep
from offload.planning.report import Plan
from offload.storage.free_memory import host_memory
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
    config, for_model = parse_with_model(path, options)
    if for_model.tile_layers:
        raise ConfigError(
            "plan doesn't model tile_layers; plan with tile=True for an upper bound on the peak"
        )
    memory_bytes = parse_named("memory", memory, parse_amount)
    drive_speed = parse_named("drive_speed", speed, parse_amount)
    rating = parse_named("tbw", tbw, parse_tbw)
    keep = config.keep if options.get("keep") is not None else None

    profile = StepProfile(step, config, memory_bytes, for_model)
    return plan_profiled(profile, config, find_drives(config, profile.device, drive_speed, rating), keep)


def plan_profiled(profile: StepProfile, config: Config, drives: Drives, keep: Keep | None) -> Plan:
    drives = replace(drives, bandwidth=replace(drives.bandwidth, overhead_per_byte=profile.overhead_per_byte))
    hardware = Hardware(memory=profile.memory, drives=drives)
    if profile.device.type == "cuda":
        ram = host_bytes(config) or usable(host_memory().free)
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
        recommendation=recommend(estimates, hardware, profile.checkpoint_code, profile.for_model.tile),
    )


def _measure_bus(device: torch.device) -> Bandwidth:
    pinned = torch.empty(_BUS_PROBE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    on_device = pinned.to(device)

    def speed(target: torch.Tensor, source: torch.Tensor) -> float:
        began = time.perf_counter()
        target.copy_(source)
        return _BUS_PROBE_BYTES / (time.perf_counter() - began)

    return Bandwidth(speed(pinned, on_device), speed(on_device, pinned))
