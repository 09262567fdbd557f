"""Write and read throughput and latency, by tensor size, backend, device and number of drives."""

import argparse
import itertools
import sys
from collections.abc import Sequence

import torch

from offload.benchmark.rounds import Estimate, caption, summarize
from offload.benchmark.throughput import (
    IoSetup,
    Measurement,
    count_turns,
    measure,
    open_io_setups,
    tensors_per_round,
)
from offload.cli.arguments import DIRECTORY_HELP, add_rounds, available_device, positive_size, require_memory
from offload.cli.output import print_json, print_table, progress, say
from offload.cli.plots import plot_throughput
from offload.engine.machine import best_device, describe_machine, require_space
from offload.errors import OffloadError
from offload.parsers import BACKENDS
from offload.paths import resolve_directories
from offload.sizes import format_size
from offload.storage.scratch import location_warning

_SCHEMA = 1
_SIZES = (256 << 10, 4 << 20, 32 << 20, 256 << 20)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directories", nargs="*", metavar="DIR", help=f"{DIRECTORY_HELP}; one for each drive")
    parser.add_argument(
        "--size",
        action="append",
        type=positive_size,
        help=f"a tensor size; may be repeated (default: {', '.join(map(format_size, _SIZES))})",
    )
    setups = parser.add_argument_group("what is measured")
    setups.add_argument(
        "--backend", action="append", choices=BACKENDS, help="may be repeated (default: all that can run)"
    )
    setups.add_argument(
        "--device",
        action="append",
        type=available_device,
        help="cpu, cuda or cuda:N; may be repeated (default: the CPU and the first GPU)",
    )
    add_rounds(setups, default=9)


def run(arguments: argparse.Namespace) -> int:
    directories = resolve_directories(arguments.directories or None)
    sizes = list(dict.fromkeys(arguments.size or _SIZES))
    devices = list(dict.fromkeys(arguments.device or [torch.device("cpu"), best_device()]))
    for device in devices:  # The tensor, and the copy that comes back.
        require_memory(device, 2 * max(sizes), f"--size {format_size(max(sizes))}")
    require_space(directories, max(size * tensors_per_round(size) for size in sizes))
    for warning in filter(None, map(location_warning, directories)):
        print(warning, file=sys.stderr)
    io_setups, unavailable = _find_io_setups(directories, arguments.backend, devices)

    with progress("Writing and reading", count_turns(io_setups, sizes, arguments.rounds)) as advance:
        measurements = [
            each for size in sizes for each in measure(io_setups, size, arguments.rounds, advance)
        ]

    title = f"{', '.join(directories)}: {caption(arguments.rounds)}"
    if arguments.json:
        settings = {"directories": directories, "rounds": arguments.rounds}
        results = {"results": [_as_json(each) for each in measurements], "unavailable": unavailable}
        print_json(_SCHEMA, {"machine": describe_machine(devices), "settings": settings, **results})
    else:
        say(f"{title}\n")
        _print_tables(io_setups, measurements)
        for missing in unavailable:
            checksum = "on" if missing["checksum"] else "off"
            io_setup = f"{missing['backend']}, {missing['device']}, checksum {checksum}"
            say(f"Not run: {io_setup}: {missing['reason']}")
    if arguments.plot:
        plot_throughput(measurements, title, arguments.plot)
    return 0


def _find_io_setups(
    directories: Sequence[str], named: Sequence[str] | None, devices: Sequence[torch.device]
) -> tuple[list[IoSetup], list[dict[str, object]]]:
    """Also what can't run, and why. A backend that was named must run in one way at least."""
    io_setups: list[IoSetup] = []
    unavailable: list[dict[str, object]] = []
    for backend in dict.fromkeys(named or (name for name in BACKENDS if name != "auto")):
        found_before = len(io_setups)
        for device, checksum in itertools.product(devices, (True, False)):
            try:
                io_setups += open_io_setups(directories, backend, device, checksum)
            except OffloadError as error:
                unavailable.append(
                    {"backend": backend, "device": str(device), "checksum": checksum, "reason": str(error)}
                )
        if len(io_setups) == found_before and (named or backend == "native"):
            raise OffloadError(unavailable[-1]["reason"])
    return io_setups, unavailable


def _print_tables(io_setups: Sequence[IoSetup], measurements: Sequence[Measurement]) -> None:
    headers = ["Size", "Write GB/s", "Read GB/s", "Write latency ms", "Read latency ms"]
    for io_setup in io_setups:
        say(str(io_setup), style="bold")
        print_table(headers, [_as_row(each) for each in measurements if each.io_setup == io_setup])


def _as_row(measurement: Measurement) -> list[str]:
    return [
        format_size(measurement.size),
        Estimate.of(measurement.write_rates).format(unit=1e9),
        Estimate.of(measurement.read_rates).format(unit=1e9),
        Estimate.of(measurement.write_latencies).format(unit=1e-3),
        Estimate.of(measurement.read_latencies).format(unit=1e-3),
    ]


def _as_json(measurement: Measurement) -> dict[str, object]:
    io_setup = measurement.io_setup
    return {
        "backend": io_setup.timer.name,
        "device": str(io_setup.device),
        "drives": io_setup.drives,
        "checksum": io_setup.checksum,
        "tensor_bytes": measurement.size,
        "tensors_per_round": tensors_per_round(measurement.size),
        "write_bytes_per_second": summarize(measurement.write_rates),
        "read_bytes_per_second": summarize(measurement.read_rates),
        "write_latency_seconds": summarize(measurement.write_latencies),
        "read_latency_seconds": summarize(measurement.read_latencies),
    }
