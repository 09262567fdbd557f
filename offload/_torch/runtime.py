"""The settings, streams and allocators of this thread and process."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.utils import parametrize

from offload._torch.dispatch import unobserved

_C: Any = torch._C


def function_modes() -> list[Any]:
    """The `TorchFunctionMode`s in force, outermost first. The default device is one."""
    count = _C._len_torch_function_stack()
    return [_C._get_function_stack_at(place) for place in range(count)] if count else []


def set_function_modes(modes: Sequence[Any]) -> None:
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def determinism() -> tuple[bool, bool]:
    """The arguments of `use_deterministic_algorithms`: `mode` and `warn_only`."""
    return _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()


class ParametrizationCache:
    """What `parametrize.cached()` holds. Two are equal if they hold the very same tensors."""

    def __init__(self) -> None:
        self._depth, self._weights = parametrize._cache_enabled, parametrize._cache.copy()

    def __eq__(self, other: Any) -> bool:
        ids = ({key: id(weight) for key, weight in each._weights.items()} for each in (self, other))
        return bool(self._depth == other._depth and next(ids) == next(ids))

    def restore(self) -> None:
        parametrize._cache_enabled, parametrize._cache = self._depth, self._weights.copy()


def _setting(getter: str, setter: str, *key: str) -> list[tuple[Callable[[], Any], Callable[[Any], None]]]:
    if not hasattr(_C, getter):
        return []
    get, set_to = getattr(_C, getter), getattr(_C, setter)
    return [(functools.partial(get, *key), functools.partial(set_to, *key)) if key else (get, set_to)]


KERNEL_SETTINGS = [
    *(
        setting
        for kernel in ("flash", "mem_efficient", "math", "cudnn", "overrideable", "fa3", "fa4")
        for setting in _setting(f"_get_{kernel}_sdp_enabled", f"_set_sdp_use_{kernel}")
    ),
    *(
        setting
        for name in ("sdp_priority_order", "cudnn_enabled", "cudnn_deterministic", "mkldnn_enabled")
        for setting in _setting(f"_get_{name}", f"_set_{name}")
    ),
    *(
        setting
        for key in (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"))
        for setting in _setting("_get_fp32_precision_getter", "_set_fp32_precision_setter", *key)
    ),
]
"""A getter and a setter for each switch that chooses a kernel, such as those of `sdpa_kernel`."""


@functools.cache
def settle_attention_priorities(device: torch.device) -> None:
    """Makes torch choose an attention kernel once, so that a snapshot of its priorities stays true.

    On an H100 and later, the first such choice moves cuDNN to the front of a global order. A snapshot from
    before that would give a second run another kernel than the first had.
    """
    with unobserved(), warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
        # It warns and raises if the program has turned off every kernel that suits this sample.
        query = torch.empty(1, 1, 8, 8, device=device)
        torch._fused_sdp_choice(query, query, query)


is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled


def is_function_transform_active() -> bool:
    """Whether this code runs under `vmap`, `jvp` or the like, or under forward-mode differentiation."""
    return bool(_C._are_functorch_transforms_active()) or torch.autograd.forward_ad._current_level >= 0


def profiler_range(name: str) -> contextlib.AbstractContextManager[object]:
    if _C._autograd._profiler_enabled():
        return torch.profiler.record_function(name)
    return contextlib.nullcontext()


@contextlib.contextmanager
def not_profiled() -> Iterator[None]:
    """Hides this thread's operators from the profiler, whose results refer to each argument that it sees."""
    try:
        _C._autograd._enable_record_function(False)
        yield
    finally:
        _C._autograd._enable_record_function(True)


def current_stream_handle(device_index: int) -> int:
    handle: int = _C._cuda_getCurrentRawStream(device_index)
    return handle


def pinned_bytes() -> int:
    """What torch's allocator of pinned memory has handed out."""
    if not torch.cuda.is_initialized():
        return 0
    stats = torch.cuda.host_memory_stats()
    return int(stats.get("active_bytes.current", stats.get("allocated_bytes.current", 0)))


is_jit_tracing: Callable[[], bool] = _C._is_tracing
"""Whether `torch.jit.trace` is recording this thread's operators."""
