"""A GPU that exists only as a clock, and the fused kernels that training on one would use.

Tensors are fake: on the meta device they have shapes and storages, but no memory. There torch would pick
unfused kernels, so stand-ins allocate and save what the GPU's do, and charge for their work.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from offload._torch import Operator, count_flops, is_view, makes_only_new_tensors, name_of
from offload.planning.gpus import Gpu
from offload.planning.recorder import Fetch, tensors_in

_LOSS_CHUNK_TOKENS = 2048


class _Layout(NamedTuple):
    size: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tensor.size(), tensor.stride(), tensor.dtype)


class SimulatedGpu:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._extra_flops = 0
        self._repeats = 1.0
        self._results: dict[Hashable, _Layout] = {}

    def charge(self, flops: int) -> None:
        """Adds to the cost of the next operator."""
        self._extra_flops += flops

    def visit_tiles(self, tiles: list[slice]) -> Iterator[slice]:
        """The first tile, and then one that stands for all the others."""
        yield tiles[0]
        self._repeats = len(tiles) - 1
        try:
            yield tiles[0]
        finally:
            self._repeats = 1

    def run(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, float]:
        result = self._result_of(operator, args, kwargs)
        if is_view(operator):
            return result, 0.0
        flops, self._extra_flops = self._extra_flops + count_flops(operator, args, kwargs, result), 0
        flops += _attention_flops(operator, args)
        touched = sum(map(_distinct_bytes, tensors_in(*args, *kwargs.values(), result)))
        return result, self._repeats * self._gpu.seconds_for(flops, touched)

    def stash_copy(self, storage: UntypedStorage) -> Fetch:
        nbytes = storage.nbytes()
        return lambda: torch.empty(nbytes, dtype=torch.uint8, device="meta").untyped_storage()

    def _result_of(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Working out a result's shape is slow, and every layer asks for the same ones."""
        if not makes_only_new_tensors(operator):
            return operator(*args, **kwargs)
        call = operator, _signature(args), _signature(list(kwargs.items()))
        if layout := self._results.get(call):
            return torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device="meta")
        result = operator(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            self._results[call] = _Layout.of(result)
        return result


# From its name `recompute` knows it for attention, with the heads before the tokens as in torch's kernels.
@torch.library.custom_op("offload_plan::_flash_attn_scaled_dot_product_forward", mutates_args=())
def flash_attention(query: Tensor, key: Tensor, value: Tensor, span: int) -> tuple[Tensor, Tensor]:
    """Inputs are (batch, heads, tokens, width). A token attends to at most `span` tokens up to itself.

    Returns the output and one float for each row of scores, and never the scores themselves.
    """
    raise NotImplementedError("only for fake tensors")


@flash_attention.register_fake
def _attend(query: Tensor, key: Tensor, value: Tensor, span: int) -> tuple[Tensor, Tensor]:
    batch, heads, tokens, _ = query.shape
    output = query.new_empty(batch, tokens, heads, value.shape[-1])
    return output, query.new_empty(batch, heads, tokens, dtype=torch.float32)


@torch.library.custom_op("offload_plan::attention_backward", mutates_args=())
def _attention_backward(query: Tensor, key: Tensor, value: Tensor, span: int) -> list[Tensor]:
    raise NotImplementedError("only for fake tensors")


@_attention_backward.register_fake
def _attention_gradients(query: Tensor, key: Tensor, value: Tensor, span: int) -> list[Tensor]:
    """The last is the float32 buffer in which the kernel sums the queries' gradient."""
    return [*map(torch.empty_like, (query, key, value)), torch.empty_like(query, dtype=torch.float32)]


def _save_for_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.span = inputs[3]
    ctx.save_for_backward(*inputs[:3], *output)


def _differentiate_attention(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    return (*_attention_backward(*saved[:3], ctx.span)[:3], None)


flash_attention.register_autograd(_differentiate_attention, setup_context=_save_for_attention)

# Backward has five products to forward's two: the scores are made again.
_ATTENTION_PRODUCTS = {
    "offload_plan::_flash_attn_scaled_dot_product_forward": 2,
    "offload_plan::attention_backward": 5,
}


def _attention_flops(operator: Operator, args: Sequence[Any]) -> int:
    if not (products := _ATTENTION_PRODUCTS.get(name_of(operator))):
        return 0
    query, _, value, span = args
    batch, heads, tokens, width = query.shape
    span = min(span, tokens)
    scores = batch * heads * (span * tokens - span * (span - 1) // 2)
    return int(products * scores * (width + value.shape[-1]))


class ChunkedLoss(torch.autograd.Function):
    """The output layer and cross-entropy, a few tokens at a time. Forward already makes the gradients."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, gpu: SimulatedGpu) -> Tensor:
        ctx.gradients = [torch.empty_like(part) if part.requires_grad else None for part in (hidden, weight)]
        tokens = hidden.shape[:-1].numel()
        gpu.charge(2 * tokens * weight.numel() * (1 + hidden.requires_grad + weight.requires_grad))
        logits = hidden.new_empty(min(tokens, _LOSS_CHUNK_TOKENS), len(weight), dtype=torch.float32)
        return logits.sum()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*gradients, None)


def _signature(value: object) -> Hashable:
    if isinstance(value, Tensor):
        # The values of a real tensor can decide a shape, so such a call equals no other.
        return _Layout.of(value) if value.is_meta else object()
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value


def _distinct_bytes(tensor: Tensor) -> int:
    """An expanded tensor has more elements than it reads."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())
