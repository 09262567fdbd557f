"""Stores the results of a layer's costly operators in forward, so that its second run can skip them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offload._torch import Hook, Operator, detach_with_version, tree_flatten, tree_unflatten
from offload.autograd.rules import is_weight
from offload.model.calls import in_tile
from offload.model.checksums import Checksums
from offload.model.generators import RandomState, torch_generators
from offload.model.operators import Kind, draws_numbers, kind_of
from offload.options import Level
from offload.recompute.inspection import CostlyResult, Stopwatch

Call = tuple[Operator, int]
"""An operator, and how often the layer had called it before."""


@dataclass
class _Result:
    call: Call
    kind: Kind
    nbytes: int
    stopwatch: Stopwatch | None
    leaves: list[Any] | None = None
    """`None` if this level doesn't store it."""
    structure: Any = None
    random_state: RandomState | None = None
    tensor_positions: Sequence[int] = ()
    checked_positions: Sequence[int] = ()
    checksums: Checksums | None = None
    """Of those arguments. A stored result would hide from all later checks that they have changed."""
    settings: Sequence[Any] = ()
    """Its other arguments, such as attention's scale."""
    needed: bool = False


class StoredResults:
    """For one call of a layer. `record` gets the operators of its first run, and `replay` of a later one."""

    def __init__(self, level: Level, hooks: tuple[Hook, Hook], copy_all: bool, exact: bool) -> None:
        self.costly: list[CostlyResult] = []
        self.stored_bytes = 0
        self.replayed: list[tuple[Checksums, Checksums]] = []
        """For each result that was handed back, its arguments in the two runs."""
        self._level = level
        self._pack, self._unpack = hooks
        self._copy_all = copy_all
        self._exact = exact
        self._calls: Counter[Operator] = Counter()
        self._pending: list[_Result] = []
        self._stored: dict[Call, _Result] = {}
        self._after_softmax = False

    def record(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
        stopwatch: Stopwatch | None,
    ) -> None:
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
        # A product may be changed in place later, as PEFT does, through a view with its own version counter.
        # A fused attention's output can't be, since its own backward needs it.
        copy = self._copy_all or kind is not Kind.ATTENTION
        if kind is Kind.BATCHED_PRODUCT and self._after_softmax:
            kind = Kind.ATTENTION
        self._after_softmax = False
        call = self._next_call(operator)
        is_stored = self._level is Level.CHEAP or (
            self._level is Level.ALL_BUT_ATTENTION and kind is Kind.ATTENTION
        )
        if not (is_stored or stopwatch or kind is Kind.BATCHED_PRODUCT):
            return
        leaves, structure = tree_flatten(result)
        positions = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        pending = _Result(call, kind, sum(leaves[index].nbytes for index in positions), stopwatch)
        self._pending.append(pending)
        if is_stored:
            for index in positions:
                leaves[index] = leaves[index].clone() if copy else detach_with_version(leaves[index])
            pending.leaves, pending.structure, pending.tensor_positions = leaves, structure, positions
            if draws_numbers(operator, args, kwargs):
                pending.random_state = RandomState(_generators_of(leaves[positions[0]].device))
            self._note_arguments(pending, [*args, *kwargs.values()])

    def tensor_saved(self) -> None:
        """A second run stops at the last saved tensor, so only results before one are of any use."""
        if self._pending:
            for result in self._pending:
                result.needed = True
            self._store_needed(scores_too=False)

    def first_run_ended(self) -> None:
        self._store_needed(scores_too=True)
        self._pending.clear()

    def discard(self) -> None:
        self._stored.clear()

    def load(self) -> dict[Call, _Result]:
        """Newest first, as the engine prefetches. A run may change them, so a further one computes anew."""
        stored, self._stored, self.replayed = self._stored, {}, []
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
        result, arguments = loaded.pop(self._next_call(operator), None), [*args, *kwargs.values()]
        if result is None or _settings_among(arguments) != result.settings:
            return operator(*args, **kwargs)  # Where that gives another result, the check will see it.
        assert result.checksums is not None
        self.replayed.append((result.checksums, self._checksums_of(arguments, result.checked_positions)))
        self._fetch(result)
        if result.random_state:
            result.random_state.restore()  # As if its dropout had drawn again.
        return tree_unflatten(result.leaves or (), result.structure)

    def _note_arguments(self, result: _Result, arguments: Sequence[Any]) -> None:
        result.settings = _settings_among(arguments)
        result.checked_positions = [
            position
            for position, each in enumerate(arguments)
            if isinstance(each, Tensor) and not is_weight(each)
        ]
        result.checksums = self._checksums_of(arguments, result.checked_positions)

    def _checksums_of(self, arguments: Sequence[Any], positions: Sequence[int]) -> Checksums:
        checksums = Checksums(self._exact)
        checksums.add_sums((position, arguments[position]) for position in positions)
        return checksums.finish()

    def _fetch(self, result: _Result) -> None:
        assert result.leaves is not None
        for position in reversed(result.tensor_positions):
            result.leaves[position] = self._unpack(result.leaves[position])
        result.tensor_positions = ()

    def _store_needed(self, scores_too: bool) -> None:
        while self._pending and self._pending[0].needed:
            if self._pending[0].kind is Kind.BATCHED_PRODUCT and not scores_too:
                return  # A softmax may yet follow.
            result = self._pending.pop(0)
            if result.stopwatch:
                self.costly.append(CostlyResult(result.kind, result.nbytes, result.stopwatch))
            if result.leaves is not None:
                for position in result.tensor_positions:
                    result.leaves[position] = self._pack(result.leaves[position])
                self._stored[result.call] = result
                self.stored_bytes += result.nbytes

    def _next_call(self, operator: Operator) -> Call:
        self._calls[operator] += 1
        return operator, self._calls[operator]


def _settings_among(arguments: Sequence[Any]) -> list[Any]:
    """The numbers and flags, and the shapes of the tensors."""
    return [
        each.shape if isinstance(each, Tensor) else each if isinstance(each, int | float) else None
        for each in arguments
    ]


def _generators_of(device: torch.device) -> list[torch.Generator]:
    return torch_generators([device])[-1:]


def stays_in_memory() -> tuple[Hook, Hook]:
    """Hooks for a layer that is called outside of any."""
    return torch.Tensor.detach, lambda tensor: tensor
