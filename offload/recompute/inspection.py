"""Watches every operator of a layer's first call, for what a rehearsal can't show.

A write has to be seen before it happens, so that the tensor can be copied. And an operator that adds in any
order, or that leaves rows unset, may agree with itself by chance, so the usual ones are known by name.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from offload._torch.operators import Operator
from offload._torch.tensors import is_plain
from offload.autograd.rules import is_weight
from offload.model.operators import Kind, draws_on_cpu, kind_of, may_round_differently, padded_rows_of
from offload.model.tensor_values import is_small
from offload.model.writes import by_storage, is_rebinding, storages_written_by
from offload.recompute.measurement import Measurement
from offload.recompute.record import CallRecord

# Each of these completes "it is not recomputed, because".
WRITES_INPUT = "it changes its input in place"
WRITES_STATE = "it changes a weight or a large buffer"


class Inspection:
    """The inspection of one call. What it learns goes into the layer's profile."""

    def __init__(self, record: CallRecord) -> None:
        self.measurement = Measurement(record.call.device())
        self._profile, self._snapshot, self._check = record.profile, record.snapshot, record.check
        self._observed = record.profile.side_effects
        self._inputs = by_storage(self._snapshot.arguments.tensors)
        self._state = by_storage(self._snapshot.state.large_tensors)
        self._rebound: set[int] = set()
        self._padded_rows: set[int | None] = set()
        self._released: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._of_weights: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def before_operator(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        profile = self._profile
        profile.communicates |= kind_of(operator) is Kind.COLLECTIVE
        self._observed.draws_on_cpu |= draws_on_cpu(operator, args, kwargs)
        if may_round_differently(operator, args, kwargs):
            profile.saves_before_nondeterminism = min(
                profile.saves_before_nondeterminism, self._check.saved_count
            )
        if profile.repeatability is None:
            self._padded_rows.add(padded_rows_of(operator, args, kwargs))
        if is_rebinding(operator):
            self._rebound.add(id(args[0]))
        for storage in storages_written_by(operator, args, kwargs):
            self._before_write(storage)

    def tensor_saved(self, tensor: Tensor, is_held: bool) -> None:
        """A tensor that is held is counted later, if the graph still needs it then."""
        if is_weight(tensor):
            self._of_weights.update(by_storage([tensor]))
        elif is_plain(tensor) and tensor.dim() == 2 and tensor.shape[0] in self._padded_rows:
            self._profile.padded_saves.add(self._check.saved_count - 1)
        if not is_held and (storage := tensor.untyped_storage()) not in self._released:
            self._released.add(storage)
            self.measurement.saved_bytes += storage.nbytes()

    def first_run_ended(self, saved: Sequence[Tensor]) -> None:
        # Any other bump may be a write that no operator showed, such as a Triton kernel's.
        changed, state = self._snapshot.changed_state(), self._snapshot.state
        self._observed.bumped_versions |= {id(each) for each in changed if id(each) in self._rebound}
        lasting = by_storage([*state.weights, *state.buffers]).keys() | self._inputs.keys()
        for storage in by_storage(saved).keys() - lasting:
            if storage in self._of_weights:
                self.measurement.cast_weight_bytes += storage.nbytes()
            else:
                self.measurement.saved_bytes += storage.nbytes()
        self._profile.saved_bytes = self.measurement.saved_bytes

    def _before_write(self, storage: torch.UntypedStorage) -> None:
        if storage in self._inputs:
            self._profile.obstacle = WRITES_INPUT
        elif (tensor := self._state.get(storage)) is None or id(tensor) in self._observed.written_weights:
            return
        elif is_small(tensor):
            self._snapshot.values.add(tensor)
            self._observed.written_weights.add(id(tensor))
        else:
            self._profile.obstacle = WRITES_STATE
