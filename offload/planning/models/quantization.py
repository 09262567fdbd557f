"""Stand-ins for bitsandbytes' quantized linear layers, with the same sizes and temporaries."""

import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offload.errors import ConfigError

QUANTIZATIONS = ("nf4", "int8")

# With double quantization, NF4 has a one-byte scale for each block, and a float for 256 of those.
_NF4_BYTES = 1 / 2 + (1 + 4 / 256) / 64


def stored_as(config: Any) -> str | None:
    """Returns the quantization that a model's configuration names: "nf4", "int8", "mxfp4" or `None`."""
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return None
    method = settings.get("quant_method", "bitsandbytes")
    if method == "mxfp4":
        return "mxfp4"
    if method == "bitsandbytes":
        for name, flag in (("nf4", "load_in_4bit"), ("int8", "load_in_8bit")):
            if settings.get(flag) or settings.get(f"_{flag}"):
                return name
    raise ConfigError(
        f"the model is quantized with {method}, and only bitsandbytes' nf4 and int8, and mxfp4, can be "
        "modelled. offload.plan(step) runs the real model."
    )


def quantizable_layers(model: Any) -> list[nn.Module]:
    """Returns the layers that loading would quantize: linear ones but the output layer, and no
    fused experts.
    """
    transposed = importlib.import_module("transformers.pytorch_utils").Conv1D  # GPT-2's linear layer.
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return [
        layer
        for layer in model.modules()
        if type(layer) in (nn.Linear, transposed)
        and layer is not head
        and layer.weight.dtype is torch.bfloat16
    ]


def quantize(layers: Sequence[Any], how: str) -> None:
    for layer in layers:
        weights = layer.weight.numel()
        outputs = layer.out_features if isinstance(layer, nn.Linear) else layer.nf
        nbytes = math.ceil(weights * _NF4_BYTES) if how == "nf4" else weights + 4 * outputs
        layer.weight = nn.Parameter(torch.empty(nbytes, dtype=torch.uint8), requires_grad=False)
        layer.forward = functools.partial(_product, how, outputs)


def unquantized_expert_bytes(model: nn.Module) -> int:
    weights = (weight for name, weight in model.named_parameters() if "expert" in name)
    return sum(weight.nbytes for weight in weights if weight.dim() == 3)


def _product(how: str, outputs: int, hidden: Tensor) -> Tensor:
    output: Tensor = _QuantizedProduct.apply(hidden, outputs, how)
    return output.clone() if how == "nf4" else output  # PEFT clones the result of a 4-bit layer.


class _QuantizedProduct(torch.autograd.Function):
    """A product that dequantizes its weight for a moment, in forward and again in backward."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, outputs: int, how: str) -> Tensor:
        ctx.inputs = hidden.shape[-1]
        if how == "int8":
            ctx.hidden = hidden  # As in bitsandbytes. No hook sees it, so nothing can free it.
        return hidden @ hidden.new_zeros(ctx.inputs, outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ gradient.new_zeros(gradient.shape[-1], ctx.inputs), None, None
