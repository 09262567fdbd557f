"""Python threads that make blocking calls into kvikio and DALI."""

import atexit
import functools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

Kit = TypeVar("Kit")
"""What one worker keeps to itself between tasks: a stream, a buffer, a pipeline."""

_Kit_contra = TypeVar("_Kit_contra", contravariant=True)

_EXIT_PATIENCE_SECONDS = 10


class Task(Protocol[_Kit_contra]):
    def run(self, kit: _Kit_contra, /) -> None:
        """Must not raise."""

    def abandon(self) -> None:
        """The interpreter is exiting."""


class Crew(Generic[Kit]):
    """One thread for each kit. They end once this object is gone.

    Callers touch only deques and a SimpleQueue, which Ctrl-C can't leave locked.
    """

    def __init__(self, name: str, kits: list[Kit]) -> None:
        self._backlog = _Backlog[Kit](owner=self)
        _backlogs.add(self._backlog)
        _dismiss_at_exit()
        for kit in kits:
            thread = threading.Thread(target=self._backlog.serve, args=(kit,), name=name, daemon=True)
            thread.start()
            self._backlog.threads.append(thread)

    def submit(self, task: Task[Kit], urgent: bool = False) -> None:
        backlog = self._backlog
        (backlog.urgent if urgent else backlog.ordinary).append(task)
        backlog.calls.put(None)
        if backlog.closed:
            task.abandon()


class _Backlog(Generic[Kit]):
    def __init__(self, owner: object) -> None:
        self.urgent: deque[Task[Kit]] = deque()
        self.ordinary: deque[Task[Kit]] = deque()
        self.running: dict[int, Task[Kit]] = {}
        self.threads: list[threading.Thread] = []
        self.closed = False
        # `None` calls a worker to a task. The owner's weak reference, which arrives when it dies, ends them.
        self.calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._dismissal = weakref.ref(owner, self.calls.put)

    def serve(self, kit: Kit) -> None:
        while self.calls.get() is None:
            while task := self._next_task():
                self.running[threading.get_ident()] = task
                if self.closed:
                    task.abandon()
                task.run(kit)
                del self.running[threading.get_ident()], task
        self.calls.put(self._dismissal)  # For the next worker.

    def close(self) -> None:
        self.closed = True
        for task in list(self.running.values()):
            task.abandon()
        self.calls.put(self._dismissal)

    def _next_task(self) -> Task[Kit] | None:
        for tasks in (self.urgent, self.ordinary):
            try:
                return tasks.popleft()
            except IndexError:
                continue
        return None


_backlogs: weakref.WeakSet[_Backlog[Any]] = weakref.WeakSet()


def _dismiss_all() -> None:
    # A daemon thread that returns from C++ into a finalizing interpreter can abort the process.
    backlogs = list(_backlogs)
    for backlog in backlogs:
        backlog.close()
    deadline = time.monotonic() + _EXIT_PATIENCE_SECONDS
    for backlog in backlogs:
        for thread in backlog.threads:
            thread.join(max(0, deadline - time.monotonic()))


@functools.cache
def _dismiss_at_exit() -> None:
    # Registered late, so that it runs early: before the workers' folders are removed.
    atexit.register(_dismiss_all)


os.register_at_fork(after_in_child=_backlogs.clear)
