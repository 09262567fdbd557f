"""Finds the longest context that a GPU trains on: with checkpointing, with `save_on_cpu` too, and with tiles.

Attention's time grows with the square of the length, and memory doesn't depend on how tokens are split into
rows. So the tokens come in rows of 2,048, and torch may use only part of the GPU, so that trials are short.
"""

import gc
import os
import shutil
import time
from dataclasses import replace

import torch

from benchmarks.workloads import Llama
from offload.benchmark.trainer import Setup, Trainer
from offload.cli.arguments import available_device, positive_count, positive_size, run_script, script_parser
from offload.cli.output import print_table, say
from offload.engine.machine import describe_device, require_space
from offload.options import Config
from offload.sizes import format_size
from offload.storage.free_memory import host_memory

# Llama 8B's proportions, at a quarter of its width and depth.
MODEL = Llama(1, 2048, layers=8, width=1024, intermediate=3584, heads=8, key_value_heads=2, vocabulary=32000)
TOY = Llama(1, 256, layers=2, width=64, intermediate=224, heads=1, vocabulary=2000)
VARIANTS = ("checkpoint", "checkpoint+save-on-cpu", "recompute=all_but_attention,tile=true")
PRECISION = 1.1


def search(setup: Setup, variant: str, memory: int, most_rows: int, seconds: float) -> tuple[int, str]:
    """The most rows that fit, and what ended the search."""
    total = torch.cuda.get_device_properties(setup.device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, memory / total), setup.device)
    deadline = time.monotonic() + seconds
    fits, too_many = 0, 0
    while not too_many or too_many > max(fits + 1, fits * PRECISION):
        if fits == most_rows:
            return fits, "the drive or RAM"
        if time.monotonic() > deadline:
            return fits, "time"
        rows = (fits + too_many) // 2 if too_many else min(most_rows, 4 * fits or 1)
        try:
            step = Trainer(replace(setup, workload=replace(setup.workload, batch=rows)), variant)()
            is_within = step.peak_bytes <= memory
        except torch.OutOfMemoryError:
            is_within = False
        fits, too_many = (rows, too_many) if is_within else (fits, rows)
        gc.collect()
        torch.cuda.empty_cache()
    return fits, "GPU memory"


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("--device", type=available_device, default="cuda", help="cuda (default) or cuda:N")
    parser.add_argument("--memory", type=positive_size, default="6GiB", help="of the GPU (default: 6GiB)")
    parser.add_argument("--seconds", type=positive_count, default=240, help="for all searches (default: 240)")
    parser.add_argument("--toy", action="store_true", help="a tiny model and a few rows, to test this script")
    arguments = parser.parse_args()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # A first step uses reproducible kernels.
    model, memory = (TOY, 32 << 20) if arguments.toy else (MODEL, arguments.memory)
    setup = Setup(model, Config.parse(arguments.directories, {}), arguments.device, torch.bfloat16)
    require_space(setup.config.directories, 0)
    # Each layer's input and attention's output, and a few more for the head.
    bytes_per_row = (2 * model.layers + 4) * model.length * model.width * 2

    rows = []
    for variant in VARIANTS:
        on_disk = "recompute" in variant
        room = shutil.disk_usage(setup.config.directories[0]).free if on_disk else host_memory().free
        most_rows = 4 if arguments.toy else int(0.8 * room) // bytes_per_row
        seconds = arguments.seconds * (0.5 if on_disk else 0.15)
        found, limit = search(setup, variant, memory, most_rows, seconds)
        rows.append([variant, limit, f"{found * model.length:,}"])
    say(f"{model} in bfloat16, in {format_size(memory)} of {describe_device(setup.device)}")
    print_table(["", "Limited by", "Tokens"], rows, labels=2)


if __name__ == "__main__":
    run_script(main)
