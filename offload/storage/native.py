"""What the backends share: records for the extension's I/O queue, and transfers that Python carries out."""

import atexit
import errno
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from offload import _native
from offload.storage.barriers import before_download, before_upload
from offload.storage.protocol import Transfer
from offload.storage.scratch import Scratch, Space


class Record(NamedTuple):
    """Where one storage lies in the scratch files."""

    space: Space
    layout: _native.Layout


def reserve(
    scratch: Scratch, lead: int, nbytes: int, checksum: bool, chunk_bytes: int = _native.CHUNK_BYTES
) -> Record:
    """Room for `nbytes` that begin `lead` bytes into a page."""
    space = scratch.reserve(lead + nbytes)
    extents = [(lease.drive.queue, offset, length) for lease in space for offset, length in lease.extents]
    return Record(space, _native.Layout(extents, lead, nbytes, checksum, chunk_bytes))


def python_transfer(
    layout: _native.Layout,
    chunk_movers: Sequence[Callable[[], bool | None]],
    *,
    write: bool,
    device: torch.device,
    after: Sequence[int],
) -> Transfer:
    """A transfer for kvikio or DALI: the I/O queue's workers call one function for each chunk of `layout`.

    Each returns once its bytes have arrived, and must keep its memory and scratch space alive.
    A write returns true if it found its bytes on the disk already.
    """
    _stop_callbacks_at_exit()

    def move_chunk(index: int) -> tuple[int, str] | bool:
        try:
            return bool(chunk_movers[index]())
        except OSError as error:
            return error.errno or errno.EIO, error.strerror or str(error)

    barrier = (before_download if write else before_upload)(device, after) if device.type == "cuda" else None
    return _native.callback_transfer(layout, write, move_chunk, barrier)


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    """A flat uint8 tensor over the whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@functools.cache
def _stop_callbacks_at_exit() -> None:
    # Registered late, so that it runs early: before the scratch folders are removed.
    atexit.register(_native.stop_callbacks)
