"""CPU and CUDA storages, written as files of their own and read back by DALI pipelines."""

import ctypes
import errno
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from offload import _native
from offload.storage.crew import Crew
from offload.storage.dali.reader import DaliReader
from offload.storage.protocol import Transfer
from offload.storage.scratch import Drive, FileLease, Scratch
from offload.storage.scratch.file import is_direct, whole_pages, write_new_file
from offload.storage.side_stream import SideStream, as_bytes, events_after
from offload.storage.threaded import Piece, ThreadedTransfer

# DALI reads a whole file into a buffer of its own, so a large storage is many files.
_FILE_BYTES = 8 << 20
_WORKERS_PER_DIRECTION = 2


@dataclass
class _Part:
    """One file, which holds a range of the storage and zeros up to a whole page."""

    lease: FileLease
    drive: Drive
    path: str
    begin: int
    nbytes: int
    checksum: int | None = None


class Record(NamedTuple):
    parts: list[_Part]
    nbytes: int


class _Worker:
    def __init__(self, device: torch.device, checksum: bool) -> None:
        self._stream = SideStream(device) if device.type == "cuda" else None
        self._checksum = checksum
        self._reader = DaliReader()
        self._slot: torch.Tensor | None = None

    def write(self, storage: torch.UntypedStorage, part: _Part) -> None:
        image = self._staging_slot()[: whole_pages(part.nbytes)]
        if self._stream:
            self._stream.copy(image[: part.nbytes], as_bytes(storage)[part.begin :][: part.nbytes])
        else:
            ctypes.memmove(image.data_ptr(), storage.data_ptr() + part.begin, part.nbytes)
        ctypes.memset(image.data_ptr() + part.nbytes, 0, image.nbytes - part.nbytes)
        if self._checksum:
            part.checksum = _native.checksum_at(image.data_ptr(), part.nbytes)
        with part.drive.meter.writing(image.nbytes):
            write_new_file(part.path, image.numpy().data, direct=is_direct(part.drive.file.fileno()))

    def read(self, storage: torch.UntypedStorage, part: _Part) -> None:
        image = self._reader.read(part.path)
        if image.nbytes != whole_pages(part.nbytes):
            raise OSError(errno.EIO, "short read: the scratch file is truncated")
        if self._checksum and _native.checksum_at(image.data_ptr(), part.nbytes) != part.checksum:
            raise OSError(errno.EBADMSG, "checksum mismatch: the scratch file is corrupted")
        if self._stream:
            pinned = self._staging_slot()[: part.nbytes]
            ctypes.memmove(pinned.data_ptr(), image.data_ptr(), part.nbytes)
            self._stream.copy(as_bytes(storage)[part.begin :][: part.nbytes], pinned)
        else:
            ctypes.memmove(storage.data_ptr() + part.begin, image.data_ptr(), part.nbytes)

    def _staging_slot(self) -> torch.Tensor:
        if self._slot is None and self._stream:
            self._stream.enter()
            self._slot = torch.empty(_FILE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        elif self._slot is None:
            self._slot = torch.frombuffer(mmap.mmap(-1, _FILE_BYTES, mmap.MAP_PRIVATE), dtype=torch.uint8)
        return self._slot


class DaliBackend:
    name = "dali"

    def __init__(self, device: torch.device, scratch: Scratch, checksum: bool) -> None:
        def hire_crew() -> Crew[_Worker]:
            return Crew("offload-dali", [_Worker(device, checksum) for _ in range(_WORKERS_PER_DIRECTION)])

        self._device = device
        self._scratch = scratch
        self._buffers = _native.ReadBuffers()
        self._writers = {drive: hire_crew() for drive in scratch.drives}
        self._readers = {drive: hire_crew() for drive in scratch.drives}
        self._drives = {drive.folder: drive for drive in scratch.drives}

    def write(self, storage: torch.UntypedStorage, after: Sequence[int]) -> tuple[Transfer, Record]:
        record = self._reserve(storage.nbytes())
        return self._transfer(_pieces(self._writers, _Worker.write, storage, record), record, after), record

    def read(self, record: Record, after: Sequence[int]) -> tuple[Transfer, torch.UntypedStorage]:
        if self._device.type == "cpu":
            buffer = self._buffers.take(whole_pages(record.nbytes))
            storage = torch.frombuffer(buffer, dtype=torch.uint8, count=record.nbytes).untyped_storage()
        else:
            storage = torch.UntypedStorage(record.nbytes, device=self._device)
        return self._transfer(_pieces(self._readers, _Worker.read, storage, record), record, after), storage

    def rest(self) -> None:
        self._buffers.release()
        for drive in self._scratch.drives:
            drive.folder.tidy()

    def _transfer(self, pieces: list[Piece[_Worker]], record: Record, after: Sequence[int]) -> Transfer:
        trim = partial(_native.trim_heap_if_grown, record.nbytes) if self._device.type == "cpu" else None
        return ThreadedTransfer(pieces, events_after(self._device, after), on_success=trim)

    def _reserve(self, nbytes: int) -> Record:
        parts, begin = [], 0
        for lease in self._scratch.reserve_files(nbytes, _FILE_BYTES):
            for path, size in lease.files:
                parts.append(_Part(lease, self._drives[lease.folder], path, begin, min(size, nbytes - begin)))
                begin += size
        return Record(parts, nbytes)


def _pieces(
    crews: dict[Drive, Crew[_Worker]],
    move: Callable[..., None],
    storage: torch.UntypedStorage,
    record: Record,
) -> list[Piece[_Worker]]:
    return [
        Piece(crews[part.drive], part.drive.directory, part.nbytes, partial(move, storage=storage, part=part))
        for part in record.parts
    ]
