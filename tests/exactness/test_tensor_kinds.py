"""Every dtype, layout and subclass comes back as it was, or stays in memory."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

import offload
from tests.harness.functions import Save, nested, save_and_load
from tests.harness.parity import assert_parity, chain
from tests.harness.scenarios import ELEMENTS, NBYTES, assert_same_results, finish, fresh

DTYPES = [
    *("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn_x2", "float16", "bfloat16", "float64"),
    *("complex32", "complex64", "complex128"),
]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", DTYPES)
def test_every_bit_pattern_of_a_dtype(tmp_path, name):
    dtype = getattr(torch, name)
    ssd = offload.to_ssd(tmp_path, min_bytes=0)
    raw = torch.randint(256, (NBYTES,), dtype=torch.uint8)
    loaded = save_and_load(ssd, lambda: raw.clone().view(dtype))
    assert loaded.dtype == dtype
    assert torch.equal(loaded.view(torch.uint8), raw)
    assert ssd.stats.bytes_read == NBYTES


def attend_with_a_sliced_mask(x):
    mask = torch.randn(1, 1, 1, 32)[..., :13].expand(2, 2, 13, 13)
    q, k, v = (x + 1)[: 3 * 2 * 2 * 13 * 8].view(3, 2, 2, 13, 8)
    return functional.scaled_dot_product_attention(q, k, v, mask).square()


def convolve_channels_last(x):
    images = x.view(4, 4, 16, 16).contiguous(memory_format=torch.channels_last)
    return functional.max_pool2d(functional.conv2d(images, x[:144].view(4, 4, 3, 3) + 1), 2).sin()


def multiply_by_own_transpose(x):
    square = x.view(64, 64) + 1
    return square @ square.t() * square.t()


def reuse_addresses(x):
    for _ in range(20):
        dropped = (x + 2).sin()
        del dropped
        x = (x + 1).sin()
    return x


def conjugate_and_negate(x):
    a, b = (x + 1).view(2, -1, 2)
    a, b = torch.view_as_complex(a), torch.view_as_complex(b)
    return (a.conj() * b).real + a.conj().imag * b.real


OPERATIONS = [
    attend_with_a_sliced_mask,
    convolve_channels_last,
    multiply_by_own_transpose,
    reuse_addresses,
    conjugate_and_negate,
]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_operations_that_save_awkward_views(tmp_path, operation):
    x = fresh()
    assert_parity(lambda: operation(x).sum(), [x], tmp_path)


def test_a_cpu_scalar_saved_by_a_cuda_operation(tmp_path, cuda):
    x, scale = fresh(cuda), torch.tensor(3.0, requires_grad=True)
    assert assert_parity(lambda: ((x + 1) * (scale + 1)).sum(), [x, scale], tmp_path).bytes_read == NBYTES + 4


# How to make one from a matrix, and how to get plain values out of it.
UNUSUAL = {
    "coo": (torch.Tensor.to_sparse, torch.Tensor.to_dense),
    "csr": (torch.Tensor.to_sparse_csr, torch.Tensor.to_dense),
    "mkldnn": (torch.Tensor.to_mkldnn, torch.Tensor.to_dense),
    "meta": (lambda t: t.to("meta"), lambda t: torch.tensor([t.is_meta, *t.shape])),
    "quantized": (lambda t: torch.quantize_per_tensor(t, 0.1, 3, torch.qint8), torch.Tensor.dequantize),
    "zero": (lambda t: torch._efficientzerotensor(t.shape), torch.Tensor.clone),
}


@pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated)")
@pytest.mark.parametrize(("make", "values_of"), UNUSUAL.values(), ids=UNUSUAL)
def test_what_is_not_a_plain_dense_tensor_stays(tmp_path, make, values_of):
    def scenario(ssd):
        return [values_of(save_and_load(ssd, lambda: make(torch.randn(8, 8))))]

    stats = assert_same_results(scenario, tmp_path)
    assert (stats.bytes_written, list(stats.bytes_kept)) == (0, ["unsupported"])


UNUSUAL_OPERATIONS = {
    "coo": lambda matrix: torch.sparse.mm(matrix.to_sparse(), matrix),
    "csr": lambda matrix: torch.sparse.mm(matrix.detach().to_sparse_csr(), matrix),
    "nested": lambda matrix: torch.cat(nested(matrix, torch.strided).relu().unbind()),
}


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
@pytest.mark.parametrize("operation", UNUSUAL_OPERATIONS.values(), ids=UNUSUAL_OPERATIONS)
def test_gradients_through_unusual_tensors(tmp_path, operation):
    x = fresh()
    stats = assert_parity(lambda: chain(operation(x.view(64, 64) + 1), 1), [x], tmp_path)
    assert stats.bytes_kept["unsupported"] > 0


def test_the_result_of_an_unfinished_collective_stays(tmp_path):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    def scenario(ssd):
        arriving = torch.zeros(ELEMENTS)
        seen = []
        with ssd:
            y = Save.apply(torch.ones((), requires_grad=True), seen, AsyncCollectiveTensor(arriving))
        ssd.flush()
        arriving.data.normal_()
        y.backward()
        return [seen[0] + 0]

    stats = assert_same_results(scenario, tmp_path)
    assert (stats.bytes_written, stats.bytes_kept) == (0, {"unsupported": NBYTES})


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_tangents_survive(tmp_path):
    def scenario(ssd):
        x = fresh()
        with forward_ad.dual_level():
            with ssd:
                y = (forward_ad.make_dual(x, torch.randn(ELEMENTS)) + 1).sin()
            return list(forward_ad.unpack_dual(*finish(ssd, y, x)))

    assert assert_same_results(scenario, tmp_path).bytes_read >= NBYTES


TRANSFORMS = {
    "vmap": lambda function, argument: torch.vmap(function)(argument.expand(2, -1)),
    "jvp": lambda function, argument: torch.func.jvp(function, (argument,), (torch.ones(ELEMENTS),))[1],
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_around_forward(tmp_path, transform):
    x = fresh()
    assert_parity(lambda: transform(lambda t: (t + 1).sin(), x).sum(), [x], tmp_path)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_around_backward(tmp_path, transform):
    def scenario(ssd):
        x = fresh()
        with ssd:
            y = (x + 1).sin()
        ssd.flush()
        return [transform(lambda grad: torch.autograd.grad(y, x, grad)[0], torch.randn(ELEMENTS))]

    assert assert_same_results(scenario, tmp_path).bytes_read == NBYTES
