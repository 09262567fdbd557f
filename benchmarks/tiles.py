"""Measures `tile` on the CPU, on a Llama with the 8B model's proportions. Sizes are in hidden states.

glibc is told to hand large blocks back at once, so that the resident size follows what tensors take.
"""

import argparse
import sys

import torch

from offload.benchmark.rounds import caption
from offload.benchmark.trainer import Setup
from offload.benchmark.training import compare_all, count_steps
from offload.benchmark.workloads import Llama
from offload.cli.arguments import add_directories, add_rounds, positive_count
from offload.cli.output import print_table, progress, say
from offload.config import Config
from offload.engine.machine import describe_device
from offload.errors import OffloadError

CPU = torch.device("cpu")
ROW = 256
VARIANTS = ("recompute=all_but_attention", "recompute=all_but_attention,tile=true", "checkpoint")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_directories(parser)
    add_rounds(parser, default=3)
    parser.add_argument("--tokens", type=positive_count, default=65536, help="default: 65536")
    parser.add_argument("--layers", type=positive_count, default=32, help="default: 32")
    parser.add_argument(
        "--variant", action="append", help="as for `offload bench train`; the first is the baseline"
    )
    arguments = parser.parse_args()
    rows = max(1, arguments.tokens // ROW)
    model = Llama(rows, ROW, arguments.layers, 128, 448, heads=4, key_value_heads=1, vocabulary=4000)
    setup = Setup(model, Config.parse(arguments.directories, {}), CPU)
    variants = arguments.variant or VARIANTS
    with progress("Training", count_steps(setup, variants, arguments.rounds)) as advance:
        runs = compare_all(setup, variants, arguments.rounds, advance, {"MALLOC_MMAP_THRESHOLD_": "65536"})

    hidden_bytes = rows * ROW * model.width * 4
    say(f"{model} on {describe_device(CPU)}: {caption(arguments.rounds)}")
    print_table(
        ["", "Growth of the peak", "Written", "Step s", "Time over the first"],
        (
            [
                run.variant,
                f"{run.growth_bytes / hidden_bytes:.1f}",
                f"{run.bytes_written_per_step / hidden_bytes:.1f}",
                f"{min(run.seconds):.1f}",
                run.time_over(runs[0]).format(),
            ]
            for run in runs
        ),
    )


if __name__ == "__main__":
    try:
        main()
    except OffloadError as error:
        sys.exit(str(error))
