"""A scratch file as kvikio sees it. kvikio's settings are process-wide, so they are left as they were."""

import ctypes
import errno
import fcntl
import os
import re
import threading
import weakref
from pathlib import Path
from typing import Any

import torch

from offload._native import PAGE
from offload.storage.extras import KVIKIO
from offload.storage.scratch.file import drop_cached_pages, is_direct
from offload.storage.side_stream import SideStream

# cuFile's flags for a buffer offset, a file offset and a size that don't change once a request is queued.
_FIXED_AT_SUBMISSION = 0b111
_SYSTEM_CONFIG = "/etc/cufile.json"
_LOG_DIRECTORY_SETTING = re.compile(r'^[^/\n]*"dir"\s*:', re.MULTILINE)
_SOURCE_LINE = re.compile(r"^.*? at: \S+:\d+: ")

_settings_lock = threading.Lock()
_open_files: weakref.WeakSet[Any] = weakref.WeakSet()
_parents_files: list[Any] = []
_registered_streams: set[int] = set()


class StreamOrderedFile:
    """cuFile mode. The blocking calls would first wait for the default stream, and so for all computation."""

    def __init__(self, descriptor: int) -> None:
        _keep_log_out_of_working_directory()
        self._file = _open(descriptor, compatibility=False)

    def write(self, source: torch.Tensor, offset: int, stream: SideStream) -> None:
        self._call(self._file.raw_write_async, source, offset, stream)

    def read(self, destination: torch.Tensor, offset: int, stream: SideStream) -> None:
        self._call(self._file.raw_read_async, destination, offset, stream)

    def _call(self, function: Any, memory: torch.Tensor, offset: int, stream: SideStream) -> None:
        try:
            _register(stream)
            future = function(memory, stream.handle, memory.nbytes, offset)
            stream.synchronize()  # Asleep and without the GIL, which the future's own wait doesn't promise.
            moved = future.check_bytes_done()
        except RuntimeError as error:
            stream.synchronize()
            raise _as_os_error(error) from error
        _require_all_moved(moved, memory)


class BlockingFile:
    """Compatibility mode, where kvikio copies through pinned buffers of its own."""

    def __init__(self, descriptor: int) -> None:
        self._cached = _open(descriptor, compatibility=True)
        os.posix_fadvise(self._cached.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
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
        _require_all_moved(moved, memory)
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


def cufile_config() -> Path | None:
    """Where cuFile and kvikio look for it."""
    candidates = os.environ.get("CUFILE_ENV_PATH_JSON", ""), _SYSTEM_CONFIG
    return next((Path(name) for name in candidates if os.path.isfile(name)), None)


def _open(descriptor: int, compatibility: bool) -> Any:
    if _parents_files:
        raise KVIKIO.refusal("its state doesn't survive a fork", "Use backend='auto', or spawn this process.")
    kvikio, defaults = KVIKIO.load(), KVIKIO.load("defaults")
    # A handle takes its mode from the defaults when it is opened. OFF forbids a silent fallback.
    mode = kvikio.CompatMode.ON if compatibility else kvikio.CompatMode.OFF
    try:
        with _settings_lock, defaults.set("compat_mode", mode):
            file = kvikio.CuFile(f"/proc/self/fd/{descriptor}", "r+")
    except RuntimeError as error:
        raise _as_os_error(error) from error
    _open_files.add(file)
    return file


def _register(stream: SideStream) -> None:
    """Spares cuFile its set-up in each call. Our streams are never destroyed, so none is deregistered."""
    if stream.handle not in _registered_streams:
        KVIKIO.load("stream").stream_register(stream.handle, _FIXED_AT_SUBMISSION)
        _registered_streams.add(stream.handle)


def _keep_log_out_of_working_directory() -> None:
    config = cufile_config()
    if config is None or not _LOG_DIRECTORY_SETTING.search(config.read_text(errors="replace")):
        os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)


def _require_all_moved(moved: int, memory: torch.Tensor) -> None:
    if moved != memory.nbytes:
        raise OSError(errno.EIO, f"kvikio moved {moved} of {memory.nbytes} bytes")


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


os.register_at_fork(after_in_child=_leave_files_to_parent)
