"""Makes `tensor.data = other` reach a saved tensor, as it does in plain PyTorch.

Without hooks, autograd holds an operator's input tensors themselves, so backward sees their latest data:

    y = x.sin()
    x.data = other
    y.backward()  # Computes other.cos()

ZeRO-3 swaps its weights in this way. Holding the inputs would keep their memory, so we refer to them weakly,
and hold one only from the moment that its data is swapped.
"""

import functools
import weakref

import torch

from offload._torch.autograd import next_sequence_number, sequence_number_of
from offload._torch.interception import observe_data_assignment

BEFORE_ASSIGNED = "_offload_before_assigned"
"""If a tensor subclass has a method of this name, it is called before `other.data = self`."""


class Origin(weakref.ref[torch.Tensor]):
    """A weak reference to a saved tensor, which becomes a strong one if its data is swapped."""

    __slots__ = ("has_own_data", "saved_at", "swapped")

    saved_at: int
    """The sequence number of the next autograd node when it was saved, or -1 if it is known to be an input.
    """
    swapped: torch.Tensor | None
    """The tensor itself, once backward has to use its new data."""
    has_own_data: bool
    """Whether the tensor still has the data that it was saved with."""


def origin_of(tensor: torch.Tensor) -> Origin:
    origin = Origin(tensor)
    origin.saved_at = next_sequence_number()
    origin.swapped, origin.has_own_data = None, True
    return origin


@functools.cache
def watch_data_swaps() -> None:
    """Starts to observe assignments to `Tensor.data`, for the rest of the process's life."""
    observe_data_assignment(_before_swap)


def _before_swap(tensor: torch.Tensor, data: torch.Tensor) -> None:
    if data is not tensor and (prepare := getattr(type(data), BEFORE_ASSIGNED, None)):
        prepare(data)
    for origin in weakref.getweakrefs(tensor):
        if isinstance(origin, Origin):
            origin.has_own_data = False
            if not _was_saved_as_output(tensor, origin):
                origin.swapped = tensor


def _was_saved_as_output(tensor: torch.Tensor, origin: Origin) -> bool:
    """Returns whether the node that computed this tensor is the one that saved it.

    A node keeps only an alias of its own outputs, which no swap reaches. Pipeline stages rely on that when
    they free an output by assigning to its `.data`.
    """
    return tensor.grad_fn is not None and sequence_number_of(tensor.grad_fn) == origin.saved_at - 1
