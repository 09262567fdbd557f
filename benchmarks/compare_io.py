"""Puts DeepSpeed's DeepNVMe and fio beside offload, on one drive, in one interleaved run.

All use direct I/O and overwrite space that a warm-up round has allocated. Only offload computes checksums.
Neither peer is a dependency: docs/benchmarks.md says how to get them, and one that is missing is left out.
"""

import importlib
import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from offload.api.offloader import shared_offloader
from offload.benchmark.rounds import Estimate, caption, take_turns
from offload.cli.arguments import positive_size, run_script, script_parser
from offload.cli.output import print_table, progress, say
from offload.engine.drive_speed import BackendTimer, random_storages
from offload.engine.machine import require_space
from offload.errors import OffloadError
from offload.options import Config
from offload.paths import resolve_directories
from offload.sizes import format_size
from offload.storage.native import as_bytes

TENSOR_BYTES = 32 << 20
LEAST_OVER_DEEPNVME = {
    "Write": {"offload, native I/O": 1.0, "offload, through to_ssd": 1.3},
    "Read": {"offload, native I/O": 1.0, "offload, through to_ssd": 0.8},
}

RoundTrip = Callable[[bool], tuple[float, float]]
"""Takes whether to verify the bytes. Returns the seconds for writing and for reading."""


def native(data: torch.UntypedStorage, folder: Path) -> RoundTrip:
    timer = BackendTimer(Config((str(folder),), backend="native"), data.device)
    return lambda verify: timer.round_trip([data], verify)


class Carry(torch.autograd.Function):
    """Saves a tensor and asks for it again, with no arithmetic in between."""

    @staticmethod
    def forward(
        ctx: Any, link: torch.Tensor, cargo: torch.Tensor, expected: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.save_for_backward(cargo)
        ctx.expected = expected
        return link.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (cargo,) = ctx.saved_tensors
        if ctx.expected is not None and not torch.equal(cargo, ctx.expected):
            raise OffloadError("to_ssd read back other bytes than it wrote")
        return gradient, None, None


def through_to_ssd(data: torch.UntypedStorage, folder: Path) -> RoundTrip:
    originals = as_bytes(data).split(TENSOR_BYTES)

    def round_trip(verify: bool) -> tuple[float, float]:
        tensors = [original.clone() for original in reversed(originals)]
        link = torch.ones(1, requires_grad=True)
        began = time.perf_counter()
        with shared_offloader(Config((str(folder),))) as ssd:
            for original in originals:
                link = Carry.apply(link, tensors.pop(), original if verify else None)
        ssd.flush()
        written = time.perf_counter()
        torch.autograd.backward(link)
        read = time.perf_counter()
        if not ssd.stats.bytes_written == ssd.stats.bytes_read == data.nbytes():
            raise OffloadError(f"to_ssd did not move all the bytes once:\n{ssd.stats}")
        return written - began, read - written

    return round_trip


def deepnvme(data: torch.UntypedStorage, folder: Path) -> RoundTrip:
    try:
        extension = importlib.import_module("deepspeed.ops.op_builder").AsyncIOBuilder().load(verbose=False)
    except (ImportError, RuntimeError) as error:
        raise OffloadError(str(error)) from error
    handle = extension.aio_handle(
        block_size=1 << 20, queue_depth=32, single_submit=False, overlap_events=True, intra_op_parallelism=2
    )
    original, path = as_bytes(data), str(folder / "deepnvme")
    buffer = handle.new_cpu_locked_tensor(data.nbytes(), original).copy_(original)

    def timed(operation: Callable[..., object]) -> float:
        began = time.perf_counter()
        operation(buffer, path, 0)
        handle.wait()
        return time.perf_counter() - began

    def round_trip(verify: bool) -> tuple[float, float]:
        writing = timed(handle.async_pwrite)
        if verify:
            buffer.zero_()
        reading = timed(handle.async_pread)
        if verify and not torch.equal(buffer, original):
            raise OffloadError("DeepNVMe read back other bytes than it wrote")
        return writing, reading

    return round_trip


def fio(data: torch.UntypedStorage, folder: Path) -> RoundTrip:
    if shutil.which("fio") is None:
        raise OffloadError("it is not on the PATH")

    def timed(direction: str) -> float:
        command = [
            "fio",
            "--name=fio",
            f"--rw={direction}",
            f"--size={data.nbytes()}",
            "--output-format=json",
        ]
        command += ["--ioengine=libaio", "--direct=1", "--bs=1M", "--iodepth=32"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode != 0:
            raise OffloadError(f"fio failed: {result.stderr.strip()}")
        # Its own figure, which leaves out starting the process.
        return data.nbytes() / float(json.loads(result.stdout)["jobs"][0][direction]["bw_bytes"])

    return lambda verify: (timed("write"), timed("read"))


CONTESTANTS = {
    "offload, native I/O": native,
    "offload, through to_ssd": through_to_ssd,
    "DeepNVMe": deepnvme,
    "fio": fio,
}


def measure(nbytes: int, folder: Path, rounds: int) -> dict[str, list[tuple[float, float]]]:
    (data,) = random_storages(1, nbytes, torch.device("cpu"))
    round_trips = {}
    for name, prepare in CONTESTANTS.items():
        try:
            round_trips[name] = prepare(data, folder)
        except OffloadError as error:
            say(f"Not run: {name}: {error}", style="yellow")
    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in round_trips}
    with progress("Writing and reading", len(round_trips) * (1 + rounds)) as advance:
        for name, round_trip in round_trips.items():
            round_trip(True)
            advance(f"{name}: warmed up")
        for name in take_turns(list(round_trips), rounds):
            seconds[name].append(round_trips[name](False))
            advance(name)
    return seconds


def print_rates(direction: str, rates: dict[str, list[float]]) -> None:
    rows = []
    for name, samples in rates.items():
        rows.append([name, Estimate.of(samples).format(unit=1e9)])
        if "DeepNVMe" in rates and name != "DeepNVMe":
            ratio = Estimate.of_ratios(samples, rates["DeepNVMe"])
            rows[-1].append(ratio.format())
            if least := LEAST_OVER_DEEPNVME[direction].get(name):
                rows[-1].append(f"{least}: {'met' if ratio.median >= least else 'MISSED'}")
    print_table([direction, "GB/s", "Over DeepNVMe", "At least"], rows)


def main() -> None:
    parser = script_parser(__doc__, rounds=15)
    parser.add_argument("--size", type=positive_size, default="1GiB", help="bytes in a round (default: 1GiB)")
    arguments = parser.parse_args()
    if arguments.size % TENSOR_BYTES:
        parser.error(f"--size {arguments.size}: expected a multiple of {format_size(TENSOR_BYTES)}")
    directory = resolve_directories(arguments.directories)[0]
    require_space([directory], len(CONTESTANTS) * arguments.size)

    with tempfile.TemporaryDirectory(prefix="compare-io-", dir=directory) as folder:
        seconds = measure(arguments.size, Path(folder), arguments.rounds)
    say(f"{format_size(arguments.size)} on {directory}: {caption(arguments.rounds)}")
    for index, direction in enumerate(("Write", "Read")):
        print_rates(
            direction, {name: [arguments.size / trip[index] for trip in seconds[name]] for name in seconds}
        )


if __name__ == "__main__":
    run_script(main)
