"""Operators that add with atomic instructions on a GPU.

Their terms arrive in another order in each call, and the sum is rounded to its dtype after each one. A CPU
adds them in order, and often in float32. With deterministic algorithms the order is that of the index, or
the operator raises if torch has no deterministic kernel for it.
"""

import random
import warnings
from collections.abc import Callable

import torch

from tests.harness.standin.simulation import Arguments, SimulatedKernel

aten = torch.ops.aten

chance = random.Random()
"""The source of all that a GPU leaves to chance. No seed that a program sets reaches it."""

_NEVER_DETERMINISTIC = {aten.put_, aten.bincount}


class AtomicKernel(SimulatedKernel):
    """The CPU operator still checks the arguments and gives the result's shape."""

    def _computation(self, arguments: Arguments) -> Callable[..., torch.Tensor]:
        packet = self._operator.overloadpacket
        if not _adds_floats(packet, arguments):
            return super()._computation(arguments)
        in_order = torch.are_deterministic_algorithms_enabled()
        if in_order and packet in _NEVER_DETERMINISTIC:
            _alert_not_deterministic(packet.__name__)
            in_order = False
        order = torch.arange if in_order else _shuffled
        if packet is aten.bincount:
            return lambda **arguments: _bincount(order, **arguments)

        def compute(self, out=None, **arguments):
            if not packet.__name__.endswith("_"):
                self = self.clone() if out is None else out.copy_(self)
            _IN_PLACE[packet](order, torch.atleast_1d(self), **arguments)
            return self

        return compute


def _adds_floats(packet, arguments: Arguments) -> bool:
    """Other reductions, and sums of integers, come out the same in any order."""
    terms = arguments.get("weights" if packet is aten.bincount else "self")
    return (
        terms is not None
        and (terms.is_floating_point() or terms.is_complex())
        and arguments.get("reduce", "sum") in ("add", "sum", "mean")
        and (packet is not aten.put_ or arguments.get("accumulate", False))
    )


def _alert_not_deterministic(name: str) -> None:
    message = f"{name} does not have a deterministic implementation"
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=1)


def _shuffled(count: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(chance.getrandbits(63)))


def _add_one_by_one(target, positions, terms):
    # Of the CPU's operators, this one rounds after each addition. It would let a negative index wrap around.
    if any((position < 0).any() for position in positions):
        raise IndexError("a negative index is out of range")
    target.index_put_(tuple(positions), terms, accumulate=True)


def _index_add(order, target, dim, index, source, alpha=1):
    turns = order(index.numel())
    terms = torch.atleast_1d(source).movedim(dim, 0)[turns] * alpha
    _add_one_by_one(target.movedim(dim, 0), [index.flatten()[turns]], terms)


def _scatter_add(order, target, dim, index, src, reduce="sum", include_self=True):
    if index.numel() == 0:
        return
    index, src = torch.atleast_1d(index, src)
    if not include_self:
        target.scatter_(dim, index, 0)
    turns = order(index.size(dim))
    positions = list(torch.meshgrid(*map(torch.arange, index.shape), indexing="ij"))
    positions[dim] = index.index_select(dim, turns)
    _add_one_by_one(target, positions, src[tuple(map(slice, index.shape))].index_select(dim, turns))
    if reduce == "mean":
        counts = torch.full(target.shape, int(include_self))
        target /= counts.scatter_add_(dim, index, torch.ones(index.shape, dtype=torch.int64)).clamp(min=1)


def _put(order, target, index, source, accumulate):
    turns = order(index.numel())
    target.put_(index.flatten()[turns], source.flatten()[turns], accumulate)


def _bincount(order, self, weights, minlength=0):
    turns = order(self.numel())
    return torch.bincount(self[turns], weights[turns], minlength)


_IN_PLACE = {
    aten.index_add: _index_add,
    aten.index_add_: _index_add,
    aten.scatter: _scatter_add,
    aten.scatter_: _scatter_add,
    aten.scatter_add: _scatter_add,
    aten.scatter_add_: _scatter_add,
    aten.scatter_reduce: _scatter_add,
    aten.scatter_reduce_: _scatter_add,
    aten.put_: _put,
}

ATOMIC_OPERATORS = [
    *(aten.index_add.default, aten.index_add_.default, aten.index_add.out),
    *(aten.scatter.reduce, aten.scatter_.reduce, aten.scatter.reduce_out),
    *(aten.scatter_add.default, aten.scatter_add_.default, aten.scatter_add.out),
    *(aten.scatter_reduce.two, aten.scatter_reduce_.two, aten.scatter_reduce.two_out),
    aten.put_.default,
    aten.bincount.default,
]
