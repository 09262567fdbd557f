"""Trains a small transformer on Python's language reference, with and without offloading, and compares."""

import argparse
import statistics

from offload.benchmark.trainer import Setup
from offload.benchmark.training import Run, compare_all, count_steps
from offload.benchmark.workloads import BuiltInTransformer
from offload.cli.arguments import DIRECTORY_HELP
from offload.cli.output import format_seconds, print_table, progress, say
from offload.config import Config
from offload.engine.machine import best_device, describe_device, require_space
from offload.errors import OffloadError
from offload.sizes import format_size

_WORKLOAD = BuiltInTransformer(batch=12, layers=24)
_VARIANTS = ("plain", "offload")
_ROUNDS = 11
_SCRATCH_BYTES = 1 << 30


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", nargs="?", metavar="DIR", help=DIRECTORY_HELP)


def run(arguments: argparse.Namespace) -> int:
    setup = Setup(_WORKLOAD, Config.parse(arguments.directory, {}), best_device(), learning_rate=2e-3)
    require_space(setup.config.directories, _SCRATCH_BYTES)
    say(f"A {_WORKLOAD.layers}-layer transformer learns Python's language reference, in two processes.")
    say(f"Both run on {describe_device(setup.device)}.")
    say(f"One offloads its activations to {', '.join(setup.config.directories)}.")
    with progress("Training", count_steps(setup, _VARIANTS, _ROUNDS)) as advance:
        plain, offloaded = compare_all(setup, _VARIANTS, _ROUNDS, advance)

    columns = _column(plain), _column(offloaded)
    print_table(["", *_VARIANTS], [[label, *(column[label] for column in columns)] for label in columns[0]])
    _check(plain, offloaded)
    memory, time = offloaded.growth_bytes / plain.growth_bytes, offloaded.time_over(plain).median
    say(f"Losses and gradients are identical, bit for bit, in all {len(plain.steps)} steps.", style="green")
    say(f"Offloading trained in {memory:.0%} of the memory, at {time:.2f}x the step time.")
    if setup.device.type == "cuda":
        say(
            "On so small a model a GPU outruns any drive. Offloading pays with checkpointing at long context."
        )
    return 0


def _column(run: Run) -> dict[str, str]:
    last = len(run.steps) - 1
    return {
        "Peak memory for training": format_size(run.growth_bytes),
        "Peak memory in all": format_size(run.peak_bytes),
        "Step time": format_seconds(statistics.median(run.seconds)),
        "Written per step": format_size(run.bytes_written_per_step),
        "Read per step": format_size(run.bytes_read_per_step),
        **{f"Loss at step {index + 1}": f"{run.steps[index].loss:.7f}" for index in (0, last // 2, last)},
    }


def _check(plain: Run, offloaded: Run) -> None:
    for number, (expected, step) in enumerate(zip(plain.steps, offloaded.steps, strict=True), start=1):
        if step.loss != expected.loss:
            raise OffloadError(f"the losses differ at step {number}: {expected.loss!r} and {step.loss!r}")
        if step.gradients != expected.gradients:
            raise OffloadError(f"the gradients differ at step {number}")
    if not offloaded.bytes_written_per_step or not offloaded.bytes_read_per_step:
        raise OffloadError("nothing was offloaded: see any warning above, and check the OFFLOAD_* variables")
