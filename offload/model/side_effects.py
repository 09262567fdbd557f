"""Lets a module's forward run a second time as it did the first, and leave no trace."""

import contextlib
import copy
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offload._torch import own_buffers

# Larger buffers are masks, tables and quantized weights, which forward only reads.
COPIED_BUFFER_BYTES = 1 << 20

_MISSING = object()
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training"}


class RandomState:
    """Of torch's generators for the CPU and these devices, and optionally of Python's and NumPy's."""

    def __init__(self, devices: Iterable[torch.device], python_too: bool = False) -> None:
        self._gpus = {device: torch.cuda.get_rng_state(device) for device in devices if device.type == "cuda"}
        self._cpu = torch.get_rng_state()
        self._python = (random.getstate(), np.random.get_state()) if python_too else None

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._gpus.items():
            torch.cuda.set_rng_state(state, device)
        if self._python:
            random.setstate(self._python[0])
            np.random.set_state(self._python[1])

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        current = RandomState(self._gpus, python_too=self._python is not None)
        self.restore()
        try:
            yield
        finally:
            current.restore()


class ModuleState:
    """The attributes and small buffers of a module and its parts, just before a forward."""

    def __init__(self, module: nn.Module) -> None:
        self._attributes = {part: _attributes_of(part) for part in module.modules()}
        with torch.no_grad():
            self._buffers = {
                (part, name): buffer.clone() if is_copied(buffer) else buffer
                for part in self._attributes
                for name, buffer in own_buffers(part).items()
            }

    def forward_ended(self) -> bool:
        """Keeps only the attributes that forward changed, and `training`. Returns whether it changed any."""
        for part, before in self._attributes.items():
            now = vars(part)
            names = (before.keys() | now.keys()) - _TORCH_ATTRIBUTES
            changed = {name for name in names if not _is_same(before.get(name), now.get(name))}
            self._attributes[part] = {name: before.get(name, _MISSING) for name in changed | {"training"}}
        return any(len(attributes) > 1 for attributes in self._attributes.values())

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """The module works on copies of that state, and gets its present state back afterwards."""
        present = {part: (dict(vars(part)), dict(own_buffers(part))) for part in self._attributes}
        try:
            for part, attributes in self._attributes.items():
                _assign(vars(part), {name: _copy_if_container(value) for name, value in attributes.items()})
            with torch.no_grad():
                for (part, name), buffer in self._buffers.items():
                    own_buffers(part)[name] = buffer.clone() if is_copied(buffer) else buffer
            yield
        finally:
            for part, (attributes, buffers) in present.items():
                _assign(vars(part), dict.fromkeys(vars(part), _MISSING) | attributes)
                _assign(own_buffers(part), dict.fromkeys(own_buffers(part), _MISSING) | buffers)


def is_copied(buffer: Tensor | None) -> bool:
    """BatchNorm's statistics change with no version bump, so all small buffers are copied."""
    return type(buffer) is Tensor and not buffer.is_sparse and buffer.nbytes <= COPIED_BUFFER_BYTES


def fingerprint(thing: object) -> dict[str, Any]:
    """Enough of an object's state for `has_changed`."""
    return {name: _copy_if_container(value) for name, value in vars(thing).items()}


def has_changed(thing: object, before: Mapping[str, Any]) -> bool:
    now = vars(thing)
    return now.keys() != before.keys() or not all(_is_same(before[name], now[name]) for name in now)


def _attributes_of(module: nn.Module) -> dict[str, Any]:
    attributes = vars(module)
    return {name: _copy_if_container(attributes[name]) for name in attributes.keys() - _TORCH_ATTRIBUTES}


def _copy_if_container(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list | dict) else value


def _is_same(before: Any, now: Any) -> bool:
    if isinstance(before, dict) and isinstance(now, dict):
        return before.keys() == now.keys() and all(before[key] is now[key] for key in now)
    if isinstance(before, list) and isinstance(now, list):
        return len(before) == len(now) and all(old is new for old, new in zip(before, now, strict=True))
    return before is now


def _assign(target: dict[str, Any], values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if value is _MISSING:
            target.pop(name, None)
        else:
            target[name] = value
