"""Measures `recompute` and `memory` on the CPU: a level against checkpointing, and "auto" against the levels.

python benchmarks/recompute.py level
python benchmarks/recompute.py auto [--max-write-rate 30MB/s]
"""

import statistics

import torch

from offload.benchmark.rounds import caption
from offload.benchmark.trainer import Setup
from offload.benchmark.training import Run, targets_between
from offload.benchmark.workloads import Llama
from offload.cli.arguments import add_options, run_script, script_parser
from offload.cli.comparison import Comparison, train
from offload.cli.output import print_table, say
from offload.engine.machine import describe_device
from offload.options import Config, Level
from offload.sizes import format_size, parse_size

CPU = torch.device("cpu")
LONG_ROW = Llama(batch=1, length=4096, layers=12, width=256, intermediate=688, heads=4)
# Ten processes take turns, so this one is smaller.
SHORT_ROWS = Llama(batch=1, length=1536, layers=6, width=256, intermediate=896, heads=4, vocabulary=256)


def train_exactly(setup: Setup, variants: list[str], rounds: int) -> list[Run]:
    runs = train(setup, variants, rounds)
    Comparison(runs).check()
    return runs


def against_checkpointing(config: Config, rounds: int) -> None:
    variants = ["checkpoint", "recompute=all_but_attention"]
    Comparison(train_exactly(Setup(LONG_ROW, config, CPU), variants, rounds)).print()


def against_fixed_levels(config: Config, rounds: int) -> None:
    setup = Setup(SHORT_ROWS, config, CPU, threads=1, untimed_steps=2)
    plain, leanest = train_exactly(setup, ["plain", "recompute=all"], 1)
    targets = targets_between(leanest.peak_bytes, plain.peak_bytes)
    fixed = ["plain", "checkpoint", *(f"recompute={level}" for level in Level)]
    if config.max_write_rate:
        fixed.remove("recompute=none")  # It would wait for the drive ten times as long as it computes.
    runs = train_exactly(setup, [*fixed, *(f"recompute=auto,memory={target}" for target in targets)], rounds)
    Comparison(runs).print()

    rows = []
    for target, run in zip(targets, runs[len(fixed) :], strict=True):
        fitting = [each for each in runs[: len(fixed)] if each.peak_bytes <= parse_size(target)]
        rival = min(
            fitting or runs[len(fixed) - 1 : len(fixed)], key=lambda each: statistics.median(each.seconds)
        )
        stall = max((step.moved.stall_seconds or 0) / step.seconds for step in run.timed_steps)
        rows.append(
            [
                target,
                rival.variant,
                format_size(run.peak_bytes),
                run.time_over(rival).format(),
                f"{(run.stall_seconds_per_step or 0) / statistics.median(run.seconds):.1%}",
                f"{stall:.1%}",
            ]
        )
    headers = ["memory", "Fastest fixed setting that fits", "Peak", "Time over it", "Stall", "Worst stall"]
    print_table(headers, rows, labels=2)


def main() -> None:
    parser = script_parser(__doc__, rounds=15)
    parser.add_argument("what", choices=("level", "auto"))
    add_options(parser, ["max_write_rate"])
    arguments = parser.parse_args()
    config = Config.parse(arguments.directories, {"max_write_rate": arguments.max_write_rate})
    say(f"{describe_device(CPU)}: {caption(arguments.rounds)}")
    (against_checkpointing if arguments.what == "level" else against_fixed_levels)(config, arguments.rounds)


if __name__ == "__main__":
    run_script(main)
