"""Compares the planner with runs that others have published, for docs/planner-accuracy.md."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import transformers

from offload.planning.bandwidth import Bandwidth
from offload.planning.gpus import GPUS
from offload.planning.hardware import Drives, Hardware
from offload.planning.job import Job
from offload.planning.models import load_config
from offload.planning.projection import Projection

GIB = 1 << 30
DRIVE = Drives(directories=["/mnt/nvme"], bandwidth=Bandwidth(6e9, 6e9))


class Run(NamedTuple):
    name: str
    job: Job
    row: str
    tokens_per_second: float
    peak_gib: float
    """Sources that say GB print torch's or nvidia-smi's figures, which are binary."""
    ranks: int = 1
    """That share one sequence, which the planner doesn't model. One GPU's time is divided among them."""


def runs() -> Iterator[Run]:
    # torchtune's README, with its recipes as of 0.3.1, where the first two figures appeared.
    # All but the last are compiled, and have a chunked loss.
    job = Job(name="llama-8b", config=load_config("llama-8b"), batch=2, seq=2048, gpu=GPUS["rtx4090"])
    job = replace(job, lora_rank=8)
    lora = replace(job, lora_targets=("q_proj", "v_proj"))
    yield Run("torchtune: Llama 8B, LoRA for Q and V, 2 x 2,048, RTX 4090", lora, "checkpoint", 3083, 16.2)
    yield Run("The same, QLoRA for all linear layers", replace(job, quantize="nf4"), "checkpoint", 2413, 7.4)
    job = Job(name="llama-3b", config=load_config("llama-3b"), batch=2, seq=4096, gpu=GPUS["a100"])
    yield Run("torchtune: Llama 3B, all weights, 2 x 4,096, A100", job, "plain", 9174, 42.9)
    yield Run("The same, with checkpointing", job, "checkpoint", 7210, 24.9)
    yield Run(
        "The same, before compiling and chunking the loss",
        replace(job, full_logits=True),
        "plain",
        7075,
        60.0,
    )

    # LLaMA-Factory's wiki, "Performance comparison". transformers' default configuration is Llama 2 7B.
    job = Job(name="llama-2-7b", config=transformers.LlamaConfig(), batch=1, seq=32768, gpu=GPUS["a100-40gb"])
    job = replace(job, lora_rank=8, quantize="nf4", accumulate=4, full_logits=True)
    stock = replace(job, float32_adapters=True)
    yield Run("LLaMA-Factory: Llama 2 7B, QLoRA, 32,768, A100", stock, "checkpoint", 2216, 32)
    # Unsloth holds the layers' inputs in RAM, and has a fused loss.
    job = replace(job, full_logits=False)
    yield Run("The same with Unsloth, 65,536", replace(job, seq=65536), "checkpoint+ram", 1820, 25)
    yield Run("The same with Unsloth, 100,000", replace(job, seq=100_000), "checkpoint+ram", 1202, 37)

    # huggingface/trl#6846, with context parallelism over FSDP2, and the layers' inputs in RAM.
    config = transformers.Qwen3Config(num_hidden_layers=36, intermediate_size=12288, num_key_value_heads=8)
    job = Job(name="qwen3-8b", config=config, batch=1, seq=1 << 20, gpu=GPUS["h100"], master_weights=True)
    yield Run("TRL: Qwen3 8B, 1,048,576, eight H100s", job, "checkpoint+ram", (1 << 20) / 380, 56.2, ranks=8)


def errors(run: Run) -> tuple[float, float]:
    """Of the step's time and of the peak, as shares of the published figures."""

    def estimate(job: Job):
        hardware = Hardware(memory=job.gpu.memory, drives=DRIVE, bus=job.gpu.bus, ram=2048 * GIB)
        return Projection(job, hardware).estimate(run.row, job.seq, keep=0)

    job = run.job
    whole = estimate(job)
    share = estimate(replace(job, seq=job.seq // run.ranks, gpus=run.ranks)) if run.ranks > 1 else whole
    seconds = job.batch * job.seq / run.tokens_per_second
    return whole.step_seconds / run.ranks / seconds - 1, share.peak_bytes / (run.peak_gib * GIB) - 1


def main() -> None:
    print("| Run | Tokens a second | Time error | Peak, GiB | Peak error |")
    print("|---|---|---|---|---|")
    for run in runs():
        time, peak = errors(run)
        cells = f"{run.tokens_per_second:,.0f} | {time:+.0%} | {run.peak_gib:g} | {peak:+.0%}"
        print(f"| {run.name} | {cells} |")


if __name__ == "__main__":
    main()
