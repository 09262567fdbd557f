"""Predicts how many times as much memory a layer needs for an input that is larger than the measured ones.

A layer saves some bytes for each token, and if it keeps attention's scores, some for each pair of tokens. One
measurement can't tell these apart, so at first everything is assumed to grow with the pairs. Measurements at
two lengths can. If a token took 10 KiB at length 100 and 11 KiB at 200, it takes 13 KiB at 400.
"""

import math
from typing import NamedTuple

from offload.model.layer_call import LayerCall

# Two lengths must differ by this factor to show a trend.
_FAR_APART = 1.3
# If a token's bytes fall below this share as the length grows, the layer saves something of a fixed size,
# which could hide the pairs.
_STEADY = 0.97


class InputSize(NamedTuple):
    elements: int
    hidden_elements: int
    """The elements of the first tensor alone, since a mask among the others doesn't grow with the tokens."""
    length: int
    """The longest dimension but the last, which is taken for the length of a sequence."""

    @staticmethod
    def of(call: LayerCall) -> "InputSize":
        shapes = [tensor.shape for tensor in call.input_tensors() if not tensor.is_nested]
        counts = [shape.numel() for shape in shapes]
        lengths = (length for shape in shapes for length in shape[:-1])
        return InputSize(max(1, sum(counts)), max([1, *counts[:1]]), max([1, *lengths]))


class MeasuredSizes:
    """The inputs with which one call of a layer has been measured."""

    def __init__(self) -> None:
        self._sizes: list[InputSize] = []
        self._saved_by_length: dict[int, float] = {}
        self._trend: tuple[float, float] | None = None

    @property
    def knows_trend(self) -> bool:
        """Whether `scale_of` follows two measurements, instead of assuming the worst."""
        return self._trend is not None

    def add(self, size: InputSize, saved_bytes: int) -> None:
        """`saved_bytes` is what the layer saves without recomputation, or 0 if that isn't known."""
        if self.scale_of(size) > 1:
            self._sizes.append(size)
        if saved_bytes:
            self._saved_by_length[size.length] = saved_bytes / size.hidden_elements
            self._trend = self._fit_trend()

    def scale_of(self, size: InputSize) -> float:
        """Returns how many times the memory of a measured input this one needs at most."""
        scales = (
            size.elements / each.elements * self._growth_per_token(each.length, size.length)
            for each in self._sizes
        )
        return min(scales, default=math.inf)

    def _growth_per_token(self, old_length: int, new_length: int) -> float:
        constant, slope = self._trend or (0, 1)
        return max(1, (constant + slope * new_length) / (constant + slope * old_length))

    def _fit_trend(self) -> tuple[float, float] | None:
        """Returns the line that the saved bytes for each element follow, as a constant and a slope."""
        short, long = min(self._saved_by_length), max(self._saved_by_length)
        at_short, at_long = self._saved_by_length[short], self._saved_by_length[long]
        if long < _FAR_APART * short or at_long < _STEADY * at_short:
            return None
        slope = max(0, at_long - at_short) / (long - short)
        return max(0, at_long - slope * long), slope
