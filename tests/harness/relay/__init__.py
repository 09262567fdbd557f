"""Runs the tests that need a preloaded library in child pytest processes.

A library can only be preloaded when a process starts. So the parent sends such a test's id to a
long-lived child, and shows the reports that come back as if it had run the test itself.
"""

import os
from collections.abc import Callable

import pytest

from tests.harness.relay.child import CONNECTION_VARIABLE, Child
from tests.harness.relay.parent import Parent, Preloads


def install(config: pytest.Config, preloads_for: Callable[[pytest.Item], Preloads]) -> None:
    descriptor = os.environ.pop(CONNECTION_VARIABLE, None)
    plugin = Parent(preloads_for) if descriptor is None else Child(config, int(descriptor))
    config.pluginmanager.register(plugin, "relay")
