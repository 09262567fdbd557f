"""Trains a small transformer plainly, with checkpointing and with offloading, and compares the three."""

import argparse
import statistics
from collections.abc import Sequence

from offload.benchmark.trainer import Setup
from offload.benchmark.training import Run, allocator_settings
from offload.benchmark.workloads import BuiltInTransformer
from offload.cli.arguments import DIRECTORY_HELP
from offload.cli.comparison import train
from offload.cli.output import format_seconds, print_table, say
from offload.engine.machine import best_device, describe_device, require_space
from offload.errors import OffloadError
from offload.options import Config
from offload.sizes import format_size

_WORKLOAD = BuiltInTransformer()
_VARIANTS = {"plain": "plain", "checkpointing": "checkpoint", "offload": "recompute=all_but_attention"}
_ROUNDS = 5
_SCRATCH_BYTES = 1 << 30
_BAR_WIDTH = 30


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", nargs="?", metavar="DIR", help=DIRECTORY_HELP)


def run(arguments: argparse.Namespace) -> int:
    setup = Setup(_WORKLOAD, Config.parse(arguments.directory, {}), best_device(), learning_rate=2e-3)
    require_space(setup.config.directories, _SCRATCH_BYTES)
    say(
        f"A {_WORKLOAD.layers}-layer transformer learns Python's language reference, "
        f"{_WORKLOAD.length:,} tokens at a time, in three processes on {describe_device(setup.device)}."
    )
    say(f"One calls offload.attach(model, {setup.config.directories[0]!r}, recompute='all_but_attention').")
    if allocator_settings(setup):
        say("In all three, glibc is set to reuse freed blocks.")
    plain, checkpointed, offloaded = runs = train(setup, list(_VARIANTS.values()), _ROUNDS)

    columns = [_column(run) for run in runs]
    print_table(["", *_VARIANTS], [[label, *(column[label] for column in columns)] for label in columns[0]])
    _check(plain, offloaded)
    _draw("Memory", [run.growth_bytes / plain.growth_bytes for run in runs])
    _draw("Step time", [run.time_over(plain).median for run in runs])
    memory, time = (
        offloaded.growth_bytes / checkpointed.growth_bytes,
        offloaded.time_over(checkpointed).median,
    )
    say(f"Losses and gradients are identical, bit for bit, in all {len(plain.steps)} steps.", style="green")
    say(f"Offloading took {memory:.0%} of checkpointing's memory, and {time:.0%} of its time.")
    if setup.device.type == "cuda":
        say("On so small a model a GPU outruns any drive. See `offload plan` for a large one.")
    return 0


def _draw(title: str, ratios: Sequence[float]) -> None:
    """A bar chart, which needs no plotting library."""
    say(f"{title}, over plain training's", style="bold")
    for name, ratio in zip(_VARIANTS, ratios, strict=True):
        say(f"  {name:<15}{'#' * round(_BAR_WIDTH * ratio / max(ratios)):<{_BAR_WIDTH}} {ratio:.2f}")
    say()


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
