"""Compares the planner with measured steps. Run it from the repository's root, on a quiet machine.

    python -m benchmarks.planner levels    # each level of `recompute`, with tiles and without
    python -m benchmarks.planner layers    # the peak with `tile_layers`, planned without weights
    python -m benchmarks.planner drives    # three architectures, each behind three rate limits

`drives` exits with 1 if a median is off by over 5% in bytes, or by over 15% in step time. To check `levels`
against torch's allocator on the tests' stand-in, whose times mean nothing:

    python -m tests.harness.standin.shell python -m benchmarks.planner levels --device cuda --rows 2
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

import offload
from benchmarks.cases import LONG_ROW_LLAMA
from benchmarks.workloads import Llama
from offload.benchmark import measurements
from offload.benchmark.rounds import Estimate, caption
from offload.benchmark.workloads import BuiltInCnn, BuiltInTransformer, TrainingTask, Workload
from offload.cli.arguments import available_device, positive_count, run_script, script_parser
from offload.cli.output import format_seconds, print_table, progress, say
from offload.engine.devices import open_device
from offload.engine.machine import describe_device, synchronize
from offload.errors import OffloadError
from offload.options import Config, Level, ModelConfig
from offload.planning.advice import Question
from offload.planning.bandwidth import Bandwidth
from offload.planning.gpus import GPUS
from offload.planning.hardware import measure_drives
from offload.planning.job import Job
from offload.planning.meta_tracer import MetaTracer
from offload.planning.profile import StepProfile
from offload.planning.replay import Destinations, replay
from offload.planning.step import plan_profiled
from offload.planning.trace import Compute, Pack, Trace
from offload.sizes import format_size
from offload.tiling.sizes import tokens_in_layer_tile
from tests.harness import faults

# Wide enough that an ordinary SSD keeps up with one core, so that the limit is what sets the pace.
WORKLOADS: dict[str, Workload] = {
    "transformer": BuiltInTransformer(batch=4, length=256, layers=8, width=512),
    "cnn": BuiltInCnn(batch=8, length=64, layers=14, width=96),
    "llama": Llama(batch=4, length=256, layers=6, width=512, intermediate=1408, heads=8),
}
# As multiples of the rate at which forward saves bytes.
LIMITS = {"hidden": 2, "just enough": 1, "3x too slow": 1 / 3}
BYTES_TOLERANCE, TIME_TOLERANCE = 0.05, 0.15
COSTS = ["Written", "Plan's error", "Step", "Plan's error"]


def measure_level(task: TrainingTask, batch: torch.Tensor, rounds: int, **options: object) -> list[float]:
    """As a plan has them: the growth of the worst step, and the bytes and seconds of a typical later one."""
    device, samples = batch.device, []
    with offload.attach(task.model, **options) as handle:
        for _ in range(1 + rounds):
            task.model.zero_grad()
            open_device(device).reclaim_freed_memory()
            measurements.reset_peak_memory(device)
            before, written = open_device(device).usage().now, handle.stats.bytes_written
            began = time.perf_counter()
            task.loss(batch).backward()
            synchronize(device)
            seconds, growth = time.perf_counter() - began, open_device(device).usage().peak - before
            samples.append((growth, handle.stats.bytes_written - written, seconds))
    growths, writes, times = zip(*samples, strict=True)
    return [max(growths), statistics.median(writes[1:] or writes), statistics.median(times[1:] or times)]


def compare_levels(model: Llama, config: Config, device: torch.device, rounds: int) -> Iterator[list[str]]:
    """Peaks are compared without the weights, which would flatter the plan."""
    task = model.build()
    task.model.to(device)
    batch = task.draw_batch()[0].to(device)
    for tile in (False, batch.numel() // 4):
        profile = StepProfile(lambda: task.loss(batch), config, for_model=ModelConfig(tile=tile))
        for level in Level:
            trace = profile.recorded[level]
            drives = measure_drives(config, device).bandwidth
            plan = replay(
                trace, Destinations(replace(drives, overhead_per_byte=profile.overhead_per_byte)), 0
            )
            growth = plan.peak_bytes - trace.weight_bytes - trace.optimizer_bytes
            # A directory of its own gives the run an engine that has learned nothing from the other rows.
            with tempfile.TemporaryDirectory(dir=config.directories[0]) as directory:
                measured = measure_level(task, batch, rounds, path=directory, recompute=level, tile=tile)
            row = [level, str(tile or "-")]
            planned = growth, plan.bytes_written, plan.seconds
            formats = format_size, format_size, format_seconds
            for guess, truth, as_text in zip(planned, measured, formats, strict=True):
                row += [as_text(truth), f"{guess / truth - 1:+.1%}"]
            yield row


def compare_whole_layers(model: Llama, config: Config) -> Iterator[list[str]]:
    """Compares one real step on the CPU with a trace on meta tensors, such as `offload plan` records."""
    task, cpu = model.build(), torch.device("cpu")
    (batch,) = task.draw_batch()
    tile, hidden_state = tokens_in_layer_tile(model.length, cpu), 4 * model.length * model.width
    adapters = {"lora_rank": model.lora_rank, "lora_targets": ("q_proj", "v_proj")}
    shape = {"name": "llama", "config": task.model.config, "seq": model.length, "batch": 1}
    tracer = MetaTracer(Job(**shape, **adapters, gpu=GPUS["h100"], tile=tile, tile_layers=True))
    tracer.model.float()
    for level in (Level.ALL_BUT_ATTENTION, Level.ALL):
        trace = replace(tracer.trace(level, 1, model.length), device=cpu)
        # Beside a CPU's long attention, any drive is as good as instant.
        plan = replay(trace, Destinations(Bandwidth(1e15, 1e15)), 0)
        with tempfile.TemporaryDirectory(dir=config.directories[0]) as directory:
            options = {"path": directory, "recompute": level, "tile": tile, "tile_layers": True}
            measure_level(task, batch[:, : 2 * tile], 0, **options)  # This pages the libraries in.
            growth, written, _ = measure_level(task, batch, 0, **options)
        planned = plan.peak_bytes - trace.static_bytes
        row = [level, f"{growth / hidden_state:.2f}", f"{planned / growth - 1:+.1%}"]
        yield [*row, format_size(written), f"{plan.bytes_written / written - 1:+.1%}"]


def measure_offloaded(
    step: Callable[[], torch.Tensor], task: TrainingTask, config: Config
) -> tuple[int, float]:
    task.model.zero_grad()
    began = time.perf_counter()
    with offload.to_ssd(config.directories, keep=0) as ssd:
        loss = step()
    loss.backward()
    return ssd.stats.bytes_written, time.perf_counter() - began


def saving_rate(trace: Trace) -> float:
    saved = {event.storage for event in trace.forward if isinstance(event, Pack)} - {None}
    seconds = sum(event.seconds for event in trace.forward if isinstance(event, Compute))
    return sum(trace.sizes[storage] for storage in saved) / seconds


def compare_drives(model: str, config: Config, rounds: int) -> Iterator[list[str]]:
    """The tests' fault injector limits the drive, for reads and writes together.

    In each round the planner studies the step afresh, on the unlimited drive, and then sees only the speed
    that it measures under each limit. A plan is compared with the run after it, as a machine's speed drifts.
    """
    task = WORKLOADS[model].build()
    batch = task.draw_batch()

    def step() -> torch.Tensor:
        return task.loss(*batch)

    drive, rate = faults.Faults().watch(config.directories[0]), 0.0
    samples: dict[str, list[tuple[float, ...]]] = {limit: [] for limit in LIMITS}
    with progress(model, rounds) as advance:
        for _ in range(rounds):
            drive.heal()
            profile = StepProfile(step, config)
            rate = rate or saving_rate(profile.recorded["plain"])
            measure_offloaded(step, task, config)  # To warm up.
            for limit, multiple in LIMITS.items():
                drive.limit_rate(multiple * rate)
                drives = measure_drives(config, profile.device)
                plan = plan_profiled(profile, config, drives, 0, Question()).estimates["offload"]
                nbytes, seconds = measure_offloaded(step, task, config)
                errors = plan.bytes_written / nbytes - 1, plan.step_seconds / seconds - 1
                samples[limit].append((nbytes, seconds, *errors))
            advance("compared")
    for limit, multiple in LIMITS.items():
        written, took, bytes_error, time_error = map(Estimate.of, zip(*samples[limit], strict=True))
        met = abs(bytes_error.median) <= BYTES_TOLERANCE and abs(time_error.median) <= TIME_TOLERANCE
        row = [model, limit, f"{multiple * rate / 1e6:.0f}", format_size(written.median)]
        row += [bytes_error.format("+.1%"), format_seconds(took.median), time_error.format("+.1%")]
        yield [*row, "met" if met else "MISSED"]


def main() -> None:
    parser = script_parser(__doc__, rounds=7)
    parser.add_argument("what", choices=("levels", "layers", "drives"))
    parser.add_argument("--device", type=available_device, default="cpu", help="for levels (default: cpu)")
    parser.add_argument(
        "--rows", type=positive_count, default=8, help="of 256 tokens, for levels (default: 8)"
    )
    parser.add_argument("--length", type=positive_count, default=16384, help="for layers (default: 16384)")
    parser.add_argument("--model", action="append", choices=WORKLOADS, help="for drives; may be repeated")
    arguments = parser.parse_args()
    config, device, rounds = Config.parse(arguments.directories, {}), arguments.device, arguments.rounds
    torch.set_num_threads(1)

    # glibc then hands large blocks back at once, so that the resident size follows what tensors take.
    if arguments.what != "drives" and device.type == "cpu" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"})
    if arguments.what == "layers":
        model = replace(LONG_ROW_LLAMA, layers=3, length=arguments.length)
        say(f"{model} on {describe_device(torch.device('cpu'))}")
        rows = list(compare_whole_layers(model, config))
        print_table(["recompute", "Growth in hidden states", "Plan's error", *COSTS[:2]], rows, labels=1)
        return
    if arguments.what == "levels":
        model = Llama(arguments.rows, 256, layers=4, width=256, intermediate=896, heads=4, vocabulary=2000)
        say(f"{model} on {describe_device(device)}")
        rows = list(compare_levels(model, config, device, rounds))
        print_table(["recompute", "tile", "Growth", "Plan's error", *COSTS], rows, labels=2)
        return

    if not faults.is_loaded():
        os.execve(sys.executable, sys.orig_argv, faults.environment())
    say(f"One compute thread on {describe_device(torch.device('cpu'))}; {caption(rounds)}")
    rows = [row for name in arguments.model or WORKLOADS for row in compare_drives(name, config, rounds)]
    print_table(["Model", "Drive", "MB/s", *COSTS, ""], rows, labels=2)
    if any("MISSED" in row for row in rows):
        raise OffloadError(
            f"a plan is off by over {BYTES_TOLERANCE:.0%} in bytes or {TIME_TOLERANCE:.0%} in time"
        )


if __name__ == "__main__":
    run_script(main)
