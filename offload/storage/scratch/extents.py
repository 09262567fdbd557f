"""The free ranges of one file."""

from bisect import bisect_left

Extent = tuple[int, int]
"""Offset and length."""


class FreeExtents:
    """Hands out the lowest ranges, in pieces if need be, so that a file grows only when it is full.

    Each change is one slice assignment: an interrupt can lose a range, but never hand one out twice.
    """

    def __init__(self) -> None:
        self._free: list[Extent] = []

    def total(self) -> int:
        return sum(length for _, length in self._free)

    def take(self, nbytes: int) -> list[Extent] | None:
        """`None`, with nothing taken, if there is too little."""
        for index, (offset, length) in enumerate(self._free):
            if length >= nbytes:
                taken = [*self._free[:index], (offset, nbytes)]
                self._free[: index + 1] = _rest_of(offset, length, nbytes)
                return taken
            nbytes -= length
        return None

    def take_unbroken(self, nbytes: int) -> Extent | None:
        """The same in one piece."""
        for index, (offset, length) in enumerate(self._free):
            if length >= nbytes:
                self._free[index : index + 1] = _rest_of(offset, length, nbytes)
                return offset, nbytes
        return None

    def add(self, extent: Extent) -> None:
        begin, end = extent[0], sum(extent)
        first = last = bisect_left(self._free, extent)
        if first > 0 and sum(self._free[first - 1]) == begin:
            first -= 1
            begin = self._free[first][0]
        if last < len(self._free) and self._free[last][0] == end:
            end = sum(self._free[last])
            last += 1
        self._free[first:last] = [(begin, end - begin)]


def _rest_of(offset: int, length: int, taken: int) -> list[Extent]:
    return [(offset + taken, length - taken)] if length > taken else []
