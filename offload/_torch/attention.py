"""The fused kernels behind `scaled_dot_product_attention`, which also give and take each query's logsumexp.

All tensors are (batch, heads, tokens, width), and keys and values may have fewer heads than queries. The
logsumexp is (batch, heads, tokens) whatever the kernel, so backward needn't use the kernel that forward did.
"""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend

_aten = torch.ops.aten
# The memory-efficient kernel pads its logsumexp to a multiple of so many queries.
_LOGSUMEXP_ALIGNMENT = 32


def attention_forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Returns the output and the logsumexp. `is_causal` is only for as many keys as queries."""
    if query.is_cpu:
        results = _aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale
        )
    elif (kernel := _kernel_for(query, key, value, bias, is_causal)) is SDPBackend.FLASH_ATTENTION:
        results = _aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)
    elif kernel is SDPBackend.CUDNN_ATTENTION:
        results = _aten._scaled_dot_product_cudnn_attention(
            query, key, value, None, True, 0.0, is_causal, scale=scale
        )
    else:
        results = _aten._scaled_dot_product_efficient_attention(
            query, *_for_each_head(query, key, value, bias), True, 0.0, is_causal, scale=scale
        )
    return results[0], results[1].flatten(2)[..., : query.shape[2]]


def attention_backward(
    gradient: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    output: Tensor,
    logsumexp: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the queries, keys and values in `inputs`.

    The output and the logsumexp may be those of an attention over more keys, as in torch's ring attention.
    The output must have its tokens before its heads in memory.
    """
    query, key, _ = inputs
    no_packing = None, None, query.shape[2], key.shape[2]
    if query.is_cpu:
        results = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            gradient, *inputs, output, logsumexp, 0.0, is_causal, attn_mask=bias, scale=scale
        )
    elif (kernel := _kernel_for(*inputs, bias, is_causal)) is SDPBackend.FLASH_ATTENTION:
        seeds = query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64)
        results = _aten._scaled_dot_product_flash_attention_backward(
            gradient, *inputs, output, logsumexp, *no_packing, 0.0, is_causal, *seeds, scale=scale
        )
    elif kernel is SDPBackend.CUDNN_ATTENTION:
        seed = query.new_empty((), dtype=torch.int64)
        results = _aten._scaled_dot_product_cudnn_attention_backward(
            *(gradient, *inputs, output, logsumexp[..., None], seed, seed, None, *no_packing, 0.0, is_causal),
            scale=scale,
        )
    else:
        seed = torch.empty((), dtype=torch.int64, device="cpu")
        padded = functional.pad(logsumexp, (0, -query.shape[2] % _LOGSUMEXP_ALIGNMENT), value=torch.inf)
        for_query, *for_heads, _ = _aten._scaled_dot_product_efficient_attention_backward(
            *(gradient, query, *_for_each_head(*inputs, bias), output, padded, seed, seed, 0.0),
            *([True, True, True, False], is_causal),
            scale=scale,
        )
        groups = (each.unflatten(1, (key.shape[1], -1)) for each in for_heads)
        results = for_query, *(each.sum(2, dtype=torch.float32) for each in groups)
    return results[0], results[1], results[2]


def _kernel_for(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool
) -> SDPBackend:
    """Returns torch's own choice for training. Only the memory-efficient kernel is given a bias."""
    if bias is not None:
        return SDPBackend.EFFICIENT_ATTENTION
    with torch.enable_grad():
        trained = query.detach().requires_grad_()
        is_grouped = query.shape[1] != key.shape[1]
        return SDPBackend(
            torch._fused_sdp_choice(trained, key, value, None, 0.0, is_causal, enable_gqa=is_grouped)
        )


def _for_each_head(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The memory-efficient kernel neither shares keys between heads nor broadcasts its bias."""
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (each[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) for each in (key, value))
    return key, value, None if bias is None else bias.expand(*query.shape[:3], key.shape[2])
