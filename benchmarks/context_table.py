"""Prints the planner's longest contexts for Llama 8B, for docs/will-it-help.md and planner-accuracy.md."""

from dataclasses import replace

from offload.planning.bandwidth import Bandwidth
from offload.planning.estimates import Estimate
from offload.planning.gpus import GPUS
from offload.planning.hardware import Drives, Hardware
from offload.planning.job import Job
from offload.planning.models import load_config
from offload.planning.projection import Projection

GIB = 1 << 30
DRIVE = Drives(directories=["/mnt/nvme"], bandwidth=Bandwidth(6e9, 6e9))
LORA = Job(name="llama-8b", config=load_config("llama-8b"), seq=1, batch=1, gpu=GPUS["h100"], lora_rank=16)
CARDS = (("rtx4090", "nf4", 8), ("l40s", None, 16), ("h100", None, 16))

# From Unsloth's benchmarks, for QLoRA of rank 32: GiB, tokens with Hugging Face, and with Unsloth.
UNSLOTH = ((24, 5_789, 78_475), (48, 15_502, 191_728), (80, 28_454, 342_733))
# From Snowflake's paper on Arctic Long Sequence Training, arXiv:2506.13996, for one H100.
ALST_BASELINE, ALST = 32_000, 500_000


def cell(found: tuple[int, Estimate]) -> str:
    tokens, estimate = found
    return f"{tokens:,} at {estimate.slowdown:.2f}\N{MULTIPLICATION SIGN}"


def compared(published: int, found: tuple[int, Estimate]) -> str:
    return f"{published:,} | {found[0]:,} | {found[0] / published - 1:+.0%}"


def print_cards() -> None:
    print("| Card | Weights | RAM | Checkpointing | With a chunked loss too | `tile` | `tile_layers` |")
    print("|---|---|---|---|---|---|---|")
    for name, quantize, ram in CARDS:
        job = replace(LORA, gpu=GPUS[name], quantize=quantize)
        hardware = Hardware(memory=job.gpu.memory, drives=DRIVE, bus=job.gpu.bus, ram=ram * GIB)
        stock = Projection(replace(job, full_logits=True), hardware, "seq")
        tiled = Projection(replace(job, tile=True), hardware, "seq")
        whole_layers = Projection(replace(job, tile=True, tile_layers=True), hardware, "seq")
        found = (
            stock.largest("checkpoint"),
            tiled.largest("checkpoint"),
            tiled.largest("recompute=all_but_attention"),
            whole_layers.largest("recompute=all_but_attention"),
        )
        print(f"| {job.gpu.name} | {quantize or 'bfloat16'} | {ram} GiB | {' | '.join(map(cell, found))} |")


def print_published() -> None:
    print("| Setup | Published | Projected | Gap |\n|---|---|---|---|")
    job = replace(LORA, lora_rank=32, quantize="nf4")
    roomy = Hardware(memory=job.gpu.memory, drives=DRIVE, bus=job.gpu.bus, ram=2048 * GIB)
    stock = Projection(replace(job, full_logits=True, float32_adapters=True), roomy, "seq")
    chunked = Projection(job, roomy, "seq")
    for size, baseline, theirs in UNSLOTH:
        stock.hardware = chunked.hardware = replace(roomy, memory=size * GIB)
        print(f"| Hugging Face, {size} GB | {compared(baseline, stock.largest('checkpoint'))} |")
        print(f"| Unsloth, {size} GB | {compared(theirs, chunked.largest('checkpoint+ram'))} |")

    # They train all weights, and keep the optimizer's state in RAM.
    job = replace(LORA, lora_rank=None, optimizer="sgd")
    stock = Projection(replace(job, full_logits=True), roomy, "seq")
    tiled = Projection(replace(job, tile=True), roomy, "seq")
    print(f"| ALST's baseline | {compared(ALST_BASELINE, stock.largest('checkpoint'))} |")
    print(f"| ALST | {compared(ALST, tiled.largest('recompute=all'))} |")


if __name__ == "__main__":
    print_cards()
    print()
    print_published()
