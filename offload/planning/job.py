"""A language model's training run, as the user describes it, and its memory besides activations."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from offload.errors import ConfigError
from offload.planning.gpus import Gpu
from offload.planning.trace import Allocate, Release, Trace

OPTIMIZERS = ("adamw", "adamw-8bit", "sgd")
QUANTIZATIONS = ("nf4", "int8")


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    config: Any
    seq: int
    batch: int
    gpu: Gpu
    lora_rank: int | None = None
    full_logits: bool = False
    tile: bool | int = False
    stream_weights: bool = False
    quantize: str | None = None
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
        if self.float32_adapters and not self.lora_rank:
            raise ConfigError("--adapter-dtype needs --lora RANK")
        if self.float32_adapters and self.master_weights:
            raise ConfigError("--master-weights does nothing for adapters that are in float32 already")

    def describe(self) -> str:
        training = f"LoRA of rank {self.lora_rank}" if self.lora_rank else "full training"
        training += f" on {self.quantize} weights" if self.quantize else ""
        return f"{training}, on {'one' if self.gpus == 1 else f'{self.gpus} x'} {self.gpu.name}"


def quantization_in(config: Any) -> str | None:
    """What a model's own configuration asks for."""
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return None
    method = settings.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes":
        for name, flag in (("nf4", "load_in_4bit"), ("int8", "load_in_8bit")):
            if settings.get(flag) or settings.get(f"_{flag}"):
                return name
    raise ConfigError(
        f"the model is quantized with {method}, and only bitsandbytes' nf4 and int8 can be modelled. "
        "offload.plan(step) runs the real model."
    )


def with_training_state(trace: Trace, job: Job, model: nn.Module, layers: list[nn.Module]) -> Trace:
    """The trace of one bare forward and backward, as part of the job's real loop."""
    # Parts that text doesn't pass through, such as a vision tower, take memory too.
    weights, trained = _bytes_in(model), _bytes_in(model, trained_only=True)
    elements = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    moments = {
        "adamw": 2 * (4 * elements if job.master_weights else trained),
        "adamw-8bit": 2 * elements,
        "sgd": 0,
    }
    state = moments[job.optimizer] + 4 * elements * job.master_weights
    largest_layer = max((_bytes_in(layer) for layer in layers), default=0)
    layer_gradients = max((_bytes_in(layer, trained_only=True) for layer in layers), default=0)

    # What is still allocated at the end is the gradients.
    events = (*trace.forward, *trace.backward)
    gradients = {event.storage for event in events if isinstance(event, Allocate)}
    gradients -= {event.storage for event in events if isinstance(event, Release)}
    gradient_share = 1 / job.gpus
    if job.accumulate > 1:  # They are there all along, and new ones are added to them at once.
        gradient_share, state = 0, state + trained
    weights, state = weights // job.gpus, state // job.gpus
    if job.gpus > 1:
        # Unsharded at any time: what is outside the layers, one layer, the next one, and its gather buffer.
        outside = _bytes_in(model) - sum(map(_bytes_in, layers))
        outside_gradients = trained - sum(_bytes_in(layer, trained_only=True) for layer in layers)
        weights += outside + 3 * largest_layer
        state += outside_gradients + 2 * layer_gradients
    elif job.accumulate > 1:
        state += layer_gradients
    sizes = [
        int(size * gradient_share) if index in gradients else size for index, size in enumerate(trace.sizes)
    ]
    return replace(
        trace,
        sizes=sizes,
        device=torch.device("cuda", 0),
        weight_bytes=weights,
        trained_bytes=trained // job.gpus,
        optimizer_bytes=state,
    )


def _bytes_in(module: nn.Module, trained_only: bool = False) -> int:
    tensors = (*module.parameters(), *module.buffers())
    return sum(tensor.nbytes for tensor in tensors if tensor.requires_grad or not trained_only)
