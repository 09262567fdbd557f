"""Shallow snapshots of Python's mutable objects, which can tell quickly whether any of them has changed."""

import argparse
import functools
import operator
import sys
import weakref
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Sequence
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from offload._native import dict_clock, flatten_contents, has_contents

Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]
CONTAINERS = (dict, list, set, deque)
ATOMS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})
"""The types of values that have nothing inside them."""
LONGEST_SETTING = 1000
"""A longer container holds data and not settings, so its items are not looked into."""
COPIED_BYTES = 1 << 20
"""Larger buffers and arrays are masks, tables and quantized weights, which forward seldom writes."""
UNSET = object()
"""The value of a `Variable` that doesn't exist."""

# What these packages keep is machinery, such as loggers, locks, caches and sharding, and no model's state.
_LIBRARIES = {
    *sys.stdlib_module_names,
    "torch",
    "numpy",
    "triton",
    "offload",
    "accelerate",
    "deepspeed",
    "tqdm",
}
_is_plain: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def is_library(module_name: object) -> bool:
    """Whether the Python module of that name belongs to a library whose state is left alone."""
    return str(module_name).partition(".")[0] in _LIBRARIES


def is_plain_object(value: object) -> bool:
    """Whether the object is nothing but its `__dict__`, as a configuration or a dataclass is."""
    kind: Any = type(value)
    if kind not in _is_plain:
        is_namespace = kind in (SimpleNamespace, argparse.Namespace, UserDict, UserList)
        _is_plain[kind] = is_namespace or (
            _is_ordinary(kind) and kind.__dictoffset__ != 0 and not slots_of(kind)
        )
    return _is_plain[kind]


@functools.lru_cache(maxsize=1024)
def slots_of(kind: type) -> tuple[str, ...]:
    """Returns the names of the `__slots__` of a class whose objects are nothing but their attributes."""
    # The members of a class that is written in C look like slots too, but may be read-only.
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)] if _is_ordinary(kind) else []
    members = (item for base in bases for item in vars(base).items())
    return tuple(name for name, member in members if type(member) is MemberDescriptorType)


def _is_ordinary(kind: Any) -> bool:
    return kind.__new__ is object.__new__ and not (hasattr(kind, "__del__") or is_library(kind.__module__))


def items_in(container: Iterable[Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def leaves_of(value: object) -> list[Any]:
    """Returns everything in nested lists, tuples and dicts that is not such a container itself."""
    if not isinstance(value, (list, tuple, dict)):
        return [value]
    return [leaf for item in items_in(value) for leaf in leaves_of(item)]


class Variable(NamedTuple):
    """One name that can be assigned: a global, an attribute of a class, a slot, or a closure's cell.

    A snapshot takes globals one by one, since the others in their module are none of the layer's business.
    """

    owner: Any
    """The dict of globals, the class, the object with slots, or the cell."""
    name: str

    def get(self) -> Any:
        owner, name = self
        if type(owner) is dict:
            return owner.get(name, UNSET)
        try:
            return vars(owner)[name] if isinstance(owner, type) else object.__getattribute__(owner, name)
        except (KeyError, AttributeError, ValueError):
            return UNSET

    def getter(self) -> Callable[[], Any]:
        """Returns `get`, or for a global or a class's attribute an equivalent that runs no Python."""
        owner, name = self
        namespace = vars(owner) if isinstance(owner, type) else owner if type(owner) is dict else None
        return self.get if namespace is None else functools.partial(namespace.get, name, UNSET)

    def set(self, value: Any) -> None:
        owner, name = self
        if type(owner) is dict:
            owner.pop(name) if value is UNSET else owner.update({name: value})
        else:
            base: Any = type if isinstance(owner, type) else object
            base.__delattr__(owner, name) if value is UNSET else base.__setattr__(owner, name, value)


class Contents:
    """A snapshot of what some containers, variables and small NumPy arrays hold.

    It keeps the items themselves, and does not look into them. `StateSearch` finds the nested ones.
    """

    def __init__(
        self,
        containers: Iterable[Container],
        variables: Sequence[Variable] = (),
        arrays: Sequence[np.ndarray] = (),
        convert: Callable[[Any], Any] | None = None,
    ) -> None:
        """`convert` gives what to keep in place of an item. Such a snapshot never counts as current."""
        self.containers = sorted(containers, key=id)  # In memory order, they are quicker to go through.
        self._taken_at = dict_clock()
        # A module has a dozen dicts for hooks, and nearly all are empty.
        self._empty = [container for container in self.containers if not container]
        self._filled = [container for container in self.containers if container]
        self._copies = [_copy_of(container) for container in self._filled]
        self._variables, self._getters = variables, list(map(Variable.getter, variables))
        self._values = list(map(operator.call, self._getters))
        self._arrays = [(array, array.copy()) for array in arrays]
        self._items: list[object] | None = flatten_contents(self.containers)
        if convert:
            self._copies = [_converted(contents, convert) for contents in self._copies]
            self._values, self._items = list(map(convert, self._values)), None

    def is_current(self) -> bool:
        """Whether everything still holds the very objects, and the arrays the very bytes, that it did."""
        return (
            self._items is not None
            and has_contents(self.containers, self._items, self._taken_at)
            and all(map(operator.is_, map(operator.call, self._getters), self._values))
            and not (self._arrays and any(array.tobytes() != old.tobytes() for array, old in self._arrays))
        )

    def restore(self, convert: Callable[[Any], Any] | None = None) -> None:
        """Restores the snapshot. It touches only what differs, as other threads may be reading the rest."""
        for container in filter(None, self._empty):
            container.clear()
        for container, contents in zip(self._filled, self._copies, strict=True):
            _fill(container, _converted(contents, convert) if convert else contents)
        for variable, value in zip(self._variables, self._values, strict=True):
            if variable.get() is not value:
                variable.set(convert(value) if convert else value)
        for array, old in self._arrays:
            array[...] = old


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
