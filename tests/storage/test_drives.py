"""Spreading storages over several drives."""

import errno
import os
import tempfile
from collections import Counter

import pytest

import offload
from offload.storage.scratch import Drive, Scratch, location_warning
from tests.harness.backend_tools import Rig, noise
from tests.harness.parity import KIB, MIB, assert_parity, chain, leaf


@pytest.fixture
def pair(tmp_path):
    return [str(tmp_path / "a"), str(tmp_path / "b")]


def bytes_on_each(spaces):
    totals = Counter()
    for space in spaces:
        for lease in space:
            totals[os.path.basename(lease.drive.directory)] += sum(length for _, length in lease.extents)
    return totals["a"], totals["b"]


def test_the_environment_names_several_drives(pair, faults, monkeypatch):
    monkeypatch.setenv("OFFLOAD_DIR", ":".join(pair))
    drives, x = list(map(faults.watch, pair)), leaf(4 * MIB)
    assert_parity(lambda: chain(x, 1), [x], None)
    assert min(drive.bytes_read for drive in drives) > MIB


@pytest.mark.parametrize("nbytes", [4 * KIB, 300 * KIB, 4 * MIB])
def test_equal_drives_get_equal_shares(pair, nbytes):
    scratch = Scratch(pair)
    count = 8 * MIB // nbytes
    a, b = bytes_on_each([scratch.reserve(nbytes) for _ in range(count)])
    assert a + b == count * nbytes
    assert abs(a - b) <= 512 * KIB


@pytest.mark.parametrize("backend", ["native", "dali"])
def test_a_slower_drive_gets_less(pair, faults, backend):
    rig = Rig(backend, "cpu", pair)
    fast, slow = map(faults.watch, pair)
    slow.limit_rate(MIB)
    rig.store(noise(MIB))
    before = slow.bytes_written
    slow.heal()
    rig.store(noise(8 * MIB))
    assert 0 < slow.bytes_written - before < fast.bytes_written / 2


def test_a_fuller_drive_gets_less(pair, monkeypatch):
    monkeypatch.setattr(Drive, "_room_to_grow", lambda drive: (2 if drive.directory == pair[0] else 6) << 30)
    a, b = bytes_on_each([Scratch(pair).reserve(8 * MIB)])
    assert (a, b) == (2 * MIB, 6 * MIB)


def test_a_storage_that_fits_only_across_both(pair, faults):
    for directory, capacity in zip(pair, (3 * MIB, 8 * MIB), strict=True):
        faults.watch(directory).limit_capacity(capacity)
    scratch = Scratch(pair)
    space = scratch.reserve(10 * MIB)
    a, b = bytes_on_each([space])
    assert a + b == 10 * MIB
    assert a <= 3 * MIB
    with pytest.raises(OSError, match="No space") as failure:
        scratch.reserve(2 * MIB)
    assert failure.value.filename in pair


def test_a_full_drive_leaves_the_work_to_the_other(pair, faults):
    faults.watch(pair[0]).limit_capacity(0)
    x = leaf(MIB)
    assert assert_parity(lambda: chain(x, 4), [x], pair).bytes_written == 4 * MIB


def test_a_failing_drive_is_passed_over(pair, faults):
    ssd, x = offload.to_ssd(pair), leaf(MIB)
    faults.watch(pair[0]).writes.fail(errno.EIO)
    with ssd:
        first = chain(x, 1)
    with pytest.warns(offload.OffloadWarning, match=pair[0]):
        ssd.flush()
    del first
    assert assert_parity(lambda: chain(x, 4), [x], pair).bytes_written == 4 * MIB


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")
def test_a_directory_in_ram_is_warned_about():
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as directory,
        pytest.warns(offload.OffloadWarning, match=f"{directory} is in RAM"),
    ):
        offload.to_ssd(directory)
    assert location_warning("/proc") is None
