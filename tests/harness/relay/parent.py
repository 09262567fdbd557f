"""The parent's side: hand a test to the child that has its preloads, and replay the child's reports."""

import sys
import warnings
from collections.abc import Callable
from typing import Protocol

import pytest

from tests.harness.relay.child import REPORT
from tests.harness.relay.process import ChildLostError, ChildProcess

_DEFAULT_TIMEOUT_SECONDS = 120
_TIMEOUT = pytest.StashKey[float]()


class Preloads(Protocol):
    """What a test needs preloaded. Tests whose needs are equal share a child."""

    def are_loaded(self) -> bool: ...

    def environment(self) -> dict[str, str]: ...


class Parent:
    def __init__(self, preloads_for: Callable[[pytest.Item], Preloads]) -> None:
        self._preloads_for = preloads_for
        self._children: dict[Preloads, ChildProcess] = {}

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings) -> bool | None:
        """Take over pytest-timeout's limit for a relayed test."""
        if self._preloads_for(item).are_loaded():
            return None
        item.stash[_TIMEOUT] = settings.timeout
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        preloads = self._preloads_for(item)
        if preloads.are_loaded():
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        try:
            self._relay(item, nextitem, preloads)
        except ChildLostError as error:
            self._children.pop(preloads).discard()
            _report_failure(item, str(error))
        except KeyboardInterrupt:
            if child := self._children.pop(preloads, None):
                child.discard()
            raise
        # An earlier test in this process may have left its module's fixtures standing for this one.
        item.session._setupstate.teardown_exact(nextitem)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for child in self._children.values():
            try:
                child.finish()
            except ChildLostError as error:
                print(f"\n{error}", file=sys.stderr)
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            finally:
                child.discard()

    def _relay(self, item: pytest.Item, nextitem: pytest.Item | None, preloads: Preloads) -> None:
        if preloads not in self._children:
            files = {other.path for other in item.session.items if self._preloads_for(other) == preloads}
            self._children[preloads] = ChildProcess(item.config, sorted(files), preloads.environment())

        next_test = nextitem.nodeid if nextitem and self._preloads_for(nextitem) == preloads else None
        timeout = item.stash.get(_TIMEOUT, _DEFAULT_TIMEOUT_SECONDS)
        for kind, content in self._children[preloads].run(item.nodeid, next_test, timeout):
            if kind == REPORT:
                report = item.ihook.pytest_report_from_serializable(config=item.config, data=content)
                item.ihook.pytest_runtest_logreport(report=report)
            else:
                warnings.showwarning(*content)


def _report_failure(item: pytest.Item, text: str) -> None:
    keywords = dict.fromkeys(item.keywords, 1)
    report = pytest.TestReport(item.nodeid, item.location, keywords, "failed", text, "call")
    item.ihook.pytest_runtest_logreport(report=report)
