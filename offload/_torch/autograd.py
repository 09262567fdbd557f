"""Autograd's engine, its nodes and its hooks."""

import atexit
import functools
import gc
import sys
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint

from offload._torch.dispatch import never_compiled, not_intercepted

_C: Any = torch._C
Hook = Callable[[Any], Any]

_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__

CHECKPOINT_GENERATOR = next(
    name
    for name in ("_checkpoint_without_reentrant_generator_impl", "_checkpoint_without_reentrant_generator")
    if hasattr(torch.utils.checkpoint, name)
)
"""The function in `torch.utils.checkpoint` that a non-reentrant checkpoint looks up when it is called."""

current_backward: Callable[[], int] = _C._current_graph_task_id
"""A number for the backward pass that this thread works for, or -1."""


def keeps_graph() -> bool:
    """Whether what is unpacked now may be wanted again."""
    return bool(current_backward() == -1 or _C._autograd._get_current_graph_task_keep_graph())


def is_recomputing() -> bool:
    """Whether this is a backward pass that will use at once whatever it saves.

    One that builds a graph for double backward won't. That shows only as keeping the graph, which
    `retain_graph` does too, so a checkpoint's own backward is looked for by name, on the Python stack.
    """
    if current_backward() == -1:
        return False
    if not _C._autograd._get_current_graph_task_keep_graph():
        return True
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _RUN_BACKWARD:
        if frame.f_code.co_name == "backward" and "Checkpoint" in frame.f_code.co_qualname:
            return True
        frame = frame.f_back
    return False


def is_in_custom_forward() -> bool:
    """Whether this is the forward of a `torch.autograd.Function`, which turns both kinds of gradient off."""
    return not (torch.is_grad_enabled() or _C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_in_ddp_sink() -> bool:
    """Whether this is the forward of the autograd function that DDP may pass a model's outputs through."""
    frames = traceback.walk_stack(sys._getframe()) if is_in_custom_forward() else ()
    return any(frame.f_code.co_qualname == "_DDPSink.forward" for frame, _ in frames)


def run_backward(
    outputs: tuple[torch.Tensor, ...], inputs: tuple[Any, ...], gradients: tuple[torch.Tensor, ...]
) -> Sequence[torch.Tensor | None]:
    """`torch.autograd.grad` with `allow_unused`, whose checks take as long as a small module's backward."""
    if torch.overrides.has_torch_function((*outputs, *inputs)):
        return torch.autograd.grad(outputs, inputs, gradients, allow_unused=True)
    return torch.autograd.graph._engine_run_backward(
        outputs,
        gradients,
        keep_graph=False,
        create_graph=False,
        inputs=inputs,
        allow_unreachable=True,
        accumulate_grad=False,
    )


def observe_backward_errors(observer: Callable[[Exception], None]) -> None:
    """Calls `observer` with each error that `backward` or `autograd.grad` raises, for the process's life.

    Autograd has no hook for that, so this wraps the function through which both enter the engine.
    """
    package: Any = torch.autograd
    run_engine = package._engine_run_backward

    @never_compiled
    def run_observed(*args: Any, **kwargs: Any) -> Any:
        try:
            return run_engine(*args, **kwargs)
        except Exception as error:
            observer(error)
            raise

    package._engine_run_backward = run_observed


def function_contexts() -> list[Any]:
    """Returns the live `ctx` of every `autograd.Function` but torch's and ours.

    It searches the whole heap.
    """
    every: list[Any] = torch.autograd.function.BackwardCFunction.__subclasses__()
    kinds = [
        kind for kind in every if kind._forward_cls.__module__.partition(".")[0] not in ("torch", "offload")
    ]
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds] if kinds else []


_latest_callbacks: deque[weakref.ref[Callable[[], None]]] = deque(maxlen=64)


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the current backward pass ends, unless it ends with an exception."""
    queued = functools.partial(callback)  # Only autograd holds this, so its end shows that autograd is done.
    _latest_callbacks.append(weakref.ref(queued))
    torch.autograd.Variable._execution_engine.queue_callback(queued)


@atexit.register
def _wait_until_callbacks_are_freed() -> None:
    """A GPU's autograd thread may free the callbacks after `backward()` has returned, which takes the GIL.

    If the interpreter is shutting down by then, the process aborts. So this waits, for up to a second.
    """
    deadline = time.monotonic() + 1
    while any(callback() for callback in _latest_callbacks.copy()) and time.monotonic() < deadline:
        time.sleep(0.05)


next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
"""The number that this thread's next autograd node will get."""

sequence_number_of: Callable[[Any], int] = methodcaller("_sequence_nr")


def gradient_dtypes_of(node: Any) -> set[torch.dtype]:
    """The types of the results of the operator that made this autograd node."""
    return {each.dtype for each in node._input_metadata}


def makes_only_scalars(node: Any) -> bool:
    """Of the operator that made this autograd node."""
    return all(not each.is_nested_tensor and not each.shape for each in node._input_metadata)


gradient_hooks_of: Callable[[torch.Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")


def innermost_hooks() -> tuple[Hook, Hook] | None:
    """The pack and unpack hooks that are in force."""
    hooks: tuple[Hook, Hook] | None = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks


pop_hooks: Callable[[], None] = _C._autograd._pop_saved_tensors_default_hooks
push_hooks: Callable[[Hook, Hook], None] = _C._autograd._push_saved_tensors_default_hooks


@functools.cache
def copies_unpacked_constants() -> bool:
    """Whether backward gets a copy of an unpacked tensor even if it needs no gradient. Older versions do."""
    with torch.inference_mode(False), torch.enable_grad(), not_intercepted():
        constant, variable = torch.ones(1, device="cpu"), torch.ones(1, device="cpu", requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
            node: Any = (variable * constant).grad_fn
        return node._saved_other is not constant


def is_builtin_node(caller: FrameType | None) -> bool:
    """Whether an unpack hook with this Python caller was called by one of autograd's own C++ nodes."""
    return caller is None or caller.f_code is _RUN_BACKWARD


def is_checkpoint(caller: FrameType | None) -> bool:
    return caller is not None and caller.f_globals.get("__name__") == "torch.utils.checkpoint"


def compiled_graph_of(caller: FrameType | None) -> int | None:
    """An id for the compiled graph whose backward is this caller, if it is one.

    Asking for the current node gives it a Python object, and a long chain of those overflows the stack when
    it is freed. So it is asked for only where it has one already.
    """
    if caller is None or "_aot_autograd" not in caller.f_code.co_filename:
        return None
    return id(_C._current_autograd_node())
