"""Saves and restores random generators, so that a second run draws the numbers that the first did."""

import contextlib
import ctypes
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from offload._native import have_same_bytes

PYTHON_GENERATORS: tuple[Any, ...] = (random, np.random)
"""Every thread draws from these two."""

_KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_MT19937_BYTES = 624 * 4 + 4


def is_generator(value: object) -> bool:
    """Whether it is a random generator with a state. `isinstance` would wake lazy proxies."""
    is_instance = issubclass(type(value), _KINDS) and type(value) is not random.SystemRandom
    return is_instance or value is random or value is np.random


def is_python_generator(value: Any) -> bool:
    """Whether it is a generator, or a method of one, whose draws no operator shows."""
    is_method = type(value).__name__ in ("method", "builtin_function_or_method")
    owner = getattr(value, "__self__", None) if is_method else value
    return is_generator(owner) and not isinstance(owner, torch.Generator)


def torch_generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """Returns the default generators of the CPU and of these devices."""
    gpus = {device.index for device in devices if device.type == "cuda"}
    return [torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)]


class RandomState:
    """A snapshot of some generators."""

    def __init__(self, generators: Iterable[Any]) -> None:
        self._states: list[tuple[Any, Any]] = []
        self.add(generators)

    def __bool__(self) -> bool:
        return bool(self._states)

    def add(self, generators: Iterable[Any]) -> None:
        self._states += [(generator, _state_of(generator)) for generator in generators]

    def extend(self, other: "RandomState") -> None:
        """Adds the states of a later snapshot."""
        self._states += other._states

    def forget_unused(self) -> None:
        """Keeps only the generators that have moved since."""
        self._states = [pair for pair in self._states if not _are_equal(pair[1], _state_of(pair[0]))]

    def split_off(self, generators: Iterable[Any]) -> "RandomState":
        """Moves these generators to a snapshot of their own, and returns it."""
        other, moved = RandomState(()), set(map(id, generators))
        other._states = [pair for pair in self._states if id(pair[0]) in moved]
        self._states = [pair for pair in self._states if id(pair[0]) not in moved]
        return other

    def restore(self) -> None:
        for generator, state in reversed(self._states):  # Of two states of one generator, the older wins.
            _set_state(generator, state)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Inside the block the generators are as in the snapshot. Afterwards they are as before the block."""
        present = RandomState(generator for generator, _ in self._states)
        try:
            self.restore()
            yield
        finally:
            present.restore()


_numpy_states: dict[bytes, Any] = {}


def _numpy_state() -> Any:
    """Copying NumPy's shared state is slow, so the last copy serves for as long as its memory is the same."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    is_usual = type(bits) is np.random.MT19937
    memory = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES) if is_usual else b""
    state = _numpy_states.get(memory)
    # NumPy hands out a spare normal deviate without touching that memory.
    if state is None or state["has_gauss"] or not is_usual:
        _numpy_states.clear()
        state = _numpy_states[memory] = np.random.get_state(legacy=False)
    return state


def _state_of(generator: Any) -> Any:
    if generator is np.random:
        return _numpy_state()
    if issubclass(type(generator), torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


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
    return bool(before.tobytes() == now.tobytes() if isinstance(before, np.ndarray) else before == now)
