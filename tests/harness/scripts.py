"""Runs Python code in a process of its own."""

import os
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path

import pytest

from tests.harness import machine

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_python(
    *arguments: str | Path,
    cuda: bool = False,
    faults: bool = False,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    timeout: float = 240,
    check: bool = True,
) -> subprocess.CompletedProcess[str]:
    """Run `python SCRIPT ...`, `python -m MODULE ...` or `python -c CODE ...` and capture its output.

    With `cuda` the process has the GPU, or else the stand-in. With `faults` it can make its own
    `tests.harness.faults.Faults()`. `env` adds to the environment. With `check`, the test fails unless
    the process succeeds.
    """
    if cuda:
        machine.require_cuda()
    preloads = machine.Preloads(standin=cuda and machine.uses_standin(), faults=faults)
    launcher = ["-m", "tests.harness.standin"] if preloads.standin else []
    result = subprocess.run(
        [sys.executable, "-X", "faulthandler", *launcher, *map(os.fspath, arguments)],
        env=preloads.environment() | dict(env or {}),
        cwd=cwd,
        timeout=timeout,
        capture_output=True,
        text=True,
    )
    if check and result.returncode != 0:
        pytest.fail(f"Python exited with status {result.returncode}:\n{result.stdout}{result.stderr}")
    return result


def run_script(source: str, *arguments: str | Path, **options) -> subprocess.CompletedProcess[str]:
    """`run_python` for source text, which may be indented."""
    return run_python("-c", textwrap.dedent(source), *arguments, **options)
