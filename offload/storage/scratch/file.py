"""Opening a scratch file."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import tempfile
from typing import IO

from offload._native import PAGE
from offload.errors import ConfigError


def open_scratch_file(directory: str) -> IO[bytes]:
    """A private file with no name, so that even a kill leaves nothing. It uses direct I/O where it can."""
    try:
        os.makedirs(directory, exist_ok=True)
        file = tempfile.TemporaryFile(dir=directory, prefix="offload-", buffering=0)  # noqa: SIM115
    except (FileExistsError, NotADirectoryError) as error:
        raise ConfigError(f"path={directory!r}: expected a directory, but found a file") from error
    except OSError as error:
        raise ConfigError(f"path={directory!r}: can't write there: {error.strerror}") from error
    _try_direct_io(file.fileno())
    return file


def is_direct(descriptor: int) -> bool:
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


def write_new_file(path: str, pages: memoryview, direct: bool) -> None:
    """Creates a private file with these whole pages, and leaves none of them in the page cache."""
    direct = direct and ctypes.addressof(ctypes.c_char.from_buffer(pages)) % PAGE == 0
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | (os.O_DIRECT if direct else 0), 0o600)
    try:
        written = 0
        while written < len(pages):
            count = os.pwrite(descriptor, pages[written:], written)
            if count == 0 or (direct and count % PAGE):
                raise OSError(errno.EIO, "short write")
            written += count
        if not direct:
            drop_cached_pages(descriptor, 0, written, dirty=True)
    finally:
        os.close(descriptor)


def drop_cached_pages(descriptor: int, offset: int, nbytes: int, dirty: bool) -> None:
    """Buffered I/O would otherwise spend the RAM that offloading saves. 0 bytes means to the end."""
    if dirty:
        os.fdatasync(descriptor)  # Only clean pages can be dropped.
    os.posix_fadvise(descriptor, offset, whole_pages(nbytes), os.POSIX_FADV_DONTNEED)


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // PAGE) * PAGE


def _try_direct_io(descriptor: int) -> None:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        # Some file systems accept the flag, and then refuse the I/O.
        with mmap.mmap(-1, PAGE) as aligned:
            os.pwrite(descriptor, aligned, 0)
    except OSError as error:
        # Any other error, such as a full disk, is for the first real write to report.
        if error.errno == errno.EINVAL:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    with contextlib.suppress(OSError):
        os.ftruncate(descriptor, 0)
