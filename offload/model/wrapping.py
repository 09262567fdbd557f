"""Replaces a module's `forward` in a way that survives `copy.deepcopy`, `torch.save` and other wrappers."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from offload._torch.compiler import is_exporting, only_inlined, original_module, own_compilation
from offload._torch.modules import call_attribute
from offload.model.compilation import Around as Around
from offload.model.compilation import Forward as Forward
from offload.model.compilation import deferred_to, is_uncompiled, outside_compiler

_wrappings: weakref.WeakKeyDictionary[Forward, "weakref.ref[Wrapping]"] = weakref.WeakKeyDictionary()


class Wrapping:
    """Sends calls of `module.forward` to `around`, inside the module's hooks, until `remove` is called.

    Module hooks wouldn't do: they miss a Ctrl-C, and can't run a forward twice.
    """

    def __init__(
        self,
        module: nn.Module,
        around: Around,
        attribute: str = "forward",
        is_idle: Callable[[], bool] = lambda: False,
        is_idle_for: Callable[[Sequence[Any]], bool] = lambda arguments: False,
    ) -> None:
        """`torch.compile` traces past the wrapper while it `is_idle`, or `is_idle_for` a call's arguments.

        Dynamo must be able to trace both tests too.
        """
        self.around: Around | None = around
        self.module, self.is_idle, self._is_idle_for = module, is_idle, is_idle_for
        self._attribute = attribute
        self._install()

    @only_inlined
    def call(self, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.around is None or (
            torch.compiler.is_compiling()
            and (is_exporting() or self.is_idle() or self._is_idle_for([*args, *kwargs.values()]))
        ):
            return forward(*args, **kwargs)
        return outside_compiler(self.around, module, forward, args, kwargs)

    def reinstall_if_replaced(self) -> None:
        """Wraps the new `forward`, if someone has assigned one that doesn't lead to this wrapper."""
        if self.around and self not in wrappings_on(self.module):
            self._install()

    def remove(self) -> None:
        self.around = None
        attributes = vars(self.module)
        # If someone has wrapped `forward` again, ours has to stay beneath theirs, and only passes calls on.
        if attributes.get(self._attribute) is self._wrapper:
            del attributes[self._attribute]
            if self._replaced is not None:
                attributes[self._attribute] = self._replaced

    def _install(self) -> None:
        module, attribute = self.module, self._attribute
        self._replaced = vars(module).get(attribute)
        forward = getattr(module, attribute)
        self._wrapper: Forward
        if isinstance(forward, MethodType) and forward.__self__ is module:
            # A deep copy binds a method to the new module, and pickle stores only its name.
            self._wrapper = MethodType(_wrap_method(forward.__func__, self, attribute), module)
        else:
            self._wrapper = _Wrapper(forward, self, module)
        setattr(module, attribute, self._wrapper)


class CompiledCallWrapping(Wrapping):
    """Takes the call of a module that is compiled by hand to our wrappers on its `forward`, with Dynamo off.

    They then compile the module's code. If Dynamo came upon them as it traced the module's `__call__`, it
    would have to break the graph, which `fullgraph=True` forbids.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, self._around, call_attribute(module))

    @staticmethod
    def is_missing_on(module: nn.Module) -> bool:
        is_wrapped = any(
            isinstance(each, CompiledCallWrapping) and each.around for each in wrappings_on(module)
        )
        return not is_wrapped and own_compilation(module) is not None

    def _around(self, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        original, compilation = original_module(module), own_compilation(module)
        outermost = wrapping_of(vars(original).get("forward"))
        if compilation is None or not (is_uncompiled() or (outermost and outermost.around)):
            return forward(*args, **kwargs)
        compiler, plain_call = compilation
        with deferred_to(original, compiler):
            return plain_call(*args, **kwargs)


def wrapping_of(forward: object) -> Wrapping | None:
    """Returns the wrapping that this `forward` belongs to, if it is ours."""
    if isinstance(forward, _Wrapper):
        return forward.wrapping
    function = forward.__func__ if isinstance(forward, MethodType) else forward
    return _wrappings[function]() if isinstance(function, FunctionType) and function in _wrappings else None


def forwards_of(module: nn.Module) -> Iterator[Any]:
    """Yields what has replaced the module's `forward`, and whatever each of those wraps, outermost first."""
    for attribute in dict.fromkeys((call_attribute(module), "forward")):
        forward = vars(module).get(attribute)
        while forward is not None:
            yield forward
            forward = getattr(forward, "__wrapped__", None)


def wrappings_on(module: nn.Module) -> Iterator[Wrapping]:
    return filter(None, map(wrapping_of, forwards_of(module)))


def unwrap_copy(module: nn.Module) -> None:
    """Takes off the wrappers that a deep copy shares with its original, which keeps them."""
    attributes = vars(module)
    while wrapping_of(forward := attributes.get("forward")):
        inner = forward.__wrapped__  # type: ignore[union-attr]
        attributes["forward"] = MethodType(inner, module) if isinstance(forward, MethodType) else inner


def _wrap_method(method: Forward, wrapping: Wrapping, attribute: str) -> Forward:
    @functools.wraps(method, updated=())  # Trainers read the signature.
    @only_inlined
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapping.call(module, functools.partial(method, module), args, kwargs)

    forward.__name__ = attribute
    _wrappings[forward] = weakref.ref(wrapping)
    return forward


class _Wrapper:
    """For a `forward` that is no method of the module, such as another library's wrapper."""

    __wrapped__: Forward

    def __init__(self, forward: Forward, wrapping: Wrapping, module: nn.Module) -> None:
        functools.update_wrapper(self, forward, updated=())
        self.wrapping = wrapping
        self._module = module

    @only_inlined
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.wrapping.call(self._module, self.__wrapped__, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Wrapper":
        return _Wrapper(
            copy.deepcopy(self.__wrapped__, memo), self.wrapping, copy.deepcopy(self._module, memo)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # A saved model must load on a machine that has neither this package nor the directory.
        return functools.partial, (self.__wrapped__,)
