"""Measures the drives' throughput and latency for `offload bench io`, with no autograd in between."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import UntypedStorage

from offload.benchmark.rounds import take_turns
from offload.engine.drive_speed import BackendTimer, random_storages
from offload.errors import OffloadError
from offload.options import Config

# A round moves enough bytes to fill the queues. The limit on tensors keeps a round of tiny ones short.
_ROUND_BYTES = 256 << 20
_ROUND_TENSORS = 256


@dataclass(frozen=True)
class IoSetup:
    """One combination of backend, device, number of drives and checksums."""

    timer: BackendTimer
    device: torch.device
    drives: int
    checksum: bool

    def __str__(self) -> str:
        drives = f"{self.drives} drives" if self.drives > 1 else "1 drive"
        return f"{self.timer.name}, {self.device}, {drives}, checksum {'on' if self.checksum else 'off'}"


@dataclass
class Measurement:
    """Each list gets one sample a round. Rates are in bytes a second, and latencies are of a lone tensor."""

    io_setup: IoSetup
    size: int
    write_rates: list[float] = field(default_factory=list)
    read_rates: list[float] = field(default_factory=list)
    write_latencies: list[float] = field(default_factory=list)
    read_latencies: list[float] = field(default_factory=list)


def open_io_setups(
    directories: Sequence[str], backend: str, device: torch.device, checksum: bool
) -> list[IoSetup]:
    """Returns one setup for the first directory, one for the first two, and so on."""
    io_setups = []
    for drives in range(1, len(directories) + 1):
        config = Config(tuple(directories[:drives]), backend=backend, checksum=checksum)
        io_setups.append(IoSetup(BackendTimer(config, device), device, drives, checksum))
    return io_setups


def tensors_per_round(size: int) -> int:
    return max(1, min(_ROUND_TENSORS, _ROUND_BYTES // size))


def count_turns(io_setups: Sequence[IoSetup], sizes: Sequence[int], rounds: int) -> int:
    return len(io_setups) * len(sizes) * (1 + rounds)


def measure(
    io_setups: Sequence[IoSetup], size: int, rounds: int, advance: Callable[[str], None]
) -> list[Measurement]:
    sources = {device: _sources(size, device) for device in {io_setup.device for io_setup in io_setups}}
    for io_setup in io_setups:
        # This also grows the scratch files, which in training only the first step does.
        io_setup.timer.round_trip(sources[io_setup.device], verify=True)
        advance(f"{io_setup}: bytes verified")
    measurements = [Measurement(io_setup, size) for io_setup in io_setups]
    for measurement in take_turns(measurements, rounds):
        _sample(measurement, sources[measurement.io_setup.device])
        advance(str(measurement.io_setup))
    for io_setup in io_setups:
        io_setup.timer.release_buffers()
    return measurements


def _sources(size: int, device: torch.device) -> list[UntypedStorage]:
    try:
        return random_storages(tensors_per_round(size), size, device)
    except RuntimeError as error:
        raise OffloadError(f"can't make tensors of {size} bytes on {device}: {error}") from error


def _sample(measurement: Measurement, sources: Sequence[UntypedStorage]) -> None:
    timer = measurement.io_setup.timer
    writing, reading = timer.round_trip(sources)
    measurement.write_rates.append(len(sources) * measurement.size / writing)
    measurement.read_rates.append(len(sources) * measurement.size / reading)
    if len(sources) > 1:
        writing, reading = timer.round_trip(sources[:1])
    measurement.write_latencies.append(writing)
    measurement.read_latencies.append(reading)
