"""Compares `recompute="auto"`, at five targets for `memory`, with the fastest fixed setting that fits.

The fixed settings are the levels of `recompute`, and checkpointing any number of layers. It runs on the CPU:

    python -m benchmarks.memory_targets [--max-write-rate 30MB/s] [--plot FILE]
"""

import statistics
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.workloads import Llama
from offload.benchmark.rounds import caption
from offload.benchmark.trainer import Setup
from offload.benchmark.training import VariantResult, targets_between
from offload.budget.mix import LEAST_GAIN_FROM_WRITING
from offload.cli.arguments import add_options, run_script, script_parser
from offload.cli.comparison import Comparison, train
from offload.cli.output import print_table, say
from offload.cli.plots import add_plot, check_plot, plot_training
from offload.engine.machine import describe_device
from offload.options import Config, Level
from offload.sizes import format_size, parse_size

CPU = torch.device("cpu")
# Sixteen processes take turns, so the model is small.
MODEL = Llama(batch=1, length=1536, layers=6, width=256, intermediate=896, heads=4, vocabulary=256)
MOST_OVER_BEST = 1.02


def train_exactly(setup: Setup, variants: list[str], rounds: int) -> list[VariantResult]:
    runs = train(setup, variants, rounds)
    Comparison(runs).check()
    return runs


def against_fixed_settings(config: Config, rounds: int, plot: Path | None) -> None:
    setup = Setup(MODEL, config, CPU, threads=1, untimed_steps=2)
    plain, leanest = train_exactly(setup, ["plain", "recompute=all"], 1)
    targets = targets_between(leanest.peak_bytes, plain.peak_bytes)
    some_layers = [f"checkpoint={count}" for count in range(1, MODEL.layers)]
    fixed = ["plain", *some_layers, "checkpoint", *(f"recompute={level}" for level in Level)]
    if config.max_write_rate:
        fixed.remove("recompute=none")  # It would wait for the drive ten times as long as it computes.
    runs = train_exactly(setup, [*fixed, *(f"recompute=auto,memory={target}" for target in targets)], rounds)
    Comparison(runs).print()

    rivals, ours = runs[: len(fixed)], runs[len(fixed) :]
    print_table(
        ["memory", "Fastest fixed setting that fits", "Peak", "Time over it", "", "Stall", "Worst stall"],
        (judge(run, target, rivals) for run, target in zip(ours, targets, strict=True)),
        labels=2,
    )
    if plot:
        subject = f"A {MODEL.layers}-layer Llama on {MODEL.length:,} tokens"
        plot_training(runs, f"{subject}\non {describe_device(CPU)}, one thread", plot)


def judge(run: VariantResult, target: str, rivals: Sequence[VariantResult]) -> list[str]:
    leanest = min(rivals, key=lambda each: each.peak_bytes)
    fitting = [each for each in rivals if each.peak_bytes <= parse_size(target)] or [leanest]
    best = max(fitting, key=lambda each: run.time_over(each).median)
    faster = [each for each in fitting if run.time_over(each).median > MOST_OVER_BEST]
    if run.peak_bytes > parse_size(target):
        verdict = "OVER ITS TARGET"
    elif all(writes_for_little_gain(each, run) for each in faster):
        verdict = "spares the drive" if faster else "met"
    else:
        verdict = "MISSED"
    stall = max((step.traffic.stall_seconds or 0) / step.seconds for step in run.timed_steps)
    return [
        target,
        best.variant,
        format_size(run.peak_bytes),
        run.time_over(best).format(".3f"),
        verdict,
        f"{(run.traffic_per_step.stall_seconds or 0) / statistics.median(run.seconds):.1%}",
        f"{stall:.1%}",
    ]


def writes_for_little_gain(rival: VariantResult, run: VariantResult) -> bool:
    """Then "auto" is meant to pass it over."""
    writes_more = rival.traffic_per_step.bytes_written > run.traffic_per_step.bytes_written
    return writes_more and rival.time_over(run).median > 1 - LEAST_GAIN_FROM_WRITING


def main() -> None:
    parser = script_parser(__doc__, rounds=15)
    add_options(parser, ["max_write_rate"])
    add_plot(parser)
    arguments = parser.parse_args()
    if arguments.plot:
        check_plot(arguments.plot)
    config = Config.parse(arguments.directories, {"max_write_rate": arguments.max_write_rate})
    say(f"{describe_device(CPU)}: {caption(arguments.rounds)}")
    against_fixed_settings(config, arguments.rounds, arguments.plot)


if __name__ == "__main__":
    run_script(main)
