"""The policy's view of a block, and the two kinds of list that it keeps them in."""

from bisect import bisect_left
from collections import OrderedDict
from typing import Any

from offload.engine.revisits import RetainedGraph


class Entry:
    __slots__ = ("block", "burst_bytes", "graph", "nbytes", "order", "packs", "place", "visited")

    def __init__(self, nbytes: int, order: int, block: Any = None) -> None:
        self.block = block  # The scheduler's weak reference to it.
        self.nbytes = nbytes
        self.burst_bytes = 0  # The size of the burst that it left memory with, if any: see policy.py.
        self.packs = [order]
        self.order = order  # The pack that backward will ask for next.
        self.visited = False  # By backward, since forward last saved it.
        self.graph: RetainedGraph[Entry] | None = None
        self.place: Place | None = None


class ByOrder:
    """Entries by order, and their total size. Most come and go at the end, which needs no search."""

    __slots__ = ("_orders", "entries", "nbytes")

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.nbytes = 0
        self._orders: list[int] = []

    def add(self, entry: Entry) -> None:
        orders = self._orders
        index = bisect_left(orders, entry.order) if orders and entry.order < orders[-1] else len(orders)
        orders.insert(index, entry.order)
        self.entries.insert(index, entry)
        self.nbytes += entry.nbytes

    def remove(self, entry: Entry) -> None:
        index = -1 if self.entries[-1] is entry else bisect_left(self._orders, entry.order)
        del self._orders[index], self.entries[index]
        self.nbytes -= entry.nbytes

    def last_before(self, order: int) -> Entry | None:
        if self._orders and self._orders[-1] < order:
            return self.entries[-1]
        index = bisect_left(self._orders, order)
        return self.entries[index - 1] if index else None


class ByArrival:
    """Entries by arrival, and their total size."""

    __slots__ = ("entries", "nbytes")

    def __init__(self) -> None:
        self.entries: OrderedDict[Entry, None] = OrderedDict()
        self.nbytes = 0

    def add(self, entry: Entry) -> None:
        self.entries[entry] = None
        self.nbytes += entry.nbytes

    def remove(self, entry: Entry) -> None:
        del self.entries[entry]
        self.nbytes -= entry.nbytes


Place = ByOrder | ByArrival
