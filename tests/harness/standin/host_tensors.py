"""CPU tensors that take the place of device tensors. None of them keeps a device storage alive."""

import torch

from tests.harness.standin.library import controls

CPU = torch.device("cpu")


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The device tensor's own bytes, reached by address as a real kernel reaches them."""
    return _laid_out_like(tensor, _elements(tensor))


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of what the device tensor holds at this moment."""
    return _laid_out_like(tensor, _elements(tensor).clone())


def blank(tensor: torch.Tensor) -> torch.Tensor:
    """Zeros in the device tensor's layout."""
    return _laid_out_like(tensor, torch.zeros(_span(tensor), dtype=tensor.dtype, device=CPU))


def _span(tensor: torch.Tensor) -> int:
    """The number of elements from the tensor's first to its last, gaps included."""
    if tensor.numel() == 0:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    elements = torch.empty(0, dtype=tensor.dtype, device=CPU)
    if tensor.numel() == 0:
        return elements
    if tensor.data_ptr() == 0:
        raise RuntimeError("a kernel was given a tensor whose storage has no memory")
    shadow = controls().standin_shadow(tensor.data_ptr())
    nbytes = _span(tensor) * tensor.element_size()
    return elements.set_(torch._C._construct_storage_from_data_pointer(shadow, CPU, nbytes))


def _laid_out_like(tensor: torch.Tensor, elements: torch.Tensor) -> torch.Tensor:
    elements.as_strided_(tensor.shape, tensor.stride())
    torch._C._set_conj(elements, tensor.is_conj())
    torch._C._set_neg(elements, tensor.is_neg())
    return elements
