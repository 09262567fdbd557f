"""A relayed test is reported like any other, even when it takes its process down."""

from tests.harness import preload
from tests.harness.scripts import run_python

CONFTEST = """
from tests.harness import faults, relay

class Preloads:
    def __init__(self, are_loaded):
        self.are_loaded, self.environment = are_loaded, faults.environment

NOTHING, FAULTS = Preloads(lambda: True), Preloads(faults.is_loaded)

def pytest_configure(config):
    relay.install(config, lambda item: NOTHING if "local" in item.name else FAULTS)
"""

TESTS = """
import ctypes, signal, warnings, pytest
from tests.harness import faults

def test_local(): assert not faults.is_loaded()
def test_fails(): assert 1 + 1 == 3
def test_skips(): pytest.skip("for a reason")
def test_crashes(): ctypes.string_at(8)
@pytest.mark.timeout(3)
def test_hangs(): signal.pause()
def test_warns(): warnings.warn("mind the gap")
def test_passes(): assert faults.is_loaded()
"""


def test_every_outcome_reaches_the_parent(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_first.py").write_text(TESTS)
    (tmp_path / "test_second.py").write_text("def test_local(): pass")
    environment = {
        "PYTHONPATH": str(preload.REPOSITORY),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "pytest_timeout",
    }

    output = run_python("-m", "pytest", "-rs", cwd=tmp_path, env=environment, check=False).stdout

    assert "3 failed, 4 passed, 1 skipped, 1 warning" in output.splitlines()[-1]
    for expected in ("assert (1 + 1) == 3", "for a reason", "mind the gap", "died of SIGSEGV", "hung"):
        assert expected in output
    assert "in test_crashes" in output, "the crashed child's stack is missing"
    assert "in test_hangs" in output, "the hung child's stack is missing"
