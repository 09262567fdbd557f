"""Opening a scratch file."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import IO

from offload._native import PAGE
from offload.errors import ConfigError

# What `open_named_scratch_file` calls its files.
_BRIEF_NAME = re.compile(r"offload-opening-[0-9a-f]{16}")


def open_scratch_file(directory: str) -> IO[bytes]:
    """A private file with no name, so that even a kill leaves nothing. It uses direct I/O where it can."""
    with _creating_in(directory):
        file = tempfile.TemporaryFile(dir=directory, prefix="offload-", buffering=0)  # noqa: SIM115
    _try_direct_io(file.fileno())
    return file


@contextlib.contextmanager
def open_named_scratch_file(directory: str) -> Iterator[IO[bytes]]:
    """The same, but it has a name until the block ends. After a kill, `sweep_named_files` removes it."""
    with _creating_in(directory):
        file = _create_locked(directory)
    with file:
        try:
            _try_direct_io(file.fileno())
            yield file
        finally:
            with contextlib.suppress(OSError):
                os.unlink(file.name)


def sweep_named_files(directory: str) -> None:
    """Removes those of this user's killed processes, whose locks the kernel has released."""
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if _BRIEF_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(OSError), open(entry.path, "r+b", buffering=0) as file:
                    if os.fstat(file.fileno()).st_uid == os.geteuid():
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        os.unlink(entry.path)


def descriptors_of(descriptor: int) -> set[int]:
    """All that this process has open on the same file."""
    found = set()
    for other in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.path.sameopenfile(descriptor, other):
                found.add(other)
    return found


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


@contextlib.contextmanager
def _creating_in(directory: str) -> Iterator[None]:
    try:
        os.makedirs(directory, exist_ok=True)
        yield
    except (FileExistsError, NotADirectoryError) as error:
        raise ConfigError(f"path={directory!r}: expected a directory, but found a file") from error
    except OSError as error:
        raise ConfigError(f"path={directory!r}: can't write there: {error.strerror}") from error


def _create_locked(directory: str) -> IO[bytes]:
    # Another process's sweep may take the file in the moment before it is locked.
    while True:
        path = os.path.join(directory, f"offload-opening-{secrets.token_hex(8)}")
        file = open(path, "x+b", buffering=0, opener=partial(os.open, mode=0o600))  # noqa: SIM115
        with contextlib.suppress(OSError):  # Where there are no locks, no sweep gets one either.
            fcntl.flock(file, fcntl.LOCK_EX)
        if os.path.exists(path):
            return file
        file.close()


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
