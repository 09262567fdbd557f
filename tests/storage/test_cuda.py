"""The staged CUDA path: memory, overlap, and several devices."""

import pytest
import torch

import offload
from offload._native import CHUNK_BYTES, WORKERS_PER_DRIVE
from tests.harness import standin
from tests.harness.parity import KIB, MIB, assert_parity, assert_same_bits, chain, gradients, leaf
from tests.harness.streams import delay

POOL_BYTES = WORKERS_PER_DRIVE * CHUNK_BYTES


class Slow(torch.autograd.Function):
    """A layer that keeps the GPU busy for a while in both directions."""

    SECONDS = 0.15

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        y = x.sin()
        delay(torch.cuda.current_stream(), Slow.SECONDS)
        return y

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        delay(torch.cuda.current_stream(), Slow.SECONDS)
        return grad * x.cos()


def test_allocated_memory_falls(tmp_path, cuda):
    x = leaf(MIB, cuda)
    before = torch.cuda.memory_allocated()
    with offload.to_ssd(tmp_path, keep="1GiB") as ssd:
        loss = chain(x, 8)
    assert torch.cuda.memory_allocated() - before >= 8 * MIB
    ssd.flush()
    assert torch.cuda.memory_allocated() - before < MIB
    loss.backward()
    x.grad = None
    assert torch.cuda.memory_allocated() - before < MIB


def test_the_peak_stays_near_the_window(tmp_path, cuda, monkeypatch):
    monkeypatch.setattr("offload.engine.devices.CudaDevice.window", 4 * MIB)
    x = leaf(MIB, cuda)
    before = torch.cuda.memory_allocated()
    ssd = offload.to_ssd(tmp_path)
    offloaded = gradients(lambda: chain(x, 40), [x], ssd, flush=False)
    assert torch.cuda.max_memory_allocated() - before <= 12 * MIB
    assert_same_bits(offloaded, gradients(lambda: chain(x, 40), [x]))
    assert ssd.stats.bytes_read >= 30 * MIB


def test_a_tensor_far_larger_than_the_staging_pool(tmp_path, cuda):
    x = leaf(4 * POOL_BYTES + 4, cuda)
    assert assert_parity(lambda: chain(x, 1), [x], tmp_path).bytes_read == x.nbytes


def test_transfers_hide_behind_slow_compute_and_report_no_stall(tmp_path, plain_cuda, monkeypatch):
    monkeypatch.setattr("offload.engine.devices.CudaDevice.window", 0)
    x = leaf(256 * KIB, plain_cuda)

    def forward():
        hidden = x + 1
        for _ in range(7):
            hidden = Slow.apply(hidden)
        return hidden.sum()

    stats = assert_parity(forward, [x], tmp_path, flush=False)
    # With no window, the host had to wait for these writes and reads, while the GPU still had work.
    assert stats.reads >= 3
    assert (stats.stall_seconds, stats.prefetch_misses) == (0, 0)


def test_a_wait_with_the_gpu_idle_is_a_stall(tmp_path, plain_cuda, faults):
    x = leaf(MIB, plain_cuda)
    faults.watch(tmp_path).limit_rate(10 * MIB)
    assert assert_parity(lambda: chain(x, 1), [x], tmp_path).stall_seconds > 0.02


@pytest.mark.standin
def test_hooks_neither_synchronise_the_device_nor_wait_for_it(tmp_path, plain_cuda):
    x = leaf(MIB, plain_cuda)
    ssd = offload.to_ssd(tmp_path)
    with standin.hold(torch.cuda.current_stream()), ssd:
        loss = chain(x, 8)
    ssd.flush()
    loss.backward()
    assert ssd.stats.bytes_read == 8 * MIB
    assert standin.device_synchronizations() == 0


@pytest.mark.standin
def test_the_pool_is_pinned_at_its_exact_size(tmp_path, plain_cuda):
    ssd = offload.to_ssd(tmp_path)
    x = leaf(MIB, plain_cuda)
    before = standin.registered_bytes()
    gradients(lambda: chain(x, 1), [x], ssd)
    assert standin.registered_bytes() - before == POOL_BYTES


def test_a_graph_across_two_devices(tmp_path, cuda, second_cuda):
    x = leaf(64 * KIB, cuda)

    def forward():
        hidden = x + 1
        for device in (cuda, second_cuda, cuda, second_cuda):
            hidden = hidden.to(device).sin().sin()
        return hidden.sum()

    stats = assert_parity(forward, [x], tmp_path)
    assert (stats.reads, stats.prefetch_misses) == (8, 1)
    assert torch.cuda.current_device() == 0
