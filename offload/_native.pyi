"""The C++ extension. Failures are OSError, with errno and, for disk errors, the directory as filename."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

from torch import Tensor

PAGE: int
CHUNK_BYTES: int
WORKERS_PER_DRIVE: int

def crc32c(data: bytes, /) -> int: ...
def crc32c_portable(data: bytes, /) -> int: ...
def flatten_contents(containers: list[Any], /) -> list[object]:
    """The keys and items of these dicts, lists, sets and deques, each container's followed by itself."""

def dict_clock() -> int:
    """A time by the counter with which Python up to 3.12 stamps every change to a dict, or else 0."""

def has_contents(containers: list[Any], flat: list[object], since: int, /) -> bool:
    """Whether `flatten_contents` would give these very objects again. `since` is from before it made them."""

def checksum_at(address: int, nbytes: int, /) -> int:
    """CRC32C of host memory, without the GIL."""

def add_checksums(
    crcs: dict[Hashable, int], tensors: list[tuple[Hashable, Tensor]], in_full: bool, /
) -> list[tuple[Hashable, Tensor]]:
    """Stores the CRC32C of each one's values in memory order, an expanded dimension's once, with no operator.

    Above 64 KiB it takes 31 values, unless `in_full`. Returns those that it has left out: tensors of bytes,
    and all that don't have strided values on the CPU.
    """

def have_same_bytes(first: Tensor, second: Tensor, /) -> bool:
    """Of two tensors on the CPU, with no operator. Those that are laid out differently count as different."""

def packed_geometry(tensor: Tensor, /) -> bytes | None:
    """Its shape and then its strides, as int64. `None` for a subclass, or if sparse, nested or meta."""

def has_hardware_crc32c() -> bool: ...
def heap_hoards_freed_memory() -> bool: ...
def keep_heap_below(ceiling: int, seconds: float, /) -> bool:
    """Has a thread trim the heap at `ceiling` for so long. Returns whether it has since the last call."""

def trim_heap() -> None:
    """Hands the pages of freed blocks back to the system, if the allocator hoards them."""

def resident_bytes() -> int:
    """The process's resident set, or 0 if it can't be read."""

def allocated_bytes() -> int:
    """What malloc has handed out and not got back. Where it doesn't say, the resident set."""

class IoQueue:
    """The threads that serve one file. The caller keeps the descriptor open."""

    @overload
    def __init__(self, descriptor: int, directory: bytes, /) -> None: ...
    @overload
    def __init__(self) -> None:
        """For transfers to and from RAM."""

    def allocate(self, offset: int, length: int, /) -> None: ...
    def begin_write(self) -> None: ...
    def end_write(self, nbytes: int, /) -> None:
        """With `begin_write`, counts a write that was made from Python towards `write_speed`."""

    def write_speed(self) -> float:
        """Recent bytes a second, or 0 before the first write."""

class Layout:
    """Where one storage lies on disk, and its checksums once it is written.

    The extents (queue, offset, length) are whole pages that add up to `lead + nbytes`, rounded up.
    Writing to a layout again skips the chunks whose checksum is unchanged.
    """

    lead: int
    nbytes: int
    image_bytes: int
    def __init__(
        self,
        extents: Sequence[tuple[IoQueue, int, int]],
        lead: int,
        nbytes: int,
        checksum: bool,
        chunk_bytes: int = ...,
    ) -> None: ...

class Transfer:
    """Implements `storage.protocol.Transfer`.

    It keeps alive the `holding` that it was made with, which must own the memory, extents and queues.
    """

    def start(self, max_rate: float, /) -> None: ...
    def done(self) -> bool: ...
    def wait(self, seconds: float, /) -> bool: ...
    def cancel(self) -> bool: ...
    def hurry(self) -> None: ...
    def check(self) -> None: ...
    def skipped_bytes(self) -> int: ...
    def span(self) -> tuple[float, float]: ...

class Buffer:
    """Page-aligned memory with the buffer protocol. It returns to its pool when dropped."""

    address: int

class ReadBuffers:
    def take(self, size: int, /) -> Buffer: ...
    def recycle(self, address: int, /) -> None: ...
    def release(self) -> None: ...

def write_host(layout: Layout, source: int, holding: object, /) -> Transfer:
    """`layout.lead` must be `source % PAGE`."""

def read_host(layout: Layout, image: int, holding: object, /) -> Transfer:
    """Fills `layout.image_bytes` at the page-aligned address `image`."""

class Barrier:
    """The work that is now queued on a GPU's `streams`.

    With `patience`, also that on all its other streams. A transfer fails with ETIMEDOUT if those take that
    many seconds longer.
    """

    def __init__(self, gpu: int, streams: Sequence[int], patience: float | None, /) -> None: ...

def callback_transfer(
    layout: Layout,
    write: bool,
    move_chunk: Callable[[int], tuple[int, str] | bool],
    after: Barrier | None,
    /,
) -> Transfer:
    """Workers call `move_chunk` with each chunk's index.

    It returns whether it skipped a write, or if it fails, an errno and a message.
    """

def stop_callbacks() -> None:
    """Waits for the running calls of `move_chunk`, and makes later ones fail."""

def create_stream(gpu: int, /) -> int:
    """A non-blocking CUDA stream that lasts as long as the process."""

class PinnedMemory:
    address: int
    def __init__(self, size: int, /) -> None: ...
    def pin(self, gpu: int, /) -> str:
        """For every GPU. Returns the driver's refusal, or nothing."""

class Stage:
    """Staging slots and side streams for one GPU.

    Its transfers touch device memory only once `after` has passed.
    """

    pinning_error: str
    def __init__(self, gpu: int, slots: int, download_stream: int, upload_stream: int, /) -> None: ...
    def write(self, layout: Layout, source: int, after: Barrier, holding: object, /) -> Transfer: ...
    def read(self, layout: Layout, target: int, after: Barrier, holding: object, /) -> Transfer: ...
    def copy_to_ram(
        self, queue: IoQueue, source: int, ram: int, nbytes: int, after: Barrier, holding: object, /
    ) -> Transfer: ...
    def copy_from_ram(
        self, queue: IoQueue, target: int, ram: int, nbytes: int, after: Barrier, holding: object, /
    ) -> Transfer: ...
