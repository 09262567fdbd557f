"""Stores the results of a layer's costly operators in forward, so that its second run can skip them.

This is what sets the levels apart: "all_but_attention" stores attention's output, and "cheap" the products
too. Torch's selective checkpointing can't serve. Before 2.14 its cache bypasses the saved-tensor hooks, and
it raises when PEFT changes a result in place.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offload._torch.autograd import Hook
from offload._torch.dispatch import detach_with_version
from offload._torch.operators import Operator, name_of
from offload._torch.trees import tree_flatten, tree_unflatten
from offload.autograd.rules import is_weight
from offload.model.checkable import is_checkable
from offload.model.checksums import Keyed
from offload.model.generators import RandomState, torch_generators
from offload.model.layer_call import current
from offload.model.operators import Kind, attends_to_short_text, draws_numbers, kind_of
from offload.options import Level
from offload.recompute.attention_functions import FunctionResults
from offload.recompute.check import Precision, RunCheck, RunChecksums
from offload.recompute.measurement import CostlyResult, Stopwatch

OperatorUse = tuple[Operator, int]
"""Names one use of an operator in a run: the operator, and how often the layer had called it before."""

# These are attention's query, key and value, or a product's factors and bias. A later one may be a mask.
_MOST_OPERANDS = 3


@dataclass
class _Result:
    call: OperatorUse
    kind: Kind
    nbytes: int
    stopwatch: Stopwatch | None
    leaves: list[Any] | None = None
    """The flattened result. It is `None` if this level doesn't store it."""
    structure: Any = None
    random_state: RandomState | None = None
    tensor_positions: Sequence[int] = ()
    number: int = 0
    """Its position among the results that this call of the layer stores."""
    checked_positions: Sequence[int] = ()
    """The arguments to take checksums of, since replaying the result would hide a change to them."""
    saved_before: int = 0
    """How many tensors the layer had saved by then, which decides how precisely those are checked."""
    settings: Sequence[Any] = ()
    """Its other arguments, such as attention's scale."""
    needed: bool = False


class StoredResults:
    """Serves one call of a layer. `record` gets the first run's operators, and `replay` a later run's."""

    def __init__(self, level: Level, hooks: tuple[Hook, Hook], copy_all: bool, check: RunCheck) -> None:
        self.costly: list[CostlyResult] = []
        self.stored_bytes = 0
        self.has_attention = False
        """Whether the output of an attention is among what is stored."""
        self.functions: set[type] = set()
        """The `attention_functions` that the layer has called."""
        self.attention_operators: list[Operator] | None = []
        """ATen's fused kernels that it has called, or `None` if it has computed attention in another way."""
        self.function_calls = 0
        self._check = check
        self._checksums = check.first
        """Those of the run that is going on."""
        self._level = level
        self._pack, self._unpack = hooks
        self._copy_all = copy_all
        self._calls: Counter[Operator] = Counter()
        self._numbers = itertools.count()
        self._pending: list[_Result] = []
        self._stored: dict[OperatorUse, _Result] = {}
        self._after_softmax = self._in_function = False

    def record(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
        stopwatch: Stopwatch | None,
    ) -> None:
        kind = kind_of(operator)
        if kind in (Kind.OTHER, Kind.COLLECTIVE) or current.in_tile or self._in_function:
            return
        if kind is Kind.SOFTMAX:
            # The product before it made attention's scores, which grow with the square of the length.
            self._after_softmax = bool(self._pending) and self._pending[-1].kind is Kind.BATCHED_PRODUCT
            if self._after_softmax:
                self._pending.pop()
                self.attention_operators = None
            return
        if kind is Kind.ATTENTION and self.attention_operators is not None:
            is_atens = name_of(operator).startswith("aten::") and not args[0].is_meta
            self.attention_operators = [*self.attention_operators, operator] if is_atens else None
        # A product may be changed in place later, as PEFT does, through a view with its own version counter.
        # A fused attention's output can't be, since its own backward needs it.
        copy = self._copy_all or kind is not Kind.ATTENTION
        if kind is Kind.ATTENTION and attends_to_short_text(name_of(operator), args):
            kind = Kind.PRODUCT
        elif kind is Kind.BATCHED_PRODUCT and self._after_softmax:
            kind = Kind.ATTENTION
        stored = self._add(
            self._next_call(operator), kind, _read_arguments(args, kwargs), result, stopwatch, copy
        )
        if stored and draws_numbers(operator, args, kwargs):
            stored.random_state = RandomState(_generators_of(args[0].device))

    def record_function(
        self, function: type, forward: Callable[..., Any], ctx: Any, args: Sequence[Any], is_timed: bool
    ) -> Any:
        """Runs the `forward` of one of the `attention_functions`."""
        device = next((each.device for each in args if isinstance(each, Tensor)), None)
        if device is None or current.in_tile or self._in_function:
            return forward(ctx, *args)
        self.functions.add(function)
        self.function_calls += 1
        call, random_state = self._next_call(function), RandomState(_generators_of(device))
        stopwatch = Stopwatch(device) if is_timed else None
        returned = self._run_function(forward, ctx, args)
        random_state.forget_unused()
        if not random_state and (results := FunctionResults.of(ctx, args, returned)):
            kind = Kind.PRODUCT if attends_to_short_text(function.__name__, args) else Kind.ATTENTION
            # Its output is copied unless it is saved too, which forbids changing it.
            copy = not all(place in results.saved for place in results.outputs if place is not None)
            self._add(call, kind, args, results, stopwatch and stopwatch.stop(), copy)
        return returned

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

    def load(self, checksums: RunChecksums) -> dict[OperatorUse, _Result]:
        """Hands the results to a second run. That run may change them, so any further run computes anew."""
        stored, self._stored, self._checksums = self._stored, {}, checksums
        self._calls.clear()
        # The engine prefetches the newest first, so several are fetched now, in that order.
        # A single one is next in line anyway, and takes less memory if it is fetched when its turn comes.
        if len(stored) > 1:
            for result in reversed(stored.values()):
                self._fetch(result)
        return stored

    def replay(
        self,
        loaded: dict[OperatorUse, _Result],
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        if kind_of(operator) is Kind.OTHER or current.in_tile or self._in_function:
            return operator(*args, **kwargs)
        result = self._take(loaded, operator, _read_arguments(args, kwargs))
        if result is None:
            return operator(*args, **kwargs)
        return kwargs["out"].copy_(result) if "out" in kwargs else result

    def replay_function(
        self,
        loaded: dict[OperatorUse, _Result],
        function: type,
        forward: Callable[..., Any],
        ctx: Any,
        args: Sequence[Any],
    ) -> Any:
        if not any(isinstance(each, Tensor) for each in args) or current.in_tile or self._in_function:
            return forward(ctx, *args)
        results: FunctionResults | None = self._take(loaded, function, args)
        return results.repeat(ctx, args) if results else self._run_function(forward, ctx, args)

    def _run_function(self, forward: Callable[..., Any], ctx: Any, args: Sequence[Any]) -> Any:
        """Runs an attention function. It is stored as a whole, so the operators inside it are not."""
        self._in_function = True
        try:
            return forward(ctx, *args)
        finally:
            self._in_function = False

    def _add(
        self,
        call: OperatorUse,
        kind: Kind,
        arguments: Sequence[Any],
        value: Any,
        stopwatch: Stopwatch | None,
        copy: bool,
    ) -> _Result | None:
        """Returns the result if this level stores it."""
        self._store_needed(scores_too=True)
        self._after_softmax = False
        is_stored = self._level is Level.CHEAP or (
            self._level is Level.ALL_BUT_ATTENTION and kind is Kind.ATTENTION
        )
        if not (is_stored or stopwatch or kind is Kind.BATCHED_PRODUCT):
            return None
        activations = [
            position
            for position, each in enumerate(arguments)
            if isinstance(each, Tensor) and not is_weight(each)
        ]
        if activations and not is_checkable(arguments[activations[0]]):
            return None  # Only computing it again shows whether that has changed.
        leaves, structure = tree_flatten(value)
        positions = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        result = _Result(call, kind, sum(leaves[index].nbytes for index in positions), stopwatch)
        self._pending.append(result)
        if not is_stored:
            return None
        for index in positions:
            leaves[index] = leaves[index].clone() if copy else detach_with_version(leaves[index])
        result.leaves, result.structure, result.tensor_positions = leaves, structure, positions
        self._note_arguments(result, arguments, activations)
        return result

    def _take(self, loaded: dict[OperatorUse, _Result], operator: Operator, arguments: Sequence[Any]) -> Any:
        """Returns the stored result, or `None` if the operator has to run, as when its settings changed."""
        result = loaded.pop(self._next_call(operator), None)
        if result is None or _settings_among(arguments) != result.settings:
            return None
        self._check_arguments(result, arguments)
        self._fetch(result)
        if result.random_state:
            result.random_state.restore()  # As if its dropout had drawn again.
        return tree_unflatten(result.leaves or (), result.structure)

    def _note_arguments(self, result: _Result, arguments: Sequence[Any], activations: Sequence[int]) -> None:
        result.number, result.settings = next(self._numbers), _settings_among(arguments)
        result.checked_positions = activations
        result.saved_before = self._check.saved_count
        self._check_arguments(result, arguments)

    def _check_arguments(self, result: _Result, arguments: Sequence[Any]) -> None:
        positions, precisions = result.checked_positions, self._check.precisions_at(result.saved_before)
        keyed: list[Keyed] = [((result.number, position), arguments[position]) for position in positions]
        operands = bisect.bisect_left(positions, _MOST_OPERANDS)
        self._checksums.add(keyed[:operands], precisions)
        for precision in precisions if operands < len(keyed) else ():
            if precision is not Precision.FIRST_ROW:
                self._checksums[precision].add_masks(keyed[operands:])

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
                self.has_attention |= result.kind is Kind.ATTENTION

    def _next_call(self, operator: Operator) -> OperatorUse:
        self._calls[operator] += 1
        return operator, self._calls[operator]


def _read_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return [*args, *(value for name, value in kwargs.items() if name != "out")]


def _settings_among(arguments: Sequence[Any]) -> list[Any]:
    """Returns the numbers and flags, and the shapes of the tensors."""
    return [
        each.shape if isinstance(each, Tensor) else each if isinstance(each, int | float) else None
        for each in arguments
    ]


def _generators_of(device: torch.device) -> list[torch.Generator]:
    return torch_generators([device])[-1:]


def stays_in_memory() -> tuple[Hook, Hook]:
    """Returns hooks that keep a tensor as it is, for a layer that is called with none in force."""
    return torch.Tensor.detach, lambda tensor: tensor
