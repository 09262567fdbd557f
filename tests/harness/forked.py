"""Runs a script in a fork of a process that has imported torch, which saves about four seconds each time.

That process has done nothing else, and has not imported offload. A fork ends without the interpreter's own
shutdown, so for a test of starting or exiting, use `scripts.run_python`.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from subprocess import CompletedProcess

import pytest
import torch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "torch", "torch._dynamo"])


def run_forked(*arguments: str | Path, envs: Sequence[Mapping[str, str]] = ({},)) -> CompletedProcess[str]:
    """Runs `python SCRIPT ...` or `python -m MODULE ...` once for each of `envs`, side by side.

    Each adds to the environment. The test fails unless all succeed. Returns their output, joined.
    """
    words = list(map(os.fspath, arguments))
    with tempfile.TemporaryDirectory() as folder:
        logs = [(Path(folder, f"{index}.out"), Path(folder, f"{index}.err")) for index in range(len(envs))]
        processes = [
            _CONTEXT.Process(target=_run, args=(words, {**os.environ, **env}, *files))
            for env, files in zip(envs, logs, strict=True)
        ]
        status = _run_until_one_fails(processes)
        stdout, stderr = (
            "".join(file.read_text() for file in files if file.exists()) for files in zip(*logs, strict=True)
        )
    if status != 0:
        pytest.fail(f"Python exited with status {status}:\n{stdout}{stderr}")
    return CompletedProcess(words, status, stdout, stderr)


def _run_until_one_fails(processes: Sequence[multiprocessing.Process]) -> int:
    """The other ranks would wait for one that has failed."""
    running = {}
    try:
        for process in processes:
            process.start()
            running[process.sentinel] = process
        while running:
            process = running.pop(wait(running)[0])
            process.join()
            if process.exitcode:
                return process.exitcode
        return 0
    finally:
        for process in running.values():
            process.kill()
            process.join()


def _run(words: list[str], environment: dict[str, str], stdout: Path, stderr: Path) -> None:
    for descriptor, path in ((1, stdout), (2, stderr)):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")
