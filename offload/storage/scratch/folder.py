"""Named scratch files, for a reader that can only take a path and read the whole file.

They live in a private folder that exists only while it has files. Its owner keeps a lock in it, which the
kernel releases even after a kill, so any later process can tell an abandoned folder from a live one.
"""

import atexit
import contextlib
import fcntl
import itertools
import os
import re
import secrets
import shutil
import threading
import weakref
from queue import SimpleQueue
from typing import IO, NamedTuple

_NAME = re.compile(r"offload-blocks-[0-9a-f]{16}")
_LOCK_NAME = "lock"


class NamedFile(NamedTuple):
    path: str
    nbytes: int


class FileLease:
    """Files that their holder may create, and that are deleted once this object is gone."""

    __slots__ = ("__weakref__", "files", "folder")

    def __init__(self, folder: "Folder", files: list[NamedFile]) -> None:
        self.folder = folder
        self.files = files


class Folder:
    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._lock = threading.Lock()
        self._claim: _Claim | None = None
        self._numbers = itertools.count()
        self._leased: dict[weakref.ref[FileLease], list[NamedFile]] = {}
        self._expired: SimpleQueue[weakref.ref[FileLease]] = SimpleQueue()
        self._janitor: threading.Thread | None = None

    def size(self) -> int:
        """Bytes of the files that exist or are about to."""
        with self._lock:
            return sum(file.nbytes for files in self._leased.values() for file in files)

    def lease(self, nbytes: int, file_bytes: int) -> FileLease:
        """Names for files of at most `file_bytes` each. Raises OSError if the folder can't be made."""
        with self._lock:
            if self._claim is None:
                _folders.add(self)
                self._claim = _claim_new_folder(self.directory)
            sizes = (min(file_bytes, nbytes - begin) for begin in range(0, nbytes, file_bytes))
            files = [NamedFile(f"{self._claim.path}/{next(self._numbers)}", size) for size in sizes]
            lease = FileLease(self, files)
            # See "No finalizers" in docs/architecture.md.
            self._leased[weakref.ref(lease, self._expired.put)] = files
            if self._janitor is None:
                janitor = threading.Thread(target=self._keep_tidy, name="offload-janitor", daemon=True)
                janitor.start()
                self._janitor = janitor
            return lease

    def tidy(self) -> None:
        """Deletes now what the janitor would delete soon."""
        with self._lock:
            for reference in [reference for reference in self._leased if reference() is None]:
                self._delete(reference)

    def _keep_tidy(self) -> None:
        while True:
            reference = self._expired.get()
            with self._lock:
                self._delete(reference)
                if not self._leased:
                    self._janitor = None
                    return

    def _delete(self, reference: weakref.ref[FileLease]) -> None:
        for file in self._leased.get(reference, ()):
            with contextlib.suppress(OSError):
                os.unlink(file.path)
        self._leased.pop(reference, None)
        if not self._leased:
            self._remove()

    def _remove(self) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.remove()


class _Claim(NamedTuple):
    path: str
    lock: IO[bytes]

    def remove(self) -> None:
        self.lock.close()  # First, as NFS can't remove a folder with an open file.
        shutil.rmtree(self.path, ignore_errors=True)


def sweep(directory: str) -> None:
    """Removes the folders that this user's killed processes left in `directory`."""
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if _NAME.fullmatch(entry.name) and entry.is_dir(follow_symlinks=False):
                with contextlib.suppress(OSError):
                    if entry.stat().st_uid == os.geteuid():
                        _remove_if_abandoned(entry.path)


def _remove_if_abandoned(path: str) -> None:
    with _open_lock(path) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Under the lock, so that an owner who is just starting finds its lock file gone.
        shutil.rmtree(path, ignore_errors=True)
    os.rmdir(path)


def _claim_new_folder(directory: str) -> _Claim:
    # Another process's sweep may take the folder in the moment before it is locked.
    while True:
        path = os.path.join(directory, f"offload-blocks-{secrets.token_hex(8)}")
        try:
            os.makedirs(path, mode=0o700)
            lock = _open_lock(path)
        except OSError as error:
            shutil.rmtree(path, ignore_errors=True)
            if isinstance(error, FileNotFoundError) and os.path.isdir(directory):
                continue
            raise OSError(error.errno, error.strerror, directory) from error
        with contextlib.suppress(OSError):  # Where there are no locks, no sweep gets one either.
            fcntl.flock(lock, fcntl.LOCK_EX)
        if os.path.exists(os.path.join(path, _LOCK_NAME)):
            return _Claim(path, lock)
        lock.close()


def _open_lock(path: str) -> IO[bytes]:
    return open(os.path.join(path, _LOCK_NAME), "ab", buffering=0)


_folders: weakref.WeakSet[Folder] = weakref.WeakSet()


def _remove_all() -> None:
    for folder in list(_folders):
        with folder._lock:
            folder._remove()


def _leave_folders_to_parent() -> None:
    for folder in list(_folders):
        if folder._claim is not None:
            folder._claim.lock.close()
    _folders.clear()


atexit.register(_remove_all)
os.register_at_fork(after_in_child=_leave_folders_to_parent)
