"""A shallow picture of dicts, lists and sets, which can tell quickly whether any has changed."""

import argparse
import operator
import sys
import weakref
from collections import UserDict, deque
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch

from offload._native import dict_clock, flatten_contents, has_contents

Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]
CONTAINERS = (dict, list, set, deque)
ATOMS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
"""The types of values that have nothing inside them."""
SEARCH_DEPTH = 3
"""From an attribute or a variable to an object, to its dict, to a list in that."""
LONGEST_SETTING = 1000
"""A longer container is data, so its items are not looked at."""

# Objects of these packages are machinery, such as loggers, locks and sharding, and no model's settings.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "offload", "accelerate", "deepspeed", "tqdm"}
_is_plain: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def is_plain_object(value: object) -> bool:
    """Whether it is just its attributes, as a configuration or a dataclass is."""
    kind = type(value)
    if kind not in _is_plain:
        is_library = (kind.__module__ or "").partition(".")[0] in _LIBRARIES
        has_more = (
            kind.__new__ is not object.__new__
            or hasattr(kind, "__del__")
            or bool(getattr(kind, "__slots__", ()))
        )
        is_namespace = kind in (SimpleNamespace, argparse.Namespace, UserDict)
        _is_plain[kind] = is_namespace or not (is_library or has_more or kind.__dictoffset__ == 0)
    return _is_plain[kind]


def items_in(container: Iterable[Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def leaves_of(value: object) -> list[Any]:
    """Returns everything in nested lists, tuples and dicts that is not such a container itself."""
    if not isinstance(value, (list, tuple, dict)):
        return [value]
    return [leaf for item in items_in(value) for leaf in leaves_of(item)]


class Contents:
    """What the containers hold now. `convert` gives what to keep in place of an item."""

    def __init__(self, containers: Iterable[Container], convert: Callable[[Any], Any] | None = None) -> None:
        self.containers = sorted(containers, key=id)  # In memory order, they are quicker to go through.
        self._taken_at = dict_clock()
        # A module has a dozen dicts for hooks, and nearly all are empty.
        self._empty = [container for container in self.containers if not container]
        self._filled = [container for container in self.containers if container]
        self._copies = [_copy_of(container) for container in self._filled]
        self._items: list[object] | None = flatten_contents(self.containers)
        if convert:
            self._copies = [_converted(contents, convert) for contents in self._copies]
            self._items = None

    def is_current(self) -> bool:
        return self._items is not None and has_contents(self.containers, self._items, self._taken_at)

    def put_back(self, convert: Callable[[Any], Any] | None = None) -> None:
        """Touches only the containers that differ, since other threads may be reading the rest."""
        for container in filter(None, self._empty):
            container.clear()
        for container, contents in zip(self._filled, self._copies, strict=True):
            _fill(container, _converted(contents, convert) if convert else contents)


def _copy_of(container: Container) -> dict[Any, Any] | list[Any]:
    return dict(container.items()) if isinstance(container, dict) else list(container)


def _converted(
    contents: dict[Any, Any] | list[Any], convert: Callable[[Any], Any]
) -> dict[Any, Any] | list[Any]:
    if isinstance(contents, dict):
        return {key: convert(item) for key, item in contents.items()}
    return list(map(convert, contents))


def _fill(container: Container, contents: Any) -> None:
    has_same_keys = not isinstance(container, dict) or list(container) == list(contents)
    has_same_shape = has_same_keys and len(container) == len(contents)
    if has_same_shape and all(map(operator.is_, items_in(container), items_in(contents))):
        return
    if type(container) is dict:
        # Not emptied first, so that a Ctrl-C can't leave a module without its attributes.
        container.update(contents)
        for key in container.keys() - contents.keys():
            del container[key]
        if list(container) != list(contents):  # The order of a Sequential's parts matters.
            for key in contents:
                container[key] = container.pop(key)
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in contents.items():
            container[key] = item
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
