"""Fixtures for the tests of other libraries' trainers."""

import runpy
import sys

import pytest

from tests.harness.scripts import EXAMPLES


@pytest.fixture(autouse=True)
def every_test_is_contained(contained):
    pass


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Runs an example in this process, which has the framework loaded, and returns what it printed."""

    def run(name, *arguments):
        script = str(EXAMPLES / name)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr().out

    return run
