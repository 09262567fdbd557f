"""Measures a drive's speed in under a second or two, through the engine's own I/O path."""

import errno

import torch

from offload.engine.drive_speed import BackendTimer, random_storages
from offload.errors import OffloadError
from offload.options import Config

# Each size is tried only if the one before was quick, so that a slow drive doesn't make a slow command.
_SIZES = (1 << 20, 16 << 20, 128 << 20)
_QUICK_SECONDS = 0.3
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def measure_rates(directory: str) -> tuple[float, float]:
    """Returns the write and read speeds, in bytes a second. Raises OffloadError if the I/O fails."""
    cpu = torch.device("cpu")
    timer = BackendTimer(Config((directory,)), cpu)
    for nbytes in _SIZES:
        sources = random_storages(1, nbytes, cpu)
        try:
            # The second trip finds its file grown and its buffer mapped, as later training steps do.
            writing, reading = min((timer.round_trip(sources) for _ in range(2)), key=sum)
        except OffloadError as error:
            if nbytes == _SIZES[0] or getattr(error.__cause__, "errno", None) not in _NO_ROOM:
                raise
            break
        rates = nbytes / writing, nbytes / reading
        if writing + reading > _QUICK_SECONDS:
            break
    return rates
