"""A failed write keeps the tensor. A failed read raises."""

import errno
import os
import random

import pytest
import torch

import offload
from offload._native import PAGE
from tests.harness import standin
from tests.harness.leaks import nothing_left_behind, scratch_bytes, scratch_files
from tests.harness.parity import MIB, assert_same_bits, chain, leaf
from tests.harness.steps import LENGTH, SAVED, SIZE, Step, warns_once

# What goes wrong, the cause that the warning names, and the reason that the stats give.
WRITE_FAULTS = {
    "full": (lambda drive: drive.limit_capacity(0), "No space left", "disk_full"),
    "full-when-written": (lambda drive: drive.writes.fail(errno.ENOSPC), "No space left", "disk_full"),
    "quota": (lambda drive: drive.growth.fail(errno.EDQUOT), "quota", "disk_full"),
    "error": (lambda drive: drive.writes.fail(errno.EIO), "Input/output error", "write_failed"),
    "short": (lambda drive: drive.writes.shorten(0), "short write", "write_failed"),
}


@pytest.fixture
def ssd(tmp_path):
    return offload.to_ssd(tmp_path, min_bytes=0)


@pytest.mark.parametrize(("damage", "cause", "reason"), WRITE_FAULTS.values(), ids=WRITE_FAULTS)
def test_a_failed_write_keeps_the_tensor(tmp_path, device, faults, ssd, damage, cause, reason):
    step, drive = Step(device), faults.watch(tmp_path)
    damage(drive)
    with nothing_left_behind(), warns_once(tmp_path, cause):
        assert [step.run(ssd), step.run(ssd)] == [0, 0]
    assert (ssd.stats.bytes_written, ssd.stats.bytes_kept) == (0, {reason: 2 * SAVED})
    drive.heal()
    assert step.run(ssd) == SAVED


def test_a_write_that_fails_half_way_keeps_the_whole_tensor(tmp_path, device, faults, ssd):
    x = leaf(5 * MIB, device)
    drive = faults.watch(tmp_path)
    drive.writes.shorten(MIB)
    drive.writes.fail(errno.EIO, after=3)
    with warns_once(tmp_path), ssd:
        loss = chain(x, 1)
        ssd.flush()
    assert (drive.bytes_written > 0, ssd.stats.bytes_kept) == (True, {"write_failed": x.nbytes})
    assert_same_bits(torch.autograd.grad(loss, x), torch.autograd.grad(chain(x, 1), x))


def test_a_kept_tensor_leaves_at_the_next_flush_with_room(tmp_path, device, faults, ssd):
    step, drive = Step(device), faults.watch(tmp_path)
    drive.limit_capacity(2 * (SIZE + PAGE))
    with warns_once(tmp_path, "No space left"):
        loss = step.forward(ssd)
    assert (ssd.stats.bytes_written, ssd.stats.bytes_kept) == (2 * SIZE, {"disk_full": SAVED - 2 * SIZE})
    drive.heal()
    ssd.flush()
    step.backward(loss)
    assert (ssd.stats.bytes_read, ssd.stats.bytes_kept) == (SAVED, {})


@pytest.mark.usefixtures("only_these_drives")
def test_the_disk_cap_holds_and_offloading_resumes_under_it(tmp_path, device):
    step, cap = Step(device), (LENGTH + 1) * (SIZE + PAGE)
    ssd = offload.to_ssd(tmp_path, min_bytes=0, disk=cap)
    with warns_once(tmp_path, "`disk` cap"):
        losses = [step.forward(ssd) for _ in range(3)]
    assert SAVED < scratch_bytes(tmp_path) <= cap
    assert ssd.stats.bytes_kept == {"disk_full": 2 * SAVED - SIZE}
    for loss in losses:
        step.backward(loss)
    assert step.run(ssd) == SAVED
    assert scratch_bytes(tmp_path) <= cap


@pytest.mark.usefixtures("only_these_drives")
def test_the_disk_cap_covers_all_drives_together(tmp_path):
    step, cap = Step(), 2 * (SIZE + PAGE)
    ssd = offload.to_ssd([tmp_path / "a", tmp_path / "b"], min_bytes=0, disk=cap)
    with pytest.warns(offload.OffloadWarning, match="`disk` cap"):
        assert step.run(ssd) == 2 * SIZE
    assert scratch_bytes(tmp_path) <= cap


@pytest.mark.usefixtures("only_these_drives")
def test_a_disk_cap_holds_on_a_file_that_other_settings_grew(tmp_path, ssd):
    step = Step()
    assert step.run(ssd) == SAVED
    with warns_once(tmp_path, "`disk` cap"):
        assert step.run(offload.to_ssd(tmp_path, min_bytes=0, disk=SIZE + PAGE)) == SIZE


def test_a_disk_cap_of_zero_writes_nothing(tmp_path):
    with warns_once(tmp_path, "`disk` cap"):
        assert Step().run(offload.to_ssd(tmp_path, min_bytes=0, disk=0)) == 0
    assert scratch_bytes(tmp_path) == 0


def test_a_warning_that_is_raised_as_an_error_harms_nothing(tmp_path, faults, ssd):
    step, drive = Step(), faults.watch(tmp_path)
    drive.limit_capacity(0)
    with nothing_left_behind(), pytest.raises(offload.OffloadWarning):
        step.run(ssd)
    drive.heal()
    assert step.run(ssd) == SAVED


def overwrite(path, content):
    with open(path, "r+b") as file:
        file.write(content)
        os.fsync(file.fileno())


def swap_first_pages(path):
    with open(path, "rb") as file:
        first, second = file.read(PAGE), file.read(PAGE)
    overwrite(path, second + first)


READ_FAULTS = {
    "error": (lambda drive, path: drive.reads.fail(errno.EIO), "Input/output error"),
    "late-error": (lambda drive, path: drive.reads.fail(errno.EIO, after=LENGTH - 1), "Input/output error"),
    "end-of-file": (lambda drive, path: drive.reads.shorten(0), "truncated"),
    "truncated": (lambda drive, path: os.truncate(path, SIZE + 100), "truncated"),
    "flipped-bit": (lambda drive, path: drive.corrupt_reads(), "corrupted"),
    "zeroed": (lambda drive, path: overwrite(path, bytes(2 * PAGE)), "corrupted"),
    "misplaced": (lambda drive, path: swap_first_pages(path), "corrupted"),
}


@pytest.mark.parametrize(("damage", "cause"), READ_FAULTS.values(), ids=READ_FAULTS)
def test_a_failed_read_raises_and_the_next_step_works(tmp_path, device, faults, ssd, damage, cause):
    step, drive = Step(device), faults.watch(tmp_path)
    with nothing_left_behind():
        loss = step.forward(ssd)
        damage(drive, *scratch_files(tmp_path))
        with pytest.raises(offload.OffloadError, match=f"{tmp_path}.*{cause}"):
            loss.backward()
        del loss
    assert step.x.grad is None
    drive.heal()
    assert step.run(ssd) == SAVED


def test_a_retained_graph_survives_a_read_error_that_passes(tmp_path, device, faults, ssd):
    step, drive = Step(device), faults.watch(tmp_path)
    loss = step.forward(ssd)
    drive.reads.fail(errno.EIO, after=1)
    with pytest.raises(offload.OffloadError):
        step.backward(loss, retain_graph=True)
    drive.heal()
    step.backward(loss)
    assert ssd.stats.bytes_read == SAVED


@pytest.mark.standin
def test_refused_pinning_warns_and_stays_exact(plain_cuda, ssd):
    standin.fail_host_registration()
    step = Step(plain_cuda)
    with warns_once("could not be pinned", "slower"):
        assert [step.run(ssd), step.run(ssd)] == [SAVED, SAVED]


def test_scratch_holds_only_saved_bytes_and_zeros(tmp_path, device, ssd):
    x, rng = torch.ones((), device=device, requires_grad=True), random.Random(0)
    sizes = [rng.randrange(1, 5 * PAGE) for _ in range(12)]
    neighbours = []
    with ssd:
        loss = 0
        for size in sizes:
            neighbours.append(torch.full((size,), 0xAA, dtype=torch.uint8, device=device))
            loss = loss + (x * torch.full((size,), 0x11, dtype=torch.uint8, device=device)).sum()
    ssd.flush()

    (path,) = scratch_files(tmp_path)
    with open(path, "rb") as file:
        content = file.read()
    assert (content.count(0x11), content.count(0)) == (sum(sizes), len(content) - sum(sizes))
    status = os.stat(path)
    assert (status.st_mode & 0o777, status.st_uid, status.st_nlink) == (0o600, os.geteuid(), 0)
