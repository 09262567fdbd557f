"""A GPU that exists only as a clock, and the fused kernels that training on one would use.

Tensors are fake: on the meta device they have shapes and storages, but no memory. There torch would pick
unfused kernels, so stand-ins allocate and save what the GPU's do, and charge for their work.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from offload._torch import Operator, count_flops, is_view, makes_only_new_tensors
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
        self._flops_owed = 0
        self._results: dict[Hashable, _Layout] = {}

    def charge(self, flops: int) -> None:
        """Adds to the cost of the next operator."""
        self._flops_owed += flops

    def run(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, float]:
        result = self._result_of(operator, args, kwargs)
        if is_view(operator):
            return result, 0.0
        flops, self._flops_owed = self._flops_owed + count_flops(operator, args, kwargs, result), 0
        touched = sum(map(_distinct_bytes, tensors_in(*args, *kwargs.values(), result)))
        return result, self._gpu.seconds_for(flops, touched)

    def put_aside(self, storage: UntypedStorage) -> Fetch:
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


class FlashAttention(torch.autograd.Function):
    """Saves its inputs, its output and one float for each row of scores, and never the scores themselves."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, span: int, gpu: SimulatedGpu) -> Tensor:
        """Inputs are (batch, heads, tokens, width). A token attends to at most `span` tokens up to itself."""
        batch, heads, tokens, width = query.shape
        span = min(span, tokens)
        scores = batch * heads * (span * tokens - span * (span - 1) // 2)
        ctx.gpu, ctx.flops = gpu, 2 * scores * (width + value.shape[-1])
        log_sum = query.new_empty(batch, heads, tokens, dtype=torch.float32)
        gpu.charge(ctx.flops)
        output = query.new_empty(batch, tokens, heads, value.shape[-1])
        ctx.save_for_backward(query, key, value, output, log_sum)
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, _output, _log_sum = ctx.saved_tensors
        ctx.gpu.charge(ctx.flops * 5 // 2)  # Five products to forward's two: the scores are made again.
        query_gradient = torch.empty_like(query, dtype=torch.float32).to(query.dtype)
        return query_gradient, torch.empty_like(key), torch.empty_like(value), None, None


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
