"""The child's side: run each test that the parent names, and send back what happened.

A request is `(test id, next test id or None)`. The replies are any number of `(REPORT, data)` and
`(WARNING, arguments)`, then `(FINISHED, None)`. One `FINISHED` comes unasked, at the end of collection.
"""

import os
import resource
import warnings
from multiprocessing.connection import Connection

import pytest

from tests.harness import preload

CONNECTION_VARIABLE = "OFFLOAD_TEST_RELAY_FD"
REPORT, WARNING, FINISHED = "report", "warning", "finished"


class Child:
    def __init__(self, config: pytest.Config, descriptor: int) -> None:
        self._config = config
        self._parent = Connection(descriptor)
        os.set_inheritable(descriptor, False)
        preload.stop_inheritance()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A hung child is aborted.

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        self._parent.send((FINISHED, None))
        while True:
            try:
                test, next_test = self._parent.recv()
            except EOFError:
                return True
            if test not in items:
                pytest.exit(f"the child did not collect {test}: is its id the same in every process?")
            self._config.hook.pytest_runtest_protocol(item=items[test], nextitem=items.get(next_test))
            self._parent.send((FINISHED, None))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        self._parent.send((REPORT, data))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            text = repr(warning_message.message)  # The parent may not be able to import its class.
            self._parent.send(
                (WARNING, (text, UserWarning, warning_message.filename, warning_message.lineno))
            )

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        """The parent keeps the time, since a hang in native code never lets a timer fire here."""
        return True
