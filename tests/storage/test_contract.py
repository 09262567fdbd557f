"""What every backend promises, checked on each of them."""

import errno
import gc
import os
import shutil
import sys
import threading
import time
import weakref

import pytest
import torch

from offload.engine.devices import wait_for
from offload.errors import OffloadError
from offload.storage.native import as_bytes
from offload.storage.scratch import location_warning
from tests.harness import streams
from tests.harness.backend_tools import (
    Rig,
    cached_bytes,
    eventually,
    finish,
    noise,
    require,
    scratch_files,
    selecting,
)
from tests.harness.parity import KIB, MIB, assert_parity, leaf

ON_CPU = [pytest.param((name, "cpu"), id=f"{name}-cpu") for name in ("native", "dali")]
ON_CUDA = [
    pytest.param((name, "cuda:0"), id=f"{name}-cuda", marks=pytest.mark.cuda)
    for name in ("native", "kvikio", "cufile", "dali")
]


@pytest.fixture(params=[*ON_CPU, *ON_CUDA])
def route(request):
    """A backend's name and a device."""
    require(request.param[0])
    return request.param


@pytest.fixture
def rig(route, tmp_path):
    return Rig(*route, [tmp_path])


def test_bytes_return_exactly_at_any_size(rig):
    originals = [noise(nbytes) for nbytes in (1, 4095, 4096, 4097, MIB + 3, 17 * MIB + 5)]
    records = [rig.store(data) for data in originals]
    for data, record in zip(originals, records, strict=True):
        assert torch.equal(rig.load(record), data)
    assert torch.equal(rig.load(records[3]), originals[3]), "a record can be read again"


def test_reused_space_never_gives_earlier_bytes(rig):
    for _ in range(8):
        data = noise(8 * KIB + 1)
        assert torch.equal(rig.load(rig.store(data)), data)


def test_every_dtype_gives_the_same_gradients(route, tmp_path):
    x = leaf(4 * KIB, route[1])

    def forward():
        floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64)
        loss = sum((x + 1).to(dtype).sin().abs().sum().float() for dtype in floats)
        loss = loss + sum((x * (x * 9).to(dtype)).sum() for dtype in (torch.bool, torch.int8, torch.int32))
        return loss + x.sort().values[:9].sum()  # Saves int64.

    with selecting(route[0]) as backend:
        assert assert_parity(forward, [x], tmp_path, backend=backend).backend.startswith(backend)


@pytest.mark.parametrize("name", ["native", "kvikio", "cufile", "dali"])
def test_transfers_follow_the_streams_that_they_are_told_to(name, cuda, tmp_path):
    rig, data = Rig(name, cuda, [tmp_path]), noise(64 * KIB)
    on_device, source = data.to(cuda), torch.zeros(64 * KIB, dtype=torch.uint8, device=cuda)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        streams.delay(torch.cuda.current_stream(), 0.1)
        source.copy_(on_device)
        write, record = rig.backend.write(source.untyped_storage(), rig.after())
        finish(write)
        streams.delay(torch.cuda.current_stream(), 0.1)
        torch.zeros_like(source)  # Freed at once, and filled later: the read gets its memory.
        read, storage = rig.backend.read(record, rig.after())
        finish(read)
    torch.cuda.synchronize()
    assert torch.equal(as_bytes(storage).cpu(), data)


def test_nothing_moves_before_start_and_the_caller_never_does_the_io(rig, faults, tmp_path):
    drive, data = faults.watch(tmp_path), noise(64 * KIB)
    transfer, record = rig.prepare(data)
    rig.store(data)  # The queue is in order, so a write that had begun by itself would be ahead of this one.
    assert not transfer.done()
    assert drive.bytes_written < 2 * data.nbytes
    with drive.writes.hold():
        transfer.start(0)
        drive.writes.wait_until_held()
        assert not transfer.done()
    wait_for(transfer)
    began, ended = transfer.span()
    assert 0 < began < ended <= time.monotonic()
    assert not transfer.cancel()
    assert torch.equal(rig.load(record), data)


def test_a_finished_transfer_leaves_the_storage_to_its_caller(rig):
    storage = noise(MIB).to(rig.device, copy=True).untyped_storage()
    references = sys.getrefcount(storage)
    for _ in range(10):
        transfer, record = rig.backend.write(storage, rig.after())
        finish(transfer)
        del transfer, record
        assert sys.getrefcount(storage) == references


def test_a_cancelled_write_ends_with_its_io_and_spares_its_source(rig, faults, tmp_path):
    drive, data = faults.watch(tmp_path), noise(MIB)
    source = data.to(rig.device, copy=True)
    transfer, _ = rig.backend.write(source.untyped_storage(), rig.after())
    with drive.writes.hold():
        transfer.start(0)
        drive.writes.wait_until_held()
        assert transfer.cancel()
        assert not transfer.done()
    wait_for(transfer)
    with pytest.raises(OSError, match="did not finish"):
        transfer.check()
    assert torch.equal(source.cpu(), data)


def test_a_dropped_transfer_keeps_its_memory_until_its_io_ends(rig, faults, tmp_path):
    drive = faults.watch(tmp_path)
    storage = noise(MIB).to(rig.device, copy=True).untyped_storage()
    alive = weakref.ref(storage)
    holder = list(rig.backend.write(storage, rig.after()))
    del storage
    dropper = threading.Thread(target=holder.clear)  # Dropping may block.
    with drive.writes.hold():
        holder[0].start(0)
        drive.writes.wait_until_held()
        dropper.start()
        eventually(lambda: not holder)  # The list is emptied first, and then its items are dropped.
        assert alive() is not None
    dropper.join()
    eventually(lambda: alive() is None)


def test_the_rate_cap_holds_writes_back_but_not_reads(rig, faults, tmp_path):
    data = noise(64 * KIB)
    record = rig.store(data)
    drive = faults.watch(tmp_path)
    capped, _ = rig.prepare(data)
    capped.start(1)  # A byte a second.
    assert torch.equal(rig.load(record), data)
    assert (capped.done(), drive.bytes_written) == (False, 0)  # Though a later read has been served.
    assert capped.cancel()
    assert torch.equal(rig.load(rig.store(data, max_rate=10 * MIB)), data)


def test_the_disk_cap_holds_and_dropped_records_make_room(route, tmp_path):
    gc.collect()
    probe = Rig(*route, [tmp_path], cap=0)
    with pytest.raises(OSError, match="`disk` cap"):
        probe.store(noise(MIB))
    # The cap counts the whole process, in which other tests' engines may live on.
    rig = Rig(*route, [tmp_path], cap=5 * MIB // 2 - probe.scratch._cap_left())
    records = [rig.store(noise(MIB)) for _ in range(2)]
    with pytest.raises(OSError, match="`disk` cap") as failure:
        rig.store(noise(MIB))
    assert (failure.value.errno, failure.value.filename) == (errno.EDQUOT, str(tmp_path))
    records.pop()
    records.append(rig.store(noise(MIB)))
    assert sum(path.stat().st_size for path in scratch_files(tmp_path)) <= 5 * MIB // 2


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO])
def test_a_failed_write_names_its_cause_and_directory(rig, faults, tmp_path, code):
    data = noise(64 * KIB)
    faults.watch(tmp_path).writes.fail(code, times=1)
    # cuFile's stream-ordered calls don't pass the system's error on.
    code, cause = (
        (errno.EIO, "cuFile reports an I/O error") if rig.name == "cufile" else (code, os.strerror(code))
    )
    with pytest.raises(OSError, match=cause) as failure:
        rig.store(data)
    assert (failure.value.errno, failure.value.filename) == (code, str(tmp_path))
    assert torch.equal(rig.load(rig.store(data)), data)


def test_a_truncated_file_fails_the_read(rig, tmp_path):
    record = rig.store(noise(64 * KIB))
    for path in scratch_files(tmp_path):
        os.truncate(path, 8 * KIB)
    with pytest.raises(OSError, match="short read") as failure:
        rig.load(record)
    assert failure.value.filename == str(tmp_path)


def test_a_changed_byte_fails_the_checksum(rig, tmp_path):
    if rig.name in ("kvikio", "cufile"):
        pytest.skip("its bytes carry no checksum")
    record = rig.store(torch.zeros(64 * KIB, dtype=torch.uint8))
    for path in scratch_files(tmp_path):
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), b"x", 9 * KIB)
    with pytest.raises(OSError, match="checksum mismatch"):
        rig.load(record)


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "buffered"])
def test_no_page_cache_is_left(route, faults, tmp_path, direct):
    if not shutil.which("fincore") or location_warning(str(tmp_path)):
        pytest.skip("needs util-linux's fincore, and a temporary directory on a disk")
    if not direct:
        faults.watch(tmp_path).refuse_direct()
    if not direct and route[0] == "cufile":
        with pytest.raises(OffloadError, match="cuFile needs direct I/O"):
            Rig(*route, [tmp_path])
        return
    rig, data = Rig(*route, [tmp_path]), noise(2 * MIB + 100)
    record = rig.store(data)
    assert cached_bytes(tmp_path) == 0
    assert torch.equal(rig.load(record), data)
    assert cached_bytes(tmp_path) == 0


def test_one_storage_uses_all_drives_at_once(route, faults, tmp_path):
    directories = [tmp_path / name for name in "abc"]
    rig, data = Rig(*route, directories), noise(6 * MIB + 1)
    a, b, c = (faults.watch(directory) for directory in directories)
    transfer, record = rig.prepare(data)
    with a.writes.hold(), b.writes.hold(), c.writes.hold():
        transfer.start(0)
        for drive in (a, b, c):
            drive.writes.wait_until_held()
    wait_for(transfer)
    assert min(drive.bytes_written for drive in (a, b, c)) > MIB
    assert torch.equal(rig.load(record), data)
