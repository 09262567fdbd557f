"""Atomic operators add in any order and round each sum, unless deterministic algorithms are on."""

import random

import pytest
import torch

pytestmark = pytest.mark.standin

# Each adds up `terms` in the places that `index` gives, all in one dimension.
DETERMINISTIC_ON_REQUEST = {
    "index_add": lambda sums, index, terms: sums.index_add(0, index, terms),
    "index_add_": lambda sums, index, terms: sums.clone().index_add_(0, index, terms),
    "index_add.out": lambda sums, index, terms: torch.index_add(sums, 0, index, terms, out=sums.new_empty(0)),
    "scatter_add": lambda sums, index, terms: sums.scatter_add(0, index, terms),
    "scatter_reduce": lambda sums, index, terms: sums.scatter_reduce(0, index, terms, "sum"),
    "mean": lambda sums, index, terms: sums.scatter_reduce(0, index, terms, "mean", include_self=False),
    "index_select's backward": lambda sums, index, terms: torch.autograd.grad(
        (leaf := sums.clone().requires_grad_()).index_select(0, index), leaf, terms
    )[0],
}
NEVER_DETERMINISTIC = {
    "put": lambda sums, index, terms: sums.put(index, terms, accumulate=True),
    "bincount": lambda sums, index, terms: torch.bincount(index, terms),
}
OPERATORS = DETERMINISTIC_ON_REQUEST | NEVER_DETERMINISTIC


def arguments(device):
    torch.manual_seed(0)
    return [tensor.to(device) for tensor in (torch.randn(16), torch.randint(16, (1000,)), torch.randn(1000))]


@pytest.mark.parametrize("add", OPERATORS.values(), ids=OPERATORS)
def test_sums_are_right_and_differ_by_rounding_whatever_the_seed(plain_cuda, add):
    first, second = (add(*arguments(plain_cuda)).cpu() for _ in range(2))
    assert not torch.equal(first, second)
    torch.testing.assert_close(first, add(*arguments("cpu")), atol=1e-4, rtol=0)


@pytest.mark.parametrize("add", DETERMINISTIC_ON_REQUEST.values(), ids=DETERMINISTIC_ON_REQUEST)
def test_deterministic_algorithms_fix_the_order(plain_cuda, deterministic, add):
    first, second = (add(*arguments(plain_cuda)).cpu() for _ in range(2))
    assert torch.equal(first, second)
    torch.testing.assert_close(first, add(*arguments("cpu")), atol=1e-4, rtol=0)


@pytest.mark.parametrize("add", NEVER_DETERMINISTIC.values(), ids=NEVER_DETERMINISTIC)
def test_an_operator_with_no_deterministic_kernel_raises(plain_cuda, deterministic, add):
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        add(*arguments(plain_cuda))


def test_each_addition_is_rounded(plain_cuda):
    ones = torch.ones(1000, 64, dtype=torch.bfloat16, device=plain_cuda)
    index = torch.zeros(1000, dtype=torch.int64, device=plain_cuda)
    # In bfloat16, 256 + 1 is 256.
    assert (ones[:1].index_add(0, index, ones) == 256).all()
    assert (ones[:1].scatter_add(0, index[:, None].expand(-1, 64), ones) == 256).all()


@pytest.mark.parametrize(
    "add",
    [
        lambda sums, index, terms: sums.index_add(-1, index[0, :, 0].int(), terms[:2, :3, :3], alpha=2),
        lambda sums, index, terms: sums.scatter_add(1, index, terms),
        lambda sums, index, terms: sums.mT.clone().scatter_reduce_(-1, index, terms, "mean"),
        lambda sums, index, terms: sums.scatter_reduce(1, index, terms, "sum", include_self=False),
        lambda sums, index, terms: sums.scatter_reduce(1, index, terms, "amax"),
        lambda sums, index, terms: sums.scatter_add(1, index[:0], terms),
        lambda sums, index, terms: sums.sum().index_add(0, index.sum() * 0, terms.sum()),
        lambda sums, index, terms: sums.long().scatter_add(1, index, terms.long()),
    ],
)
def test_any_dimension_layout_and_option(plain_cuda, add):
    tensors = (torch.randn(2, 3, 4) * 9, torch.randint(3, (2, 3, 3)), torch.randn(3, 5, 4) * 9)
    actual = add(*(tensor.to(plain_cuda) for tensor in tensors))
    torch.testing.assert_close(actual.cpu(), add(*tensors), atol=1e-4, rtol=0)


def test_the_order_is_drawn_from_none_of_the_programs_generators(plain_cuda):
    def states():
        return random.getstate(), torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist()

    sums, index, terms = arguments(plain_cuda)
    before = states()
    sums.index_add(0, index, terms).cpu()
    assert states() == before
