"""Finds the numbers that a checksum can read in a tensor of any kind."""

import torch
from torch import Tensor

from offload._torch.tensors import as_dense
from offload.autograd.subclasses import is_unfinished_collective

# Tensors of bytes are left out. Kernels save workspaces as bytes and never fill them, and in a quantized
# activation a difference in rounding becomes a whole step.
CHECKED_TYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.complex128, torch.complex64, torch.complex32),
    *(torch.bool, torch.int32, torch.int64),
}


def checkable_part_of(tensor: Tensor) -> Tensor | None:
    """Returns a strided tensor that stands for this one, with no operator run. A sparse tensor has none."""
    if type(tensor) is not Tensor:
        if is_unfinished_collective(tensor):
            return None
        if hasattr(tensor, "__tensor_flatten__"):  # A wrapper, such as DTensor, lists its values first.
            names, _ = tensor.__tensor_flatten__()
            return checkable_part_of(getattr(tensor, names[0]))
        if not as_dense(tensor):
            return None
    is_strided = tensor.layout is torch.strided and not tensor.is_nested
    return tensor if is_strided and tensor.dtype in CHECKED_TYPES else None


def is_checkable(tensor: Tensor) -> bool:
    return checkable_part_of(tensor) is not None
