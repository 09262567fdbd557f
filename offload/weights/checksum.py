"""Compares storages by checksum or byte by byte. See [Note: writes to streamed weights]."""

import torch
from torch import Tensor, UntypedStorage

from offload._native import checksum_at
from offload.model.fingerprints import sums_of
from offload.storage.native import as_bytes


class Checksum:
    """A checksum of a storage's present bytes. Making one never waits for a GPU, but comparing two may."""

    def __init__(self, storage: UntypedStorage) -> None:
        self._arrived: torch.cuda.Event | None = None
        if storage.device.type == "cpu":
            self._value: int | Tensor = checksum_at(storage.data_ptr(), storage.nbytes())
        else:
            self._value = sums_of(_as_integers(storage)).to("cpu", non_blocking=True)
            self._arrived = torch.cuda.current_stream(storage.device).record_event()

    def differs_from(self, other: "Checksum") -> bool:
        return self._wait() != other._wait()

    def _wait(self) -> object:
        if self._arrived:
            self._arrived.synchronize()
        return self._value.tolist() if isinstance(self._value, Tensor) else self._value


def have_equal_bytes(first: UntypedStorage, second: UntypedStorage) -> bool:
    if (first.nbytes(), first.device) != (second.nbytes(), second.device):
        return False
    return torch.equal(_as_integers(first, second), _as_integers(second, first))


def _as_integers(storage: UntypedStorage, *others: UntypedStorage) -> Tensor:
    """Views the storage as int64, which is several times as fast as bytes, if `others` allow that too."""
    is_aligned = not any(each.nbytes() % 8 or each.data_ptr() % 8 for each in (storage, *others))
    return as_bytes(storage).view(torch.int64 if is_aligned else torch.uint8)
