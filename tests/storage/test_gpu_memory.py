"""Allocators other than torch's default, memory that the GPU shares, and memory that torch can't use."""

import pytest
import torch

import offload
from offload.engine.devices import CudaDevice
from offload.storage import free_memory
from offload.storage.free_memory import Memory
from tests.harness import standin
from tests.harness.parity import MIB, assert_same_bits, chain, gradients, leaf
from tests.harness.scripts import run_python
from tests.harness.training import tower
from tests.storage import test_cuda_orderings as orderings

GIB = 1 << 30


def in_new_process(scenario, directory, **environment):
    """Torch settles on an allocator, and reads a device's properties, once in a process."""
    code = f"import sys, {__name__} as tests; tests.{scenario.__name__}(sys.argv[1])"
    run_python("-c", code, directory, cuda=True, env=environment)


def train_to_target(directory, memory, nbytes, length):
    """Three steps that save `length` tensors of `nbytes`. Returns the last one's bytes read, and its peak."""
    x, ssd = leaf(nbytes, "cuda"), offload.to_ssd(directory, memory=memory)
    on_cpu = x.detach().cpu().requires_grad_()
    results = []
    for _ in range(3):
        read_before = ssd.stats.bytes_read
        torch.cuda.reset_peak_memory_stats()
        results.append(gradients(lambda: chain(x, length), [x], ssd, flush=False)[1].cpu())
    # The plain step doesn't fit on the device. The stand-in's kernels are the CPU's.
    assert_same_bits(results, 3 * gradients(lambda: chain(on_cpu, length), [on_cpu])[1:])
    return ssd.stats.bytes_read - read_before, torch.cuda.max_memory_allocated()


def with_a_pluggable_allocator(directory):
    allocator = torch.cuda.memory.CUDAPluggableAllocator("libcuda.so.1", "standin_allocate", "standin_free")
    torch.cuda.memory.change_current_allocator(allocator)
    x = leaf(MIB, "cuda")
    expected = gradients(lambda: chain(x, 3), [x])
    ssd = offload.to_ssd(directory)
    assert_same_bits(gradients(lambda: chain(x, 3), [x], ssd), expected)
    assert ssd.stats.bytes_read == 3 * MIB
    assert ssd.report.peak_bytes >= 3 * MIB
    assert_same_bits(gradients(lambda: chain(x, 3), [x], offload.to_ssd(directory, keep="auto")), expected)

    model, batch = tower(depth=3, width=64).cuda(), torch.randn(4, 32, 64, device="cuda")
    expected = gradients(lambda: model(batch).sum(), list(model.parameters()))
    handle = offload.attach(model, directory, recompute="all", min_bytes=0)
    assert_same_bits(gradients(lambda: model(batch).sum(), list(model.parameters())), expected)
    assert handle.report.recomputed
    assert "cuda:0" in str(handle.report)

    with pytest.raises(offload.OffloadError, match="pluggable"), offload.to_ssd(directory, memory="90%"):
        chain(x, 3)

    # It ignores `record_stream`, so memory that was prefetched on one stream must not be lent to another.
    orderings.test_memory_prefetched_on_one_stream_lives_while_another_reads_it(x, offload.to_ssd(directory))


def with_the_stream_ordered_allocator(directory):
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    standin.limit_device_memory(80 * MIB)
    read, peak = train_to_target(directory, "25%", MIB, 30)
    assert 15 * MIB < peak <= 20 * MIB
    assert 0 < read < 30 * MIB


def with_shared_memory(directory):
    # The driver sees 8 GiB free. The host's programs have taken most of it.
    free_memory.host_memory = lambda: Memory(100 * MIB - torch.cuda.memory_reserved(), GIB)
    read, peak = train_to_target(directory, "90%", MIB, 50)
    assert peak <= 100 * MIB - GIB // 20
    assert 0 < read < 50 * MIB
    with pytest.raises(offload.OffloadError, match="shares its memory"):
        offload.to_ssd(directory, host="1MiB")


@pytest.mark.standin
def test_a_pluggable_allocator(tmp_path):
    in_new_process(with_a_pluggable_allocator, tmp_path)


@pytest.mark.standin
@pytest.mark.slow
def test_a_share_of_memory_is_a_limit_under_cuda_malloc_async(tmp_path):
    in_new_process(with_the_stream_ordered_allocator, tmp_path, PYTORCH_ALLOC_CONF="backend:cudaMallocAsync")


@pytest.mark.standin
@pytest.mark.slow
def test_a_gpu_that_shares_the_hosts_memory(tmp_path):
    in_new_process(with_shared_memory, tmp_path, STANDIN_INTEGRATED="1")


@pytest.mark.standin
@pytest.mark.parametrize("window", [2 * MIB, 128 * MIB], ids=["by keeping", "by prefetching"])
def test_a_run_within_its_target_does_not_die_on_reserved_memory(tmp_path, plain_cuda, monkeypatch, window):
    monkeypatch.setattr(CudaDevice, "window", window)
    # Two of these share a segment of 2 MiB, and nothing fits in the rest of it.
    nbytes, length = 700 << 10, 100
    standin.limit_device_memory(torch.cuda.memory_reserved() + 96 * MIB)
    target = torch.cuda.memory_allocated() + 92 * MIB
    read, peak = train_to_target(tmp_path, target, nbytes, length)
    assert peak <= target
    assert 0 < read < nbytes * length


def test_the_memory_of_a_gpu_that_is_a_numa_node_is_not_the_hosts(tmp_path, monkeypatch):
    files = {
        "meminfo": "MemTotal: 576 kB\nMemAvailable: 500 kB\n",
        "node0/cpulist": "0-71\n",
        "node0/meminfo": "Node 0 MemTotal: 480 kB\nNode 0 MemFree: 300 kB\n",
        "node1/cpulist": "\n",
        "node1/meminfo": "\nNode 1 MemTotal: 96 kB\nNode 1 MemFree: 90 kB\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(free_memory, "_PROC", tmp_path)
    monkeypatch.setattr(free_memory, "_NODES", tmp_path)
    assert free_memory.host_memory() == Memory(410 << 10, 480 << 10)
