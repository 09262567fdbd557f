"""Reduces a snapshot to the settings that could choose a path through a module's code.

A proof for tiles holds for as long as these stay the same.
"""

import weakref
from collections.abc import Hashable
from enum import Enum
from types import FunctionType
from typing import Any

import numpy as np

from offload.model.contents import ATOMS, LONGEST_SETTING, Variable, items_in
from offload.model.state import ExternalState, ModuleState

_known: weakref.WeakKeyDictionary[ExternalState, Hashable] = weakref.WeakKeyDictionary()


def settings_in(state: ModuleState | ExternalState) -> Hashable:
    """Returns the numbers, flags and kinds of object that the snapshot's containers and variables hold."""
    groups = [*filter(None, state.containers), list(map(Variable.get, state.variables))]
    return tuple(
        tuple(map(_setting, items_in(each))) if len(each) <= LONGEST_SETTING else len(each) for each in groups
    )


def shared_settings(shared: ExternalState) -> Hashable:
    """Returns the settings of a current snapshot. It remembers them, since this is asked at every call."""
    return _known[shared] if shared in _known else _known.setdefault(shared, settings_in(shared))


def _setting(value: Any) -> Any:
    kind = type(value)
    if kind in ATOMS or issubclass(kind, (Enum, np.generic, np.dtype, int, float, str)):
        return value
    if issubclass(kind, tuple):
        return tuple(map(_setting, value))
    return value.__code__ if kind is FunctionType else kind
