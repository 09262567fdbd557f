"""A quick measurement of a drive, through the engine's own I/O path."""

import errno
import time

import torch

from offload.engine.devices import wait_for
from offload.storage import Transfer
from offload.storage.cpu import CpuBackend
from offload.storage.scratch import Scratch

# Each size is tried only if the one before was quick, so that a slow drive doesn't make a slow command.
_SIZES = (1 << 20, 16 << 20, 128 << 20)
_QUICK_SECONDS = 0.3


def measure_rates(scratch: Scratch) -> tuple[float, float]:
    """Bytes a second, written and read. Raises OSError if they don't come back."""
    backend = CpuBackend(scratch, checksum=True)
    for nbytes in _SIZES:
        try:
            writing, reading = _time_round_trip(backend, nbytes)
        except OSError as error:
            if nbytes == _SIZES[0] or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            break
        rates = nbytes / writing, nbytes / reading
        if writing + reading > _QUICK_SECONDS:
            break
    return rates


def _time_round_trip(backend: CpuBackend, nbytes: int) -> tuple[float, float]:
    # Random, as some drives and file systems compress.
    words = torch.empty(_SIZES[0] // 8, dtype=torch.int64, device="cpu").random_(generator=torch.Generator())
    write, record = backend.write(words.repeat(nbytes // words.nbytes).untyped_storage(), ())
    writing = _time(write)
    # The second read finds its buffer mapped already, as reads in training do.
    return writing, min(_time(backend.read(record, ())[0]) for _ in range(2))


def _time(transfer: Transfer) -> float:
    began = time.perf_counter()
    transfer.start(0)
    wait_for(transfer)
    transfer.check()
    return time.perf_counter() - began
