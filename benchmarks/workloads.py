"""The models from other libraries that the benchmarks train, with random weights and on random data."""

import dataclasses
import functools
import importlib
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from offload.benchmark.workloads import TrainingTask, classification_task
from offload.model.layers import find_layers


@dataclass(frozen=True)
class ResNet50:
    """torchvision's ResNet-50, on images whose sides are `length` pixels."""

    batch: int = 16
    length: int = 224

    def build(self) -> TrainingTask:
        model = importlib.import_module("torchvision.models").resnet50()
        return classification_task(model, self.batch, self.length)


@dataclass(frozen=True)
class Llama:
    """transformers' Llama. Without a `vocabulary` it has no head."""

    batch: int = 4
    length: int = 512
    layers: int = 16
    width: int = 384
    intermediate: int = 1024
    heads: int = 6
    key_value_heads: int | None = None
    vocabulary: int | None = None
    lora_rank: int | None = None
    """If given, only adapters on the query and value projections are trained."""

    def with_width(self, width: int) -> Self:
        """Keeps the proportions of the MLP and of the heads."""
        sizes = {name: getattr(self, name) for name in ("intermediate", "heads", "key_value_heads")}
        scaled = {name: size and max(1, size * width // self.width) for name, size in sizes.items()}
        return dataclasses.replace(self, width=width, **scaled)

    def backbone(self, transformers: Any, **sizes: Any) -> Any:
        kind = transformers.LlamaForCausalLM if self.vocabulary else transformers.LlamaModel
        return kind(transformers.LlamaConfig(**sizes))

    def build(self) -> TrainingTask:
        model = self.backbone(
            importlib.import_module("transformers"),
            hidden_size=self.width,
            intermediate_size=self.intermediate,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_value_heads,
            vocab_size=self.vocabulary or 32000,
            max_position_embeddings=self.length,
            use_cache=False,
        )
        config = model.config
        if self.lora_rank:
            peft = importlib.import_module("peft")
            adapters = peft.LoraConfig(r=self.lora_rank, target_modules=["q_proj", "v_proj", "in_proj_qkv"])
            model = peft.get_peft_model(model, adapters)

        def loss(tokens: Tensor) -> Any:
            if self.vocabulary:
                return model(tokens, labels=tokens).loss
            # The mean square would be constant after the last norm, and its gradients mere rounding noise.
            return model(tokens).last_hidden_state.abs().mean()

        return TrainingTask(
            model, lambda: (torch.randint(config.vocab_size, (self.batch, self.length)),), loss
        )


@dataclass(frozen=True)
class Qwen35(Llama):
    """transformers' Qwen3.5, in which three gated delta nets come before each attention layer."""

    def backbone(self, transformers: Any, **sizes: Any) -> Any:
        head = self.width // self.heads
        heads = {"linear_num_key_heads": self.heads // 2, "linear_num_value_heads": self.heads}
        widths = {"head_dim": head, "linear_key_head_dim": head, "linear_value_head_dim": head}
        kind = transformers.Qwen3_5ForCausalLM if self.vocabulary else transformers.Qwen3_5TextModel
        return kind(transformers.Qwen3_5TextConfig(**sizes, **heads, **widths))


@dataclass(frozen=True)
class LlamaWithDeepSpeed(Llama):
    """Checkpointing this model also gives it DeepSpeed's tiled MLP, with tiles of the same size as ours."""

    def build(self) -> TrainingTask:
        task, tiles = super().build(), max(1, self.batch * self.length // 2048)
        enable_checkpointing = task.model.activation_checkpointing_enable

        def enable_checkpointing_and_tiles() -> None:
            enable_checkpointing()
            tiled_mlp = importlib.import_module("deepspeed.runtime.sequence_parallel.ulysses_sp").TiledMLP

            def forward(mlp: Any, hidden: Tensor) -> Any:
                return tiled_mlp.apply(type(mlp).forward, mlp, hidden, tiles, list(mlp.parameters()))

            for layer in task.model.layers:
                layer.mlp.forward = functools.partial(forward, layer.mlp)

        task.model.activation_checkpointing_enable = enable_checkpointing_and_tiles
        return task


@dataclass(frozen=True)
class LlamaWithInductor(Llama):
    """Its layers are compiled if `compile` is set. Either way the compiler is loaded before the first step.

    On a CPU, the compiler's own memory would otherwise count as that of the step.
    """

    compile: bool = True

    def build(self) -> TrainingTask:
        warm_up = Llama(batch=2, length=16, layers=1, vocabulary=16).build()
        warm_up.model.compile()
        warm_up.loss(*warm_up.draw_batch()).backward()
        torch.compiler.reset()
        task = super().build()
        for layer in find_layers(task.model) if self.compile else ():
            layer.compile()
        return task


@dataclass(frozen=True)
class Mixtral:
    """Eight experts, of which a token takes two. It has no head, so that the experts make the peak."""

    batch: int
    length: int
    layers: int
    width: int = 128

    def build(self) -> TrainingTask:
        transformers = importlib.import_module("transformers")
        config = transformers.MixtralConfig(
            vocab_size=1000,
            hidden_size=self.width,
            intermediate_size=self.width * 7 // 2,
            num_hidden_layers=self.layers,
            num_attention_heads=4,
            num_key_value_heads=1,
            use_cache=False,
        )
        model = transformers.MixtralModel(config)
        return TrainingTask(
            model,
            lambda: (torch.randint(config.vocab_size, (self.batch, self.length)),),
            lambda tokens: model(tokens).last_hidden_state.abs().mean(),
        )


@dataclass(frozen=True)
class Wan:
    """diffusers' video model, on clips whose frames have 8 by 8 patches, and a short text for each."""

    batch: int
    layers: int
    width: int = 128
    length: int = 256
    lora_rank: int | None = None

    def build(self) -> TrainingTask:
        model = importlib.import_module("diffusers").WanTransformer3DModel(
            num_attention_heads=max(2, self.width // 128),
            attention_head_dim=min(self.width // 2, 128),
            ffn_dim=self.width * 35 // 6,  # As in the 1.3B model.
            num_layers=self.layers,
            # Its latents are a twenty-fourth of a hidden state.
            in_channels=2,
            out_channels=2,
            text_dim=self.width,
        )
        if self.lora_rank:
            adapters = importlib.import_module("peft").LoraConfig(
                r=self.lora_rank, target_modules=["to_q", "to_v"]
            )
            model.add_adapter(adapters)
        frames = self.length // 64

        def draw_batch() -> tuple[Tensor, ...]:
            latents, time = torch.randn(self.batch, 2, frames, 16, 16), torch.randint(1000, (self.batch,))
            return latents, time, torch.randn(self.batch, 4, self.width)

        def loss(latents: Tensor, time: Tensor, text: Tensor) -> Any:
            return (model(latents, time, text).sample - latents).float().square().mean()

        return TrainingTask(model, draw_batch, loss)
