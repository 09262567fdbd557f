"""Reads the tensors that may switch a module's behaviour, so that a proof holds only for their values.

In `torch.where(self.quantize, quantized(x), x)`, a buffer chooses between a result that mixes tokens and one
that doesn't, and the module runs the same operators either way.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from offload._torch.autograd import current_backward
from offload._torch.dispatch import unobserved
from offload._torch.tensors import is_plain, version_of

_MOST_NUMBERS = 16

_read_from_gpu = WeakIdKeyDictionary()
"""For each tensor, its version and its values when they were last read."""


class Switches:
    """Holds the switches that a probe has seen the module read, wherever it found them."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[weakref.ref[Tensor], str]] = {}

    def add(self, tensor: Tensor) -> None:
        if id(tensor) not in self._seen and _could_be_switch(tensor):
            self._seen[id(tensor)] = weakref.ref(tensor), _values_of(tensor)

    def are_unchanged(self) -> bool:
        return all(
            (each := ref()) is None or _values_of(each) == values for ref, values in self._seen.values()
        )


def _could_be_switch(tensor: Tensor) -> bool:
    """Whether it is a vector of flags or a few numbers. What trains changes in every step, so it is none."""
    if tensor.requires_grad or not is_plain(tensor) or tensor.is_meta or tensor.is_inference():
        return False
    return tensor.numel() <= _MOST_NUMBERS or (tensor.dtype is torch.bool and tensor.dim() == 1)


def switch_values(tensors: Iterable[Tensor]) -> tuple[str, ...]:
    """Returns the values of those tensors that could be switches."""
    return tuple([_values_of(each) for each in tensors if _could_be_switch(each)])


def _values_of(tensor: Tensor) -> str:
    """Reading from a GPU waits for it, so there a tensor is read again only when its version has changed."""
    version, values = (None, "") if tensor.is_cpu else _read_from_gpu.get(tensor, (None, ""))
    if version != version_of(tensor):
        with unobserved():
            values = repr(tensor.tolist())  # As text, a NaN equals itself.
        # In backward, a buffer may have its old values back for a second run, under its new version.
        if not tensor.is_cpu and current_backward() == -1:
            _read_from_gpu[tensor] = version_of(tensor), values
    return values
