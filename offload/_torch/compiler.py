"""Steps out of `torch.compile`, and turns the same compilation on again for a module's own code.

Dynamo compiles each Python frame that starts while its *callback* is installed on the thread, and
`torch.compile` installs that for the length of a call. Nothing here imports Dynamo: a `Compiler` exists only
once the program has compiled something.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

import torch
from torch import nn

_C: Any = torch._C
_frames = _C._dynamo.eval_frame
_Function = TypeVar("_Function", bound=Callable[..., Any])

_EVAL_FRAME = "torch._dynamo.eval_frame"
_NEEDS_BREAK = "offload recomputes, tiles or streams this module, which takes a graph break"
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
_LIMITS = ("recompile_limit", "accumulated_recompile_limit")

set_callback: Callable[[object], object] = _frames.set_eval_frame
"""Installs Dynamo's callback on this thread, or `None` for no compilation, and returns the one before."""


def only_inlined(function: _Function) -> _Function:
    """Dynamo traces through the function as a part of its caller, but never starts a graph at it.

    The functions that it calls are compiled as usual.
    """
    actions = _frames._FrameAction
    _frames.set_code_exec_strategy(
        function.__code__, _frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    )
    return function


def breaks_graph(function: _Function) -> _Function:
    """Dynamo never traces the function. Unlike with `never_compiled`, its callback stays installed."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    function._torchdynamo_disable_msg = _NEEDS_BREAK  # type: ignore[attr-defined]
    return only_inlined(function)


def is_refused_break(error: Exception) -> bool:
    """Whether this is Dynamo's error for a call of a `breaks_graph` function under `fullgraph=True`."""
    return type(error).__module__ == "torch._dynamo.exc" and _NEEDS_BREAK in str(error)


@only_inlined
def is_exporting() -> bool:
    """Whether `torch.export` is running. Torch 2.11's Dynamo takes the public function to be always true."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


class Compiler:
    """One call of `torch.compile`, with its backend and all of its options."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._entries: dict[CodeType | None, Callable[..., Any]] = {}
        backend = sys.modules[_EVAL_FRAME].innermost_backend(context.callback)
        self.uses_cuda_graphs = getattr(backend, "compiler_name", None) == "cudagraphs" or bool(
            (context.compiler_config or {}).get("triton.cudagraphs")
        )

    @staticmethod
    def of(context: Any) -> "Compiler":
        if "_offload_compiler" not in vars(context):
            context._offload_compiler = Compiler(context)
        compiler: Compiler = context._offload_compiler
        return compiler

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls the function compiled. Dynamo keeps graphs by their code, so equal layers share them."""
        code = _code_of_stock_forward(function)
        if code not in self._entries:
            self._entries[code] = self._context(_call if code is None else _traced_call(code.co_qualname))
        return self._entries[code](function, args, kwargs)


@only_inlined
def _call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _code_of_stock_forward(function: Any) -> CodeType | None:
    """Dynamo starts no graph at the `forward` of torch's own modules, so that needs a caller to trace."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    return code if code and code.co_name == "forward" and _is_skipped(code) else None


@functools.cache
def _is_skipped(code: CodeType) -> bool:
    return bool(torch._dynamo.trace_rules.check(code))


@functools.cache
def _traced_call(name: str) -> Callable[..., Any]:
    """Returns a copy of `_call` that is compiled. It has its own code, and so its own recompile limit."""
    return FunctionType(_call.__code__.replace(co_name=name.replace(".", "_")), globals())


def compiler_of_callers() -> Compiler | None:
    """Returns the innermost `torch.compile` on the stack, unless `torch.compiler.disable` is inside that.

    Torch's `checkpoint` disables Dynamo as well, but only because it couldn't be traced. That doesn't count.
    """
    callee: FrameType = sys._getframe()
    while frame := callee.f_back:
        if frame.f_globals.get("__name__") == _EVAL_FRAME:
            if frame.f_code.co_name == "compile_wrapper":
                return Compiler.of(frame.f_locals["self"])
            if frame.f_code.co_name == "_fn" and callee.f_globals.get("__name__") != "torch.utils.checkpoint":
                return None
        callee = frame
    return None


def original_module(module: nn.Module) -> nn.Module:
    """Returns the module that was given to `torch.compile`, if this is its result, or else the module."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else original_module(inner)


def own_compilation(module: nn.Module) -> tuple[Compiler, Callable[..., Any]] | None:
    """Returns the compiler and the plain call of a module from `torch.compile`, or after its `compile()`."""
    call: Any = vars(module).get("forward") if "_orig_mod" in module._modules else module._compiled_call_impl
    while call is not None:
        if isinstance(call, FunctionType) and call.__code__.co_name == "compile_wrapper":
            cells = dict(zip(call.__code__.co_freevars, call.__closure__ or (), strict=True))
            return Compiler.of(cells["self"].cell_contents), cells["fn"].cell_contents
        call = getattr(call, "__wrapped__", None)
    return None


def keep_order_of_graphs() -> None:
    """From now on, a call runs the oldest graph that suits it, and so a repeated call runs the same one.

    By default the latest graph comes first. One for dynamic shapes, compiled between a layer's two runs,
    would then serve the second, and save other tensors (https://github.com/pytorch/pytorch/issues/166926).
    """
    _frames._set_lru_cache(False)


def recompile_limits() -> list[int]:
    return [getattr(torch._dynamo.config, name) for name in _LIMITS]


@contextlib.contextmanager
def recompile_limits_of(least: list[int]) -> Iterator[None]:
    """Raises Dynamo's limits on the graphs for one function, for the block."""
    config, before = torch._dynamo.config, recompile_limits()
    raised = [(name, old, new) for name, old, new in zip(_LIMITS, before, least, strict=True) if new > old]
    try:
        for name, _, new in raised:
            setattr(config, name, new)
        yield
    finally:
        for name, old, _ in raised:
            setattr(config, name, old)
