"""CUDA storages, through pinned staging slots on side streams."""

from collections.abc import Sequence

import torch

from offload import _native
from offload.backends.native import Record, reserve
from offload.backends.protocol import Transfer
from offload.errors import Notices, OffloadError
from offload.scratch import Scratch


class StagedBackend:
    name = "native"

    def __init__(self, device: torch.device, scratch: Scratch, checksum: bool, notices: Notices) -> None:
        self._device = device
        self._scratch = scratch
        self._checksum = checksum
        download, upload = torch.cuda.Stream(device), torch.cuda.Stream(device)
        slots = _native.WORKERS_PER_DRIVE * len(scratch.drives)
        try:
            self._stage = _native.Stage(device.index, slots, download.cuda_stream, upload.cuda_stream)
        except OSError as error:
            raise OffloadError(f"can't offload from {device}: {error.strerror}") from error
        if self._stage.pinning_error:
            notices.add(
                "pinning",
                f"The staging buffers could not be pinned ({self._stage.pinning_error}), so copies to and "
                "from the GPU will be slower. Results stay exact. Check `ulimit -l` and free host memory.",
            )

    def write(self, storage: torch.UntypedStorage, after: Sequence[int]) -> tuple[Transfer, Record]:
        record = reserve(self._scratch, 0, storage.nbytes(), self._checksum)
        return self._stage.write(record.layout, storage.data_ptr(), after, (storage, record)), record

    def read(self, record: Record, after: Sequence[int]) -> tuple[Transfer, torch.UntypedStorage]:
        storage = torch.UntypedStorage(record.layout.nbytes, device=self._device)
        return self._stage.read(record.layout, storage.data_ptr(), after, (storage, record)), storage

    def rest(self) -> None:
        pass
