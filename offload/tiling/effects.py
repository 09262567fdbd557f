"""What a module's call leaves changed: in the module, and in the globals and closures that its code names."""

import contextlib
import dis
import functools
import gc
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from offload._torch.dispatch import never_compiled
from offload._torch.tensors import version_of
from offload.model.contents import (
    ATOMS,
    CONTAINERS,
    LONGEST_SETTING,
    SEARCH_DEPTH,
    Container,
    Contents,
    is_plain_object,
    items_in,
)
from offload.model.generators import is_generator
from offload.model.state import ModuleState
from offload.tiling.obstacles import DRAWS_NUMBERS, KEEPS_SOMETHING, CannotTile

# What these keep between calls is their own caches.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "triton", "offload"}

Variables = dict[tuple[int, str], Any]
"""From the `id` of an owner and a name to that owner: a dict of globals, a Python module or a class."""


class Effects:
    """Make it just before a call."""

    def __init__(self, state: ModuleState, variables: Variables) -> None:
        """`variables` are those that the module's code is known to name. `finding_variables` adds to them."""
        self._state = state
        self._variables = variables
        self._inside = state.present_contents()
        self._versions = list(map(version_of, state.buffers))
        self._values: list[tuple[Any, str, Any]] = []
        self._outside: list[Contents] = []
        self._seen_code: set[CodeType] = set()
        self._is_paused = False
        for (_, name), owner in list(variables.items()):
            self._watch(owner, name)

    def any(self) -> bool:
        return not (
            self._inside.is_current()
            and self._versions == list(map(version_of, self._state.buffers))
            and all(_value_of(owner, name) is value for owner, name, value in self._values)
            and all(contents.is_current() for contents in self._outside)
        )

    def undo(self, outside: bool = True) -> None:
        """All but writes to tensors."""
        for contents in (self._inside, *(reversed(self._outside) if outside else ())):
            if not contents.is_current():
                contents.put_back()
        for owner, name, value in self._values if outside else ():
            if _value_of(owner, name) is not value:
                owner.update({name: value}) if isinstance(owner, dict) else setattr(owner, name, value)

    @contextlib.contextmanager
    def finding_variables(self) -> Iterator[None]:
        """Looks at each function that this thread calls, before it runs. Raises CannotTile from there."""
        earlier, collects = sys.gettrace(), gc.isenabled()
        try:
            gc.disable()  # What it runs for other people's garbage would pass for the module's own code.
            sys.settrace(self._on_call)
            yield
        finally:
            sys.settrace(earlier)
            if collects:
                gc.enable()

    @never_compiled
    def _on_call(self, frame: FrameType, *_: object) -> Any:
        code = frame.f_code
        if self._is_paused:
            return None
        # What an import registers must stay, and so must what a kernel or a finalizer does.
        if code.co_name in ("<module>", "__torch_dispatch__", "__del__"):
            self._is_paused, frame.f_trace_lines = True, False
            return self._resume_on_return
        if _is_library(frame.f_globals.get("__name__")) or (code in self._seen_code and not code.co_freevars):
            return None
        self._seen_code.add(code)
        if _assigns_to_closure(code):
            raise CannotTile(KEEPS_SOMETHING)
        local = frame.f_locals
        closure = [local.get(name) for name in code.co_freevars]
        outer = self._locals_around(frame) if closure else {}
        for name, value in zip(code.co_freevars, closure, strict=True):
            # A local variable of this very call ends with it, and every call would bring a new one.
            if _holds_state(value) and outer.get(name) is not value:
                self._add({"": value}, "", key=id(value))
        named = [frame.f_globals.get(name) for name in code.co_names]
        if "random" in code.co_names or any(map(_is_python_generator, (*named, *closure))):
            raise CannotTile(DRAWS_NUMBERS)
        # `tracker.losses` may be a variable of a Python module, and `self.losses` one of a class.
        scopes = [each for each in (*named, *closure, *type(local.get("self")).__mro__) if _is_scope(each)]
        for owner in (frame.f_globals, *scopes):
            for name in code.co_names:
                value = _value_of(owner, name, missing=FunctionType)
                if type(value) in ATOMS or issubclass(type(value), torch.Tensor) or _holds_state(value):
                    self._add(owner, name, key=id(owner))
        return None

    def _locals_around(self, frame: FrameType) -> Mapping[str, Any]:
        """Those of the function that defines this one, if the module's call is inside that function."""
        caller = frame.f_back
        while caller and not (caller.f_code in self._seen_code and frame.f_code in caller.f_code.co_consts):
            caller = caller.f_back
        return caller.f_locals if caller else {}

    def _resume_on_return(self, _: FrameType, event: str, __: object) -> Any:
        self._is_paused = event != "return"
        return self._resume_on_return

    def _add(self, owner: Any, name: str, key: int) -> None:
        if (key, name) not in self._variables:
            self._variables[key, name] = owner
            self._watch(owner, name)

    def _watch(self, owner: Any, name: str) -> None:
        value = _value_of(owner, name)
        self._values.append((owner, name, value))
        if containers := list(_containers_in(value, SEARCH_DEPTH)):
            self._outside.append(Contents(containers))


def settings_in(containers: Iterable[Container]) -> int:
    """A hash of the numbers, flags and kinds of object that could choose a path through a module's code."""
    filled = filter(None, containers)
    return hash(
        tuple(
            tuple(map(_setting, items_in(each))) if len(each) <= LONGEST_SETTING else len(each)
            for each in filled
        )
    )


def settings_outside(variables: Variables) -> int:
    values = [_value_of(owner, name) for (_, name), owner in list(variables.items())]
    return settings_in([values, *(each for value in values for each in _containers_in(value, SEARCH_DEPTH))])


def _setting(value: Any) -> Any:
    kind = type(value)
    if kind in ATOMS:
        return value
    if issubclass(kind, tuple):
        return tuple(map(_setting, value))
    return value.__code__ if kind is FunctionType else kind


def _value_of(owner: Any, name: str, missing: Any = None) -> Any:
    return (owner if isinstance(owner, dict) else vars(owner)).get(name, missing)


def _containers_in(value: Any, depth: int) -> Iterator[Container]:
    if not depth or not _holds_state(value):
        return
    if not issubclass(type(value), (tuple, *CONTAINERS)):
        yield from _containers_in(vars(value), depth - 1)
        return
    if not issubclass(type(value), tuple):
        yield value
    for item in list(items_in(value)) if len(value) <= LONGEST_SETTING else ():
        yield from _containers_in(item, depth - 1)


def _holds_state(value: object) -> bool:
    """Not by `isinstance`, which would wake lazy proxies."""
    kind = type(value)
    if issubclass(kind, (tuple, *CONTAINERS)):
        return True
    is_machinery = issubclass(kind, nn.Module | torch.Tensor) or kind.__module__.startswith("triton")
    return not is_machinery and is_plain_object(value)


def _is_scope(value: Any) -> bool:
    if issubclass(type(value), ModuleType):
        return not _is_library(vars(value).get("__name__"))
    return issubclass(type(value), type) and not _is_library(value.__module__)


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _is_python_generator(value: Any) -> bool:
    """Or one of its methods. Draws from torch's show as operators."""
    owner = value.__self__ if type(value).__name__ in ("method", "builtin_function_or_method") else value
    return is_generator(owner) and not isinstance(owner, torch.Generator)


@functools.lru_cache(maxsize=1024)
def _assigns_to_closure(code: CodeType) -> bool:
    """With `nonlocal`, which can't be undone from here."""
    instructions = dis.get_instructions(code) if code.co_freevars else ()
    return any(each.opname == "STORE_DEREF" and each.argval in code.co_freevars for each in instructions)
