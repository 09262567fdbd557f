"""CUDA storages, between GPU memory and the scratch file through kvikio."""

import errno
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from functools import partial
from typing import NamedTuple

import torch

from offload._native import PAGE
from offload.storage.crew import Crew
from offload.storage.extras import KVIKIO
from offload.storage.kvikio.file import BlockingFile, KvikioFile, StreamOrderedFile, round_trip
from offload.storage.protocol import Transfer
from offload.storage.scratch import Drive, Scratch, Space
from offload.storage.scratch.file import open_scratch_file
from offload.storage.side_stream import SideStream, as_bytes, events_after
from offload.storage.threaded import Piece, ThreadedTransfer

# The most that cuFile moves in one request, and that kvikio's own buffers hold, by default.
_PIECE_BYTES = 16 << 20
_WORKERS_PER_DIRECTION = 2


class Mode(StrEnum):
    """The values are what `stats.backend` says."""

    GPUDIRECT = "kvikio (GPUDirect)"
    CUFILE = "kvikio (cuFile, may copy through the host)"
    COMPATIBILITY = "kvikio (compatibility mode)"


class Record(NamedTuple):
    space: Space
    nbytes: int


class _Part(NamedTuple):
    drive: Drive
    offset: int
    in_storage: slice


class _Channel(NamedTuple):
    """One drive's file and workers."""

    file: KvikioFile
    writers: Crew[SideStream]
    readers: Crew[SideStream]


class KvikioBackend:
    def __init__(self, device: torch.device, scratch: Scratch, mode: Mode) -> None:
        """Raises OffloadError unless a round trip through each directory succeeds."""
        self.name = mode.value
        self._device = device
        self._scratch = scratch
        # The trial does I/O and changes its thread's stream, so it gets a thread of its own.
        with ThreadPoolExecutor(1, "offload-kvikio") as opener:
            files = list(opener.map(partial(_open_after_trial, device, mode), scratch.drives))
        self._channels = {
            drive: _Channel(file, self._hire_crew(), self._hire_crew())
            for drive, file in zip(scratch.drives, files, strict=True)
        }

    def write(self, storage: torch.UntypedStorage, after: Sequence[int]) -> tuple[Transfer, Record]:
        record = Record(self._scratch.reserve(storage.nbytes()), storage.nbytes())
        return self._transfer(_write, storage, record, after), record

    def read(self, record: Record, after: Sequence[int]) -> tuple[Transfer, torch.UntypedStorage]:
        storage = torch.UntypedStorage(record.nbytes, device=self._device)
        return self._transfer(_read, storage, record, after), storage

    def rest(self) -> None:
        pass

    def _hire_crew(self) -> Crew[SideStream]:
        return Crew("offload-kvikio", [SideStream(self._device) for _ in range(_WORKERS_PER_DIRECTION)])

    def _transfer(
        self, move: Callable[..., None], storage: torch.UntypedStorage, record: Record, after: Sequence[int]
    ) -> Transfer:
        pieces = []
        for part in _parts(record):
            file, writers, readers = self._channels[part.drive]
            crew = writers if move is _write else readers
            nbytes = part.in_storage.stop - part.in_storage.start
            pieces.append(
                Piece(crew, part.drive.directory, nbytes, partial(move, file, storage, record, part))
            )
        return ThreadedTransfer(pieces, events_after(self._device, after))


def _parts(record: Record) -> Iterator[_Part]:
    """Each begins on a page of the file."""
    position = 0
    for lease in record.space:
        for offset, length in lease.extents:
            for begin in range(0, length, _PIECE_BYTES):
                end = min(position + min(_PIECE_BYTES, length - begin), record.nbytes)
                yield _Part(lease.drive, offset + begin, slice(position, end))
                position = end


# Both take the record only to keep its extents leased.


def _write(
    file: KvikioFile, storage: torch.UntypedStorage, _: Record, part: _Part, stream: SideStream
) -> None:
    stream.enter()
    source = as_bytes(storage)[part.in_storage]
    with part.drive.meter.writing(source.nbytes):
        file.write(source, part.offset, stream)


def _read(
    file: KvikioFile, storage: torch.UntypedStorage, _: Record, part: _Part, stream: SideStream
) -> None:
    stream.enter()
    file.read(as_bytes(storage)[part.in_storage], part.offset, stream)


def _open_after_trial(device: torch.device, mode: Mode, drive: Drive) -> KvikioFile:
    kind = BlockingFile if mode is Mode.COMPATIBILITY else StreamOrderedFile
    try:
        try:
            with open_scratch_file(drive.directory) as trial:
                round_trip(kind(trial.fileno()), PAGE, device)
        except OSError as error:
            # A full disk is no fault of kvikio's. The first real write reports it, and keeps its tensor.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        return kind(drive.file.fileno())
    except OSError as error:
        cause = f"a round trip from {device} through {drive.directory} failed ({error.strerror})"
        raise KVIKIO.refusal(cause, f"Run `offload doctor {drive.directory}`.") from error
