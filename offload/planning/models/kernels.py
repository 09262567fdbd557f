"""Stand-ins for a GPU's fused kernels, which allocate and save what the real ones do.

Without them, torch would pick unfused attention for meta tensors, and transformers would run each recurrent
layer's scan as a loop in Python.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from offload._torch.operators import Operator, name_of
from offload.layer_tiling import attention as tiled_attention
from offload.model.patching import patched

_EVERY_TOKEN = 0
_DELTA_RULE_CHUNK = 64


# `recompute` recognises attention by this name, and expects heads before tokens as in torch's kernels.
@torch.library.custom_op("offload_plan::_flash_attn_scaled_dot_product_forward", mutates_args=())
def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, span: int, mask: Tensor | None, dropout_p: float
) -> tuple[Tensor, Tensor]:
    """Inputs are (batch, heads, tokens, width). A token attends to its last `span` tokens, or with 0 to all.

    Returns the output and one float for each row of scores, and never the scores themselves. A tile's
    probe reads `dropout_p`, to learn whether attention draws random numbers.
    """
    raise NotImplementedError("only for fake tensors")


@flash_attention.register_fake
def _attend(
    query: Tensor, key: Tensor, value: Tensor, span: int, mask: Tensor | None, dropout_p: float
) -> tuple[Tensor, Tensor]:
    batch, heads, tokens, _ = query.shape
    output = query.new_empty(batch, tokens, heads, value.shape[-1])
    return output, query.new_empty(batch, heads, tokens, dtype=torch.float32)


@torch.library.custom_op("offload_plan::attention_backward", mutates_args=())
def _attention_backward(query: Tensor, key: Tensor, value: Tensor, span: int) -> list[Tensor]:
    raise NotImplementedError("only for fake tensors")


@_attention_backward.register_fake
def _attention_gradients(query: Tensor, key: Tensor, value: Tensor, span: int) -> list[Tensor]:
    """Returns the three gradients, and the float32 buffer in which the kernel sums the queries' gradient."""
    return [*map(torch.empty_like, (query, key, value)), torch.empty_like(query, dtype=torch.float32)]


def _save_for_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.span = inputs[3]
    ctx.save_for_backward(*inputs[:3], inputs[4], *output)


def _differentiate_attention(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    return (*_attention_backward(*saved[:3], ctx.span)[:3], None, None, None)


flash_attention.register_autograd(_differentiate_attention, setup_context=_save_for_attention)

# Backward has five matrix products to forward's two, since it computes the scores again.
_ATTENTION_PRODUCTS = {
    "offload_plan::_flash_attn_scaled_dot_product_forward": 2,
    "offload_plan::attention_backward": 5,
}


def attention_flops(operator: Operator, args: Sequence[Any]) -> int:
    if not (products := _ATTENTION_PRODUCTS.get(name_of(operator))):
        return 0
    query, key, value, span = args[:4]
    batch, heads, tokens, width = query.shape
    span = min(span, tokens)
    scores = tokens * key.shape[-2] if span == _EVERY_TOKEN else span * tokens - span * (span - 1) // 2
    return int(products * batch * heads * scores * (width + value.shape[-1]))


@contextlib.contextmanager
def fused_attention() -> Iterator[None]:
    """Replaces torch's `scaled_dot_product_attention`, and the kernels that a tiled layer calls instead."""
    with (
        patched(nn.functional, "scaled_dot_product_attention", _fused),
        patched(tiled_attention, "attention_forward", lambda _: _block_forward),
        patched(tiled_attention, "attention_backward", lambda _: _block_backward),
    ):
        yield


def _block_forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    output, logsumexp = flash_attention(query, key, value, _span(query, is_causal), bias, 0.0)
    return output.transpose(1, 2), logsumexp


def _block_backward(
    gradient: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    output: Tensor,
    logsumexp: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    scale: float,
) -> Sequence[Tensor]:
    gradients: list[Tensor] = _attention_backward(*inputs, _span(inputs[0], is_causal))
    return gradients[:3]


def _span(query: Tensor, is_causal: bool) -> int:
    return query.shape[-2] if is_causal else _EVERY_TOKEN


def _fused(unfused: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(unfused)
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        if not query.is_meta or query.dim() != 4:
            return unfused(*arguments, **options)
        if has_torch_function((query,)):  # That is how a tiled layer catches its attention.
            caught: Tensor = handle_torch_function(attention, (query,), *arguments, **options)
            return caught
        if attn_mask is not None and attn_mask.dtype is torch.bool:
            attn_mask = attn_mask.to(query.dtype)  # SDPA makes an additive mask in each call, and saves it.
        output: Tensor = flash_attention(query, key, value, _span(query, is_causal), attn_mask, 0.0)[0]
        return output.transpose(1, 2)

    return attention


class _Scan(torch.autograd.Function):
    """A fused scan, which saves only its inputs and recomputes each chunk's state in backward."""

    @staticmethod
    def forward(ctx: Any, state_bytes: int, like: Tensor, *others: Tensor) -> Tensor:
        ctx.state_bytes = state_bytes
        ctx.save_for_backward(like, *others)
        return _pass_over(like, others, state_bytes)[0]

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        like, *others = ctx.saved_tensors
        return (None, *_pass_over(like, others, 2 * ctx.state_bytes))


class ChunkDeltaRuleFunction(_Scan):
    """Has the name of flash-linear-attention's function, by which `recompute` recognises attention."""

    forward = staticmethod(_Scan.forward)


def _pass_over(like: Tensor, others: Sequence[Tensor], state_bytes: int) -> list[Tensor]:
    """Makes a scan's memory traffic, which sets its time: once over the inputs, and twice over the states."""
    states = like.new_zeros(state_bytes, dtype=torch.uint8)
    results = [each.clone() for each in (like, *others)]
    states.zero_()
    return results


def _delta_rule(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    # The kernel has the chunks' states, and three temporaries of the values' size.
    state_bytes = value.nbytes * (key.shape[-1] // _DELTA_RULE_CHUNK + 3)
    output = ChunkDeltaRuleFunction.apply(state_bytes, value, query, key, *_tensors(args, options))
    return output, _last_state(output[:, -1], key.shape[-1]) if options.get("output_final_state") else None


def _mamba2(hidden: Tensor, *args: Any, chunk_size: int, **options: Any) -> Any:
    state_bytes = 2 * 4 * hidden.numel() * args[2].shape[-1] // chunk_size  # Two copies, in float32.
    output = _Scan.apply(state_bytes, hidden, *_tensors(args, options))
    return (
        (output, _last_state(output[:, -1], args[2].shape[-1]))
        if options.get("return_final_states")
        else output
    )


def _mamba(hidden: Tensor, *args: Any, **options: Any) -> Any:
    output = _Scan.apply(hidden.nbytes, hidden, *_tensors(args, options))
    return (
        (output, _last_state(output[..., -1], args[1].shape[-1]))
        if options.get("return_last_state")
        else output
    )


def _last_state(last_output: Tensor, width: int) -> Tensor:
    """Returns the state that a tile hands to the next, which has `width` floats for each of its outputs."""
    return last_output[..., None].expand(*last_output.shape, width).float()


def _tensors(args: Sequence[Any], options: dict[str, Any]) -> list[Tensor]:
    return [
        each for each in (*args, *options.values()) if isinstance(each, Tensor) and each.is_floating_point()
    ]


# For the name of each fallback in transformers: the package with the real kernel, and our stand-in.
_SCANS: dict[str, tuple[str, Callable[..., Any]]] = {
    "torch_chunk_gated_delta_rule": ("fla", _delta_rule),
    "chunk_kimi_delta_attention": ("fla", _delta_rule),
    "mamba2_chunk_scan": ("mamba_ssm", _mamba2),
    "mamba_selective_scan": ("mamba_ssm", _mamba),
}


class Scans:
    """Replaces the scans of a transformers model's linear attention and state-space layers."""

    def __init__(self, model: nn.Module) -> None:
        modules = {sys.modules[type(part).__module__] for part in model.modules()}
        self._found = [(module, name) for module in modules for name in _SCANS if name in vars(module)]
        self.libraries: set[str] = set()
        """The packages whose kernels have been stood in for so far."""

    @contextlib.contextmanager
    def fused(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for module, name in self._found:
                undo.enter_context(patched(module, name, functools.partial(self._stand_in, name)))
            yield

    def _stand_in(self, name: str, unfused: Callable[..., Any]) -> Callable[..., Any]:
        library, fused = _SCANS[name]

        def scan(first: Tensor, *args: Any, **options: Any) -> Any:
            if not first.is_meta:
                return unfused(first, *args, **options)
            self.libraries.add(library)
            return fused(first, *args, **options)

        return scan
