"""One child pytest process, as the parent sees it."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pytest

from tests.harness.relay.child import CONNECTION_VARIABLE, FINISHED

_STARTUP_SECONDS = 120
_EXIT_SECONDS = 20
_POLL_SECONDS = 0.2


class ChildLostError(Exception):
    """The child crashed or hung. The message includes its last output, with the stack of each thread."""


class ChildProcess:
    def __init__(self, config: pytest.Config, files: Iterable[Path], environment: dict[str, str]) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="pytest-child-", ignore_cleanup_errors=True)
        self._log = Path(self._directory.name, "output")
        self._connection, far_end = multiprocessing.Pipe()
        with far_end, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "pytest", *self._options(config), *files],
                env=environment | {CONNECTION_VARIABLE: str(far_end.fileno()), "PYTEST_ADDOPTS": ""},
                cwd=config.invocation_params.dir,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[far_end.fileno()],
                start_new_session=True,  # So that whatever a test starts can be ended with it.
            )
        self._is_collecting = True

    def run(self, test: str, next_test: str | None, timeout: float) -> Iterator[tuple[str, Any]]:
        """Yield the child's replies about one test."""
        try:
            if self._is_collecting:
                self._receive(time.monotonic() + _STARTUP_SECONDS)
                self._is_collecting = False
            os.truncate(self._log, 0)
            self._connection.send((test, next_test))
            deadline = time.monotonic() + timeout
            while (reply := self._receive(deadline))[0] != FINISHED:
                yield reply
        except TimeoutError:
            self._abort()
            raise self._lost(f"hung: it was stopped after {timeout:g} s") from None
        except (EOFError, ConnectionError):
            self._await_exit()
            raise self._lost(f"died {self._cause_of_death()}") from None

    def finish(self) -> None:
        """Let an idle child exit, and raise if it can't do so cleanly."""
        self._connection.close()
        self._await_exit()
        if self._process.returncode < 0:
            raise self._lost(f"died {self._cause_of_death()} while exiting")

    def discard(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        self._directory.cleanup()

    def _options(self, config: pytest.Config) -> list[str]:
        return [
            f"--rootdir={config.rootpath}",
            f"--basetemp={self._directory.name}/tests",
            f"--tb={config.option.tbstyle}",
            f"--verbosity={config.option.verbose}",
            "-pno:cacheprovider",
            *(f"--override-ini={setting}" for setting in config.option.override_ini or []),
            "--override-ini=addopts=",  # The parent has already chosen the tests.
            f"--import-mode={config.option.importmode}",
            *([f"--config-file={config.inipath}"] if config.inipath else []),
            *(["--showlocals"] if config.option.showlocals else []),
            *(["--runxfail"] if config.option.runxfail else []),
            *(f"-W{rule}" for rule in config.option.pythonwarnings or []),
        ]

    def _receive(self, deadline: float) -> tuple[str, Any]:
        while not self._connection.poll(_POLL_SECONDS):
            if self._process.poll() is not None:  # A process that it forked may keep the pipe open.
                raise EOFError
            if time.monotonic() > deadline:
                raise TimeoutError
        return self._connection.recv()

    def _await_exit(self) -> None:
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._abort()

    def _abort(self) -> None:
        self._process.send_signal(signal.SIGABRT)  # faulthandler answers with every thread's stack.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        self._process.wait()

    def _cause_of_death(self) -> str:
        status = self._process.returncode
        return f"of {signal.Signals(-status).name}" if status < 0 else f"with status {status}"

    def _lost(self, fate: str) -> ChildLostError:
        return ChildLostError(f"The child pytest process {fate}.\n\n{self._log.read_text(errors='replace')}")
