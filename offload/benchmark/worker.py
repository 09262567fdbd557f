"""Runs a callable in a process of its own, so that nothing else affects its heap or its peak memory."""

import contextlib
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Generic, Self, TypeVar

import torch

from offload.errors import OffloadError

_Result = TypeVar("_Result")


class OutOfMemory(OffloadError):
    """A worker's device had too little memory."""


class Worker(Generic[_Result]):
    """Calls `build()` in a new process. Each call of the worker then calls what `build` returned, there.

    `build` and the results must be picklable. Between calls the process sleeps. Leaving the `with` ends it.
    """

    def __init__(
        self, name: str, build: Callable[[], Callable[[], _Result]], environment: Mapping[str, str]
    ) -> None:
        self._name = name
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,  # Whatever a library prints must not end up in a JSON report.
                start_new_session=True,  # Ctrl-C is for the parent, which then ends its workers.
            )
        self._connection.send(build)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        # Scratch files have no names, so there is nothing for the process to tidy up.
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def wait_until_built(self) -> None:
        """Call this once, before the first call. It is separate so that workers can start in parallel."""
        self._receive()

    def __call__(self) -> _Result:
        with contextlib.suppress(ConnectionError):  # Receiving will tell why it is gone.
            self._connection.send(None)
        return self._receive()

    def _receive(self) -> _Result:
        try:
            reply: _Result | OffloadError = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            if status == -signal.SIGKILL:
                raise OutOfMemory(f"{self._name} was killed, most likely for lack of memory") from None
            raise OffloadError(f"the process of {self._name} ended with status {status}") from None
        if isinstance(reply, OffloadError):
            raise reply
        return reply


def _serve(parent: Connection) -> None:
    try:
        call = parent.recv()()
        parent.send(None)
        while True:
            parent.recv()
            parent.send(call())
    except (EOFError, BrokenPipeError, ConnectionResetError):
        return  # The parent is gone.
    except OffloadError as error:
        parent.send(error)
    except Exception as error:
        # The CPU's allocator raises a plain RuntimeError.
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            parent.send(OutOfMemory(f"out of memory: {error}"))
        else:
            parent.send(OffloadError(f"a worker process failed:\n{traceback.format_exc()}"))


if __name__ == "__main__":
    # The parent can unpickle the errors that are defined here only under this module's real name.
    from offload.benchmark import worker

    worker._serve(Connection(int(sys.argv[1])))
