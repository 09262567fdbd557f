"""Measures the time inside the pack and unpack hooks, per saved tensor, and how it grows with their number.

The hooks run under real autograd, on a chain of sines. Waiting for the drive is not counted.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks

from offload.autograd.hooks import Hooks
from offload.benchmark.rounds import Estimate, caption, take_turns
from offload.cli.arguments import available_device, positive_count, run_script, script_parser
from offload.cli.output import print_table, progress, say
from offload.engine.counters import Counters
from offload.engine.machine import describe_device, require_space, synchronize
from offload.options import Config
from offload.run.shared import shared_run

FACTOR = 10
MOST_GROWTH = 12


class Case(NamedTuple):
    name: str
    large: bool
    held: bool
    most_microseconds: int


CASES = (
    Case("left in memory: small", large=False, held=False, most_microseconds=5),
    Case("left in memory: caller holds them", large=True, held=True, most_microseconds=15),
    Case("offloaded", large=True, held=False, most_microseconds=50),
)


class Sample(NamedTuple):
    seconds: float
    share_written: float


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0

    def timed(self, hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def timed_hook(argument: Any) -> Any:
            began = time.perf_counter()
            result = hook(argument)
            self.seconds += time.perf_counter() - began
            return result

        return timed_hook


def run_chain(case: Case, count: int, config: Config, device: torch.device) -> Sample:
    """Each sine saves its input."""
    counters, stopwatch, held = Counters(), Stopwatch(), []
    hooks = Hooks(shared_run(config), counters)
    hidden = torch.randn(elements_of(case, config), device=device, requires_grad=True).clone()
    with saved_tensors_hooks(stopwatch.timed(hooks.pack), stopwatch.timed(hooks.unpack)):
        for _ in range(count):
            if case.held:
                held.append(hidden)
            hidden = hidden.sin()
    torch.autograd.backward(hidden.sum())
    synchronize(device)
    return Sample(
        stopwatch.seconds - counters.stall_seconds, counters.bytes_written / (count * hidden.nbytes)
    )


def elements_of(case: Case, config: Config) -> int:
    return config.min_bytes // 4 if case.large else 64


def report(case: Case, few: list[Sample], many: list[Sample], count: int) -> list[str]:
    each = Estimate.of(sample.seconds / count * 1e6 for sample in few)
    growth = Estimate.of_ratios((sample.seconds for sample in many), (sample.seconds for sample in few))
    return [
        case.name,
        f"{Estimate.of(sample.share_written for sample in few).median:.0%}",
        each.format(".1f"),
        verdict(each.median, case.most_microseconds),
        growth.format(".1f"),
        verdict(growth.median, MOST_GROWTH),
    ]


def verdict(value: float, most: int) -> str:
    return f"{most}: {'met' if value <= most else 'MISSED'}"


def main() -> None:
    parser = script_parser(__doc__, rounds=15)
    parser.add_argument(
        "--device", type=available_device, default="cpu", help="cpu (default), cuda or cuda:N"
    )
    parser.add_argument(
        "--tensors", type=positive_count, default=500, help="in the short chain (default: 500)"
    )
    arguments = parser.parse_args()
    config = Config(Config.parse(arguments.directories, {}).directories)
    counts = arguments.tensors, FACTOR * arguments.tensors
    require_space(config.directories, counts[1] * config.min_bytes)
    torch.set_num_threads(1)

    rows = []
    with progress("Timing the hooks", len(CASES) * len(counts) * (1 + arguments.rounds)) as advance:
        for case in CASES:
            samples: dict[int, list[Sample]] = {count: [] for count in counts}
            for count in take_turns(counts, 1 + arguments.rounds):
                samples[count].append(run_chain(case, count, config, arguments.device))
                advance(case.name)
            few, many = (samples[count][1:] for count in counts)  # The first round warms up.
            rows.append(report(case, few, many, arguments.tensors))
    say(f"{describe_device(arguments.device)}: {caption(arguments.rounds)}")
    headers = [f"{counts[0]} tensors", "Written", "µs each", "At most", f"Time for {FACTOR}x", "At most"]
    print_table(headers, rows)


if __name__ == "__main__":
    run_script(main)
