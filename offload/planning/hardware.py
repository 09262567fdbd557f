"""The memory and the drives that a plan has to work with, as the user gave them or as measured."""

import math
import numbers
import shutil
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from offload.engine.drive_speed import BackendTimer, random_storages
from offload.engine.machine import require_space
from offload.options import Config
from offload.planning.bandwidth import Bandwidth
from offload.sizes import format_size, parse_large_size
from offload.storage.free_memory import host_memory
from offload.storage.pinned_ram import _AUTO_SHARE
from offload.storage.scratch import location_warning

# Tensors may fill this share of memory. The rest is for fragmentation, workspaces and the CUDA context.
_USABLE_SHARE = 0.9

_PROBE_STORAGE_BYTES = 16 << 20
_PROBE_STORAGES = 8
_PROBE_ROUNDS = 3

# A size below this was probably typed without its unit.
_LEAST_AMOUNT = 1 << 10
# A rating above this was probably typed in bytes.
_MOST_TBW = 10**9


@dataclass(frozen=True, kw_only=True)
class Drives:
    directories: Sequence[str]
    """One directory on each drive."""
    bandwidth: Bandwidth
    measured: bool = False
    room: float = math.inf
    """The free bytes for scratch files, on all drives together."""
    tbw: float | None = None
    """The terabytes that each drive is rated to write."""

    def describe(self) -> str:
        count = len(self.directories)
        subject = "One drive writes" if count == 1 else f"{count} drives together write"
        source = "in a short test; many slow down once their cache is full" if self.measured else "as given"
        rating = f", and a drive lasts for {self.tbw:g} TB of writes" if self.tbw else ""
        return (
            f"{subject} {_format_speed(self.bandwidth.write_speed)} and read{'s' * (count == 1)} "
            f"{_format_speed(self.bandwidth.read_speed)}, {source}. Training runs all day{rating}."
        )


@dataclass(frozen=True, kw_only=True)
class Hardware:
    memory: int
    """The device's memory."""
    drives: Drives
    bus: Bandwidth | None = None
    """The link from a GPU to pinned RAM, or `None` on a CPU."""
    ram: int = 0
    """The RAM that each rank may pin."""
    ranks: int = 1
    """The number of processes that share the drives."""

    @property
    def usable_memory(self) -> int:
        return usable(self.memory)

    @property
    def path_to_disk(self) -> Bandwidth:
        """The speed that one rank gets from the drives, which its GPU's bus may limit."""
        drives = self.drives.bandwidth
        bus = self.bus or drives
        write, read = drives.write_speed / self.ranks, drives.read_speed / self.ranks
        return Bandwidth(min(write, bus.write_speed), min(read, bus.read_speed), drives.overhead_per_byte)

    def describe(self) -> list[str]:
        ram = (
            f" Up to {format_size(self.ram)} of RAM may be pinned{' by each rank' * (self.ranks > 1)}."
            if self.bus
            else ""
        )
        fit = f"{format_size(self.usable_memory)}, which is {_USABLE_SHARE:.0%} of {format_size(self.memory)}"
        in_ram = filter(None, map(location_warning, self.drives.directories))
        return [f"A peak fits up to {fit}.{ram}", self.drives.describe(), *in_ram]


def usable(memory: int) -> int:
    return int(memory * _USABLE_SHARE)


def ram_to_pin() -> int:
    """Returns the RAM that `host="auto"` would take here, for all processes together."""
    return int(_AUTO_SHARE * host_memory().free)


def find_drives(config: Config, device: torch.device, speed: int | None, tbw: float | None) -> Drives:
    """Returns the drives within the settings' caps. They are measured unless each one's `speed` is given."""
    if speed is None:
        drives = measure_drives(config, device)
    else:
        together = speed * len(config.directories)
        drives = Drives(directories=config.directories, bandwidth=Bandwidth(together, together))
    write_speed = min(drives.bandwidth.write_speed, config.max_write_rate or math.inf)
    room = drives.room if config.disk is None else min(drives.room, config.disk)
    return replace(drives, bandwidth=replace(drives.bandwidth, write_speed=write_speed), room=room, tbw=tbw)


def measure_drives(config: Config, device: torch.device) -> Drives:
    """Measures the drives through the engine's own backend, with as many bytes in flight as in training."""
    require_space(config.directories, _PROBE_STORAGES * _PROBE_STORAGE_BYTES)
    timer = BackendTimer(config, device)
    sources = random_storages(_PROBE_STORAGES, _PROBE_STORAGE_BYTES, device)
    timer.round_trip(sources)  # This grows the scratch files, which in training only the first step does.
    rounds = [timer.round_trip(sources) for _ in range(_PROBE_ROUNDS)]
    timer.release_buffers()
    writing, reading = map(statistics.median, zip(*rounds, strict=True))
    nbytes = _PROBE_STORAGES * _PROBE_STORAGE_BYTES
    room = sum(shutil.disk_usage(directory).free for directory in config.directories)
    bandwidth = Bandwidth(nbytes / writing, nbytes / reading)
    return Drives(directories=config.directories, bandwidth=bandwidth, measured=True, room=room or math.inf)


def parse_amount(value: object) -> int:
    """Parses a size such as `80GiB`, or a speed such as `3GB/s`. Raises ValueError with the reason."""
    amount = parse_large_size(value)
    if amount < _LEAST_AMOUNT:
        raise ValueError(f"that is {amount} bytes; expected more, with a unit, as in '3GB'")
    return amount


def parse_tbw(value: object) -> float:
    """Parses a drive's rated writes, in terabytes. Raises ValueError with the reason."""
    try:
        terabytes = float(value.lower().removesuffix("tb")) if isinstance(value, str) else value
    except ValueError:
        terabytes = None
    if not isinstance(terabytes, numbers.Real) or terabytes <= 0 or not terabytes <= _MOST_TBW:
        raise ValueError("expected the terabytes that a drive is rated to write, such as 1200")
    return float(terabytes)


def _format_speed(speed: float) -> str:
    return f"{speed / 1e9:.3g} GB/s" if speed >= 1e9 else f"{speed / 1e6:.3g} MB/s"
