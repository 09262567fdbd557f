"""Compares the planner with measured CPU runs: three architectures, each behind three rate limits.

    python -m benchmarks.planner_accuracy [--dir DIR]

Run it from the repository's root, on a quiet machine. The test harness's fault injector limits the drive, for
reads and writes together. The planner studies each step once, on the unlimited drive, and then sees only the
speed that it measures under each limit. Exits with 1 if bytes are off by over 5%, or step time by over 15%.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

import offload
from offload.benchmark.machine import describe_device
from offload.benchmark.workloads import BuiltInCnn, BuiltInTransformer, Llama, Workload
from offload.cli.arguments import DIRECTORY_HELP, add_rounds
from offload.cli.output import format_seconds, print_table, progress, say
from offload.config import Config
from offload.planning.hardware import measure_drives
from offload.planning.recorder import Step
from offload.planning.step import plan_study
from offload.planning.study import Study
from offload.planning.trace import Compute, Pack, Trace
from offload.sizes import format_size
from tests.harness import faults

# Wide enough that an ordinary SSD keeps up with one core, so that the limit is what sets the pace.
WORKLOADS: Mapping[str, Workload] = {
    "transformer": BuiltInTransformer(batch=4, length=256, layers=8, width=512),
    "cnn": BuiltInCnn(batch=8, length=64, layers=14, width=96),
    "llama": Llama(batch=4, length=256, layers=6, width=512, intermediate=1408, heads=8),
}
# As multiples of the rate at which forward saves bytes.
LIMITS = {"hidden": 2, "just enough": 1, "3x too slow": 1 / 3}
BYTES_TOLERANCE = 0.05
TIME_TOLERANCE = 0.15
HEADERS = ["Model", "Drive", "MB/s", "Planned bytes", "Written", "Error", "Planned step", "Measured", "Error"]
CPU = torch.device("cpu")


class Cost(NamedTuple):
    nbytes: float
    seconds: float


class Comparison(NamedTuple):
    model: str
    limit: str
    rate: float
    planned: Cost
    measured: Cost

    @property
    def error(self) -> Cost:
        return Cost(
            self.planned.nbytes / self.measured.nbytes - 1, self.planned.seconds / self.measured.seconds - 1
        )

    @property
    def met(self) -> bool:
        return abs(self.error.nbytes) <= BYTES_TOLERANCE and abs(self.error.seconds) <= TIME_TOLERANCE

    def cells(self) -> list[str]:
        costs = self.planned, self.measured
        return [
            *(self.model, self.limit, f"{self.rate / 1e6:.0f}"),
            *(*(format_size(cost.nbytes) for cost in costs), f"{self.error.nbytes:+.1%}"),
            *(*(format_seconds(cost.seconds) for cost in costs), f"{self.error.seconds:+.1%}"),
        ]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dir", help=DIRECTORY_HELP)
    parser.add_argument("--model", action="append", choices=WORKLOADS, help="only this one; may be repeated")
    add_rounds(parser, default=3)
    arguments = parser.parse_args()
    if not faults.is_loaded():
        os.execve(sys.executable, sys.orig_argv, faults.environment())

    torch.set_num_threads(1)
    models = arguments.model or list(WORKLOADS)
    comparisons = []
    with progress("Comparing", len(models) * len(LIMITS)) as advance:
        for model in models:
            for comparison in compare(model, Config.parse(arguments.dir, {}), arguments.rounds):
                comparisons.append(comparison)
                advance(f"{model}, {comparison.limit}")

    say(f"One compute thread on {describe_device(CPU)}; medians of {arguments.rounds} steps.")
    print_table(HEADERS, [comparison.cells() for comparison in comparisons], labels=2)
    met = sum(comparison.met for comparison in comparisons)
    say(f"{met} of {len(comparisons)} are within {BYTES_TOLERANCE:.0%} and {TIME_TOLERANCE:.0%}.")
    return int(met < len(comparisons))


def compare(model: str, config: Config, rounds: int) -> Iterator[Comparison]:
    task = WORKLOADS[model].build(checkpointed=False)
    batch = task.draw_batch()

    def step() -> torch.Tensor:
        return task.loss(*batch)

    drive = faults.Faults().watch(config.directories[0])
    drive.heal()
    study = Study(step, config)
    assert study.plain is not None
    for limit, multiple in LIMITS.items():
        rate = multiple * saving_rate(study.plain)
        drive.limit_rate(rate)
        estimate = plan_study(study, config, measure_drives(config, CPU), keep=0).estimates["offload"]
        runs = [measure(step, task.model, config) for _ in range(1 + rounds)][1:]
        measured = Cost(*map(statistics.median, zip(*runs, strict=True)))
        yield Comparison(model, limit, rate, Cost(estimate.bytes_written, estimate.step_seconds), measured)


def saving_rate(trace: Trace) -> float:
    saved = {event.storage for event in trace.forward if isinstance(event, Pack)}
    seconds = sum(event.seconds for event in trace.forward if isinstance(event, Compute))
    return sum(trace.sizes[storage] for storage in saved if storage is not None) / seconds


def measure(step: Step, model: torch.nn.Module, config: Config) -> Cost:
    model.zero_grad()
    began = time.perf_counter()
    with offload.to_ssd(config.directories, keep=0) as ssd:
        loss = step()
    loss.backward()
    return Cost(ssd.stats.bytes_written, time.perf_counter() - began)


if __name__ == "__main__":
    sys.exit(main())
