"""Frameworks that may not be installed."""

import importlib.util
import os

import pytest


def require(*modules):
    """Skips the calling test or module if one is missing. In CI that would hide too much, so it fails."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if not missing:
        return
    reason = f"needs {', '.join(missing)}: pip install -e '.[test]'"
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)
