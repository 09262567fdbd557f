"""A scratch file as kvikio sees it. kvikio's settings are process-wide, so they are left as they were."""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import threading
import weakref
from typing import Any

import torch

from offload._native import PAGE
from offload.storage.extras import KVIKIO
from offload.storage.kvikio import cufile_needs
from offload.storage.scratch.file import descriptors_of, drop_cached_pages, is_direct
from offload.storage.side_stream import SideStream

# cuFile's flags for a buffer offset, a file offset and a size that don't change once a request is queued.
_FIXED_AT_SUBMISSION = 0b111
_SOURCE_LINE = re.compile(r"^.*? at: \S+:\d+: ")

_settings_lock = threading.Lock()
# Each with the descriptors that kvikio and cuFile have opened for it.
_open_files: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
_parents_files: list[Any] = []
_registered_streams: set[int] = set()


class StreamOrderedFile:
    """cuFile mode. The blocking calls would first wait for the default stream, and so for all computation."""

    def __init__(self, descriptor: int) -> None:
        """The file must have a name during this call, since cuFile opens it again by its path."""
        if not is_direct(descriptor):
            raise OSError(errno.EINVAL, "cuFile needs direct I/O, which this file system refuses")
        _keep_log_out_of_working_directory()
        self._file = _open(descriptor, compatibility=False)

    def write(self, source: torch.Tensor, offset: int, stream: SideStream) -> None:
        self._call(self._file.raw_write_async, source, offset, stream, "write")
        self._drop_cached_pages(source, offset, dirty=True)

    def read(self, destination: torch.Tensor, offset: int, stream: SideStream) -> None:
        self._call(self._file.raw_read_async, destination, offset, stream, "read")
        self._drop_cached_pages(destination, offset, dirty=False)

    def _drop_cached_pages(self, memory: torch.Tensor, offset: int, dirty: bool) -> None:
        """cuFile takes a request that isn't whole pages through the page cache."""
        if memory.nbytes % PAGE:
            drop_cached_pages(self._file.fileno(), offset, memory.nbytes, dirty)

    def _call(self, function: Any, memory: torch.Tensor, offset: int, stream: SideStream, verb: str) -> None:
        try:
            _register(stream)
            future = function(memory, stream.handle, memory.nbytes, offset)
            stream.synchronize()  # Asleep and without the GIL, which the future's own wait doesn't promise.
            moved = future.check_bytes_done()
        except RuntimeError as error:
            stream.synchronize()
            failure = _as_os_error(error)
            if failure.errno == errno.EPERM:  # How kvikio reads the -1 that stands for any system error.
                failure = OSError(
                    errno.EIO, "cuFile reports an I/O error. For its cause, set CUFILE_LOGFILE_PATH"
                )
            raise failure from error
        if moved != memory.nbytes:
            raise OSError(errno.EIO, f"short {verb}: cuFile moved {moved} of {memory.nbytes} bytes")


class BlockingFile:
    """Compatibility mode, where kvikio copies through pinned buffers of its own."""

    def __init__(self, descriptor: int) -> None:
        self._cached = _open(descriptor, compatibility=True)
        self._direct = None
        if is_direct(descriptor):
            # kvikio's switch for direct reads is process-wide. This flag is on our own handle alone.
            self._direct = _open(descriptor, compatibility=True)
            flags = fcntl.fcntl(self._direct.fileno(), fcntl.F_GETFL)
            fcntl.fcntl(self._direct.fileno(), fcntl.F_SETFL, flags | os.O_DIRECT)

    def write(self, source: torch.Tensor, offset: int, stream: SideStream) -> None:
        self._move("raw_write", source, offset)

    def read(self, destination: torch.Tensor, offset: int, stream: SideStream) -> None:
        self._move("raw_read", destination, offset)

    def _move(self, verb: str, memory: torch.Tensor, offset: int) -> None:
        """Whole pages go direct, and the rest through the page cache, which then gives it up."""
        head = 0
        if (direct := self._direct) and memory.nbytes >= PAGE:
            try:
                head = self._call(getattr(direct, verb), memory[: memory.nbytes // PAGE * PAGE], offset)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._direct = None  # kvikio's buffers are not aligned.
        if head < memory.nbytes:
            tail = self._call(getattr(self._cached, verb), memory[head:], offset + head)
            drop_cached_pages(self._cached.fileno(), offset + head, tail, dirty=verb == "raw_write")

    def _call(self, function: Any, memory: torch.Tensor, offset: int) -> int:
        try:
            moved: int = function(memory, memory.nbytes, offset)
        except RuntimeError as error:
            raise _as_os_error(error) from error
        if moved != memory.nbytes:
            raise OSError(errno.EIO, f"kvikio moved {moved} of {memory.nbytes} bytes")
        return moved


KvikioFile = StreamOrderedFile | BlockingFile


def round_trip(file: KvikioFile, nbytes: int, device: torch.device) -> None:
    """Raises OSError unless bytes from the GPU reach the file and return. It changes the thread's stream."""
    stream = SideStream(device)
    stream.make_current()
    expected = torch.frombuffer(bytearray(os.urandom(nbytes)), dtype=torch.uint8)
    source = expected.to(device)
    returned = torch.zeros(nbytes, dtype=torch.uint8, device=device)
    stream.synchronize()  # In compatibility mode, kvikio copies on a stream of its own.
    file.write(source, 0, stream)
    file.read(returned, 0, stream)
    if not torch.equal(returned.cpu(), expected):
        raise OSError(errno.EIO, "other bytes came back than were written")


def requested_mode() -> str:
    """The user's `compat_mode`: ON, OFF or AUTO."""
    kvikio, defaults = KVIKIO.load(), KVIKIO.load("defaults")
    with _settings_lock:
        return str(kvikio.CompatMode(defaults.get("compat_mode")).name)


def _open(descriptor: int, compatibility: bool) -> Any:
    if _parents_files:
        raise KVIKIO.refusal("its state doesn't survive a fork", "Use backend='auto', or spawn this process.")
    kvikio, defaults = KVIKIO.load(), KVIKIO.load("defaults")
    # A handle takes its mode from the defaults when it is opened. OFF forbids a silent fallback.
    mode = kvikio.CompatMode.ON if compatibility else kvikio.CompatMode.OFF
    ours = descriptors_of(descriptor)
    try:
        with _settings_lock, defaults.set("compat_mode", mode):
            file = kvikio.CuFile(f"/proc/self/fd/{descriptor}", "r+")
    except RuntimeError as error:
        raise _as_os_error(error) from error
    _open_files[file] = descriptors_of(descriptor) - ours
    for theirs in _open_files[file]:
        os.posix_fadvise(theirs, 0, 0, os.POSIX_FADV_RANDOM)  # Pages that were read ahead would stay cached.
    return file


def _register(stream: SideStream) -> None:
    """Spares cuFile its set-up in each call. Our streams are never destroyed, so none is deregistered."""
    if stream.handle not in _registered_streams:
        KVIKIO.load("stream").stream_register(stream.handle, _FIXED_AT_SUBMISSION)
        _registered_streams.add(stream.handle)


def _keep_log_out_of_working_directory() -> None:
    if not cufile_needs.setting("logging", "dir"):
        os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)


def _as_os_error(error: RuntimeError) -> OSError:
    """kvikio gives no errno, only its text."""
    message = _SOURCE_LINE.sub("", str(error)).strip()
    if message.endswith("EOF"):
        return OSError(errno.EIO, "short read: the scratch file is truncated")
    code = next((code for code in errno.errorcode if message.endswith(os.strerror(code))), errno.EIO)
    return OSError(code, message)


def _leave_files_to_parent() -> None:
    """cuFile doesn't survive a fork, so the child must not even close its handles: it leaks them."""
    _parents_files.extend(_open_files)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_parents_files))  # Or they would be closed at exit.
    # A child that kept the descriptors would keep the files' space in use after the parent is gone.
    for descriptors in _open_files.values():
        while descriptors:
            with contextlib.suppress(OSError):
                os.close(descriptors.pop())


os.register_at_fork(after_in_child=_leave_files_to_parent)
