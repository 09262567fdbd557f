"""Finds the globals, closures and class attributes that a module's code names. It has our one tracer.

One call is traced, which shows every function that runs, however it is reached. From each of those, and from
the module's own `forward`s and hooks, the names in the bytecode are followed too. That finds what only a
later call will use:

    def forward(self, x):
        if self.is_warm:      # This is false in the traced call,
            record_load(x)    # and the list that this function appends to is found all the same.
"""

import contextlib
import dis
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from offload._torch.dispatch import never_compiled
from offload.model.contents import UNSET, Variable, is_library
from offload.model.generators import is_python_generator
from offload.model.state import ExternalState, ModuleState

# What an import registers must stay, and so must what a kernel, a finalizer, a compiler or a logger does.
_UNTRACED_FUNCTIONS = ("<module>", "__torch_dispatch__", "__del__")
_UNTRACED_PACKAGES = (
    "torch._dynamo.convert_frame",
    "torch._inductor",
    "torch._functorch",
    "torch._library",
    "triton",
    "logging",
)

_CELL = "cell_contents"

OnTraced = Callable[[Sequence[Variable], bool], None]
"""Gets the variables that a function has brought up, and whether it names a Python random generator."""


class _Names(NamedTuple):
    """What a function's bytecode refers to, with the functions that are defined inside it."""

    codes: set[CodeType]
    globals: set[str]
    attributes: set[str]
    assigned: set[str]
    """The globals and the closure's variables that it assigns."""


class NamedVariables:
    """Collects the variables of one module. It holds neither the module nor its functions."""

    def __init__(self) -> None:
        self.may_draw = False
        """Whether the code names one of Python's or NumPy's random generators."""
        self.names_beside_next: set[str] = set()
        """The names in the functions that call `next`, any of which may be the iterator that it advances."""
        self._variables: dict[tuple[int, str], Variable] = {}
        self._functions: weakref.WeakSet[FunctionType] = weakref.WeakSet()
        self._codes: set[CodeType] = set()
        self._new: list[Variable] = []
        self._is_paused = False

    def snapshot(self, state: ModuleState) -> ExternalState:
        """Returns a snapshot of what these modules' code names. The last one serves if it is current."""
        if state.shared and state.shared.contents.is_current():
            return state.shared
        for kind in state.classes:
            self._add_function(getattr(kind, "forward", None), kind.__mro__)
        for function in state.callables:
            self._add_function(function)
        known = -1
        while known != len(self._functions):  # A variable may be a table of further functions.
            known, self._new = len(self._functions), []
            cells = [cell for function in self._functions for cell in _variables_inside(function)]
            shared = ExternalState([*self._variables.values(), *cells], state.callables)
            for function in shared.callables:
                self._add_function(function)
        state.shared = None if shared.holds_much else shared
        return shared

    @contextlib.contextmanager
    def tracing(self, state: ModuleState, on_traced: OnTraced) -> Iterator[None]:
        """Looks at each function that this thread calls in the block, just before it runs."""
        earlier, collects = sys.gettrace(), gc.isenabled()
        tracer = functools.partial(self._on_call, on_traced, set())
        try:
            gc.disable()  # What it runs for other people's garbage would pass for the module's own code.
            sys.settrace(tracer)
            yield
        finally:
            if sys.gettrace() in (tracer, None):  # Otherwise `breakpoint()` has started a debugger.
                sys.settrace(earlier)
            if collects:
                gc.enable()
            state.shared, self._is_paused = None, False

    @never_compiled
    def _on_call(self, on_traced: OnTraced, seen: set[CodeType], frame: FrameType, *_: object) -> Any:
        if self._is_paused:
            return None
        code, package = frame.f_code, str(frame.f_globals.get("__name__"))
        if code.co_name in _UNTRACED_FUNCTIONS or package.startswith(_UNTRACED_PACKAGES):
            self._is_paused, frame.f_trace_lines = True, False
            return self._resume_on_return
        if code in seen or is_library(package):
            return None
        seen.add(code)
        local = frame.f_locals
        closure = [local.get(name) for name in code.co_freevars]
        # A function that was defined inside known code has a closure that ends with this call.
        if code not in self._codes and _names_in(code).assigned.intersection(code.co_freevars):
            for function in gc.get_referrers(code):  # This is slow, but a frame doesn't lead to its cells.
                self._add_function(function)
        elif code not in self._codes:
            for value in closure:
                self._add_variable(Variable({_CELL: value}, _CELL), key=id(value))
        self._add_code(code, frame.f_globals, closure, type(local.get("self")).__mro__)
        new, self._new = self._new, []
        named = [*map(frame.f_globals.get, _names_in(code).globals), *closure]
        on_traced(new, "random" in code.co_names or any(map(is_python_generator, named)))
        return None

    def _resume_on_return(self, _: FrameType, event: str, __: object) -> Any:
        self._is_paused = event != "return"
        return self._resume_on_return

    def _add_function(self, value: Any, classes: Sequence[type] = ()) -> None:
        """Takes a function, or anything that wraps one. `classes` are those that its `self` may belong to."""
        if type(value) is not FunctionType:
            if attribute := _WRAPPED_FUNCTION.get(type(value).__name__):
                self._add_function(getattr(value, attribute, None), classes)
        elif is_library(value.__globals__.get("__name__")):  # A decorator, such as `torch.no_grad()`.
            self._add_function(vars(value).get("__wrapped__"), classes)
        elif value not in self._functions:
            self._functions.add(value)
            inside = _variables_inside(value)
            self._new += inside
            self._add_code(value.__code__, value.__globals__, [each.get() for each in inside], classes)

    def _add_code(
        self, code: CodeType, namespace: dict[str, Any], closure: Sequence[Any], classes: Sequence[type]
    ) -> None:
        names = _names_in(code)
        self._codes |= names.codes
        if "next" in names.globals:
            self.names_beside_next |= names.globals | names.attributes | ({_CELL} if closure else set())
        for name in names.globals:
            self._add_variable(Variable(namespace, name), id(namespace), is_assigned=name in names.assigned)
        values = [*map(namespace.get, names.globals), *closure, *classes]
        scopes: set[int] = set()
        for value in values:  # `tracker.losses` may be a variable of a Python module or of a class.
            self._add_function(value, classes)
            if _is_scope(value) and id(value) not in scopes:
                scopes.add(id(value))
                owner = value if isinstance(value, type) else vars(value)
                # `Function.apply` calls `forward` without naming it.
                for name in (names.attributes | {"forward"}) & vars(value).keys():
                    self._add_variable(Variable(owner, name), id(owner))
                    values.append(vars(value)[name])
        self.may_draw |= "random" in names.attributes or any(map(is_python_generator, values))

    def _add_variable(self, variable: Variable, key: int, is_assigned: bool = False) -> None:
        value = variable.get()
        is_fixed = value is UNSET or issubclass(type(value), (type, ModuleType, FunctionType, nn.Module))
        if (is_assigned or not is_fixed) and (key, variable.name) not in self._variables:
            self._variables[key, variable.name] = variable
            self._new.append(variable)


_WRAPPED_FUNCTION = {
    "method": "__func__",
    "staticmethod": "__func__",
    "classmethod": "__func__",
    "property": "fget",
    "partial": "func",
}


def _variables_inside(function: FunctionType) -> list[Variable]:
    """Returns the cells of the function's closure."""
    return [Variable(cell, _CELL) for cell in function.__closure__ or ()]


def _is_scope(value: Any) -> bool:
    if issubclass(type(value), ModuleType):
        return not is_library(vars(value).get("__name__"))
    return issubclass(type(value), type) and not is_library(value.__module__)


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> _Names:
    names = _Names({code}, set(), set(), set())
    for each in dis.get_instructions(code):
        if each.opname.endswith("_GLOBAL"):
            names.globals.add(each.argval)
        elif each.opname.endswith(("_ATTR", "_METHOD")) or each.opname == "IMPORT_NAME":
            names.attributes.add(each.argval)
        if each.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            names.assigned.add(each.argval)
    for inner in code.co_consts:
        for ours, theirs in zip(names, _names_in(inner) if type(inner) is CodeType else (), strict=False):
            ours |= theirs  # type: ignore[operator]
    return names
