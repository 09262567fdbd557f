"""The engine's rules, seen from outside: what is written, when, and what comes back."""

import ctypes
import gc
import mmap
import os
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import offload
from offload.benchmark.measurements import disk_traffic
from tests.harness.functions import Save
from tests.harness.leaks import scratch_files
from tests.harness.parity import KIB, MIB, assert_parity, assert_same_bits, chain, gradients, leaf

VIEWS = {
    "whole": lambda t: t,
    "transposed": lambda t: t.transpose(0, 2),
    "offset": lambda t: t[1:, :, 3:],
    "expanded": lambda t: t[:1, ..., :5].expand(7, -1, -1, -1),
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "scalar": lambda t: t[1, 2, 3, 4],
    "empty": lambda t: t[2:2],
    "bytes": lambda t: t.view(torch.uint8)[..., 1:],
    "bool": lambda t: t > 0,
    "conjugate": lambda t: t.view(torch.complex64).conj(),
    "negative": lambda t: t.view(torch.complex64).conj().imag,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_comes_back_exactly(tmp_path, device, view):
    def make():
        return view(torch.randn(3, 4, 5, 6, generator=torch.Generator().manual_seed(0)).to(device))

    seen = []
    with offload.to_ssd(tmp_path, min_bytes=0) as ssd:
        y = Save.apply(leaf(4, device), seen, make())
    ssd.flush()
    y.backward()

    (got,), wanted = seen, make()
    assert (got.stride(), got.storage_offset()) == (wanted.stride(), wanted.storage_offset())
    assert (got.is_conj(), got.is_neg()) == (wanted.is_conj(), wanted.is_neg())
    assert_same_bits([got], [wanted])
    assert ssd.stats.bytes_read == wanted.untyped_storage().nbytes()


def test_views_of_one_storage_share_one_write_and_one_read(tmp_path, device):
    x = leaf(12 * KIB, device)

    def forward():
        q, k, v = (x + 1).chunk(3)
        return (q * k).sum() + v.sin().sum()

    stats = assert_parity(forward, [x], tmp_path)
    assert (stats.bytes_written, stats.bytes_read, stats.reads) == (12 * KIB, 12 * KIB, 1)


def test_a_storage_is_written_only_once_it_is_let_go(tmp_path, device):
    x = leaf(8 * KIB, device)
    with offload.to_ssd(tmp_path, min_bytes=0) as ssd:
        hidden = x + 1
        loss = hidden.sin().sum()
    ssd.flush()
    assert (ssd.stats.bytes_written, ssd.stats.bytes_kept) == (0, {"in_use": 8 * KIB})

    hidden.data.fill_(0)  # No version bump: PyTorch computes with the new values.
    del hidden
    ssd.flush()
    loss.backward()
    assert (ssd.stats.bytes_written, ssd.stats.bytes_kept) == (8 * KIB, {})
    assert torch.equal(x.grad, torch.ones_like(x))


@pytest.mark.parametrize("min_bytes", [0, MIB], ids=["offloaded", "kept"])
def test_the_in_place_error_is_kept(tmp_path, device, min_bytes):
    with offload.to_ssd(tmp_path, min_bytes=min_bytes) as ssd:
        hidden = leaf(8 * KIB, device) + 1
        loss = hidden.sin().sum()
    hidden.add_(1)
    del hidden
    ssd.flush()
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation: .*FloatTensor \[2048\]"):
        loss.backward()
    assert ssd.stats.bytes_written == (0 if min_bytes else 8 * KIB)


def test_weights_and_small_storages_stay(tmp_path):
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1), nn.Tanh())
    batch = torch.randn(32, 64)
    stats = assert_parity(lambda: model(batch).sum(), model.parameters(), tmp_path, min_bytes="8KiB")
    assert stats.bytes_written == 8 * KIB
    assert stats.bytes_kept == {"in_use": 8 * KIB, "parameter": 64 * 4, "small": 32 * 4}


def test_only_a_new_block_pushes_older_ones_out(tmp_path, faults):
    x = leaf(MIB)
    with offload.to_ssd(tmp_path) as ssd:
        drive = faults.watch(tmp_path)
        loss = chain(x, 1).exp().exp()
    loss.backward()
    assert drive.bytes_written == 0
    assert ssd.stats.bytes_kept["needed_soon"] == MIB


def test_keep_holds_the_newest(tmp_path, faults):
    x = leaf(MIB)
    ssd = offload.to_ssd(tmp_path, keep="3MiB")
    with ssd:
        loss = chain(x, 8)
    while ssd.stats.bytes_written < 4 * MIB:
        os.sched_yield()
    # The newest block was still in use at the last pack, so it comes on top.
    assert ssd.stats.bytes_kept == {"keep": 3 * MIB, "in_use": MIB}

    oldest = loss.grad_fn
    for _ in range(8):
        oldest = oldest.next_functions[0][0]
    assert torch.equal(oldest._saved_self, x + 1)
    assert ssd.stats.bytes_read == MIB


def test_a_run_that_fits_in_keep_writes_nothing(tmp_path):
    x = leaf(MIB)
    ssd = offload.to_ssd(tmp_path, keep="8MiB")
    for _ in range(3):
        gradients(lambda: chain(x, 8), [x], ssd, flush=False)
    assert (ssd.stats.bytes_written, ssd.stats.bytes_kept) == (0, {"keep": 24 * MIB})


def test_forward_waits_for_a_slow_drive(tmp_path, faults, monkeypatch):
    monkeypatch.setattr("offload.engine.devices.Device.window", MIB)
    faults.watch(tmp_path).limit_rate(10e6)
    x = leaf(256 * KIB)
    stats = assert_parity(lambda: chain(x, 18), [x], tmp_path, flush=False)
    assert stats.peak_resident_bytes <= MIB + 2 * x.nbytes
    assert stats.stall_seconds > 0


def test_two_large_blocks_are_in_flight_and_come_back_from_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("offload.engine.devices.Device.window", MIB)
    x = leaf(2 * MIB)
    ssd = offload.to_ssd(tmp_path, max_write_rate="1B/s")
    offloaded = gradients(lambda: chain(x, 3), [x], ssd, flush=False)
    assert_same_bits(offloaded, gradients(lambda: chain(x, 3), [x]))
    stats = ssd.stats
    assert (stats.bytes_written, stats.bytes_read, stats.stall_seconds) == (0, 0, 0)
    assert stats.peak_resident_bytes == 2 * x.nbytes


def test_backward_finds_its_reads_started(tmp_path, device):
    x = leaf(64 * KIB, device)
    stats = assert_parity(lambda: chain(x, 20), [x], tmp_path)
    assert (stats.reads, stats.prefetch_misses) == (20, 1)


def test_blocks_outlive_the_with_and_the_first_read(tmp_path, device):
    x = leaf(8 * KIB, device)
    expected = [torch.autograd.grad(chain(x, length), x)[0] for length in (2, 3, 2)]
    ssd = offload.to_ssd(tmp_path, min_bytes=0)
    with ssd:
        first = chain(x, 2)
    with ssd:
        second = chain(x, 3)
    actual = []
    for loss in (first, second, first):
        ssd.flush()
        actual += torch.autograd.grad(loss, x, retain_graph=True)
    assert_same_bits(actual, expected)
    assert ssd.stats.bytes_read == 7 * 8 * KIB


def test_a_dropped_graph_frees_its_memory_at_once(tmp_path):
    gc.disable()
    try:
        with offload.to_ssd(tmp_path, max_write_rate="1B/s") as ssd:
            hidden = leaf(MIB).exp()
            storage = weakref.ref(hidden.untyped_storage())
            hidden = hidden.exp()
            hidden = hidden.exp()
        assert ssd.stats.bytes_kept["needed_soon"] == MIB  # Its write is in flight.
        assert storage() is not None
        del hidden
        assert storage() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("backward_inside", [False, True], ids=["backward-outside", "backward-inside"])
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
def test_checkpointing_writes_only_the_layer_inputs(tmp_path, device, reentrant, backward_inside):
    layers = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Dropout()) for _ in range(4))
    layers.to(device)
    x = leaf(8 * KIB, device)
    leaves = [x, *layers.parameters()]

    def forward():
        hidden = x.view(-1, 32) + 1
        for layer in layers:
            hidden = checkpoint(layer, hidden, use_reentrant=reentrant)
        return hidden.sum()

    ssd = offload.to_ssd(tmp_path, min_bytes=0)
    with offload.to_ssd(tmp_path, min_bytes=0, enabled=backward_inside) as outer:
        offloaded = gradients(forward, leaves, ssd)
    assert_same_bits(offloaded, gradients(forward, leaves))
    assert ssd.stats.bytes_written == ssd.stats.bytes_read == 4 * 8 * KIB
    assert outer.stats.bytes_written == 0
    assert ("recomputed" in outer.stats.bytes_kept) == (reentrant and backward_inside)


def test_equal_settings_share_threads_and_files(tmp_path):
    x = leaf(MIB)

    def threads_and_files_after_a_step():
        assert_parity(lambda: chain(x, 2), [x], tmp_path)
        return {*Path("/proc/self/task").iterdir(), *scratch_files(tmp_path)}, len(
            os.listdir("/proc/self/fd")
        )

    # What earlier tests left may end meanwhile, so there can be fewer.
    (first, first_count), (second, second_count) = (threads_and_files_after_a_step() for _ in range(2))
    assert second <= first
    assert second_count <= first_count


def bytes_in_ram(address, nbytes):
    """Of the whole pages in that range. Unlike the resident size, nothing else in the process changes it."""
    start, pages = address + -address % mmap.PAGESIZE, nbytes // mmap.PAGESIZE - 1
    flags = ctypes.create_string_buffer(pages)  # They stay zero for a range that is no longer mapped.
    ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(pages * mmap.PAGESIZE), flags)
    return mmap.PAGESIZE * sum(flag & 1 for flag in flags.raw)


def test_the_pages_go_back_to_the_kernel_and_the_bytes_to_the_disk(tmp_path):
    x, addresses = leaf(2 * MIB), []
    chain(x, 1).backward()  # Once glibc has freed a block of this size, it takes the next from the heap.
    with offload.to_ssd(tmp_path, keep="1GiB") as ssd:
        hidden = x + 1
        for _ in range(100):
            addresses.append(hidden.data_ptr())
            hidden = hidden.sin()
    held, before = sum(bytes_in_ram(address, x.nbytes) for address in addresses), disk_traffic()
    ssd.flush()
    assert held - sum(bytes_in_ram(address, x.nbytes) for address in addresses) > 190 * MIB
    hidden.sum().backward()
    after = disk_traffic()
    assert min(after.written - before.written, after.read - before.read) >= 200 * MIB
