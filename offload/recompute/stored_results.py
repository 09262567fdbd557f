"""Stores the results of a layer's costly operators in forward, so that its second run can skip them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offload._torch import Hook, Operator, detach_with_version, is_random, tree_flatten, tree_unflatten
from offload.model.calls import in_tile
from offload.model.operators import Kind, kind_of
from offload.model.side_effects import RandomState
from offload.options import Level

Call = tuple[Operator, int]
"""An operator, and how often the layer had called it before."""


@dataclass
class _Result:
    call: Call
    kind: Kind
    nbytes: int
    seconds: Any
    leaves: list[Any] | None
    """`None` if this level doesn't store it."""
    structure: Any
    random_state: RandomState | None
    tensor_positions: Sequence[int] = ()
    needed: bool = False


class StoredResults:
    """For one call of a layer. `record` gets the operators of its first run, and `replay` of a later one."""

    def __init__(self, level: Level, hooks: tuple[Hook, Hook], copy_all: bool) -> None:
        self.costly: list[tuple[Kind, int, Any]] = []
        """What some level would store: its kind, its bytes, and the time that it took."""
        self.stored_bytes = 0
        self._level = level
        self._pack, self._unpack = hooks
        self._copy_all = copy_all
        self._calls: Counter[Operator] = Counter()
        self._pending: list[_Result] = []
        self._stored: dict[Call, _Result] = {}
        self._after_softmax = False

    def record(self, operator: Operator, result: Any, seconds: Any = None) -> None:
        kind = kind_of(operator)
        if kind in (Kind.OTHER, Kind.COLLECTIVE) or in_tile.active:
            return
        if kind is Kind.SOFTMAX:
            # The product before it made attention's scores, which grow with the square of the length.
            self._after_softmax = bool(self._pending) and self._pending[-1].kind is Kind.BATCHED_PRODUCT
            if self._after_softmax:
                self._pending.pop()
            return
        self._store_needed(scores_too=True)
        copy = self._copy_all or kind is not Kind.ATTENTION
        if kind is Kind.BATCHED_PRODUCT and self._after_softmax:
            kind = Kind.ATTENTION
        self._after_softmax = False
        self._pending.append(self._describe(operator, result, kind, seconds, copy))

    def tensor_saved(self) -> None:
        """A second run stops at the last saved tensor, so only results before one are of any use."""
        for result in self._pending:
            result.needed = True
        self._store_needed(scores_too=False)

    def first_run_ended(self) -> None:
        self._store_needed(scores_too=True)
        self._pending.clear()

    def load(self) -> dict[Call, _Result]:
        """Newest first, as the engine prefetches. A run may change them, so a further one computes anew."""
        stored, self._stored = self._stored, {}
        self._calls.clear()
        # A single one is next in line anyway, and takes less memory if it is fetched when its turn comes.
        if len(stored) > 1:
            for result in reversed(stored.values()):
                self._fetch(result)
        return stored

    def replay(
        self, loaded: dict[Call, _Result], operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if kind_of(operator) is Kind.OTHER or in_tile.active:
            return operator(*args, **kwargs)
        result = loaded.pop(self._next_call(operator), None)
        if result is None:
            return operator(*args, **kwargs)
        self._fetch(result)
        if result.random_state:
            result.random_state.restore()  # As if its dropout had drawn again.
        return tree_unflatten(result.leaves or (), result.structure)

    def _fetch(self, result: _Result) -> None:
        assert result.leaves is not None
        for position in reversed(result.tensor_positions):
            result.leaves[position] = self._unpack(result.leaves[position])
        result.tensor_positions = ()

    def _describe(self, operator: Operator, result: Any, kind: Kind, seconds: Any, copy: bool) -> _Result:
        leaves, structure = tree_flatten(result)
        positions = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        nbytes = sum(leaves[index].nbytes for index in positions)
        call = self._next_call(operator)
        if not (
            self._level is Level.CHEAP or (self._level is Level.ALL_BUT_ATTENTION and kind is Kind.ATTENTION)
        ):
            return _Result(call, kind, nbytes, seconds, None, None, None)
        # A product may be changed in place later, as PEFT does, through a view with its own version counter.
        # A fused attention's output can't be, since its own backward needs it.
        for index in positions:
            leaves[index] = leaves[index].clone() if copy else detach_with_version(leaves[index])
        may_draw = is_random(operator) or kind_of(operator) is Kind.ATTENTION
        random_state = RandomState({leaves[index].device for index in positions}) if may_draw else None
        return _Result(call, kind, nbytes, seconds, leaves, structure, random_state, positions)

    def _store_needed(self, scores_too: bool) -> None:
        while self._pending and self._pending[0].needed:
            if self._pending[0].kind is Kind.BATCHED_PRODUCT and not scores_too:
                return  # A softmax may yet follow.
            result = self._pending.pop(0)
            self.costly.append((result.kind, result.nbytes, result.seconds))
            if result.leaves is not None:
                for position in result.tensor_positions:
                    result.leaves[position] = self._pack(result.leaves[position])
                self._stored[result.call] = result
                self.stored_bytes += result.nbytes

    def _next_call(self, operator: Operator) -> Call:
        self._calls[operator] += 1
        return operator, self._calls[operator]


def stays_in_memory() -> tuple[Hook, Hook]:
    """Hooks for a layer that is called outside of any."""
    return torch.Tensor.detach, lambda tensor: tensor
