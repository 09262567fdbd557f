"""What the extension's buffers cost in RAM. Not run under the sanitizers, whose shadow memory would count."""

import ctypes

import pytest

from offload import _native
from offload.storage.free_memory import host_usage


def test_large_read_buffers_take_no_more_memory_than_their_size():
    # A tensor that doesn't start on a page is read with one page more, which must not cost a huge page.
    pool, size = _native.ReadBuffers(), (32 << 20) + _native.PAGE
    before = host_usage().now
    buffers = [pool.take(size) for _ in range(8)]
    for address in [buffer.address for buffer in buffers]:
        ctypes.memset(address, 0xAA, size)
    assert host_usage().now - before == pytest.approx(8 * size, abs=4 << 20)
    buffers.clear()
    assert host_usage().now - before < 4 << 20
