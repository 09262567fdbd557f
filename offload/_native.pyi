"""The C++ extension. Failures are OSError, with errno and, for disk errors, the directory as filename."""

from collections.abc import Sequence
from typing import overload

PAGE: int
CHUNK_BYTES: int
WORKERS_PER_DRIVE: int

def crc32c(data: bytes, /) -> int: ...
def crc32c_portable(data: bytes, /) -> int: ...
def checksum_at(address: int, nbytes: int, /) -> int:
    """CRC32C of host memory, without the GIL."""

def has_hardware_crc32c() -> bool: ...
def heap_hoards_freed_memory() -> bool: ...
def trim_heap() -> None:
    """Hands the pages of freed blocks back to the system, if the allocator hoards them."""

def trim_heap_if_grown(bytes_moved: int, /) -> None:
    """The same, if they are about to raise the process's peak. Host transfers call it themselves."""

class IoQueue:
    """The threads that serve one file. The caller keeps the descriptor open."""

    @overload
    def __init__(self, descriptor: int, directory: bytes, /) -> None: ...
    @overload
    def __init__(self) -> None:
        """For transfers to and from RAM."""

    def allocate(self, offset: int, length: int, /) -> None: ...
    def write_speed(self) -> float:
        """Recent bytes a second, or 0 before the first write."""

class Layout:
    """Where one storage lies on disk, and its checksums once it is written.

    The extents (queue, offset, length) are whole pages that add up to `lead + nbytes`, rounded up.
    """

    lead: int
    nbytes: int
    image_bytes: int
    def __init__(
        self, extents: Sequence[tuple[IoQueue, int, int]], lead: int, nbytes: int, checksum: bool, /
    ) -> None: ...

class Transfer:
    """Implements `backends.protocol.Transfer`.

    It keeps alive the `holding` that it was made with, which must own the memory, extents and queues.
    """

    def start(self, max_rate: float, /) -> None: ...
    def done(self) -> bool: ...
    def wait(self, seconds: float, /) -> bool: ...
    def cancel(self) -> bool: ...
    def hurry(self) -> None: ...
    def check(self) -> None: ...
    def span(self) -> tuple[float, float]: ...

class Buffer:
    """Page-aligned memory with the buffer protocol. It returns to its pool when dropped."""

    address: int

class ReadBuffers:
    def take(self, size: int, /) -> Buffer: ...
    def release(self) -> None: ...

def write_host(layout: Layout, source: int, holding: object, /) -> Transfer:
    """`layout.lead` must be `source % PAGE`."""

def read_host(layout: Layout, image: int, holding: object, /) -> Transfer:
    """Fills `layout.image_bytes` at the page-aligned address `image`."""

class PinnedMemory:
    address: int
    pinning_error: str

class Stage:
    """Staging slots and side streams for one GPU.

    Its transfers touch device memory only after the work now queued on the streams in `after`. With `ram`,
    the layout's extents are offsets into that memory instead of a file.
    """

    pinning_error: str
    def __init__(
        self, device_index: int, slots: int, download_stream: int, upload_stream: int, /
    ) -> None: ...
    def pin(self, size: int, /) -> PinnedMemory: ...
    def write(
        self,
        layout: Layout,
        source: int,
        after: Sequence[int],
        holding: object,
        ram: PinnedMemory | None = None,
    ) -> Transfer: ...
    def read(
        self,
        layout: Layout,
        destination: int,
        after: Sequence[int],
        holding: object,
        ram: PinnedMemory | None = None,
    ) -> Transfer: ...
