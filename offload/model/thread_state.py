"""A snapshot of the settings that a forward runs under, such as autocast and the choice of kernels."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from offload._torch.runtime import (
    KERNEL_SETTINGS,
    ParametrizationCache,
    determinism,
    function_modes,
    is_any_autocast_enabled,
    set_function_modes,
)

_AUTOCAST_DEVICES = ("cpu", "cuda")


_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [
    *KERNEL_SETTINGS,
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (determinism, lambda state: torch.use_deterministic_algorithms(state[0], warn_only=state[1])),
    (function_modes, set_function_modes),
    (ParametrizationCache, ParametrizationCache.restore),
]
_GETTERS = [get for get, _ in _SETTINGS]


class ThreadState:
    """A second run needs this, since backward runs outside forward's `with` blocks, or on another thread."""

    def __init__(self) -> None:
        self._values = list(map(operator.call, _GETTERS))
        self._autocast_dtypes = list(map(torch.get_autocast_dtype, _AUTOCAST_DEVICES))
        self._autocasts_on = (
            tuple(filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)) if is_any_autocast_enabled() else ()
        )
        self._caches_casts = torch.is_autocast_cache_enabled()

    def is_current(self) -> bool:
        return vars(ThreadState()) == vars(self)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Applies the settings for the block. Many are the whole process's, so it sets only what differs."""
        with contextlib.ExitStack() as undo:
            for (get, set_to), wanted in zip(_SETTINGS, self._values, strict=True):
                if (present := get()) != wanted:
                    undo.callback(set_to, present)
                    set_to(wanted)
            for device, dtype in zip(_AUTOCAST_DEVICES, self._autocast_dtypes, strict=True):
                enabled = device in self._autocasts_on
                if (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)) != (dtype, enabled):
                    undo.enter_context(torch.autocast(device, dtype, enabled, self._caches_casts))
            yield
