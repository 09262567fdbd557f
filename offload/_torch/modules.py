"""The insides of `nn.Module`."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from types import FrameType
from typing import Any

import torch

_CALL_MODULE = torch.nn.Module._call_impl.__code__
_FUNCTIONAL_CALL = torch.nn.utils.stateless._functional_call.__code__
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_own_hooks = attrgetter(*_MODULE_HOOKS)
_global_hooks = attrgetter(*(f"_global{name}" for name in _MODULE_HOOKS))


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def persistent_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the module's own buffers that belong in a checkpoint."""
    return {
        name: each for name, each in module._buffers.items() if name not in module._non_persistent_buffers_set
    }


class _ReportingDict(dict[str, Any]):
    report: Callable[[], None]

    def __setitem__(self, name: str, tensor: Any) -> None:
        super().__setitem__(name, tensor)
        self.report()


@contextlib.contextmanager
def reporting_assignments(
    modules: Iterable[torch.nn.Module], report: Callable[[torch.nn.Module], None]
) -> Iterator[None]:
    """Calls `report` whenever one of the modules has been given a parameter or a buffer.

    Torch's registration hooks wouldn't do, because diffusers and accelerate write to the modules' dicts.
    """
    places = [(module, name) for module in modules for name in ("_parameters", "_buffers")]
    try:
        for module, name in places:
            vars(module)[name] = tensors = _ReportingDict(vars(module)[name])
            tensors.report = functools.partial(report, module)
        yield
    finally:
        for module, name in places:
            vars(module)[name] = dict(vars(module)[name])


def is_in_functional_call() -> bool:
    return any(frame.f_code is _FUNCTIONAL_CALL for frame, _ in traceback.walk_stack(sys._getframe()))


def module_hooks(module: torch.nn.Module | None) -> list[Any]:
    """Those around its forward and backward. For `None`, those around every module's."""
    tables = _global_hooks(torch.nn.modules.module) if module is None else _own_hooks(module)
    return [hook for table in tables for hook in table.values()]


def call_attribute(module: torch.nn.Module) -> str:
    """The attribute that a call goes to: `forward`, or after `module.compile()` the compiled call."""
    return "forward" if module._compiled_call_impl is None else "_compiled_call_impl"


OUTSIDE_HOOKS = "_call_impl"
"""The attribute to wrap for a call of the module before it has run its hooks and looked `forward` up."""


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    """Whether FSDP1 or FSDP2 gathers its weights, for it or for a module that it is a part of."""
    return "_is_fsdp_managed_module" in vars(module)


def calling_modules(frame: FrameType | None) -> list[torch.nn.Module]:
    """The modules whose calls led to `frame`, innermost first."""
    modules = []
    while frame is not None:
        if frame.f_code is _CALL_MODULE:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    return modules


def keywords_of_module_call() -> dict[str, Any]:
    """For a global forward pre-hook, which torch doesn't tell them."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _CALL_MODULE:
        frame = frame.f_back
    return dict(frame.f_locals["kwargs"]) if frame else {}
