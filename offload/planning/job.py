"""The training job that `offload plan` is asked about, as its flags describe it."""

from dataclasses import dataclass
from typing import Any, Literal

from offload.errors import ConfigError
from offload.planning.gpus import Gpu

OPTIMIZERS = ("adamw", "adamw-8bit", "sgd")


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    config: Any
    seq: int
    batch: int
    gpu: Gpu
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] = ()
    """The names of the modules that get adapters. By default, all linear layers do."""
    full_logits: bool = False
    auto: bool = False
    """Whether tiles are left to `auto=True`, which adds them to the model's own loss where that is needed."""
    tile: bool | int | Literal["head"] = False
    tile_layers: bool = False
    stream_weights: bool = False
    quantize: str | None = None
    dequantize: bool = False
    """Whether the checkpoint is in mxfp4, which trains only in bfloat16."""
    float32_adapters: bool = False
    master_weights: bool = False
    optimizer: str = "adamw"
    accumulate: int = 1
    gpus: int = 1

    def __post_init__(self) -> None:
        if self.quantize and not self.lora_rank:
            raise ConfigError(f"weights in {self.quantize} can't be trained: give --lora RANK")
        if self.stream_weights and not self.lora_rank:
            raise ConfigError("--stream-weights moves only frozen weights: give --lora RANK")
        if self.stream_weights and self.gpus > 1:
            raise ConfigError("--stream-weights can't be used with --gpus, since FSDP2 shards the weights")
        if self.quantize == "int8" and self.gpus > 1:
            raise ConfigError("FSDP2 can't shard weights in int8: with --gpus, give --quantize nf4")
        if self.lora_targets and not self.lora_rank:
            raise ConfigError("--lora-targets needs --lora RANK")
        if self.float32_adapters and not self.lora_rank:
            raise ConfigError("--adapter-dtype needs --lora RANK")
        if self.float32_adapters and self.master_weights:
            raise ConfigError("--master-weights does nothing for adapters that are in float32 already")

    @property
    def attaches_to_own_loss(self) -> bool:
        """Whether the rows for `recompute` use the model's own loss, and not one written in chunks."""
        return self.full_logits or self.auto or bool(self.tile)

    def describe(self) -> str:
        training = f"LoRA of rank {self.lora_rank}" if self.lora_rank else "full training"
        training += f" for {', '.join(self.lora_targets)}" if self.lora_targets else ""
        training += f" on {self.quantize} weights" if self.quantize else ""
        return f"{training}, on {'one' if self.gpus == 1 else f'{self.gpus} x'} {self.gpu.name}"
