"""Every private torch API that the package uses, and a check that they behave as it expects."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from offload.errors import OffloadError

_C: Any = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])

Operator = Any
"""One overload of an ATen operator, which can be called."""

Handler = Callable[[Operator, Sequence[Any], Mapping[str, Any]], Any]
Hook = Callable[[Any], Any]

_DENSE_KEYS = {"ADInplaceOrView", "Conjugate", "Negative"} | {
    prefix + device for prefix in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")
}


class Dense(NamedTuple):
    """What a plain strided tensor on CPU or CUDA has besides its storage and geometry."""

    cuda: bool
    conjugate: bool
    negative: bool


class StorageHolder(Protocol):
    storage: torch.UntypedStorage | None


_dense_by_keys: dict[int, Dense | None] = {}


def as_dense(tensor: torch.Tensor) -> Dense | None:
    """`None` for anything else. Dispatch keys are allow-listed, so kinds yet to be invented are safe."""
    keys = _C._dispatch_keys(tensor)
    bits = keys.raw_repr()
    if bits not in _dense_by_keys:
        names = set(repr(keys).removeprefix("DispatchKeySet(").removesuffix(")").split(", "))
        dense = Dense("CUDA" in names, "Conjugate" in names, "Negative" in names)
        _dense_by_keys[bits] = dense if names <= _DENSE_KEYS else None
    return _dense_by_keys[bits]


def holds_alone(holder: StorageHolder) -> bool:
    """Whether `holder.storage` is the only reference to its storage, from C++ and from Python.

    All Python holders share one storage object, which counts once in C++, hence the second test. The two
    references there are the holder's and the argument's.
    """
    return (
        holder.storage is not None
        and _C._storage_Use_Count(holder.storage._cdata) == 1
        and sys.getrefcount(holder.storage) == 2
    )


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def negative_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def is_recomputing() -> bool:
    """Whether this is a backward pass that will use at once whatever it saves.

    One that builds a graph for double backward won't. That shows only as keeping the graph, which
    `retain_graph` does too, so a checkpoint's own node is told by its name.
    """
    if _C._current_graph_task_id() == -1:
        return False
    if not _C._autograd._get_current_graph_task_keep_graph():
        return True
    return "Checkpoint" in type(_C._current_autograd_node()).__name__


def current_backward() -> int:
    """A number for the backward pass that this thread works for, or -1."""
    backward: int = _C._current_graph_task_id()
    return backward


def current_node() -> object:
    """The autograd node whose backward is running."""
    return _C._current_autograd_node()


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the current backward pass ends, unless it ends with an exception."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_transform() -> bool:
    """Whether a `torch.func` transform would wrap the tensors made here."""
    active: bool = _C._are_functorch_transforms_active()
    return active


def outside_transforms() -> contextlib.AbstractContextManager[None]:
    guard: contextlib.AbstractContextManager[None] = _C._DisableFuncTorch()
    return guard


def profiler_range(name: str) -> contextlib.AbstractContextManager[object]:
    if _C._autograd._profiler_enabled():
        return torch.profiler.record_function(name)
    return contextlib.nullcontext()


def current_stream_handle(device_index: int) -> int:
    handle: int = _C._cuda_getCurrentRawStream(device_index)
    return handle


def never_compiled(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, without the seconds and the memory that importing Dynamo costs."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    function._torchdynamo_disable_msg = "offload runs outside compiled graphs"  # type: ignore[attr-defined]
    return function


_observers: list[torch.library.Library] = []
_AFTER_BACKEND_SELECT = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)


def observe_operator(operator: Operator, observer: Callable[..., None]) -> None:
    """Calls `observer` with the operator's arguments before each call of it, on any thread.

    Unlike a dispatch mode, this costs other operators nothing. Every call passes the `BackendSelect` key,
    where only factory functions have a kernel of their own.
    """

    @never_compiled
    def kernel(keys: Any, *args: Any) -> Any:
        observer(*args)
        return operator.redispatch(keys & _AFTER_BACKEND_SELECT, *args)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, kernel, "BackendSelect", with_keyset=True)
    _observers.append(library)  # The registration ends with this object.


class _Interceptor(TorchDispatchMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    def __torch_dispatch__(
        self, func: Operator, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return self._handler(func, args, kwargs or {})


def intercepted_by(handler: Handler) -> contextlib.AbstractContextManager[object]:
    """Every operator, in backward too, goes to `handler`, which runs it."""
    return _Interceptor(handler)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is one strided view of one storage."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and _C._has_storage(tensor)
        and not tensor.is_nested
    )


def is_view(operator: Operator) -> bool:
    return bool(operator.is_view) or operator is torch.ops.aten._unsafe_view.default


def makes_only_new_tensors(operator: Operator) -> bool:
    return not (is_view(operator) or operator._schema.is_mutable)


def count_flops(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
    """Of matrix products and convolutions. Anything else counts as none."""
    # Slow to import, and only the planner needs it.
    from torch.utils.flop_counter import flop_registry

    if operator is torch.ops.aten._grouped_mm.default:
        left, right = args[:2]
        return int(2 * left.numel() * right.shape[-1])
    formula = flop_registry.get(operator.overloadpacket)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def innermost_hooks() -> tuple[Hook, Hook]:
    """The pack and unpack hooks that are in force."""
    hooks: tuple[Hook, Hook] = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks


def not_intercepted() -> contextlib.AbstractContextManager[None]:
    guard: contextlib.AbstractContextManager[None] = _C._DisableTorchDispatch()
    return guard


class _Probe:
    storage: torch.UntypedStorage | None = None


@functools.cache
def self_check() -> None:
    """Raises if this torch would let the engine take a storage that is in use, or none at all."""
    try:
        with torch.inference_mode(False), not_intercepted():
            passed = _private_apis_work()
    except (AttributeError, TypeError) as error:
        raise OffloadError(f"torch {torch.__version__} lacks an API that offload needs: {error}") from error
    if not passed:
        raise OffloadError(f"torch {torch.__version__} counts references in a way that offload doesn't know")


def _private_apis_work() -> bool:
    is_recomputing()
    tensor = torch.empty(1, device="cpu")
    dense = as_dense(tensor)
    probe = _Probe()
    probe.storage = tensor.untyped_storage()
    alone_beside_tensor = holds_alone(probe)
    del tensor
    second_holder = probe.storage
    alone_beside_holder = holds_alone(probe)
    del second_holder
    return dense is not None and holds_alone(probe) and not (alone_beside_tensor or alone_beside_holder)
