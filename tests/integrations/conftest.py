"""Fixtures for the tests of other libraries' trainers."""

import os
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def contained(tmp_path, monkeypatch):
    """Trainers write to the working directory, set variables, and share one state in the process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Runs an example in this process, which has the framework loaded, and returns what it printed."""

    def run(name, *arguments):
        script = str(EXAMPLES / name)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr().out

    return run
