"""Simulated kernels compute what torch computes, and hold on to nothing."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.harness import standin

pytestmark = pytest.mark.standin


def assert_same_gradients_as_on_cpu(model, batch, device):
    twin = copy.deepcopy(model).to(device)
    model(batch).abs().mean().backward()
    twin(batch.to(device)).abs().mean().backward()
    for expected, actual in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(actual.grad.cpu(), expected.grad)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64], ids=str
)
def test_mlp(plain_cuda, second_cuda, dtype):
    model = nn.Sequential(nn.Linear(8, 8, dtype=dtype), nn.Tanh(), nn.Linear(8, 2, dtype=dtype))
    assert_same_gradients_as_on_cpu(model, torch.randn(4, 8, dtype=dtype), second_cuda)


def test_convolution(cuda):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2))
    assert_same_gradients_as_on_cpu(model, torch.randn(2, 3, 8, 8), cuda)


def test_transformer(plain_cuda):
    model = nn.Sequential(nn.Embedding(9, 8), nn.RMSNorm(8), nn.TransformerEncoderLayer(8, 2, 16, dropout=0))
    assert_same_gradients_as_on_cpu(model, torch.randint(9, (4, 5)), plain_cuda)


def test_mixed_precision_training_lowers_the_loss(plain_cuda):
    torch.manual_seed(0)
    with plain_cuda:
        model, batch, labels = nn.Linear(8, 3), torch.randn(4, 8), torch.tensor([0, 1, 2, 0])
    optimizer, scaler = torch.optim.Adam(model.parameters(), lr=0.1), torch.amp.GradScaler()
    losses = []
    for _ in range(5):
        with torch.autocast("cuda"):
            losses.append(functional.cross_entropy(model(batch), labels))
        optimizer.zero_grad()
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert losses[-1] < losses[0]


def test_random_numbers_follow_the_seed_and_spare_the_host_generator(cuda):
    def draw(seed):
        torch.manual_seed(seed)
        host_state = torch.get_rng_state()
        drawn = [functional.dropout(torch.randn(64, device=cuda)).tolist() for _ in range(2)]
        assert torch.equal(torch.get_rng_state(), host_state)
        return drawn

    first, second = draw(1)
    assert first != second
    assert draw(1) == [first, second] != draw(2)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_dropout(plain_cuda, reentrant):
    ones = torch.ones(64, device=plain_cuda, requires_grad=True)
    dropped = checkpoint(functional.dropout, ones, use_reentrant=reentrant)
    dropped.sum().backward()
    assert torch.equal(ones.grad, dropped)


def test_copies_convert_and_rearrange(cuda):
    host = torch.randn(4, 6)
    uploaded = host.pin_memory().to(cuda, non_blocking=True)
    downloaded = uploaded.t()[::2].to("cpu", torch.float64, non_blocking=True)
    torch.cuda.synchronize()
    assert torch.equal(downloaded, host.t()[::2].double())


def test_indexing(cuda):
    values = torch.arange(6, device=cuda)
    values[[0, 1]] = 9
    assert values[values > 4].tolist() == [9, 9, 5]


def test_inference_mode(plain_cuda):
    with torch.inference_mode():
        assert torch.ones(3, device=plain_cuda).mul_(2).sum().item() == 6


def test_other_threads_compute_too(plain_cuda):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: torch.ones(3, device=plain_cuda).sum().item()).result() == 3


def test_a_queued_kernel_holds_no_storage(plain_cuda):
    def holders(device):
        tensor = torch.ones(4, device=device)
        storage = tensor.untyped_storage()
        tensor.mul_(2).sin()
        del tensor
        return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)

    with standin.hold(torch.cuda.current_stream()):
        assert holders(plain_cuda) == holders("cpu")


def test_a_real_kernel_is_refused(plain_cuda):
    torch.ones(1, device=plain_cuda)
    with pytest.raises(RuntimeError, match="can't run a real kernel"):
        torch.cuda._sleep(1)
