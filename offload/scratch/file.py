"""Opening a scratch file."""

import contextlib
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
