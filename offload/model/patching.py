"""Replaces an attribute of a class or a Python module for as long as some thread needs it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

_lock = threading.Lock()
_originals: dict[tuple[Any, str], Any] = {}
_users: dict[tuple[Any, str], int] = {}


@contextlib.contextmanager
def patched(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Inside the block the attribute is `wrap(original)`, which must pass other threads' calls through."""
    key = owner, name
    with _lock:
        if key not in _users:
            _originals[key] = vars(owner)[name]
            setattr(owner, name, wrap(_originals[key]))
        _users[key] = _users.get(key, 0) + 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                setattr(owner, name, _originals.pop(key))
