"""Reduces a tensor to a few numbers, its fingerprint, for checksums.py to compare.

Ordinary operators compute them, so that nothing waits for a GPU.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

# These are primes, so that they line up with no tensor's rows, and values that change places show.
_SAMPLED = 31
_PERIODS = [number for number in range(251, 512) if all(number % factor for factor in range(2, 23))]


def fingerprint_of(tensor: Tensor, in_full: bool) -> Tensor:
    """Returns sums of all values if `in_full`, or else a sample, a view that keeps the tensor alive."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    if 0 in (strides := tensor.stride()):  # What is expanded is read once.
        lengths = [length if step else 1 for length, step in zip(tensor.shape, strides, strict=True)]
        tensor = tensor.as_strided(lengths, strides)
    if tensor.numel() <= _SAMPLED:
        # The strides must not matter, since a second run gets compact copies of the smallest arguments.
        return tensor.clone(memory_format=torch.contiguous_format).view(-1)
    if in_full:
        return sums_of(tensor)
    return tensor.as_strided(*_spread(tensor.shape, strides))


def sums_of(tensor: Tensor) -> Tensor:
    """Returns a few hundred sums. Every value goes into one of them, and its position decides which."""
    if tensor.dtype is torch.bool:
        tensor = tensor.view(torch.uint8)  # These sums wrap around, and so lose nothing.
    # Float16 would overflow. Only a GPU can sum into a wider type without making a wider copy first.
    dtype = (
        torch.float32 if tensor.is_cuda and tensor.dtype in (torch.float16, torch.bfloat16) else tensor.dtype
    )
    if _is_gapless(tensor.shape, tensor.stride()):
        return tensor.as_strided(*_rows_covering(tensor.numel())).sum(0, dtype=dtype)
    # A slice with gaps gets one sum for each place along its longest dimension.
    longest = tensor.shape.index(max(tensor.shape))
    others = [dim for dim in range(tensor.dim()) if dim != longest]
    return tensor.sum(others, dtype=dtype) if others else tensor.clone()


@functools.lru_cache(maxsize=4096)
def _rows_covering(elements: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns the shape and strides of rows that overlap just enough to end at the last element.

    What equal rows leave over would take a second kernel.
    """
    period = min(_PERIODS, key=lambda period: elements % period or period)
    rows = max(1, elements // period)
    return (rows, elements - (rows - 1) * period), (period, 1)


@functools.lru_cache(maxsize=4096)
def _spread(shape: Sequence[int], strides: Sequence[int]) -> tuple[tuple[int], tuple[int]]:
    """Returns the length and stride of a line through a tensor, from its first element to near its last."""
    elements = math.prod(shape)
    if _is_gapless(shape, strides):
        return (_SAMPLED,), (_step_through(elements, strides),)
    count = min(_SAMPLED, max(shape))
    return (count,), (sum(step * ((n - 1) // (count - 1)) for n, step in zip(shape, strides, strict=True)),)


def _step_through(elements: int, strides: Sequence[int]) -> int:
    """A step of nearly whole rows would stay in a few columns. A multiple of 1/31 of a row spreads evenly."""
    step = (elements - 1) // (_SAMPLED - 1)
    for row in sorted({stride for stride in strides if _SAMPLED <= stride < elements}, reverse=True):
        parts = step * _SAMPLED // row
        step = max(1, (parts if parts % _SAMPLED else parts - 1) * row // _SAMPLED)
    short_rows = math.lcm(*(stride for stride in strides if 0 < stride < _SAMPLED))
    while math.gcd(step, short_rows) > 1:
        step -= 1
    return step


@functools.lru_cache(maxsize=4096)
def _is_gapless(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether it is a contiguous tensor with its dimensions in some order."""
    expected = 1
    for step, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and step != expected:
            return False
        expected *= length
    return True
