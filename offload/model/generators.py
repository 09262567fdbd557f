"""Saves and restores random generators, and finds out whether a forward draws from the shared ones."""

import contextlib
import ctypes
import functools
import random
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from offload._native import have_same_bytes
from offload._torch.dispatch import never_compiled

PYTHON_GENERATORS: tuple[Any, ...] = (random, np.random)
"""Every thread draws from these two."""

_KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_SHARED_INSTANCES = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
_Mt19937 = ctypes.c_char * (624 * 4 + 4)
# CPython's generator is an object's header, and then its state.
_PYTHONS_MEMORY = _Mt19937.from_address(id(_SHARED_INSTANCES[0]) + object.__basicsize__)
_last_states: dict[Any, tuple[object, Any]] = {}


def is_generator(value: object) -> bool:
    """Not `isinstance`, which would wake lazy proxies."""
    is_instance = issubclass(type(value), _KINDS) and type(value) is not random.SystemRandom
    return is_instance or value is random or value is np.random


def torch_generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """The default ones of the CPU and of these devices."""
    gpus = {device.index for device in devices if device.type == "cuda"}
    return [torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)]


class RandomState:
    def __init__(self, generators: Iterable[Any]) -> None:
        self._states = [(generator, _state_of(generator)) for generator in generators]

    def __bool__(self) -> bool:
        return bool(self._states)

    def forget_unused(self, others_use: Iterable[Any] = ()) -> None:
        """Keeps only the generators that have moved since, unless it was other threads that moved them."""
        self._states = [
            (generator, state)
            for generator, state in self._states
            if generator not in others_use and not _are_equal(state, _state_of(generator))
        ]

    def restore(self) -> None:
        for generator, state in self._states:
            _set_state(generator, state)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        present = RandomState(generator for generator, _ in self._states)
        try:
            self.restore()
            yield
        finally:
            present.restore()


class DrawFinder:
    """Inside the `with`, looks for code on this thread that uses Python's or NumPy's shared generator.

    Their states can't tell: a data loader's thread moves them too, and would repeat its samples if they were
    rewound under it.
    """

    def __init__(self) -> None:
        # A profiler's function can't always be put back, so under one we assume the worst.
        self.may_draw = self._is_profiled = sys.getprofile() is not None
        self._seen: set[CodeType] = set()
        self._importing: FrameType | None = None

    def __enter__(self) -> None:
        if not self._is_profiled:
            sys.setprofile(self._on_event)

    def __exit__(self, *_: object) -> None:
        if not self._is_profiled:
            sys.setprofile(None)

    @never_compiled
    def _on_event(self, frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        if self._importing:
            self._importing = None if event == "return" and frame is self._importing else self._importing
        elif event == "call" and code.co_name == "<module>":
            self._importing = frame
        elif event == "call" and code not in self._seen:
            self._seen.add(code)
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "offload"):
                self.may_draw |= any(
                    _leads_to_shared(each, frame.f_globals.get(each)) for each in code.co_names
                )


def _leads_to_shared(name: str, value: object) -> bool:
    owner = getattr(value, "__self__", None) if type(value).__name__.endswith("method") else value
    return name == "random" or any(owner is each for each in (*PYTHON_GENERATORS, *_SHARED_INSTANCES))


def _state_of(generator: Any) -> Any:
    if generator is random or generator is np.random:
        return _shared_state(generator)
    if issubclass(type(generator), torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def _shared_state(generator: Any) -> Any:
    """Copying one is slow, so the last copy serves for as long as the generator's memory is the same."""
    if generator is random:
        memory, spare = _PYTHONS_MEMORY, _SHARED_INSTANCES[0].gauss_next
    elif type(bits := np.random.get_bit_generator()) is np.random.MT19937:  # type: ignore[attr-defined]
        memory, spare = _memory_of(bits), None
    else:
        return np.random.get_state(legacy=False)
    last = _last_states.get(generator)  # Its bytearray compares with the memory in place.
    # NumPy hands out a spare normal deviate without touching that memory.
    if last is None or last[0] != (memory, spare) or (generator is np.random and last[1]["has_gauss"]):
        state = random.getstate() if generator is random else np.random.get_state(legacy=False)
        last = _last_states[generator] = (bytearray(memory), spare), state
    return last[1]


@functools.lru_cache(maxsize=1)
def _memory_of(bits: np.random.MT19937) -> Any:
    return _Mt19937.from_address(bits.ctypes.state_address)


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def _are_equal(before: Any, now: Any) -> bool:
    if before is now:
        return True
    if isinstance(before, torch.Tensor):
        return have_same_bytes(before, now)  # An operator would take several times as long.
    if isinstance(before, dict):
        return all(_are_equal(before[key], now[key]) for key in before)
    return bool((before == now).all() if isinstance(before, np.ndarray) else before == now)
