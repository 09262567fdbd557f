"""The table of training comparisons that `python -m benchmarks.training` runs."""

from typing import Literal, NamedTuple

from benchmarks.workloads import Llama, LlamaWithDeepSpeed, LlamaWithInductor, Mixtral, Qwen35, ResNet50, Wan
from offload.benchmark.workloads import BuiltInTransformer, Workload


class Case(NamedTuple):
    workload: Workload
    variants: tuple[str, ...]
    """As for `offload bench train --variant`. The first is the baseline, and the targets are for the last."""
    rounds: int = 15
    """With 0 there is one untimed step, for its peak."""
    allocator: Literal["reusing", "glibc", "tcmalloc", "returning"] = "reusing"
    """On the CPU. The first is glibc set to reuse freed blocks, and the last to hand them back at once."""
    threads: int | None = None
    device: str = "cpu"
    dtype: str = "float32"
    most_time: float | None = None
    """The target for the step time, over the baseline's. With one, no variant in between may be faster."""
    most_growth: float | None = None
    """The target for the growth of the peak, over the baseline's."""


ATTENTION_STORED = "recompute=all_but_attention"
TILED = f"{ATTENTION_STORED},tile=true"
WHOLE_LAYERS = f"{ATTENTION_STORED},tile_layers=true"
STREAMED = "recompute=all,stream_weights=true"
IN_RAM = "host=enough"  # The runner puts in a size that holds all that the model stores.

# Short rows keep attention's time down. A fused attention's memory depends only on the number of tokens.
NARROW_LLAMA_8B = {"batch": 256, "length": 256, "layers": 32, "width": 128, "intermediate": 448, "heads": 4}
NARROW_LLAMA_8B |= {"key_value_heads": 1}
FOUR_NARROW_LAYERS = NARROW_LLAMA_8B | {"layers": 4, "vocabulary": 4000}
# Llama 8B's proportions at half its width and depth, so that six variants fit on one 80 GB card at once.
LONG_LLAMA = Llama(1, 32768, layers=16, width=2048, intermediate=7168, heads=16, key_value_heads=4)
ONE_LONG_ROW = {"batch": 1, "length": 16384, "layers": 4, "width": 512, "lora_rank": 8}
LONG_ROW_LLAMA = Llama(**ONE_LONG_ROW, intermediate=1792, heads=8, key_value_heads=2, vocabulary=1024)
LORA_LLAMA = Llama(1, 1024, 8, 768, 2688, heads=12, key_value_heads=2, vocabulary=1024, lora_rank=8)


def against_plain(workload: Workload, allocator: str, variant: str = "offload", **targets: float) -> Case:
    return Case(workload, ("plain", variant), allocator=allocator, threads=1, **targets)


def peak_of(workload: Workload, *variants: str, **targets: float) -> Case:
    return Case(workload, variants, rounds=0, allocator="returning", **targets)


def on_gpu(workload: Workload, *variants: str) -> Case:
    return Case(workload, variants, rounds=3, device="cuda", dtype="bfloat16")


CASES = {
    "attention": Case(Llama(1, 4096, 12, 256, 688, heads=4), ("checkpoint", ATTENTION_STORED)),
    # `to_ssd` with its defaults. With tcmalloc on both sides, the CPU stands in for CUDA's caching allocator.
    "llama-tcmalloc": against_plain(Llama(), "tcmalloc", most_time=1.03),
    "llama-tcmalloc-2": Case(
        Llama(), ("plain", "checkpoint", "offload"), allocator="tcmalloc", threads=2, most_time=1.12
    ),
    "resnet-tcmalloc": against_plain(ResNet50(), "tcmalloc", most_time=1.10),
    "llama-glibc": against_plain(Llama(), "glibc", most_time=1.10, most_growth=0.25),
    "llama40-glibc": against_plain(Llama(layers=40), "glibc", most_growth=0.12),
    "resnet-glibc": against_plain(ResNet50(), "glibc", most_growth=0.35),
    "demo-tcmalloc": against_plain(BuiltInTransformer(), "tcmalloc", ATTENTION_STORED, most_growth=0.7),
    "tiles-peak": peak_of(Llama(**NARROW_LLAMA_8B, vocabulary=4000), ATTENTION_STORED, TILED),
    "tiles-time": Case(Llama(**NARROW_LLAMA_8B, vocabulary=4000), (ATTENTION_STORED, TILED), rounds=9),
    "tiles-deepspeed": Case(LlamaWithDeepSpeed(**NARROW_LLAMA_8B), ("checkpoint", TILED), rounds=9),
    "tiles-experts": peak_of(Mixtral(64, 256, layers=4), "checkpoint", TILED, most_growth=0.6),
    "tiles-video": peak_of(Wan(64, layers=30), "checkpoint", TILED, most_growth=0.6),
    "layers-llama": peak_of(LONG_ROW_LLAMA, TILED, WHOLE_LAYERS),
    "layers-hybrid": peak_of(
        Qwen35(**ONE_LONG_ROW, intermediate=1536, heads=8, key_value_heads=2, vocabulary=1024),
        TILED,
        WHOLE_LAYERS,
    ),
    "layers-video": peak_of(Wan(**ONE_LONG_ROW), TILED, WHOLE_LAYERS),
    "layers-time": Case(LONG_ROW_LLAMA, ("checkpoint", WHOLE_LAYERS), rounds=3, most_time=0.95),
    # The target for each variant is a growth of at most 1.1 times that in "tiles-uncompiled".
    "tiles-compiled": peak_of(LlamaWithInductor(**FOUR_NARROW_LAYERS), TILED, WHOLE_LAYERS),
    "tiles-uncompiled": peak_of(LlamaWithInductor(**FOUR_NARROW_LAYERS, compile=False), TILED, WHOLE_LAYERS),
    "weights": Case(LORA_LLAMA, ("recompute=all", STREAMED), 9, "glibc", threads=1, most_time=1.10),
    "gpu-ram": on_gpu(
        LONG_LLAMA,
        "checkpoint",
        "checkpoint+save-on-cpu",
        "checkpoint+transformers-offload",
        f"recompute=all,{IN_RAM}",
        f"{ATTENTION_STORED},{IN_RAM}",
        f"{TILED},{IN_RAM}",
    ),
    "gpu-disk": on_gpu(LONG_LLAMA, "checkpoint", "checkpoint+offload", ATTENTION_STORED),
    "gpu-weights": on_gpu(
        Llama(1, 16384, 8, 2048, 7168, heads=16, key_value_heads=4, vocabulary=1024, lora_rank=8),
        f"recompute=all,{IN_RAM}",
        f"{STREAMED},{IN_RAM}",
        STREAMED,
    ),
}
