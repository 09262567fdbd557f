"""Every comparison in this folder is also made without flushing."""

import pytest


@pytest.fixture(autouse=True)
def also_unflushed(monkeypatch):
    monkeypatch.setattr("tests.harness.parity.ALSO_UNFLUSHED", True)
