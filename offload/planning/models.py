"""Causal language models from their configuration alone."""

import importlib
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offload.errors import ConfigError, OffloadError
from offload.model.hub_config import load_hub_config


def _llama(layers: int, width: int, intermediate: int, heads: int, tied: bool) -> dict[str, object]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": tied,
    }


SHAPES: Mapping[str, Mapping[str, object]] = {
    "llama-1b": _llama(16, 2048, 8192, 32, tied=True),
    "llama-3b": _llama(28, 3072, 8192, 24, tied=True),
    "llama-8b": _llama(32, 4096, 14336, 32, tied=False),
    "llama-70b": _llama(80, 8192, 28672, 64, tied=False),
}
"""Those of Llama 3.1 and 3.2."""

HUB_NAMES = {
    "llama-1b": "meta-llama/Llama-3.2-1B",
    "llama-3b": "meta-llama/Llama-3.2-3B",
    "llama-8b": "meta-llama/Llama-3.1-8B",
    "llama-70b": "meta-llama/Llama-3.1-70B",
}


# NF4 has a one-byte scale for every 64 weights, with double quantization.
_BYTES_PER_WEIGHT = {"nf4": 0.5 + 1 / 64, "int8": 1.0}


def import_transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        raise OffloadError(
            f"planning for a model needs transformers ({error}): pip install 'offload[transformers]'"
        ) from error


def load_config(name: str) -> Any:
    """Of a folder, a built-in shape or a model on the Hugging Face Hub. A model's own code is never run."""
    transformers = import_transformers()
    if name.lower() in SHAPES and not os.path.exists(name):
        return transformers.LlamaConfig(**SHAPES[name.lower()])
    if os.path.isdir(name) and not os.path.exists(os.path.join(name, "config.json")):
        raise ConfigError(f"model {name!r}: that folder has no config.json")
    try:
        config = load_hub_config(transformers, name)
    except Exception as error:  # From the Hub's client, the JSON parser or the configuration's own checks.
        raise ConfigError(
            f"unknown model {name!r}: expected a Hugging Face name, a folder with a config.json, or one of "
            f"{', '.join(SHAPES)}. transformers says: {first_line(error)}"
        ) from error
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ConfigError(
            f"model {name!r} is a {config.model_type}, not a causal language model. "
            "offload.plan(step) plans for any model."
        )
    return config


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def add_lora(model: Any, rank: int, dtype: torch.dtype, quantize: str | None) -> None:
    """Freezes the model, and adds adapters to every linear layer but the output. Those are also quantized."""
    transposed = importlib.import_module("transformers.pytorch_utils").Conv1D  # GPT-2's linear layer.
    model.requires_grad_(False)
    for layer in list(model.modules()):
        if isinstance(layer, nn.Linear) and layer is not model.get_output_embeddings():
            _adapt(layer, layer.in_features, layer.out_features, rank, dtype, quantize)
        elif isinstance(layer, transposed):
            _adapt(layer, layer.nx, layer.nf, rank, dtype, quantize)


def _adapt(
    layer: Any, inputs: int, outputs: int, rank: int, dtype: torch.dtype, quantize: str | None
) -> None:
    layer.lora_down = nn.Parameter(torch.empty(rank, inputs, dtype=dtype))
    layer.lora_up = nn.Parameter(torch.empty(outputs, rank, dtype=dtype))
    layer.register_forward_hook(_add_update)
    if quantize:
        packed = torch.empty(int(inputs * outputs * _BYTES_PER_WEIGHT[quantize]), dtype=torch.uint8)
        layer.weight = nn.Parameter(packed, requires_grad=False)
        layer.forward = lambda hidden: _QuantizedProduct.apply(hidden, outputs)


def _add_update(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """As PEFT does it: in the adapter's type, which for float32 takes a copy of the input."""
    low_rank = nn.functional.linear(inputs[0].to(layer.lora_down.dtype), layer.lora_down)
    return (output + nn.functional.linear(low_rank, layer.lora_up)).to(output.dtype)


class _QuantizedProduct(torch.autograd.Function):
    """As in bitsandbytes, each pass unpacks the weight for a moment, and the input isn't saved."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, outputs: int) -> Tensor:
        ctx.inputs = hidden.shape[-1]
        return hidden @ hidden.new_zeros(ctx.inputs, outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ gradient.new_zeros(gradient.shape[-1], ctx.inputs), None
