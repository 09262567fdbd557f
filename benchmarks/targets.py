"""Measures the step-time and memory targets on the CPU, as ratios to plain training under the same allocator.

With tcmalloc preloaded on both sides, the CPU stands in for CUDA's caching allocator.
"""

import ctypes.util
from collections.abc import Iterator
from typing import NamedTuple

import torch

from offload.benchmark.rounds import Estimate, caption
from offload.benchmark.trainer import Setup
from offload.benchmark.training import Run
from offload.benchmark.workloads import BuiltInTransformer, Llama, ResNet50, Workload
from offload.cli.arguments import run_script, script_parser
from offload.cli.comparison import train
from offload.cli.output import format_seconds, print_table, say
from offload.engine.machine import describe_device, require_space
from offload.errors import OffloadError
from offload.options import Config
from offload.sizes import format_size

CPU = torch.device("cpu")
SCRATCH_BYTES = 4 << 30


class Target(NamedTuple):
    workload: Workload
    tcmalloc: bool = False
    threads: int = 1
    most_time: float | None = None
    most_growth: float | None = None
    beats_checkpointing: bool = False
    variant: str = "offload"


TARGETS = {
    "llama-tcmalloc": Target(Llama(), tcmalloc=True, most_time=1.03),
    "llama-tcmalloc-2": Target(Llama(), tcmalloc=True, threads=2, most_time=1.12, beats_checkpointing=True),
    "resnet-tcmalloc": Target(ResNet50(), tcmalloc=True, most_time=1.10),
    "llama-glibc": Target(Llama(), most_time=1.10, most_growth=0.25),
    "llama40-glibc": Target(Llama(layers=40), most_growth=0.12),
    "resnet-glibc": Target(ResNet50(), most_growth=0.35),
    "demo-tcmalloc": Target(
        BuiltInTransformer(), tcmalloc=True, most_growth=0.7, variant="recompute=all_but_attention"
    ),
}


def preload_for(target: Target) -> str:
    if not target.tcmalloc:
        return ""
    library = ctypes.util.find_library("tcmalloc_minimal")
    if library is None:
        raise OffloadError("tcmalloc is not installed: apt-get install libtcmalloc-minimal4")
    return library


def measure(name: str, config: Config, rounds: int) -> list[Run]:
    target = TARGETS[name]
    setup = Setup(target.workload, config, CPU, threads=target.threads)
    variants = ["plain", target.variant, *["checkpoint"] * target.beats_checkpointing]
    runs = train(setup, variants, rounds, name, {"LD_PRELOAD": preload_for(target)})
    if not runs[1].has_gradients_of(runs[0]):
        raise OffloadError(f"{name}: the gradients differ")
    if not runs[1].bytes_written_per_step:
        raise OffloadError(f"{name}: nothing was offloaded")
    for step in runs[1].steps:
        if step.disk.written < step.moved.bytes_written or step.disk.read < step.moved.bytes_read:
            raise OffloadError(f"{name}: we counted {step.moved}, but the kernel only {step.disk}")
    return runs


def judge(target: Target, plain: Run, offloaded: Run, *checkpointed: Run) -> Iterator[list[str]]:
    time = offloaded.time_over(plain)
    yield ["Step time over plain", time.format(".3f"), *verdict(time.median, target.most_time)]
    for rival in checkpointed:
        time = offloaded.time_over(rival)
        yield ["Step time over checkpointing", time.format(".3f"), *verdict(time.median, 1.0)]
    # What runs a machine out of memory is the worst step, so that is what is judged.
    growth = offloaded.growth_bytes / plain.growth_bytes
    yield ["Peak RSS growth over plain", f"{growth:.3f}", *verdict(growth, target.most_growth)]
    by_step = ([step.growth_bytes for step in run.timed_steps] for run in (offloaded, plain))
    yield ["  step by step", Estimate.of_ratios(*by_step).format(".3f")]


def verdict(ratio: float, most: float | None) -> list[str]:
    return [] if most is None else [f"{most:.2f}", "met" if ratio <= most else "MISSED"]


def describe(run: Run) -> str:
    text = f"{run.variant}: {format_seconds(Estimate.of(run.seconds).median)} a step"
    text += f", growth {format_size(run.growth_bytes)}"
    if (stall := run.stall_seconds_per_step) is not None:
        text += f", {format_size(run.bytes_written_per_step)} written, {format_seconds(stall)} stalled"
    return text


def main() -> None:
    parser = script_parser(__doc__, rounds=15)
    parser.add_argument("names", nargs="*", metavar="TARGET", help=f"{', '.join(TARGETS)} (default: all)")
    arguments = parser.parse_args()
    names = arguments.names or list(TARGETS)
    for name in names:
        if name not in TARGETS:
            parser.error(f"unknown target {name!r}: expected one of {', '.join(TARGETS)}")
        preload_for(TARGETS[name])
    config = Config.parse(arguments.directories, {})
    require_space(config.directories, SCRATCH_BYTES)

    say(f"{describe_device(CPU)}: paired ratios, {caption(arguments.rounds)}")
    if config != Config(config.directories):
        say(f"The environment has changed the default settings: {config}", style="yellow")
    for name in names:
        runs = measure(name, config, arguments.rounds)
        print_table([name, "Ratio", "At most", ""], judge(TARGETS[name], *runs))
        say("\n".join(map(describe, runs)))


if __name__ == "__main__":
    run_script(main)
