"""Guards that hide our own operators from autograd, from modes and from Dynamo."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from operator import or_
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

_C: Any = torch._C

_Function = TypeVar("_Function", bound=Callable[..., Any])

NO_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl

_Key = _C.DispatchKey
_VERSIONING = _Key.ADInplaceOrView
_VERSIONING_ONLY = _C.DispatchKeySet(_VERSIONING)
_PLAIN_INCLUDED = _C.DispatchKeySet(_Key.BackendSelect) | _VERSIONING_ONLY
_PLAIN_EXCLUDED = functools.reduce(
    or_,
    map(
        _C.DispatchKeySet,
        (
            _Key.Python,
            _Key.PythonTLSSnapshot,
            _Key.AutogradFunctionality,
            _Key.AutogradOther,
            _Key.AutogradNestedTensor,
            _Key.AutocastCPU,
            _Key.AutocastCUDA,
        ),
    ),
)

# These would first copy a conjugate, negative or zero tensor's values.
_WITHOUT_FALLBACKS = functools.reduce(
    or_, map(_C.DispatchKeySet, (_Key.Conjugate, _Key.Negative, _Key.ZeroTensor)), _PLAIN_EXCLUDED
)


def plain_dispatch() -> contextlib.AbstractContextManager[None]:
    """Operators reach their kernels unseen by autograd, modes and transforms. Views still share versions."""
    guard: contextlib.AbstractContextManager[None] = _C._ForceDispatchKeyGuard(
        _PLAIN_INCLUDED, _PLAIN_EXCLUDED
    )
    return guard


class unobserved:
    """Our own bookkeeping: `plain_dispatch`, and no function mode sees it either."""

    def __enter__(self) -> None:
        self._guards = plain_dispatch(), without_torch_function()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def swapping_data() -> contextlib.AbstractContextManager[None]:
    """Like `plain_dispatch`, for `detach` and `.data = ...` alone, which `observe_data_assignment` misses."""
    guard: contextlib.AbstractContextManager[None] = _C._ForceDispatchKeyGuard(
        _VERSIONING_ONLY, _WITHOUT_FALLBACKS
    )
    return guard


def detach_with_version(tensor: torch.Tensor) -> torch.Tensor:
    """Inside a dispatch mode, a bare `detach` gets a version counter of its own, and misses every change."""
    if not _C._dispatch_tls_is_dispatch_key_excluded(_VERSIONING):
        return tensor.detach()
    with _C._SetExcludeDispatchKeyGuard(_VERSIONING, False):
        return tensor.detach()


def without_torch_function() -> contextlib.AbstractContextManager[None]:
    guard: contextlib.AbstractContextManager[None] = _C.DisableTorchFunction()
    return guard


def without_subclass_overrides() -> contextlib.AbstractContextManager[None]:
    """Function modes still apply."""
    guard: contextlib.AbstractContextManager[None] = _C.DisableTorchFunctionSubclass()
    return guard


def not_intercepted() -> contextlib.AbstractContextManager[None]:
    guard: contextlib.AbstractContextManager[None] = _C._DisableTorchDispatch()
    return guard


def dispatch_modes_off() -> contextlib.AbstractContextManager[object]:
    """Unlike with `not_intercepted`, tensor subclasses work, and so does a mode that is entered inside."""
    return _disable_current_modes()


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """New tensors have version counters, and can join a graph later. Gradients stay off if they were."""
    builds_graph = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(builds_graph):
        yield


def has_torch_dispatch(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def never_compiled(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, without the seconds and the memory that importing Dynamo costs."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    function._torchdynamo_disable_msg = "offload runs outside compiled graphs"  # type: ignore[attr-defined]
    return function
