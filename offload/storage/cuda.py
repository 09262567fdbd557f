"""CUDA storages, through pinned staging slots on side streams."""

from collections.abc import Sequence

import torch

from offload import _native
from offload.errors import ConfigError, OffloadError, PendingWarnings
from offload.sizes import format_size
from offload.storage.free_memory import host_memory
from offload.storage.native import Record, reserve
from offload.storage.pinned_ram import Ram, Room
from offload.storage.protocol import Transfer
from offload.storage.scratch import Scratch


class CudaBackend:
    name = "native"

    def __init__(
        self, device: torch.device, scratch: Scratch, checksum: bool, warnings: PendingWarnings
    ) -> None:
        self._device = device
        self._scratch = scratch
        self._checksum = checksum
        download, upload = torch.cuda.Stream(device), torch.cuda.Stream(device)
        slots = _native.WORKERS_PER_DRIVE * len(scratch.drives)
        try:
            self._stage = _native.Stage(device.index, slots, download.cuda_stream, upload.cuda_stream)
        except OSError as error:
            raise OffloadError(f"can't offload from {device}: {error.strerror}") from error
        self._warnings = warnings
        self._warn_if_unpinned(self._stage.pinning_error)

    def write(self, storage: torch.UntypedStorage, after: Sequence[int]) -> tuple[Transfer, Record]:
        record = self.reserve(storage.nbytes())
        return self._stage.write(record.layout, storage.data_ptr(), after, (storage, record)), record

    def read(self, record: Record, after: Sequence[int]) -> tuple[Transfer, torch.UntypedStorage]:
        storage = torch.UntypedStorage(record.layout.nbytes, device=self._device)
        return self._stage.read(record.layout, storage.data_ptr(), after, (storage, record)), storage

    def rest(self) -> None:
        pass

    # For the RAM tier

    def reserve(self, nbytes: int) -> Record:
        return reserve(self._scratch, 0, nbytes, self._checksum)

    def pin(self, nbytes: int) -> Ram:
        nbytes = max(_native.PAGE, nbytes - nbytes % _native.PAGE)
        # Pinned pages can't be swapped or dropped: asking for too many gets the process killed.
        if nbytes > (free := host_memory().free):
            raise ConfigError(f"host={format_size(nbytes)!r}: only {format_size(free)} of RAM is free")
        memory = self._stage.pin(nbytes)
        self._warn_if_unpinned(memory.pinning_error)
        return Ram(memory, nbytes)

    def write_to_ram(self, storage: torch.UntypedStorage, room: Room, after: Sequence[int]) -> Transfer:
        return self._stage.write(room.layout, storage.data_ptr(), after, (storage, room), room.ram.memory)

    def read_from_ram(self, room: Room, after: Sequence[int]) -> tuple[Transfer, torch.UntypedStorage]:
        storage = torch.UntypedStorage(room.layout.nbytes, device=self._device)
        transfer = self._stage.read(room.layout, storage.data_ptr(), after, (storage, room), room.ram.memory)
        return transfer, storage

    def _warn_if_unpinned(self, pinning_error: str) -> None:
        if pinning_error:
            self._warnings.add(
                "pinning",
                f"The staging buffers could not be pinned ({pinning_error}), so copies to and from the GPU "
                "will be slower. Results stay exact. Check `ulimit -l` and free host memory.",
            )
