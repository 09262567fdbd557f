"""Compares the planner with measured CPU runs: three architectures, each behind three rate limits.

    python -m benchmarks.planner_accuracy [--dir DIR]

Run it from the repository's root, on a quiet machine. The test harness's fault injector limits the drive, for
reads and writes together. In each round the planner studies the step afresh, on the unlimited drive, and then
sees only the speed that it measures under each limit. A plan is compared with the run that follows it, as a
machine's speed drifts. Exits with 1 if the median is off by over 5% in bytes, or by over 15% in step time.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

import offload
from offload.benchmark.rounds import Estimate, caption
from offload.benchmark.workloads import BuiltInCnn, BuiltInTransformer, Llama, Workload
from offload.cli.arguments import DIRECTORY_HELP, add_rounds
from offload.cli.output import format_seconds, print_table, progress, say
from offload.engine.machine import describe_device
from offload.options import Config
from offload.planning.hardware import measure_drives
from offload.planning.profile import StepProfile
from offload.planning.recorder import Step
from offload.planning.step import plan_profiled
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
HEADERS = ["Model", "Drive", "MB/s", "Written", "Plan's error", "Step", "Plan's error"]
CPU = torch.device("cpu")


class Cost(NamedTuple):
    nbytes: float
    seconds: float


class Comparison(NamedTuple):
    """A plan and a run for each round."""

    model: str
    limit: str
    rate: float
    planned: list[Cost]
    measured: list[Cost]

    def errors(self) -> tuple[Estimate, Estimate]:
        """In bytes, and in step time."""
        rounds = list(zip(self.planned, self.measured, strict=True))
        return (
            Estimate.of(plan.nbytes / run.nbytes - 1 for plan, run in rounds),
            Estimate.of(plan.seconds / run.seconds - 1 for plan, run in rounds),
        )

    @property
    def met(self) -> bool:
        in_bytes, in_time = self.errors()
        return abs(in_bytes.median) <= BYTES_TOLERANCE and abs(in_time.median) <= TIME_TOLERANCE

    def cells(self) -> list[str]:
        nbytes, seconds = (Estimate.of(column).median for column in zip(*self.measured, strict=True))
        in_bytes, in_time = (error.format("+.1%") for error in self.errors())
        labels = [self.model, self.limit, f"{self.rate / 1e6:.0f}"]
        return [*labels, format_size(nbytes), in_bytes, format_seconds(seconds), in_time]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dir", help=DIRECTORY_HELP)
    parser.add_argument("--model", action="append", choices=WORKLOADS, help="only this one; may be repeated")
    add_rounds(parser, default=7)
    arguments = parser.parse_args()
    if not faults.is_loaded():
        os.execve(sys.executable, sys.orig_argv, faults.environment())

    torch.set_num_threads(1)
    models = arguments.model or list(WORKLOADS)
    comparisons = []
    with progress("Comparing", len(models) * arguments.rounds) as advance:
        for model in models:
            comparisons += compare(model, Config.parse(arguments.dir, {}), arguments.rounds, advance)

    say(f"One compute thread on {describe_device(CPU)}; {caption(arguments.rounds)}")
    print_table(HEADERS, [comparison.cells() for comparison in comparisons], labels=2)
    met = sum(comparison.met for comparison in comparisons)
    say(f"{met} of {len(comparisons)} are within {BYTES_TOLERANCE:.0%} and {TIME_TOLERANCE:.0%}.")
    return int(met < len(comparisons))


def compare(model: str, config: Config, rounds: int, advance: Callable[[str], None]) -> list[Comparison]:
    task = WORKLOADS[model].build(checkpointed=False)
    batch = task.draw_batch()

    def step() -> torch.Tensor:
        return task.loss(*batch)

    drive = faults.Faults().watch(config.directories[0])
    comparisons: list[Comparison] = []
    for _ in range(rounds):
        drive.heal()
        profile = StepProfile(step, config)
        assert profile.traces.plain is not None
        comparisons = comparisons or [
            Comparison(model, limit, multiple * saving_rate(profile.traces.plain), [], [])
            for limit, multiple in LIMITS.items()
        ]
        measure(step, task.model, config)  # To warm up.
        for comparison in comparisons:
            drive.limit_rate(comparison.rate)
            estimate = plan_profiled(profile, config, measure_drives(config, CPU), keep=0).estimates[
                "offload"
            ]
            comparison.planned.append(Cost(estimate.bytes_written, estimate.step_seconds))
            comparison.measured.append(measure(step, task.model, config))
        advance(model)
    return comparisons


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
