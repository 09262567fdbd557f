"""Foresees what is wanted from a graph after its first backward, going by the last graph like it.

A zero-bubble pipeline computes the weights' gradients in later passes. They take some of the saved tensors,
in an order of their own, which is the same for every micro-batch.
"""

from typing import Generic, TypeVar

_Block = TypeVar("_Block")

_LOOKAHEAD = 16
# A Jacobian revisits a graph once for each row, which needn't all be remembered.
_REMEMBERED_PER_BLOCK = 4

Routes = dict[int, list[int]]
"""By a graph's number of blocks, the positions of those that the last such graph had revisited."""


class RetainedGraph(Generic[_Block]):
    """The blocks that one backward pass has visited and left alive."""

    def __init__(self, routes: Routes) -> None:
        self._routes = routes
        self._blocks: list[_Block] = []
        self._positions: dict[_Block, int] = {}
        self._route: list[int] = []
        self._expected: list[int] = []
        self._latest = -1

    def add(self, block: _Block) -> None:
        self._positions[block] = len(self._blocks)
        self._blocks.append(block)

    def revisit(self, block: _Block) -> list[_Block] | None:
        """The blocks that will be wanted next, or `None` if an ordinary backward is as likely."""
        count, step, position = len(self._blocks), len(self._route), self._positions[block]
        previous, self._latest = self._latest, position
        if step == 0:
            self._expected, self._routes[count] = self._routes.get(count, []), self._route
        if step < _REMEMBERED_PER_BLOCK * count:
            self._route.append(position)
        if self._expected[step : step + 1] == [position]:
            return [self._blocks[later] for later in self._expected[step + 1 : step + 1 + _LOOKAHEAD]]
        self._expected = []
        # With nothing to go by, a pass that runs against the first is taken to go on that way.
        is_reversed = 0 < previous - position <= _LOOKAHEAD and position > 0
        return self._blocks[max(0, position - _LOOKAHEAD) : position][::-1] if is_reversed else None
