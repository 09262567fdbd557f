"""One saved storage, and its way to disk and back."""

import weakref
from enum import Enum, auto
from typing import Any

from torch import UntypedStorage

from offload._torch import holds_alone
from offload.backends import Backend, Transfer
from offload.stats import Counters, Reason

# The link from a storage to its block is an attribute of the storage itself. That makes one table for the
# whole process, in which an address that is reused can't be mistaken for its previous owner.
_LINK = "_offload_block"


class State(Enum):
    HELD = auto()
    WRITING = auto()
    STORED = auto()
    READING = auto()


class Block:
    """Owns a storage's bytes, wherever they are. Saved views own the block.

    Each change of state is one assignment, and a transfer starts only after it, so that Ctrl-C at any
    moment leaves the block knowing where its bytes are.
    """

    __slots__ = (
        *("__weakref__", "_kept_as", "_read_back", "_record"),
        *("counters", "nbytes", "owner", "state", "storage", "streams", "transfer"),
    )

    def __init__(self, storage: UntypedStorage, stream: int, counters: Counters, owner: Any) -> None:
        self.state = State.HELD
        self.storage: UntypedStorage | None = storage
        self.transfer: Transfer | None = None
        self.nbytes = storage.nbytes()
        self.streams = [
            stream
        ]  # Those that have used the storage. For one read back, the first allocated it.
        self.counters = counters
        self.owner = owner
        self._record: object = None
        self._read_back = False
        self._kept_as: Reason | None = Reason.IN_USE
        counters.bytes_kept[Reason.IN_USE] += self.nbytes
        setattr(storage, _LINK, weakref.ref(self))

    @staticmethod
    def of(storage: UntypedStorage) -> "Block | None":
        link = getattr(storage, _LINK, None)
        block: Block | None = link and link()
        return block if block is not None and block.storage is storage else None

    def count_as_kept(self, reason: Reason | None) -> None:
        """Moves its bytes to another reason. `None` takes them off for good: the block has been written."""
        if self._kept_as is None:
            return
        self.counters.bytes_kept[self._kept_as] -= self.nbytes
        self._kept_as = reason
        if reason is not None:
            self.counters.bytes_kept[reason] += self.nbytes

    def used_on(self, stream: int) -> bool:
        """Notes the stream. Returns whether the allocator must be told, having allocated on another."""
        if stream not in self.streams:
            self.streams.append(stream)
        return self._read_back and stream != self.streams[0]

    def is_free(self) -> bool:
        """Whether nothing else can reach the bytes, so that they are final and writing them frees memory."""
        if self.state is not State.HELD:
            return False
        if self.transfer is not None and self.transfer.done():
            self.transfer = None  # A cancelled write, which held the storage too.
        if not holds_alone(self):
            return False
        assert self.storage is not None
        # On CUDA every storage calls itself shared.
        shared = self.storage.device.type == "cpu" and self.storage.is_shared()
        from_torch = self._read_back or self.storage.resizable()
        if shared or not from_torch or self.storage.nbytes() != self.nbytes:
            self.count_as_kept(Reason.FOREIGN)
            return False
        return True

    def start_write(self, backend: Backend[Any], stream: int, max_rate: float) -> None:
        assert self.storage is not None
        self.used_on(stream)
        transfer, record = backend.write(self.storage, self.streams)
        self.state, self.transfer, self._record = State.WRITING, transfer, record
        transfer.start(max_rate)

    def finish_write(self) -> None:
        """Lets the memory go. If the write failed, keeps it and raises OSError."""
        assert self.transfer is not None
        try:
            self.transfer.check()
        except OSError:
            self.state, self.transfer, self._record = State.HELD, None, None
            raise
        self.state, self.transfer, self.storage = State.STORED, None, None
        self.counters.bytes_written += self.nbytes
        self.count_as_kept(None)

    def recall_write(self) -> None:
        """Ends a write at once: the block is then held, or stored if the write had just succeeded."""
        assert self.transfer is not None
        if self.transfer.cancel():
            self.state, self._record = State.HELD, None
            self.count_as_kept(Reason.NEEDED_SOON)
        else:
            self.finish_write()

    def start_read(self, backend: Backend[Any], stream: int) -> None:
        transfer, storage = backend.read(self._record, [stream])
        self.streams, self._read_back = [stream], True
        self.state, self.transfer, self.storage = State.READING, transfer, storage
        transfer.start(0)

    def finish_read(self) -> None:
        """Gives up the copy on disk, as backward may change the bytes. Raises OSError on a failed read."""
        assert self.transfer is not None
        try:
            self.transfer.check()
        except OSError:
            self.abandon_read()
            raise
        setattr(self.storage, _LINK, weakref.ref(self))
        self.state, self.transfer, self._record = State.HELD, None, None
        self.counters.bytes_read += self.nbytes
        self.counters.reads += 1

    def abandon_read(self) -> None:
        """Nobody has seen the bytes, so the copy on disk still holds."""
        self.state, self.transfer, self.storage = State.STORED, None, None
