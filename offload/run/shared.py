"""Gives all `to_ssd` blocks with the same settings one `Run`."""

import os
import threading
import weakref
from collections import deque

from offload.options import Config
from offload.run.run import Run

# A fresh `to_ssd` in every step must find its run again, but runs for old settings must not pile up.
_SHARED_RUNS_KEPT = 4

_lock = threading.Lock()
_shared_runs: weakref.WeakValueDictionary[Config, Run] = weakref.WeakValueDictionary()
_recent: deque[Run] = deque(maxlen=_SHARED_RUNS_KEPT)


def shared_run(config: Config) -> Run:
    """Returns the run that all `to_ssd` blocks with these settings share."""
    with _lock:
        run = _shared_runs.get(config) or _shared_runs.setdefault(config, Run(config))
        if run in _recent:
            _recent.remove(run)
        _recent.append(run)
        return run


def _forget_parents_runs() -> None:
    global _lock
    _lock = threading.Lock()
    _shared_runs.clear()
    _recent.clear()


os.register_at_fork(after_in_child=_forget_parents_runs)
