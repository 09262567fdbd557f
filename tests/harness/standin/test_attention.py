"""Torch chooses among its fused attention kernels as on an H100, and each behaves like the real one."""

import math

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.harness.scripts import run_script

pytestmark = pytest.mark.standin

aten = torch.ops.aten
BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
each_kernel = pytest.mark.parametrize("kernel", BACKENDS)


def heads(device, tokens, count=2, dtype=torch.float16):
    """Laid out as a model's are, with the tokens before the heads."""
    return torch.randn(2, tokens, count, 16).to(device, dtype).transpose(1, 2)


def forward(kernel, query, key, value, **options):
    bias_and_logsumexp = () if kernel == "flash" else (options.pop("bias", None), True)
    operator = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    return operator(query, key, value, *bias_and_logsumexp, **options)


def backward(kernel, grad, query, key, value, outputs):
    operator = getattr(aten, f"_scaled_dot_product_{kernel}_attention_backward")
    if kernel == "efficient":
        return operator(grad, query, key, value, None, *outputs, 0.0, [True, True, True, False])[:3]
    if kernel == "flash":
        return operator(grad, query, key, value, *outputs[:6], 0.0, False, *outputs[6:8])
    return operator(grad, query, key, value, *outputs[:2], *outputs[6:8], None, *outputs[2:6], 0.0, False)


def output_and_gradients(inputs, grad, **options):
    inputs = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    out = functional.scaled_dot_product_attention(*inputs, **options)
    return [out, *torch.autograd.grad(out, [tensor for tensor in inputs if tensor.requires_grad], grad)]


def exact_output_and_gradients(inputs, grad, **options):
    inputs = [tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu() for tensor in inputs]
    with sdpa_kernel(SDPBackend.MATH):
        return output_and_gradients(inputs, grad.cpu().double(), **options)


def assert_all_close(actual, expected, tolerance=4e-3):
    actual = [tensor.cpu().double() for tensor in actual]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def test_the_first_call_of_a_process_moves_cudnn_to_the_front():
    source = """
        import torch
        from torch.nn.attention import SDPBackend

        def first_choice():
            return SDPBackend(torch._C._get_sdp_priority_order()[0]).name

        before, query = first_choice(), torch.ones(1, 2, 8, 16, device="cuda").bfloat16().requires_grad_()
        out = torch.nn.functional.scaled_dot_product_attention(query, query, query)
        print(before, first_choice(), out.grad_fn.name())
    """
    before, after, node = run_script(source, cuda=True).stdout.split()
    assert (before, after) == ("FLASH_ATTENTION", "CUDNN_ATTENTION")
    assert node == "ScaledDotProductCudnnAttentionBackward0"


@pytest.mark.parametrize(("dtype", "kernel"), [(torch.float32, "Efficient"), (torch.bfloat16, "Flash")])
def test_the_choice_follows_the_dtype_and_deterministic_algorithms(plain_cuda, deterministic, dtype, kernel):
    query = heads(plain_cuda, 8, dtype=dtype).requires_grad_()
    assert kernel in functional.scaled_dot_product_attention(query, query, query).grad_fn.name()


@each_kernel
@pytest.mark.parametrize(
    ("keys", "key_heads", "options"),
    [(150, 4, {"is_causal": True}), (37, 4, {"scale": 0.4}), (150, 2, {"enable_gqa": True})],
)
def test_values_and_gradients(plain_cuda, kernel, keys, key_heads, options):
    inputs = [heads(plain_cuda, 150, 4), *(heads(plain_cuda, keys, key_heads) for _ in range(2))]
    grad = heads(plain_cuda, 150, 4)
    with sdpa_kernel(BACKENDS[kernel]):
        actual = output_and_gradients(inputs, grad, **options)
    assert kernel in actual[0].grad_fn.name().lower()
    assert_all_close(actual, exact_output_and_gradients(inputs, grad, **options))


def test_a_bias_gets_its_gradient(cuda):
    inputs = [heads(cuda, tokens, dtype=torch.float32) for tokens in (9, 133, 133)]
    inputs, grad = [*inputs, torch.randn(2, 1, 9, 133).to(cuda)], heads(cuda, 9, dtype=torch.float32)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        actual = output_and_gradients(inputs, grad)
    assert_all_close(actual, exact_output_and_gradients(inputs, grad), tolerance=1e-5)


@pytest.mark.parametrize("kernel", ["cudnn", "efficient"])
def test_a_mask_may_hide_a_whole_block_of_keys(plain_cuda, kernel):
    mask = (torch.rand(9, 150) > 0.3) & (torch.arange(150) >= 130)
    inputs = [*(heads(plain_cuda, tokens) for tokens in (9, 150, 150)), mask.to(plain_cuda)]
    grad = heads(plain_cuda, 9)
    with sdpa_kernel(BACKENDS[kernel]):
        actual = output_and_gradients(inputs, grad)
    assert_all_close(actual, exact_output_and_gradients(inputs, grad))


@each_kernel
def test_outputs_are_laid_out_as_torchs_meta_functions_say(plain_cuda, kernel):
    def layouts(device):
        query, key, value = heads(device, 37), heads(device, 21).contiguous(), heads(device, 21)
        outputs = forward(kernel, query, key, value)
        results = [*outputs, *backward(kernel, outputs[0], query, key, value, outputs)]
        return [(it.shape, it.stride(), it.dtype) if torch.is_tensor(it) else it for it in results]

    assert layouts(plain_cuda) == layouts("meta")


def test_each_kernel_has_its_own_form_of_logsumexp(plain_cuda):
    query = heads(plain_cuda, 37)
    expected = (query.float() @ query.float().mT / 4).logsumexp(-1).cpu()
    flash, cudnn, efficient = (forward(kernel, query, query, query)[1].cpu() for kernel in BACKENDS)
    torch.testing.assert_close(flash, expected)
    torch.testing.assert_close(cudnn, expected[..., None])
    torch.testing.assert_close(efficient, functional.pad(expected, (0, 64 - 37), value=math.inf))


def test_flash_aligns_its_causal_mask_with_the_last_key_and_the_others_with_the_first(plain_cuda):
    query, key, value = heads(plain_cuda, 5), heads(plain_cuda, 3), heads(plain_cuda, 3)
    flash, cudnn, efficient = (forward(kernel, query, key, value, is_causal=True) for kernel in BACKENDS)
    for out in (flash[0][:, :, 2], cudnn[0][:, :, 0], efficient[0][:, :, 0]):
        assert torch.equal(out, value[:, :, 0])
    assert (flash[0][:, :, :2] == 0).all()
    assert (flash[1][:, :, :2] == math.inf).all()


def test_efficient_attention_gives_a_masked_row_a_logsumexp_of_zero(plain_cuda):
    query = heads(plain_cuda, 8)
    out, logsumexp, *_ = forward(
        "efficient", query, query, query, bias=query.new_full((2, 2, 8, 8), -math.inf)
    )
    assert (out == 0).all()
    assert (logsumexp[..., :8] == 0).all()


@each_kernel
def test_without_dropout_the_seeds_hold_garbage_and_nothing_is_drawn(plain_cuda, kernel):
    query, state = heads(plain_cuda, 8), torch.cuda.get_rng_state()
    position = slice(2, 4) if kernel == "efficient" else slice(6, 8)
    first, second = (forward(kernel, query, query, query)[position] for _ in range(2))
    for one, other in zip(first, second, strict=True):
        assert one.is_cuda == (kernel != "efficient")
        assert one.tolist() != other.tolist()
    assert torch.equal(torch.cuda.get_rng_state(), state)


@each_kernel
def test_dropout_follows_the_seed_and_backward_uses_the_same_mask(plain_cuda, kernel):
    query, key, grad = (heads(plain_cuda, 16) for _ in range(3))
    identity = torch.eye(16).expand(2, 2, 16, 16).contiguous().to(query)  # The output is then the weights.
    torch.manual_seed(1)
    with sdpa_kernel(BACKENDS[kernel]):
        first, second = (output_and_gradients([query, key, identity], grad, dropout_p=0.25) for _ in range(2))
        torch.manual_seed(1)
        again = output_and_gradients([query, key, identity], grad, dropout_p=0.25)
    assert torch.equal(first[0], again[0])
    assert not torch.equal(first[0], second[0])

    is_kept = first[0].cpu() != 0
    assert 0.65 < is_kept.float().mean() < 0.85
    inputs = [tensor.cpu().double().requires_grad_() for tensor in (query, key, identity)]
    out = ((inputs[0] @ inputs[1].mT / 4).softmax(-1) * is_kept / 0.75) @ inputs[2]
    assert_all_close(first, [out, *torch.autograd.grad(out, inputs, grad.cpu().double())])


@each_kernel
def test_backward_takes_an_output_and_logsumexp_that_were_merged_over_blocks(plain_cuda, kernel):
    query, grad, key, value = (heads(plain_cuda, tokens) for tokens in (20, 20, 48, 48))
    merged = forward(kernel, query, key, value)[:2]
    shares = []
    for block in zip(key.chunk(2, dim=2), value.chunk(2, dim=2), strict=True):
        outputs = (*merged, *forward(kernel, query, *block)[2:])
        shares.append(backward(kernel, grad, query, *block, outputs))
    grad_queries, grad_keys, grad_values = zip(*shares, strict=True)
    actual = [sum(grad_queries), torch.cat(grad_keys, dim=2), torch.cat(grad_values, dim=2)]
    assert_all_close(actual, exact_output_and_gradients([query, key, value], grad)[1:])


@pytest.mark.parametrize(
    ("kernel", "spoil", "message"),
    [
        ("flash", lambda out, logsumexp: (out, logsumexp.mT.contiguous().mT), "isn't contiguous"),
        ("cudnn", lambda out, logsumexp: (out, logsumexp[..., 0]), "trailing dimension"),
        ("efficient", lambda out, logsumexp: (out, logsumexp[..., :20].contiguous()), "padded to 32"),
        ("efficient", lambda out, logsumexp: (out.contiguous(), logsumexp), "misread an `out`"),
        ("flash", lambda out, logsumexp: (out.float(), logsumexp), "the query's dtype"),
    ],
)
def test_backward_refuses_what_the_real_kernel_cannot_read(plain_cuda, kernel, spoil, message):
    query = heads(plain_cuda, 20)
    outputs = forward(kernel, query, query, query)
    with pytest.raises(RuntimeError, match=message):
        backward(kernel, query, query, query, query, (*spoil(*outputs[:2]), *outputs[2:]))


def test_forward_refuses_what_the_real_kernel_refuses(plain_cuda):
    query = heads(plain_cuda, 5, dtype=torch.float32)
    with pytest.raises(RuntimeError, match=r"doesn't support torch\.float32"):
        forward("flash", query, query, query)
    with pytest.raises(RuntimeError, match="attn_bias is not correctly aligned"):
        forward("efficient", query, query, query, bias=query.new_zeros(2, 2, 5, 5))


@pytest.mark.parametrize("in_order", [False, True])
def test_the_querys_gradient_is_summed_in_any_order_unless_deterministic(plain_cuda, request, in_order):
    if in_order:
        request.getfixturevalue("deterministic")
    query, key = heads(plain_cuda, 8, dtype=torch.float32), heads(plain_cuda, 1024, dtype=torch.float32)
    first, *others = (output_and_gradients([query, key, key], query)[1] for _ in range(4))
    assert all(torch.equal(first, other) for other in others) == in_order
