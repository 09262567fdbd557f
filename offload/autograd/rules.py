"""Decides which saved tensors may leave memory. The hooks and the planner use the same rules."""

import torch

from offload._torch.autograd import is_recomputing
from offload._torch.tensors import base_of
from offload.stats import Reason

# An Enum's members are slow to look up.
_PARAMETER, _SMALL = Reason.PARAMETER, Reason.SMALL


def reason_to_keep(tensor: torch.Tensor, nbytes: int, min_bytes: int) -> Reason | None:
    """Returns why a tensor whose storage has `nbytes` stays in memory, or `None` if the engine
    may move it.
    """
    if is_recomputing():
        return Reason.RECOMPUTED
    # The model always holds its weights, so the engine would wait in vain for their storage to be free.
    if is_weight(tensor):
        return _PARAMETER
    if nbytes < min_bytes or nbytes == 0:
        return _SMALL
    if tensor.is_cuda:
        return Reason.UNSUPPORTED if torch.cuda.is_current_stream_capturing() else None
    # A non-blocking copy from a GPU may still be filling a pinned tensor.
    return Reason.PINNED if torch.cuda.is_initialized() and tensor.is_cpu and tensor.is_pinned() else None


def is_weight(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor is a view of a parameter, or a leaf that requires a gradient."""
    base = base_of(tensor)
    if base is not None and isinstance(base, torch.nn.Parameter):
        return True
    return tensor.is_leaf and tensor.requires_grad


def shows_progress(elements: int | torch.SymInt) -> bool:
    """Returns whether unpacking this tensor tells how far backward has come, and so what to prefetch.

    A recomputed tensor doesn't, since it was saved during backward. Nor does an empty one, which `checkpoint`
    saves as a marker.
    """
    return not (type(elements) is int and elements == 0) and not is_recomputing()
