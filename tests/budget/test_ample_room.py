"""Steps that fit under the target, in which the engine hears of saved tensors only if it has to."""

import copy
import gc

import pytest
import torch

import offload
from offload.engine.devices import Device
from offload.engine.engine import Engine
from offload.run.sampler import MemorySampler
from tests.harness.parity import MIB, assert_same_bits
from tests.harness.training import loss_on, tower

SETTLING_STEPS = 4

pytestmark = pytest.mark.usefixtures("deterministic")


@pytest.fixture
def blocks(monkeypatch):
    """The order of each tensor that the engine is given."""
    orders, save = [], Engine.save

    def counting(engine, storage, order, counters):
        orders.append(order)
        return save(engine, storage, order, counters)

    monkeypatch.setattr(Engine, "save", counting)
    return orders


def settled(model, loss_of, path, **options):
    # On a GPU, efficient attention also saves two 8-byte seeds. They are on the CPU, which has no target.
    handle = offload.attach(model, path, recompute="auto", min_bytes=16, **options)
    for _ in range(SETTLING_STEPS):
        loss_of(model).backward()
    model.zero_grad()
    return handle


def gradients(model):
    return [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("flushes", [False, True])
def test_no_block_is_made_until_one_has_to_move(tmp_path, unslowed_device, blocks, flushes):
    model, loss_of = tower().to(unslowed_device), loss_on(4, 64, 32, device=unslowed_device)
    twin, handle = copy.deepcopy(model), settled(model, loss_of, tmp_path)
    before = handle.stats
    blocks.clear()

    loss = loss_of(model)
    kept = handle.stats.bytes_kept["keep"] - before.bytes_kept["keep"]
    assert not blocks
    assert kept > 0
    if flushes:
        handle._offloader.flush()
    loss.backward()
    loss_of(twin).backward()

    assert_same_bits(gradients(model), gradients(twin))
    assert bool(blocks) is flushes
    read = handle.stats.bytes_read - before.bytes_read
    assert 0.9 * kept < read <= kept if flushes else read == 0


@pytest.mark.slow
def test_what_was_held_moves_when_a_step_outgrows_the_target(tmp_path, plain_cuda, blocks):
    model, loss_of = tower(depth=8, width=64).to(plain_cuda), loss_on(8, 128, 64, device=plain_cuda)
    twin = copy.deepcopy(model)
    torch.cuda.reset_peak_memory_stats(plain_cuda)
    loss_of(twin).backward()
    gc.collect()
    base = torch.cuda.memory_allocated(plain_cuda)
    one_forward = torch.cuda.max_memory_allocated(plain_cuda) - base
    settled(model, loss_of, tmp_path, memory=base + one_forward * 3 // 2)
    blocks.clear()

    first = loss_of(model)
    assert not blocks
    second = loss_of(model)
    assert torch.cuda.memory_allocated(plain_cuda) - base < one_forward // 4
    (first + second).backward()
    twin.zero_grad()
    (loss_of(twin) + loss_of(twin)).backward()
    assert_same_bits(gradients(model), gradients(twin))


class Meddled(torch.nn.Sequential):
    """Lets the test get at a tensor that it saves."""

    def __init__(self, width):
        super().__init__(torch.nn.Linear(width, width))

    def forward(self, hidden):
        hidden = super().forward(hidden)
        self.saved[:] = [hidden]
        return hidden.sin()


@pytest.mark.parametrize("flushes", [False, True])
def test_a_changed_tensor_behaves_as_in_plain_pytorch(tmp_path, monkeypatch, flushes):
    saved = []
    monkeypatch.setattr(Meddled, "saved", saved, raising=False)
    model, loss_of = tower(Meddled), loss_on(4, 64, 32)
    twin, handle = copy.deepcopy(model), settled(model, loss_of, tmp_path)

    def backward_after(meddle, model):
        loss = loss_of(model)
        meddle(saved.pop())
        if flushes:
            handle._offloader.flush()
        loss.backward()
        return gradients(model)

    def swap(tensor):
        tensor.data = torch.ones_like(tensor)

    assert_same_bits(backward_after(swap, model), backward_after(swap, twin))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward_after(torch.Tensor.zero_, model)


def test_a_sample_is_skipped_only_while_no_page_was_faulted_in(monkeypatch):
    sampler = MemorySampler(Device())
    sampler.may_have_grown()
    torch.ones(64 * MIB, dtype=torch.uint8)
    assert sampler.may_have_grown()

    counts = iter([7, 7, None, None])
    monkeypatch.setattr(Device, "growth_count", lambda _: next(counts))
    assert [sampler.may_have_grown() for _ in range(4)] == [True, False, True, True]
