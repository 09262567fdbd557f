"""Shows that a Llama on the CPU trains in at most 30% of plain training's memory, with equal gradients.

Memory is the growth of the peak resident set from the moment that the model is built, gradients included.
"""

import argparse
import sys

import torch

from offload.benchmark.trainer import Setup
from offload.benchmark.training import Run, compare_all, count_steps
from offload.benchmark.workloads import Llama
from offload.cli.arguments import add_directories, add_rounds
from offload.cli.output import print_table, progress, say
from offload.engine.machine import require_space
from offload.errors import OffloadError
from offload.options import Config
from offload.sizes import format_size

VARIANTS = ("plain", "offload")
MOST_GROWTH = 0.30


def totals(run: Run) -> dict[str, int]:
    return {
        "Growth in peak RSS": run.growth_bytes,
        "Written, by ssd.stats": sum(step.moved.bytes_written for step in run.steps),
        "Written, by /proc/self/io": sum(step.disk.written for step in run.steps),
        "Read, by ssd.stats": sum(step.moved.bytes_read for step in run.steps),
        "Read, by /proc/self/io": sum(step.disk.read for step in run.steps),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_directories(parser)
    add_rounds(parser, default=4)
    arguments = parser.parse_args()
    setup = Setup(Llama(), Config.parse(arguments.directories, {}), torch.device("cpu"))
    require_space(setup.config.directories, 2 << 30)
    with progress("Training", count_steps(setup, VARIANTS, arguments.rounds)) as advance:
        plain, offloaded = compare_all(setup, VARIANTS, arguments.rounds, advance, environment={})

    rows = [
        [label, format_size(totals(plain)[label]), format_size(n)] for label, n in totals(offloaded).items()
    ]
    print_table([f"Over {len(plain.steps)} steps", *VARIANTS], rows)
    growth = offloaded.growth_bytes / plain.growth_bytes
    checks = {
        "gradients are identical, bit for bit, in every step": offloaded.has_gradients_of(plain),
        f"growth is {growth:.3f} of plain training's (at most {MOST_GROWTH})": growth <= MOST_GROWTH,
        "the kernel confirms that the bytes went to the disk and came from it": all(
            step.disk.written >= step.moved.bytes_written > 0 and step.disk.read >= step.moved.bytes_read > 0
            for step in offloaded.steps
        ),
    }
    for claim, holds in checks.items():
        say(f"{'ok' if holds else 'FAILED':<8}{claim}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OffloadError as error:
        sys.exit(str(error))
