"""Transfers that are cancelled, dropped, hurried and failed while their chunks run."""

import errno
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from offload._native import CHUNK_BYTES, PAGE
from offload.errors import PendingWarnings
from offload.storage.cpu import CpuBackend
from offload.storage.cuda import CudaBackend
from offload.storage.scratch import Scratch

THREADS = 3
ROUNDS = 12


@pytest.fixture(params=["host", pytest.param("staged", marks=pytest.mark.cuda)])
def place(request):
    return torch.device("cpu") if request.param == "host" else torch.device("cuda", 0)


def open_backend(place, directories):
    scratch = Scratch([str(directory) for directory in directories])
    return (
        CpuBackend(scratch, True)
        if place.type == "cpu"
        else CudaBackend(place, scratch, True, PendingWarnings())
    )


def start_write(backend, data, place, max_rate=0):
    write, record = backend.write(data.to(place, copy=True).untyped_storage(), [0])
    write.start(max_rate)
    return write, record


def finish(transfer):
    assert transfer.wait(60)
    transfer.check()


def read_back(backend, record):
    read, storage = backend.read(record, [0])
    read.start(0)
    read.hurry()
    finish(read)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu()


def random_bytes(rng):
    nbytes = rng.choice([1, PAGE - 1, 70 * PAGE + 3, CHUNK_BYTES + 5])
    return torch.frombuffer(bytearray(rng.randbytes(nbytes)), dtype=torch.uint8)


def test_abandoned_transfers_do_not_disturb_the_others(tmp_path, place):
    backend = open_backend(place, [tmp_path / "first", tmp_path / "second"])

    def work(seed):
        rng = random.Random(seed)
        for _ in range(ROUNDS):
            data = random_bytes(rng)
            write, record = start_write(backend, data, place, rng.choice([0, 1e9]))
            # Dropping a transfer frees its memory and its extents, which others then take.
            doomed = start_write(backend, data, place)[0]
            doomed.wait(rng.random() / 1000)
            if rng.random() < 0.5:
                doomed.cancel()
            del doomed
            finish(write)

            doomed = backend.read(record, [0])[0]
            doomed.start(0)
            doomed.wait(rng.random() / 1000)
            del doomed
            assert torch.equal(read_back(backend, record), data)
            backend.release_buffers()

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))


def test_one_chunk_fails_while_the_others_run(tmp_path, place, faults):
    backend = open_backend(place, [tmp_path])
    drive = faults.watch(tmp_path)
    data = torch.frombuffer(bytearray(random.randbytes(3 * CHUNK_BYTES)), dtype=torch.uint8)

    drive.writes.fail(errno.EIO, times=1, after=1)
    with pytest.raises(OSError, match="Input/output error"):
        finish(start_write(backend, data, place)[0])
    write, record = start_write(backend, data, place)
    finish(write)

    drive.reads.fail(errno.EIO, times=1, after=1)
    with pytest.raises(OSError, match="Input/output error"):
        read_back(backend, record)
    assert torch.equal(read_back(backend, record), data)


def test_a_queue_closes_with_work_waiting(tmp_path, place):
    data = random_bytes(random.Random(0))
    for index in range(4):
        backend = open_backend(place, [tmp_path / str(index)])
        writes = [start_write(backend, data, place, max_rate)[0] for max_rate in (0, 0, 1e-3)]
        assert not writes[-1].done()
        del backend, writes
