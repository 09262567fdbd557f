"""Fine-tunes SmolLM2-135M with LoRA and checkpointing, with and without `--offload_dir`, and compares them.

Each side has a process of its own. Needs `pip install transformers accelerate peft`, and downloads the model.
"""

import argparse
import hashlib
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback, set_seed

from offload import Stats
from offload.cli.output import print_table, say
from offload.integrations.transformers import OffloadTrainer, OffloadTrainingArguments
from offload.paths import resolve_directories
from offload.sizes import format_size


@dataclass
class Run:
    peak_bytes: int
    growth_bytes: int
    step_seconds: list[float]
    losses: list[float]
    weights_digest: str
    stats: Stats | None


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._began)


def reset_peak_memory() -> None:
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def finetune(settings: argparse.Namespace, offload_dir: list[str] | None) -> Run:
    # Without these, two runs on a GPU differ anyway.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(torch.cuda.is_available())
    tokens = AutoTokenizer.from_pretrained(settings.model).encode("\n".join(topics.values()), verbose=False)
    rows = torch.tensor(tokens).unfold(0, settings.length, settings.length)
    set_seed(0)
    pretrained = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
    model = get_peft_model(pretrained, LoraConfig(task_type="CAUSAL_LM"))
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as output_dir:
        arguments = OffloadTrainingArguments(
            output_dir=output_dir,
            offload_dir=offload_dir,
            gradient_checkpointing=True,
            per_device_train_batch_size=1,
            max_steps=settings.steps,
            learning_rate=1e-3,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = OffloadTrainer(model, arguments, train_dataset=data, callbacks=[stopwatch])
        trainer.remove_callback(PrinterCallback)
        reset_peak_memory()
        before = peak_memory()
        trainer.train()
    peak = peak_memory()
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().cpu().numpy())
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return Run(peak, peak - before, stopwatch.seconds, losses, digest.hexdigest(), trainer.offload_stats)


def in_fresh_process(settings: argparse.Namespace, offload_dir: list[str] | None) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(finetune, settings, offload_dir).result()


def figures(run: Run) -> dict[str, str]:
    steps = len(run.step_seconds)
    return {
        "Peak GPU memory" if torch.cuda.is_available() else "Peak RSS": format_size(run.peak_bytes),
        "Growth during training": format_size(run.growth_bytes),
        "Step time, median after the first": f"{statistics.median(run.step_seconds[1:]):.2f} s",
        "Written in a step": format_size(run.stats.bytes_written / steps if run.stats else 0),
        "Read in a step": format_size(run.stats.bytes_read / steps if run.stats else 0),
        "Stalled in a step": f"{run.stats.stall_seconds / steps if run.stats else 0:.3f} s",
        "Last loss": f"{run.losses[-1]:.7f}",
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", nargs="*", help="a folder on each SSD (default: $OFFLOAD_DIR, else the cache)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a step")
    parser.add_argument("--steps", type=int, default=3)
    settings = parser.parse_args()
    if min(settings.length, settings.steps) < 2:
        parser.error("--length and --steps must be at least 2")
    directories = list(resolve_directories(settings.dir or None))

    offloaded, plain = in_fresh_process(settings, directories), in_fresh_process(settings, None)
    rows = [[label, figures(plain)[label], value] for label, value in figures(offloaded).items()]
    print_table([f"{settings.steps} steps of {settings.length} tokens", "plain", "--offload_dir"], rows)
    agree = offloaded.weights_digest == plain.weights_digest
    say("The final weights are identical, bit for bit." if agree else "The final weights DIFFER.")
    return 0 if agree and offloaded.stats and offloaded.stats.bytes_read else 1


if __name__ == "__main__":
    sys.exit(main())
