"""Throughput and latency for each tensor size and each route to the disk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import UntypedStorage

from offload.benchmark.rounds import take_turns
from offload.engine.drive_speed import BackendTimer, random_storages
from offload.errors import OffloadError
from offload.options import Config

# A round moves this much, so that the queues fill, in no more than so many tensors, so that it ends.
_ROUND_BYTES = 256 << 20
_ROUND_TENSORS = 256


@dataclass(frozen=True)
class Route:
    timer: BackendTimer
    device: torch.device
    drives: int
    checksum: bool

    def __str__(self) -> str:
        drives = f"{self.drives} drives" if self.drives > 1 else "1 drive"
        return f"{self.timer.name}, {self.device}, {drives}, checksum {'on' if self.checksum else 'off'}"


@dataclass
class Measurement:
    """One sample a round. Rates are in bytes a second, and a latency is that of one tensor on its own."""

    route: Route
    size: int
    write_rates: list[float] = field(default_factory=list)
    read_rates: list[float] = field(default_factory=list)
    write_latencies: list[float] = field(default_factory=list)
    read_latencies: list[float] = field(default_factory=list)


def open_routes(
    directories: Sequence[str], backend: str, device: torch.device, checksum: bool
) -> list[Route]:
    """Over the first directory, the first two, and so on."""
    routes = []
    for drives in range(1, len(directories) + 1):
        config = Config(tuple(directories[:drives]), backend=backend, checksum=checksum)
        routes.append(Route(BackendTimer(config, device), device, drives, checksum))
    return routes


def tensors_per_round(size: int) -> int:
    return max(1, min(_ROUND_TENSORS, _ROUND_BYTES // size))


def count_turns(routes: Sequence[Route], sizes: Sequence[int], rounds: int) -> int:
    return len(routes) * len(sizes) * (1 + rounds)


def measure(
    routes: Sequence[Route], size: int, rounds: int, advance: Callable[[str], None]
) -> list[Measurement]:
    sources = {device: _sources(size, device) for device in {route.device for route in routes}}
    for route in routes:
        # This also grows the scratch files, which in training only the first step does.
        route.timer.round_trip(sources[route.device], verify=True)
        advance(f"{route}: bytes verified")
    measurements = [Measurement(route, size) for route in routes]
    for measurement in take_turns(measurements, rounds):
        _sample(measurement, sources[measurement.route.device])
        advance(str(measurement.route))
    for route in routes:
        route.timer.release_buffers()
    return measurements


def _sources(size: int, device: torch.device) -> list[UntypedStorage]:
    try:
        return random_storages(tensors_per_round(size), size, device)
    except RuntimeError as error:
        raise OffloadError(f"can't make tensors of {size} bytes on {device}: {error}") from error


def _sample(measurement: Measurement, sources: Sequence[UntypedStorage]) -> None:
    timer = measurement.route.timer
    writing, reading = timer.round_trip(sources)
    measurement.write_rates.append(len(sources) * measurement.size / writing)
    measurement.read_rates.append(len(sources) * measurement.size / reading)
    if len(sources) > 1:
        writing, reading = timer.round_trip(sources[:1])
    measurement.write_latencies.append(writing)
    measurement.read_latencies.append(reading)
