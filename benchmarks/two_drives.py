"""Throughput of one drive and of two, with directories that the tests' fault injector limits to a rate.

The real drive must be much faster than twice that. From a checkout: python -m benchmarks.two_drives
"""

import os
import statistics
import sys
import tempfile
import time

import torch

import offload
from offload.cli.arguments import positive_size, run_script, script_parser
from offload.cli.output import print_table
from offload.paths import resolve_directories
from tests.harness import faults

TENSOR_BYTES = 64 << 20


def time_round_trip(directories: list[str]) -> tuple[float, float]:
    """Seconds for one saved tensor to leave memory, and to come back."""
    x = torch.randn(TENSOR_BYTES // 4, requires_grad=True)
    with offload.to_ssd(directories) as ssd:
        y = (x + 1).sin()
    began = time.perf_counter()
    ssd.flush()
    written = time.perf_counter()
    saved = y.grad_fn._saved_self  # type: ignore[union-attr]
    read = time.perf_counter()
    if ssd.stats.bytes_read != TENSOR_BYTES or not torch.equal(saved, x + 1):
        sys.exit("the tensor did not make the round trip")
    return written - began, read - written


def measure(parent: str, limits: list[int], rounds: int) -> list[float]:
    """Median bytes a second, written and read."""
    with tempfile.TemporaryDirectory(dir=parent) as root:
        directories = [os.path.join(root, str(index)) for index in range(len(limits))]
        injector = faults.Faults()
        for directory, limit in zip(directories, limits, strict=True):
            injector.watch(directory).limit_rate(limit)
        time_round_trip(directories)  # Grows the files, and learns the drives' speeds.
        timings = [time_round_trip(directories) for _ in range(rounds)]
    return [TENSOR_BYTES / statistics.median(seconds) for seconds in zip(*timings, strict=True)]


def main() -> None:
    parser = script_parser(__doc__, rounds=5)
    parser.add_argument("--rate", type=positive_size, default="100MB", help="bytes a second (default: 100MB)")
    arguments = parser.parse_args()
    if not faults.is_loaded():
        os.execve(sys.executable, sys.orig_argv, faults.environment())

    parent, rate = resolve_directories(arguments.directories)[0], arguments.rate
    os.makedirs(parent, exist_ok=True)
    rows, alone = [], None
    for limits in ([rate], [rate, rate], [rate, rate // 3]):
        rates = measure(parent, limits, arguments.rounds)
        alone = alone or rates
        figures = [f"{both / 1e6:.0f} ({both / one:.2f}x)" for both, one in zip(rates, alone, strict=True)]
        rows.append([" + ".join(f"{limit / 1e6:.0f}" for limit in limits), *figures])
    print_table(["Limits, MB/s", "Write, MB/s", "Read, MB/s"], rows)


if __name__ == "__main__":
    run_script(main)
