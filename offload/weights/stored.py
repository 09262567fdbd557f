"""Moves the bytes of one streamed storage between memory, the RAM tier and the drives.

[Note: writes to streamed weights]
The copy on the drives is written once, so a storage must be written again before its release if it has
changed. A version counter doesn't show every change: `weight.data.mul_(2)` and NumPy bump none. So:

- A storage that was used outside its layer, as by `load_state_dict`, or that has a new version, is marked
  with `may_have_changed`. It is compared with its copy byte by byte, and written again only if they differ.
- Any other storage is compared by checksum, which needs no read. On a GPU that would wait for the GPU, so
  only a layer's first forward does. After later calls, the answer is collected when the storage is next
  loaded, and a write is then an error.
"""

import contextlib
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import UntypedStorage

from offload._torch.tensors import holds_alone, tensors_on
from offload.autograd.streamed import STREAMED
from offload.engine.devices import wait_for
from offload.errors import OffloadError
from offload.sizes import format_size
from offload.storage import Transfer
from offload.storage.ram_pool import Region
from offload.weights.checksum import Checksum, have_equal_bytes
from offload.weights.ownership import copy_of

if TYPE_CHECKING:
    from offload.weights.pool import WeightPool
    from offload.weights.weight import Weight


class _Read(NamedTuple):
    transfer: Transfer
    storage: UntypedStorage
    stream: int
    is_from_drive: bool


class StreamedStorage:
    """One storage with a copy on the drives.

    It never frees or resizes memory. It only drops its own reference, once that is the last one.
    """

    _checksum: Checksum
    """The checksum of the copy on the drives."""

    def __init__(self, storage: UntypedStorage, name: str, pool: "WeightPool") -> None:
        self.pool, self.name = pool, name
        self.weights: set[Weight] = set()
        """The pool's weights that lie on this storage."""
        self.nbytes, self.device = storage.nbytes(), storage.device
        self.storage: UntypedStorage | None = None
        self.may_have_changed = False
        """See [Note: writes to streamed weights]."""
        self._scheduler = pool.engine.scheduler_for(self.device)
        self._record: Any = None
        self._region: Region | None = None
        self._read: _Read | None = None
        self._write: tuple[Transfer, Any] | None = None
        self._checksum_at_release: Checksum | None = None
        self._is_checked = False
        """Whether it has had its checksum taken, and hasn't been used since."""
        self._take(storage, self._scheduler.device.current_stream())

    @property
    def layers(self) -> set[int]:
        return {layer for weight in self.weights for layer in weight.layers}

    @property
    def takes_memory(self) -> bool:
        return self.storage is not None or self._read is not None

    @property
    def is_in_ram_tier(self) -> bool:
        return self._region is not None

    def use(self) -> UntypedStorage:
        """Returns the storage for a view that autograd has saved."""
        return self.pool.use(self)

    def read_only(self) -> UntypedStorage:
        """Returns the storage for a caller that won't write to it."""
        return self.pool.read_only(self)

    def peek(self) -> UntypedStorage:
        """Returns the storage, or else a private copy of it. Unlike `load`, it changes no state."""
        storage = self.storage
        return self._finish_read(self._start_read()) if storage is None else storage

    def move_to(self, pool: "WeightPool") -> None:
        """Joins a pool whose backend can read the copy on the drives."""
        self.pool, self._scheduler = pool, pool.engine.scheduler_for(self.device)
        self._region = self._read = None

    def has_other_tensors(self) -> bool:
        """Returns whether more tensors lie on the storage than its resident weights."""
        return self.storage is not None and tensors_on(self.storage) > len(self.weights)

    def differs_from_checksum(self) -> bool:
        """Returns whether it has changed since it was written. On a GPU, this waits for the GPU."""
        if self.storage is None or self._record is None:
            return False
        self._share_with_current_stream(self.storage)
        self.may_have_changed |= Checksum(self.storage).differs_from(self._checksum)
        self._is_checked = True
        return self.may_have_changed

    def start_write(self) -> None:
        """Begins to write a new copy to the drives. `release` waits for it."""
        assert self.storage is not None
        self._record = self._region = None
        route = self._scheduler.route
        transfer, record = route.backend.write(self.storage, self._streams())
        transfer.start(route.max_rate)
        self._share_with_current_stream(self.storage)
        self._checksum, self._is_checked = Checksum(self.storage), True
        self._write = transfer, record

    def prefetch(self) -> None:
        if not self.takes_memory:
            self._read = self._start_read()

    def load(self) -> UntypedStorage:
        """Returns the storage, ready for the current stream. A failed read raises, and can be retried."""
        if self.storage is None:
            prefetch, self._read = self._read, None
            # A prefetch may have failed long ago, so only a read that fails now is an error.
            with contextlib.suppress(OffloadError):
                if prefetch:
                    self._take(self._finish_read(prefetch), prefetch.stream)
        if self.storage is None:
            read = self._start_read()
            self._take(self._finish_read(read), read.stream)
        assert self.storage is not None
        self._is_checked = False
        self._raise_if_write_was_lost()
        self._share_with_current_stream(self.storage)
        return self.storage

    def release(self, to_ram_tier: bool) -> bool:
        """Gives up the memory, after writing it if need be. Returns False if something else holds it.

        If the write fails, this keeps the memory and raises OSError.
        """
        self._read = None
        if self._write:
            self._finish_write()
        if self.storage is not None:
            if not holds_alone(self):
                self.may_have_changed = True
                return False
            if self._record is not None and not (self.may_have_changed or self._is_checked):
                self._look_for_unseen_write(self.storage)
            if self._record is None or (self.may_have_changed and not self._equals_its_copy()):
                self.start_write()
                self._finish_write()
            if to_ram_tier and self._region is None and (tier := self._scheduler.route.tier):
                self._region = self._copy_to(tier.hold(self.storage, self._streams()))
            if self._needs_drain:  # The allocator would hand the memory out while another stream reads it.
                torch.cuda.synchronize(self.device)
            self.storage, self.may_have_changed = None, False
        return True

    def leave_ram_tier(self) -> None:
        self._region = None

    def leave_read_buffers(self) -> None:
        """Copies the storage into memory of torch's own, so that the backend's buffers can be freed."""
        if self.storage is not None and holds_alone(self) and not self.storage.resizable():
            self._take(copy_of(self.storage), self._stream)

    def stop_streaming(self) -> None:
        """Makes the loaded storage an ordinary one, and frees its copies."""
        vars(self.storage)[STREAMED] = None
        self._record = self._region = None

    def cancel_read(self) -> None:
        self._read = None

    def _take(self, storage: UntypedStorage, stream: int) -> None:
        setattr(storage, STREAMED, weakref.ref(self))
        self.storage, self._stream, self._needs_drain = storage, stream, False

    def _share_with_current_stream(self, storage: UntypedStorage) -> None:
        device = self._scheduler.device
        if device.current_stream() != self._stream:
            device.share_with_current_stream(storage)
            self._needs_drain = not device.can_share_between_streams()

    def _look_for_unseen_write(self, storage: UntypedStorage) -> None:
        """On a GPU, comparing the checksums now would wait for the GPU, so the next `load` does that."""
        if self.device.type == "cpu":
            self.differs_from_checksum()
        else:
            self._share_with_current_stream(storage)
            self._checksum_at_release = Checksum(storage)

    def _raise_if_write_was_lost(self) -> None:
        """This doesn't wait for the GPU, because the read has just waited for later work there."""
        checksum, self._checksum_at_release = self._checksum_at_release, None
        if checksum and checksum.differs_from(self._checksum):
            raise OffloadError(
                f"A write to the streamed weight {self.name} was lost, because it went through .data or a "
                "raw pointer while its layer ran on a GPU. Write to the parameter itself under "
                "torch.no_grad(), or leave its layer out with layers=."
            )

    def _streams(self) -> list[int]:
        return list({self._stream, self._scheduler.device.current_stream()})

    def _start_read(self) -> _Read:
        if self.pool.engine.inherited:
            raise OffloadError("A forked process can't read the weights that its parent streams.")
        route, stream = self._scheduler.route, self._scheduler.device.current_stream()
        try:
            if self._region and route.tier:
                transfer, storage = route.tier.read_held(self._region, [stream])
            else:
                transfer, storage = route.backend.read(self._record, [stream])
                self.pool.counters.weight_bytes_read += self.nbytes
            transfer.start(0)
        except OSError as error:
            raise self._read_failed(error) from error
        return _Read(transfer, storage, stream, self._region is None)

    def _finish_read(self, read: _Read) -> UntypedStorage:
        counters = self.pool.counters
        if not read.transfer.done():
            read.transfer.hurry()
            seconds = self._scheduler.device.stall_on(read.transfer)
            counters.stalled(seconds)
            counters.weight_stall_seconds += seconds
        try:
            read.transfer.check()
        except OSError as error:
            raise self._read_failed(error) from error
        if read.is_from_drive:
            self.pool.read_speed.add(self.nbytes, *read.transfer.span())
            if counters.trace:
                counters.trace.add("read", *read.transfer.span(), self.nbytes)
        return read.storage

    def _read_failed(self, error: OSError) -> OffloadError:
        return OffloadError(
            f"Can't read {format_size(self.nbytes)} of streamed weights back from "
            f"{error.filename or ', '.join(self.pool.engine.config.directories)}: {error.strerror}. Discard "
            "this step. If it happens again, save the trained weights and load the model anew."
        )

    def _equals_its_copy(self) -> bool:
        """Reads the copy back and compares. Reading doesn't wear a drive, as writing it again would."""
        assert self.storage is not None
        try:
            return have_equal_bytes(self.storage, self._finish_read(self._start_read()))
        except (OffloadError, torch.OutOfMemoryError):
            return False

    def _finish_write(self) -> None:
        assert self._write is not None
        (transfer, record), self._write = self._write, None
        wait_for(transfer)
        transfer.check()
        self._record = record
        self.pool.counters.weight_bytes_written += self.nbytes

    @staticmethod
    def _copy_to(place: tuple[Transfer, Region] | None) -> Region | None:
        if place is None:
            return None
        transfer, region = place
        transfer.start(0)
        wait_for(transfer)
        transfer.check()
        return region
