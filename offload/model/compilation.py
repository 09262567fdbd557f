"""Lets our wrappers work under `torch.compile`: our code runs outside Dynamo, and the modules' code inside.

A wrapper that has work to do breaks the graph, and calls `outside_compiler`. That hands the wrapper the
module's code as a `CompiledForward`, which applies the user's compilation wherever it is called: in forward,
in a layer's second run, and on each tile. For a model that is compiled whole, with tiles on:

    model.forward               compiled, up to each wrapper
      the layer's wrapper       plain Python
        layer.forward           compiled, with the same graphs for all layers of a class
          the MLP's wrapper     plain Python
            mlp.forward         compiled, and called for each tile

A wrapper that is idle, such as that of an MLP that needs no tiles, is traced through and breaks no graph.
"""

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from offload._torch.autograd import current_backward
from offload._torch.compiler import (
    Compiler,
    breaks_graph,
    compiler_of_callers,
    is_refused_break,
    keep_order_of_graphs,
    only_inlined,
    recompile_limits,
    recompile_limits_of,
    set_callback,
)
from offload.errors import OffloadError

Forward = Callable[..., Any]
Around = Callable[[nn.Module, Forward, tuple[Any, ...], dict[str, Any]], Any]
"""Gets the module, its own forward, and the call's arguments."""


class _Thread(threading.local):
    def __init__(self) -> None:
        # These have no defaults on the class, which torch 2.11's Dynamo would read in place of the thread's.
        self.is_uncompiled = False
        self.copies_context = False
        self.users_limits: list[int] | None = None
        """The recompile limits as the program has set them. It is `None` outside of any `CompiledForward`."""
        self.deferred: tuple[nn.Module, Compiler] | None = None
        """A module that is compiled by hand, and whose call is on its way to our wrapper."""

    @contextlib.contextmanager
    def setting(self, name: str, value: object) -> Iterator[None]:
        before = getattr(self, name)
        try:
            setattr(self, name, value)
            yield
        finally:
            setattr(self, name, before)


_thread = _Thread()
_compiled_modules: weakref.WeakKeyDictionary[type, weakref.WeakSet[nn.Module]] = weakref.WeakKeyDictionary()
_compilers_for_backward: weakref.WeakKeyDictionary[nn.Module, Compiler] = weakref.WeakKeyDictionary()
"""For the modules that a checkpoint may call again in backward, where no `torch.compile` is in force."""


class CompiledForward:
    """A module's own code, together with the compilation that was in force when the module was called."""

    def __init__(self, module: nn.Module, forward: Forward, compiler: Compiler) -> None:
        self.compiler, self._forward, self._name = compiler, forward, type(module).__name__
        self._modules_of_class = _compiled_modules.setdefault(type(module), weakref.WeakSet())
        self._modules_of_class.add(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.is_uncompiled:
            return self._forward(*args, **kwargs)
        if _thread.copies_context:
            return contextvars.copy_context().run(self._call_compiled, args, kwargs)
        return self._call_compiled(args, kwargs)

    def _call_compiled(self, args: Any, kwargs: dict[str, Any]) -> Any:
        limits = _thread.users_limits or recompile_limits()
        # Layers that differ, as by their index into a key-value cache, need graphs of their own. Dynamo
        # counts those together, and would leave all but the first few layers uncompiled.
        shared_limits = [each * len(self._modules_of_class) for each in limits]
        try:
            with _thread.setting("users_limits", limits), recompile_limits_of(shared_limits):
                return self.compiler.call(self._forward, args, kwargs)
        except Exception as error:
            if not is_refused_break(error):
                raise
            raise OffloadError(
                f"{self._name} is compiled with fullgraph=True, but a module in it is recomputed, tiled or "
                "streamed, and that takes a graph break. Compile with fullgraph=False."
            ) from error


@breaks_graph
def outside_compiler(around: Around, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
    """Calls `around` with Dynamo off. If the call was being compiled, `around` gets a `CompiledForward`."""
    callback = set_callback(None)
    try:
        if compiler := _compiler_for(module, is_dynamo_on=callback is not None):
            forward = CompiledForward(module, forward, compiler)
        return around(module, forward, args, kwargs)
    finally:
        set_callback(callback)


def _compiler_for(module: nn.Module, is_dynamo_on: bool) -> Compiler | None:
    if _thread.is_uncompiled:
        return None
    compiler = None
    if _thread.deferred and _thread.deferred[0] is module:
        compiler = _thread.deferred[1]
    elif is_dynamo_on or _thread.users_limits:
        compiler = compiler_of_callers()
    if current_backward() != -1:
        return compiler or _compilers_for_backward.get(module)
    if compiler and not is_dynamo_on:
        _compilers_for_backward[module] = compiler
    elif _compilers_for_backward:
        _compilers_for_backward.pop(module, None)
    return compiler


def deferred_to(module: nn.Module, compiler: Compiler) -> contextlib.AbstractContextManager[None]:
    """Inside the block, our wrappers on the module compile its code, although Dynamo is off."""
    return _thread.setting("deferred", (module, compiler))


def uncompiled() -> contextlib.AbstractContextManager[None]:
    """Inside the block, wrapped modules run uncompiled. A probe must see each operator, on odd shapes."""
    return _thread.setting("is_uncompiled", True)


def compiling_in_copied_context() -> contextlib.AbstractContextManager[None]:
    """Inside the block, compiled code runs in a copy of the context variables.

    Torch keeps the compiler's settings in such variables. Their changes would pass for a tile's side effects.
    """
    return _thread.setting("copies_context", True)


def is_uncompiled() -> bool:
    return _thread.is_uncompiled


@only_inlined
def is_traced_inside_wrapper() -> bool:
    """Whether Dynamo is tracing the caller as a part of a wrapped module's code."""
    return torch.compiler.is_compiling() and _thread.users_limits is not None


def prepare_to_repeat(module: nn.Module, forward: Forward, arguments: Iterable[Any]) -> None:
    """Call this before running a module's code several times, or with weights that move."""
    if not isinstance(forward, CompiledForward):
        return
    if forward.compiler.uses_cuda_graphs and any(
        isinstance(each, Tensor) and each.is_cuda for each in arguments
    ):
        raise OffloadError(
            f"{type(module).__name__} is compiled with CUDA graphs, which overwrite their outputs at the "
            "next call and keep their memory, so it can't be recomputed, tiled or streamed. Compile with "
            "mode='default' or mode='max-autotune-no-cudagraphs'."
        )
    keep_order_of_graphs()
