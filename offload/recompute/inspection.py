"""Watches one call of a layer closely: what does it write and draw, and what would each level cost?"""

import itertools
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offload._torch.operators import Operator, is_mutating, name_of, written_arguments
from offload._torch.tensors import is_plain
from offload.autograd.rules import is_weight
from offload.model.call_snapshot import CallSnapshot, ObservedSideEffects
from offload.model.contents import leaves_of
from offload.model.generators import DrawFinder
from offload.model.operators import Kind, draws_numbers, kind_of, may_round_differently
from offload.model.state import is_small
from offload.options import Level
from offload.recompute.levels import Cost, LayerCosts

WRITES_INPUT = "it changes its input in place"
WRITES_STATE = "it changes a weight or a large buffer"
FREES_ACTIVATION = "it frees the memory of a tensor that it has saved"
CANNOT_BE_CHECKED = "it saves a tensor that can't be checked, by itself or by what is computed from it"

_LONGEST_PYTHON_PAUSE = 0.001


class Stopwatch:
    """Times work on a device without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._began = self._ended = self._now()

    def stop(self) -> "Stopwatch":
        self._ended = self._now()
        return self

    def seconds(self) -> float:
        if self._stream is None:
            return float(self._ended - self._began)
        self._ended.synchronize()
        return float(self._began.elapsed_time(self._ended)) / 1000

    def seconds_since(self, earlier: "Stopwatch") -> float:
        """From the end of that one to the start of this. Call `seconds` first."""
        return float(
            self._began - earlier._ended
            if self._stream is None
            else earlier._ended.elapsed_time(self._began) / 1000
        )

    def _now(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))


class CostlyResult(NamedTuple):
    """One that some level would store."""

    kind: Kind
    nbytes: int
    stopwatch: Stopwatch


class Measurement:
    """The times and sizes of one call. It holds no tensor and no module."""

    def __init__(self) -> None:
        self.stopwatches: list[Stopwatch] = []
        self.needed_operators = 0
        """A second run stops after this many."""
        self.costly: list[CostlyResult] = []
        self.saved_bytes = self.cast_weight_bytes = 0

    def costs(self) -> LayerCosts:
        """Bytes are beyond the layer's inputs, which every level saves."""
        seconds = [stopwatch.seconds() for stopwatch in self.stopwatches]
        # A long pause between two operators is a kernel that the dispatcher doesn't see, such as Triton's.
        for index, (earlier, later) in enumerate(itertools.pairwise(self.stopwatches)):
            if (pause := later.seconds_since(earlier)) > _LONGEST_PYTHON_PAUSE:
                seconds[index] += pause
        everything = sum(seconds[: self.needed_operators])

        def storing(results: Sequence[CostlyResult]) -> Cost:
            spared = sum(result.stopwatch.seconds() for result in results)
            return Cost(sum(result.nbytes for result in results), max(0.0, everything - spared))

        levels = {
            Level.ALL: storing([]),
            Level.ALL_BUT_ATTENTION: storing([each for each in self.costly if each.kind is Kind.ATTENTION]),
            Level.CHEAP: storing(self.costly),
            Level.NONE: Cost(self.saved_bytes, 0.0, self.cast_weight_bytes),
        }
        return LayerCosts(sum(seconds), levels)


class Inspection:
    """It sees every operator, so also writes through `.data`, which bump no version."""

    def __init__(self, snapshot: CallSnapshot, side_effects: ObservedSideEffects, is_timed: bool) -> None:
        self.obstacle: str | None = None
        """Why a second run would not be like the first. It completes "not recomputed, because"."""
        self.communicates = self.may_round_differently = False
        self.is_timed = is_timed
        self.measurement = Measurement()
        self.draw_finder = DrawFinder()
        self._snapshot = snapshot
        self._side_effects = side_effects
        self._inputs = _by_storage(snapshot.arguments.tensors)
        self._state = _by_storage(snapshot.state.large_tensors)
        self._draws_on_cpu = False
        self._rebound: set[int] = set()
        self._not_held: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._of_weights: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        inputs = snapshot.arguments.tensors
        self._timed_device = (inputs[0].device if inputs else torch.device("cpu")) if is_timed else None

    def run(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, Stopwatch | None]:
        self.communicates |= kind_of(operator) is Kind.COLLECTIVE
        self.may_round_differently |= may_round_differently(operator, args, kwargs)
        if name_of(operator) == "aten::set_":
            self._rebound.add(id(args[0]))
        elif is_mutating(operator):
            for storage in _by_storage(leaves_of(written_arguments(operator, args, kwargs))):
                self._before_write(storage)
        stopwatch = Stopwatch(self._timed_device) if self._timed_device else None
        result = operator(*args, **kwargs)
        if stopwatch:
            self.measurement.stopwatches.append(stopwatch.stop())
        if draws_numbers(operator, args, kwargs):
            self._draws_on_cpu |= not any(getattr(each, "is_cuda", False) for each in leaves_of(result))
        return result, stopwatch

    def tensor_saved(self, tensor: Tensor, is_held: bool) -> None:
        """One that is held is counted later, if the graph still needs it then."""
        self.measurement.needed_operators = len(self.measurement.stopwatches)
        if is_weight(tensor):
            self._of_weights.update(_by_storage([tensor]))
        if not is_held and (storage := tensor.untyped_storage()) not in self._not_held:
            self._not_held.add(storage)
            self.measurement.saved_bytes += storage.nbytes()

    def first_run_ended(self, saved: Sequence[Tensor]) -> None:
        side_effects, state = self._side_effects, self._snapshot.state
        side_effects.uses_python_generators = self.draw_finder.may_draw
        side_effects.state_with_no_draws = None if self._draws_on_cpu else state
        # Any other bump may be a write that no operator showed, such as a Triton kernel's.
        changed = self._snapshot.changed_state()
        side_effects.bumped_versions |= {id(each) for each in changed if id(each) in self._rebound}
        lasting = _by_storage([*state.weights, *state.buffers]).keys() | self._inputs.keys()
        for storage in _by_storage(saved):
            if storage in lasting:
                continue
            if storage in self._of_weights:
                self.measurement.cast_weight_bytes += storage.nbytes()
            else:
                self.measurement.saved_bytes += storage.nbytes()

    def _before_write(self, storage: torch.UntypedStorage) -> None:
        if storage in self._inputs:
            self.obstacle = WRITES_INPUT
        elif (tensor := self._state.get(storage)) is None or id(tensor) in self._side_effects.written_weights:
            return
        elif is_small(tensor):
            self._snapshot.values.add(tensor)
            self._side_effects.written_weights.add(id(tensor))
        else:
            self.obstacle = WRITES_STATE


def _by_storage(values: Iterable[object]) -> dict[torch.UntypedStorage, Tensor]:
    return {each.untyped_storage(): each for each in values if isinstance(each, Tensor) and is_plain(each)}
