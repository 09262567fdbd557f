"""The flash, cuDNN and memory-efficient attention operators, among which torch itself chooses.

They share one computation, in `softmax_attention.py`. This file gives each the outputs of the real kernel,
and refuses the inputs that the real one refuses or would misread. Parameters are in the schema's order.
"""

import math

import torch

from tests.harness.standin import host_tensors
from tests.harness.standin.atomics import chance
from tests.harness.standin.launch import launch
from tests.harness.standin.simulation import draw_seed
from tests.harness.standin.softmax_attention import SoftmaxAttention

aten = torch.ops.aten

_HALF_PRECISION = (torch.float16, torch.bfloat16)
_TOKENS_BEFORE_HEADS = (0, 2, 1, 3)


def _flash(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    _check_inputs("flash", query, key, value, _HALF_PRECISION)
    _require(query.size(-1) % 8 == 0, "flash attention needs a head size that is a multiple of 8")
    _require(not return_debug_mask, "the stand-in makes no debug mask")
    out = torch.empty_like(query)
    logsumexp = query.new_empty(query.shape[:3], dtype=torch.float32)
    rng_state, unused = query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64)

    attention = _attention(query, key, value, None, dropout_p, _flash_diagonal(query, key, is_causal), scale)
    _launch_forward(attention, out, logsumexp, rng_state, unused, for_masked_rows=math.inf)
    return out, logsumexp, None, None, query.size(2), key.size(2), rng_state, unused, query.new_empty(0)


def _flash_backward(
    grad_out, query, key, value, out, logsumexp, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal,
    rng_state, unused, *, scale=None,
):  # fmt: skip
    _check_inputs("flash", query, key, value, _HALF_PRECISION)
    _require(logsumexp.shape == query.shape[:3], "flash attention needs a logsumexp for each query")
    _require(logsumexp.is_contiguous(), "flash attention would misread a logsumexp that isn't contiguous")
    gradients = [torch.empty_like(tensor) for tensor in (query, key, value)]

    attention = _attention(query, key, value, None, dropout_p, _flash_diagonal(query, key, is_causal), scale)
    _launch_backward(attention, grad_out, out, logsumexp, rng_state, gradients)
    return tuple(gradients)


def _flash_diagonal(query, key, is_causal):
    """Flash attention lines the last query up with the last key. The other two line up the first ones."""
    return key.size(2) - query.size(2) if is_causal else None


def _cudnn(
    query, key, value, attn_bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, return_debug_mask=False,
    *, scale=None,
):  # fmt: skip
    _check_inputs("cuDNN", query, key, value, _HALF_PRECISION)
    outermost_first = sorted(range(4), key=query.stride, reverse=True)
    same_head_size = query.size(3) == value.size(3)
    out = torch.empty_like(query) if same_head_size else _empty_output(query, value, outermost_first)
    logsumexp = query.new_empty((*query.shape[:3], 1), dtype=torch.float32) if compute_log_sumexp else None
    seed, offset = (query.new_empty((), dtype=torch.int64) for _ in range(2))

    attention = _attention(query, key, value, attn_bias, dropout_p, 0 if is_causal else None, scale)
    # cuDNN's source is closed, so what it gives a row that is masked out entirely is a guess.
    _launch_forward(attention, out, logsumexp, seed, offset, for_masked_rows=-math.inf)
    return out, logsumexp, None, None, query.size(2), key.size(2), seed, offset, None


def _cudnn_backward(
    grad_out, query, key, value, out, logsumexp, seed, offset, attn_bias, cum_seq_q, cum_seq_k, max_q, max_k,
    dropout_p, is_causal, *, scale=None,
):  # fmt: skip
    _check_inputs("cuDNN", query, key, value, _HALF_PRECISION)
    _require(
        logsumexp is not None and logsumexp.shape == (*query.shape[:3], 1),
        "cuDNN attention needs a logsumexp for each query, with a trailing dimension of 1",
    )
    gradients = [torch.empty_like(tensor) for tensor in (query, key, value)]

    attention = _attention(query, key, value, attn_bias, dropout_p, 0 if is_causal else None, scale)
    _launch_backward(attention, grad_out, out, logsumexp, seed, gradients)
    return tuple(gradients)


def _efficient(
    query, key, value, attn_bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None
):
    _check_efficient_inputs(query, key, value, attn_bias)
    out = _empty_output(query, value, _TOKENS_BEFORE_HEADS)
    length = _round_up(query.size(2), 32) if compute_log_sumexp else 0
    logsumexp = query.new_empty((*query.shape[:2], length), dtype=torch.float32)
    seed, offset = (torch.empty((), dtype=torch.int64, device="cpu") for _ in range(2))

    attention = _attention(query, key, value, attn_bias, dropout_p, 0 if is_causal else None, scale)
    _launch_forward(attention, out, logsumexp if length else None, seed, offset, for_masked_rows=0.0)
    return out, logsumexp, seed, offset


def _efficient_backward(
    grad_out, query, key, value, attn_bias, out, logsumexp, seed, offset, dropout_p, grad_input_mask,
    is_causal=False, *, scale=None,
):  # fmt: skip
    _check_efficient_inputs(query, key, value, attn_bias)
    _require(
        logsumexp.shape == (*query.shape[:2], _round_up(query.size(2), 32)) and _is_aligned(logsumexp, 32),
        "LSE is not correctly aligned: efficient attention needs a logsumexp that is padded to 32 queries",
    )
    # In half precision the kernel itself reads `out`, and is not told its stride from token to token.
    _require(
        out.dtype == torch.float32 or out.size(2) == 1 or out.stride(2) == out.size(1) * out.size(3),
        "efficient attention would misread an `out` whose tokens aren't laid out as its forward lays them",
    )
    gradients = [_empty_output(tensor, tensor, _TOKENS_BEFORE_HEADS) for tensor in (query, key, value)]
    grad_bias = None
    if attn_bias is not None and grad_input_mask[3]:
        *outer, keys = attn_bias.shape
        grad_bias = attn_bias.new_empty((*outer, _round_up(keys, 16)))[..., :keys]

    attention = _attention(query, key, value, attn_bias, dropout_p, 0 if is_causal else None, scale)
    _launch_backward(attention, grad_out, out, logsumexp, seed, gradients, grad_bias)
    return *gradients, grad_bias


def _check_inputs(kernel, query, key, value, dtypes):
    _require(query.dtype in dtypes, f"{kernel} attention doesn't support {query.dtype}")
    for tensor in (query, key, value):
        _require(tensor.dim() == 4, f"{kernel} attention needs inputs of four dimensions")
        _require(tensor.dtype == query.dtype, f"{kernel} attention needs inputs of one dtype")
        _require(tensor.device == query.device, f"{kernel} attention needs inputs on the same device")
        _require(_is_aligned(tensor, 1), f"{kernel} attention needs a contiguous last dimension")
    _require(
        query.size(0) == key.size(0)
        and query.size(1) % key.size(1) == query.size(1) % value.size(1) == 0
        and key.size(2) == value.size(2)
        and query.size(3) == key.size(3),
        f"{kernel} attention was given shapes that don't match: {query.shape}, {key.shape}, {value.shape}",
    )


def _check_efficient_inputs(query, key, value, bias):
    _check_inputs("efficient", query, key, value, (*_HALF_PRECISION, torch.float32))
    if bias is not None:
        _require(bias.dtype == query.dtype, "invalid dtype for bias - should match query's dtype")
        _require(bias.shape == (*query.shape[:3], key.size(2)), f"attn_bias: wrong shape {bias.shape}")
    for name, tensor in {"query": query, "key": key, "value": value, "attn_bias": bias}.items():
        _require(tensor is None or _is_aligned(tensor, 16), f"{name} is not correctly aligned")


def _is_aligned(tensor, nbytes):
    """Whether each row is contiguous, and the rows are a multiple of `nbytes` apart."""
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    is_contiguous = tensor.size(-1) == 1 or tensor.stride(-1) == 1
    return is_contiguous and all(stride * tensor.element_size() % nbytes == 0 for stride in strides[:-1])


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _round_up(size, multiple):
    return -(-size // multiple) * multiple


def _empty_output(query, value, outermost_first):
    shape = (*query.shape[:3], value.size(3))
    return torch.empty_permuted(shape, outermost_first, dtype=query.dtype, device=query.device)


def _attention(query, key, value, bias, dropout_p, causal_diagonal, scale):
    scale = query.size(-1) ** -0.5 if scale is None else scale
    return SoftmaxAttention(*map(_on_host, (query, key, value, bias)), dropout_p, causal_diagonal, scale)


def _on_host(tensor):
    return host_tensors.alias(tensor) if tensor is not None and tensor.is_cuda else tensor


def _launch_forward(attention, out, logsumexp, seed, offset, *, for_masked_rows):
    device = out.device
    out, logsumexp = _on_host(out), _on_host(logsumexp)
    dropout_seed = draw_seed(torch.cuda.default_generators[device.index]) if attention.dropout_p else None

    def kernel():
        result, log_sums = attention.forward(dropout_seed)
        out.copy_(result)
        if logsumexp is not None:
            rows = logsumexp.flatten(2).fill_(math.inf)  # The efficient kernel's padding is infinite.
            rows[..., : out.size(2)] = log_sums.masked_fill(log_sums == -math.inf, for_masked_rows)

    launch("attention", kernel, device)
    # Without dropout the real kernels leave these two unset. Deterministic mode has filled them already.
    if dropout_seed is not None or not torch.are_deterministic_algorithms_enabled():
        seed.view(torch.int64).fill_(chance.getrandbits(63) if dropout_seed is None else dropout_seed)
        offset.view(torch.int64).fill_(chance.getrandbits(63) if dropout_seed is None else 0)


def _launch_backward(attention, grad_out, out, logsumexp, seed, gradients, grad_bias=None):
    _require(logsumexp.dtype == torch.float32, "attention's logsumexp must be float32")
    for name, tensor in {"out": out, "grad_out": grad_out}.items():
        _require(tensor.dtype == attention.query.dtype, f"attention's `{name}` must have the query's dtype")
        _require(
            tensor.shape == (*attention.query.shape[:3], attention.value.size(3)),
            f"attention's `{name}` has the wrong shape: {tensor.shape}",
        )
    device = out.device
    grad_out, out, logsumexp, grad_bias = map(_on_host, (grad_out, out, logsumexp, grad_bias))
    gradients = list(map(_on_host, gradients))
    # A launch takes a seed that is on the host by value.
    seed = (_on_host(seed) if seed.is_cuda else seed.clone()) if attention.dropout_p else None
    in_order = (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )

    def kernel():
        dropout_seed = None if seed is None else int(seed.view(torch.int64).flatten()[0])
        log_sums = logsumexp.flatten(2)[..., : out.size(2)]
        results = attention.backward(grad_out, out, log_sums, dropout_seed, grad_bias, in_order=in_order)
        for gradient, result in zip(gradients, results, strict=True):
            gradient.copy_(result)

    launch("attention's backward", kernel, device)


ATTENTION_KERNELS = {
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_cudnn_attention.default: _cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
}
