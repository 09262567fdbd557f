"""Compares the planner with measured steps, for each level of `recompute`, with tiles and without.

On the CPU it restarts itself with glibc set to hand large blocks back at once, so that the resident size
follows what tensors take. Peaks are compared without the weights, which would flatter the plan. To check
against torch's allocator on the tests' stand-in, whose times mean nothing:

    python -m tests.harness.standin.shell python benchmarks/planner_levels.py --device cuda --rows 2
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from dataclasses import replace

import torch

import offload
from offload.benchmark import probes
from offload.benchmark.workloads import Llama, Task
from offload.cli.arguments import DIRECTORY_HELP, add_rounds, available_device, positive_count
from offload.cli.output import print_table, say
from offload.engine.devices import open_device
from offload.engine.machine import describe_device, synchronize
from offload.options import Config, Level, ModelConfig
from offload.planning.hardware import measure_drives
from offload.planning.profile import StepProfile
from offload.planning.replay import Storage, replay
from offload.sizes import format_size

HEADERS = ["recompute", "tile", "Growth", "Plan's error", "Written", "Plan's error", "Step s", "Plan's error"]


def measure(task: Task, batch: torch.Tensor, rounds: int, **options: object) -> list[float]:
    """As a plan has them: the growth of the worst step, and the bytes and seconds of a typical later one."""
    handle, device, samples = offload.attach(task.model, **options), batch.device, []
    for _ in range(1 + rounds):
        task.model.zero_grad()
        open_device(device).reclaim_freed_memory()
        probes.reset_peak_memory(device)
        before, written = probes.memory_in_use(device), handle.stats.bytes_written
        began = time.perf_counter()
        task.loss(batch).backward()
        synchronize(device)
        seconds = time.perf_counter() - began
        samples.append((probes.peak_memory(device) - before, handle.stats.bytes_written - written, seconds))
    handle.remove()
    growths, writes, times = zip(*samples, strict=True)
    return [max(growths), statistics.median(writes[1:]), statistics.median(times[1:])]


def compare(
    task: Task, batch: torch.Tensor, profile: StepProfile, level: Level, config: Config, rounds: int
) -> list[str]:
    tile = profile.for_model.tile
    trace = profile.traces.levels[level]
    drives = replace(measure_drives(config, batch.device).bandwidth, toll=profile.toll)
    plan = replay(trace, Storage(drives), keep=0)
    planned = plan.peak_bytes - trace.weight_bytes - trace.optimizer_bytes, plan.bytes_written, plan.seconds
    # A directory of its own gives the run an engine that has learned nothing from the other rows.
    with tempfile.TemporaryDirectory(dir=config.directories[0]) as directory:
        measured = measure(task, batch, rounds, path=directory, recompute=level, tile=tile)
    growth, written, seconds = measured
    errors = [f"{guess / truth - 1:+.1%}" for guess, truth in zip(planned, measured, strict=True)]
    return [
        level,
        str(tile or "-"),
        format_size(growth),
        errors[0],
        format_size(written),
        errors[1],
        f"{seconds:.2f}",
        errors[2],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dir", help=DIRECTORY_HELP)
    parser.add_argument("--device", type=available_device, default="cpu", help="cpu (default) or cuda")
    parser.add_argument("--rows", type=positive_count, default=8, help="of 256 tokens (default: 8)")
    add_rounds(parser, default=3)
    arguments = parser.parse_args()
    if arguments.device.type == "cpu" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"})

    torch.set_num_threads(1)
    model = Llama(arguments.rows, 256, layers=4, width=256, intermediate=896, heads=4, vocabulary=2000)
    task, config = model.build(checkpointed=False), Config.parse(arguments.dir, {})
    task.model.to(arguments.device)
    batch = task.draw_batch()[0].to(arguments.device)
    rows = []
    for tile in (False, batch.numel() // 4):
        profile = StepProfile(lambda: task.loss(batch), config, for_model=ModelConfig(tile=tile))
        rows += [compare(task, batch, profile, level, config, arguments.rounds) for level in Level]
    say(f"{model} on {describe_device(arguments.device)}")
    print_table(HEADERS, rows, labels=2)


if __name__ == "__main__":
    main()
