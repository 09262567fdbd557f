"""The peak with the long-context recipe over that with the model's own checkpointing, on the CPU.

python -m benchmarks.tiled_models experts    # Mixtral's proportions
python -m benchmarks.tiled_models video      # Wan's proportions

Each is one step, in which glibc hands large blocks back at once. It fails if a ratio is above 0.6.
"""

import dataclasses
import importlib
from typing import Any

import torch
from torch import Tensor

from offload.benchmark.trainer import Setup
from offload.benchmark.workloads import Task
from offload.cli.arguments import positive_count, run_script, script_parser
from offload.cli.comparison import train
from offload.cli.output import print_table, say
from offload.engine.machine import describe_device
from offload.errors import OffloadError
from offload.options import Config
from offload.sizes import format_size

CPU = torch.device("cpu")
TARGET = 0.6
VARIANTS = ["checkpoint", "recompute=all_but_attention,tile=true"]
WIDTH = 128
# Short sequences keep attention's time down. A fused attention's memory depends only on the number of tokens.
ROW = 256


@dataclasses.dataclass(frozen=True)
class Experts:
    """Eight experts, of which a token takes two. It has no head, so that the experts make the peak."""

    tokens: int
    layers: int

    def build(self, checkpointed: bool) -> Task:
        transformers = importlib.import_module("transformers")
        config = transformers.MixtralConfig(
            vocab_size=1000,
            hidden_size=WIDTH,
            intermediate_size=WIDTH * 7 // 2,
            num_hidden_layers=self.layers,
            num_attention_heads=4,
            num_key_value_heads=1,
            use_cache=False,
        )
        model = transformers.MixtralModel(config)
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return Task(
            model,
            lambda: (torch.randint(config.vocab_size, (max(1, self.tokens // ROW), ROW)),),
            lambda tokens: model(tokens).last_hidden_state.abs().mean(),
        )


@dataclasses.dataclass(frozen=True)
class Video:
    """Clips of four frames with 8 by 8 patches, and a short text for each."""

    tokens: int
    layers: int

    def build(self, checkpointed: bool) -> Task:
        model = importlib.import_module("diffusers").WanTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=WIDTH // 2,
            ffn_dim=WIDTH * 35 // 6,  # As in the 1.3B model.
            num_layers=self.layers,
            # Its latents are a twenty-fourth of a hidden state.
            in_channels=2,
            out_channels=2,
            text_dim=WIDTH,
        )
        if checkpointed:
            model.enable_gradient_checkpointing()
        clips = max(1, self.tokens // ROW)

        def draw_batch() -> tuple[Tensor, ...]:
            return (
                torch.randn(clips, 2, 4, 16, 16),
                torch.randint(1000, (clips,)),
                torch.randn(clips, 4, WIDTH),
            )

        def loss(latents: Tensor, time: Tensor, text: Tensor) -> Any:
            return (model(latents, time, text).sample - latents).float().square().mean()

        return Task(model, draw_batch, loss)


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("what", choices=["experts", "video"])
    parser.add_argument("--tokens", type=positive_count, default=16384, help="default: 16384")
    parser.add_argument("--layers", type=positive_count, default=30, help="default: 30")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], action="append", help="default: both")
    arguments = parser.parse_args()
    # By its real name, so that the workers can load it.
    kind = getattr(importlib.import_module("benchmarks.tiled_models"), arguments.what.title())
    model, table, ratios = kind(arguments.tokens, arguments.layers), [], []
    for dtype in arguments.dtype or ["float32", "bfloat16"]:
        setup = Setup(model, Config.parse(arguments.directories, {}), CPU, getattr(torch, dtype))
        runs = train(setup, VARIANTS, 0, environment={"MALLOC_MMAP_THRESHOLD_": "65536"})
        ratios.append(runs[1].growth_bytes / runs[0].growth_bytes)
        table.append([dtype, *(format_size(run.growth_bytes) for run in runs), f"{ratios[-1]:.2f}"])
    say(f"{model} on {describe_device(CPU)}: growth of the peak")
    print_table(["", "Checkpointing", "With tiles", "Ratio"], table)
    if max(ratios) > TARGET:
        raise OffloadError(f"a ratio is above the target of {TARGET}")


if __name__ == "__main__":
    run_script(main)
