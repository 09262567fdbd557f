"""Finds out by trial whether a layer repeats itself, while it can still fall back to saving its activations.

When a layer's first call has dropped its activations, the layer runs again at once, as backward will run it.
Rehearsing while they are still held would raise the peak by half. The two runs' checksums then show:

    The same bits                   Later checks are exact, on a GPU too.
    Rounding, as from atomics       The tensors from there on get a tolerance.
    Garbage in rows that no         Only the first row of those tensors is checked.
    output depends on
    Anything else                   The first run is undone, and the layer runs once more for the model.
"""

import contextvars
import math
from collections.abc import Hashable
from typing import Any

import torch

from offload._torch.autograd import gradient_hooks_of
from offload._torch.dispatch import unobserved
from offload.model.checksums import differing_keys
from offload.model.contents import Contents
from offload.model.state import ExternalState
from offload.model.tensor_values import TensorValues
from offload.recompute.check import ALL_PRECISIONS
from offload.recompute.dropped_outputs import DroppedOutputs
from offload.recompute.measurement import Measurement
from offload.recompute.profile import Repeatability
from offload.recompute.record import CallRecord
from offload.recompute.second_run import FailedRehearsal, SecondRun

# From the keywords to a cache, to its list of layers, to a layer, to its list of states.
_ARGUMENT_DEPTH = 8
# With every bit set, a float of any size is a NaN.
_POISON = 0xFF


class DifferentRounding(FailedRehearsal):
    """The runs differ by no more than rounding, and yet no operator explains that."""


class Rehearsal:
    """Make this just before the first run, so that it can undo that run."""

    def __init__(self, record: CallRecord) -> None:
        assert record.snapshot.effects is not None
        self._record, self._effects = record, record.snapshot.effects
        self._inputs = record.snapshot.arguments.tensors.copy()
        # The first run gets the caller's own objects, such as a key-value cache, and may change them.
        given = [record.call.args, record.call.kwargs, *contextvars.copy_context().values()]
        self._arguments = ExternalState((), given, _ARGUMENT_DEPTH).contents
        self._counters = TensorValues(record.snapshot.arguments.counters)
        self._hooked = [*self._inputs, *record.snapshot.state.weights]
        self._hooks = Contents(
            hooks for each in self._hooked if (hooks := gradient_hooks_of(each)) is not None
        )

    def run(self, output: Any, measurement: Measurement | None) -> None:
        """Notes how exactly the layer repeats itself, or undoes its first run and raises FailedRehearsal."""
        record, second_run = self._record, SecondRun(self._record, is_rehearsal=True)
        # A second try keeps its output, as does a layer that can't fall back.
        can_try_again = record.profile.side_effects.allows_dispatch_mode and not record.profile.communicates
        dropped = DroppedOutputs(output if can_try_again else None)
        self._poison_freed_memory([*record.storage_sizes, *dropped.sizes])
        try:
            rehearsed = second_run.rehearse(self._inputs, measurement)
            repeatability = self._judge(second_run)
            if not dropped.refill_from(rehearsed):
                raise DifferentRounding("it returned slightly different values")
        except FailedRehearsal:
            if not record.profile.communicates:
                self._undo_first_run()
                raise
            # A rank that ran its collectives once more than the others would hang. So this layer is
            # recomputed all the same, and backward raises if it differs by more than rounding.
            repeatability = Repeatability(record.check.saved_count, exact_count=0, has_rounded=True)
        record.profile.repeatability = record.check.repeatability = repeatability

    def _judge(self, second_run: SecondRun) -> Repeatability:
        record = self._record
        pairs = [
            (record.check.first[precision], second_run.checksums[precision]) for precision in ALL_PRECISIONS
        ]
        in_bits, beyond_rounding, in_first_row = differing_keys(pairs)
        # An output must have no garbage, and if none of them has moved by a bit, then nothing has rounded.
        output_differs = not all(map(_is_saved_tensor, in_bits))
        partly_uninitialized = beyond_rounding if output_differs else in_bits
        if in_first_row or not all(map(_is_saved_tensor, partly_uninitialized)):
            raise FailedRehearsal("it computed other values")
        first_rounded = min(map(self._index_of, in_bits - partly_uninitialized), default=math.inf)
        if first_rounded < record.profile.saves_before_nondeterminism and not self._may_hide_atomics():
            raise DifferentRounding("it computed slightly different values")
        return Repeatability(
            saved_count=record.check.saved_count,
            exact_count=min(first_rounded, record.profile.saves_before_nondeterminism),
            has_rounded=first_rounded < math.inf,
            partly_uninitialized=frozenset(map(self._index_of, partly_uninitialized))
            | record.profile.padded_saves,
        )

    def _undo_first_run(self) -> None:
        """Puts back all that the first run has changed, and takes off the hooks that it put on tensors."""
        self._record.snapshot.undo(self._effects)
        self._arguments.restore()
        self._counters.restore()
        for hooks in filter(None, map(gradient_hooks_of, self._hooked)):
            hooks.clear()
        self._hooks.restore()

    def _index_of(self, key: Hashable) -> int:
        """The outputs come after all saved tensors."""
        return key if isinstance(key, int) else self._record.check.saved_count

    def _may_hide_atomics(self) -> bool:
        """Whether rounding that no operator explains can come from a hidden kernel, such as Triton's.

        It has two likelier causes: the first run was under a dispatch mode, or has changed a global.
        """
        has_changed_shared = not all(each.contents.is_current() for each in self._effects.shared)
        return not (self._record.watch.has_used_mode or has_changed_shared)

    def _poison_freed_memory(self, sizes: list[int]) -> None:
        """Fills the blocks that the first run's activations had, since the rehearsal is likely to get them.

        Rows that a kernel leaves unset would otherwise hold the same garbage twice, and pass for values.
        """
        device = self._record.call.device()
        with unobserved():
            blocks = [torch.full((nbytes,), _POISON, dtype=torch.uint8, device=device) for nbytes in sizes]
        del blocks


def _is_saved_tensor(key: Hashable) -> bool:
    """A saved tensor's checksum is under its index, and an output's under ("output", position)."""
    return isinstance(key, int)
