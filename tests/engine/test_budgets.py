"""`keep`, `keep="auto"`, and the caps that hold for the whole process."""

import threading
import time

import pytest
import torch

import offload
from offload.engine.devices import Device
from offload.storage import free_memory
from offload.storage.free_memory import Memory
from tests.harness import standin
from tests.harness.parity import KIB, MIB, assert_parity, assert_same_bits, chain, gradients, leaf, settle

BLOCK = 256 * KIB


def step(path, x, length, **options):
    """One exact step. Returns its stats."""
    x.grad = None
    with offload.to_ssd(path, **options) as ssd:
        loss = chain(x, length)
    settle(ssd)
    loss.backward()
    assert_same_bits([x.grad], torch.autograd.grad(chain(x, length), x))
    return ssd.stats


@pytest.mark.parametrize("kept", [10, 20, 30], ids=["25%", "50%", "75%"])
def test_only_the_overflow_is_written(tmp_path, device, kept, monkeypatch):
    monkeypatch.setattr("offload.engine.devices.Device.window", 2 * BLOCK)
    monkeypatch.setattr("offload.engine.devices.CudaDevice.window", 2 * BLOCK)
    x = leaf(BLOCK, device)
    for _ in range(2):
        stats = step(tmp_path, x, 40, keep=kept * BLOCK)
        assert stats.bytes_written == pytest.approx((40 - kept) * BLOCK, rel=0.1)
        assert stats.peak_resident_bytes <= (kept + 4) * BLOCK


def test_the_second_step_writes_early_and_stops_early(tmp_path):
    x = leaf(BLOCK)

    def written_after_each_pack():
        written = []
        with offload.to_ssd(tmp_path, keep=6 * BLOCK) as ssd:
            hidden = x + 1
            for _ in range(10):
                hidden = hidden.sin()
                settle(ssd)
                written.append(ssd.stats.bytes_written // BLOCK)
        hidden.sum().backward()
        return written

    assert written_after_each_pack() == [0, 0, 0, 0, 0, 0, 0, 1, 2, 3]
    assert written_after_each_pack() == [0, 1, 2, 3, 3, 3, 3, 3, 3, 3]


def test_changing_shapes_keep_the_bound(tmp_path, monkeypatch):
    monkeypatch.setattr("offload.engine.devices.Device.window", 2 * BLOCK)
    x = leaf(BLOCK)
    steps = [step(tmp_path, x, length, keep=8 * BLOCK) for length in (30, 4, 4, 50, 12)]
    assert max(stats.peak_resident_bytes for stats in steps) <= 12 * BLOCK
    assert [stats.bytes_written // BLOCK for stats in steps] == [21, 3, 0, 41, 11]


def test_keep_counts_all_live_graphs(tmp_path):
    x = leaf(BLOCK)
    with offload.to_ssd(tmp_path, keep=6 * BLOCK) as first:
        older = chain(x, 5)
    with offload.to_ssd(tmp_path, keep=6 * BLOCK) as second:
        newer = chain(x, 5)
    settle(first)
    assert (first.stats.bytes_written, second.stats.bytes_written) == (3 * BLOCK, 0)
    (older + newer).backward()


def test_early_writes_behind_a_slow_drive_keep_the_bound(tmp_path, monkeypatch):
    monkeypatch.setattr("offload.engine.devices.Device.window", 2 * BLOCK)
    x = leaf(BLOCK)
    for _ in range(2):
        stats = assert_parity(
            lambda: chain(x, 30), [x], tmp_path, False, keep=10 * BLOCK, max_write_rate="40M"
        )
        assert stats.peak_resident_bytes <= 14 * BLOCK


def test_the_write_rate_holds_for_the_whole_process(tmp_path):
    def write(directory):
        x = leaf(MIB)
        written.append(assert_parity(lambda: chain(x, 4), [x], directory, max_write_rate="20M").bytes_written)

    written = []
    threads = [threading.Thread(target=write, args=[tmp_path / name]) for name in "ab"]
    began = time.monotonic()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    # A busy machine can only make this longer.
    assert time.monotonic() - began >= sum(written) / (20 * MIB)
    assert written == [4 * MIB] * 2


def test_auto_keeps_everything_when_memory_is_plentiful(tmp_path, device):
    stats = step(tmp_path, leaf(BLOCK, device), 8, keep="auto")
    assert (stats.bytes_written, stats.bytes_kept) == (0, {"keep": 8 * BLOCK})


@pytest.mark.standin
def test_auto_lets_a_step_run_that_would_not_fit(tmp_path, plain_cuda, monkeypatch):
    monkeypatch.setattr("offload.engine.devices.CudaDevice.window", 2 * MIB)
    x = leaf(MIB, plain_cuda)
    expected = gradients(lambda: chain(x, 80), [x])
    torch.cuda.empty_cache()
    standin.limit_device_memory(60 * MIB)
    ssd = offload.to_ssd(tmp_path, keep="auto")
    assert_same_bits(gradients(lambda: chain(x, 80), [x], ssd, flush=False), expected)
    assert 20 * MIB < ssd.stats.bytes_written < 60 * MIB
    with pytest.raises(torch.OutOfMemoryError):
        chain(x, 80)


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Writes files into a made-up /proc and /sys/fs/cgroup."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    monkeypatch.setattr(free_memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(free_memory, "_CGROUPS", tmp_path / "cg")
    write({"proc/meminfo": "MemTotal: 8388608 kB\nMemAvailable: 4194304 kB\n"})
    return write


def test_host_memory_counts_a_parent_cgroups_limit(cgroups):
    assert free_memory.host_memory() == Memory(4 << 30, 8 << 30)
    cgroups({"proc/self/cgroup": "0::/jobs/7\n", "cg/jobs/7/memory.max": "max\n", "cg/jobs/memory.max": 1000})
    cgroups({"cg/jobs/memory.current": 700, "cg/jobs/memory.stat": "anon 600\ninactive_file 100\n"})
    assert free_memory.host_memory() == Memory(400, 1000)


def test_host_memory_counts_a_version_1_container_limit(cgroups):
    cgroups({"proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc\n", "cg/memory/memory.limit_in_bytes": 1000})
    cgroups({"cg/memory/memory.usage_in_bytes": 700, "cg/memory/memory.stat": "total_inactive_file 0\n"})
    assert free_memory.host_memory() == Memory(300, 1000)


def test_auto_offloads_in_a_full_cgroup(tmp_path, cgroups):
    cgroups({"proc/self/cgroup": "0::/\n", "cg/memory.max": 1 << 30, "cg/memory.current": 900 << 20})
    cgroups({"cg/memory.stat": "inactive_file 0\n"})
    stats = step(tmp_path / "scratch", leaf(BLOCK), 8, keep="auto")
    assert stats.bytes_written == 7 * BLOCK
    assert stats.peak_resident_bytes <= Device.window


def test_a_pass_with_no_backward_does_not_set_the_size_of_a_step(tmp_path):
    x = leaf(BLOCK)
    step(tmp_path, x, 6, keep=8 * BLOCK)
    with offload.to_ssd(tmp_path, keep=8 * BLOCK) as evaluation:
        loss = chain(x, 30)
    settle(evaluation)
    del loss
    assert evaluation.stats.bytes_written > 0
    assert [step(tmp_path, x, 6, keep=8 * BLOCK).bytes_written for _ in range(2)] == [0, 0]
