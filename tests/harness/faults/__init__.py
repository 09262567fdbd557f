"""Makes the system calls on a directory's files fail, stall or slow down.

    drive = faults.watch(directory)
    drive.writes.fail(errno.EIO, times=1)

A test gets `faults` as a fixture. Any other process must be started with `environment()`, and can then
make its own `Faults()`.
"""

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from tests.harness import preload

_UNLIMITED = -1


def environment(base: Mapping[str, str] | None = None) -> dict[str, str]:
    """The environment for a process that has the fault injector."""
    return preload.environment_with(preload.build(Path(__file__).parent, "libfaults.so"), base)


def is_loaded() -> bool:
    return preload.is_loaded("faults_watch")


def _numbers(*names: str) -> list[tuple[str, type]]:
    return [(name, ctypes.c_int64) for name in names]


class Operation(ctypes.Structure):
    """One kind of system call on one drive. The fields mirror drive.h."""

    _fields_ = _numbers(
        "_error", "_successes_first", "_failures_left", "_max_bytes", "_held", "_waiting", "_bytes"
    )

    def fail(self, error: int, *, times: int | None = None, after: int = 0) -> None:
        """Let `after` calls succeed, then fail with errno `error`, always or that many `times`."""
        self._successes_first = after
        self._failures_left = _UNLIMITED if times is None else times
        self._error = error

    def shorten(self, max_bytes: int) -> None:
        """Move at most this much in one call. O_DIRECT needs whole blocks; a read of 0 is end of file."""
        self._max_bytes = max_bytes

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Calls that begin inside the block wait until it ends, or until `release()`."""
        self._held = True
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        self._held = False

    def wait_until_held(self, calls: int = 1, timeout: float = 10) -> None:
        """Return once that many calls are waiting in `hold()`."""
        deadline = time.monotonic() + timeout
        while self._waiting < calls:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self._waiting} calls are held after {timeout} s, not {calls}")
            time.sleep(0.001)

    def heal(self) -> None:
        """Stop failing, shortening and holding."""
        self._error = 0
        self._max_bytes = _UNLIMITED
        self.release()


class Drive(ctypes.Structure):
    """A watched directory, with all that is under it. The fields mirror `State` in drive.h."""

    _fields_ = (
        ("reads", Operation),  # pread, preadv
        ("writes", Operation),  # pwrite, pwritev
        ("growth", Operation),  # fallocate, ftruncate
        ("opens", Operation),  # open, openat
        *_numbers("_capacity", "_bytes_per_second", "_refuses_direct", "_refuses_tmpfile", "_corrupts_reads"),
    )

    @property
    def bytes_read(self) -> int:
        return self.reads._bytes

    @property
    def bytes_written(self) -> int:
        return self.writes._bytes

    def limit_capacity(self, nbytes: int) -> None:
        """Writes and fallocate give ENOSPC where the files' sizes would add up to more than this."""
        self._capacity = nbytes

    def limit_rate(self, bytes_per_second: float) -> None:
        """All threads share the rate, for reads and writes together."""
        self._bytes_per_second = int(bytes_per_second)

    def refuse_direct(self) -> None:
        """Asking for O_DIRECT gives EINVAL."""
        self._refuses_direct = True

    def refuse_tmpfile(self) -> None:
        """Asking for O_TMPFILE gives EOPNOTSUPP."""
        self._refuses_tmpfile = True

    def corrupt_reads(self) -> None:
        """Every read comes back with one bit flipped."""
        self._corrupts_reads = True

    def heal(self) -> None:
        """End every fault. The byte counts go on."""
        for operation in (self.reads, self.writes, self.growth, self.opens):
            operation.heal()
        self._capacity = _UNLIMITED
        self._bytes_per_second = 0
        self._refuses_direct = self._refuses_tmpfile = self._corrupts_reads = False


class Faults:
    """The fault injector of this process."""

    def __init__(self) -> None:
        if not is_loaded():
            raise RuntimeError("the fault injector is not preloaded: start Python with faults.environment()")
        self._library = ctypes.PyDLL(None)
        self._library.faults_watch.restype = ctypes.POINTER(Drive)
        self._drives: dict[Path, Drive] = {}

    def watch(self, directory: str | os.PathLike[str]) -> Drive:
        """The drive for `directory`, which need not exist yet. Files that are already open count too."""
        path = Path(directory).resolve()
        if path not in self._drives:
            self._drives[path] = self._library.faults_watch(bytes(path)).contents
        return self._drives[path]

    def reset(self) -> None:
        """Heal every drive and stop watching it."""
        self._library.faults_forget_all()
        while self._drives:
            self._drives.popitem()[1].heal()
