"""What the extension's buffers cost in RAM. Not run under the sanitizers, which map memory of their own."""

import ctypes
import mmap

from offload import _native

HUGE_PAGE = 2 << 20


def mapped_bytes(address, nbytes):
    """How much of the range is mapped, and so can come to take RAM."""
    mincore, status = ctypes.CDLL(None).mincore, ctypes.c_char()
    pages = range(address, address + nbytes, mmap.PAGESIZE)
    page = ctypes.c_size_t(mmap.PAGESIZE)
    return (
        sum(mincore(ctypes.c_void_p(start), page, ctypes.byref(status)) == 0 for start in pages) * page.value
    )


def test_a_large_read_buffer_maps_no_more_than_its_size_and_only_while_it_lives():
    # A tensor that doesn't start on a page is read with one page more, which must not cost a huge page.
    pool, size = _native.ReadBuffers(), (32 << 20) + mmap.PAGESIZE
    buffer = pool.take(size)
    address = buffer.address
    while_alive = mapped_bytes(address, size + HUGE_PAGE)
    del buffer
    assert while_alive - mapped_bytes(address, size + HUGE_PAGE) == size
