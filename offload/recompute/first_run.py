"""A layer's run in forward, which gives autograd a placeholder for each tensor that the layer saves.

The run holds those tensors until it ends. If it has shown by then that it can't be repeated, they are saved
as usual, and nothing is lost. Otherwise they are dropped, and only the layer's inputs are saved.
"""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from offload._torch.dispatch import never_compiled
from offload._torch.operators import Operator
from offload._torch.tensors import is_plain
from offload.autograd.rules import is_weight
from offload.autograd.saved import version_alias
from offload.errors import OffloadError
from offload.model.operators import Kind, kind_of
from offload.model.saving import SavedTensors
from offload.model.tensor_values import is_small
from offload.model.wrapping import Forward
from offload.model.writes import by_storage
from offload.options import Level
from offload.recompute.inspection import WRITES_INPUT, WRITES_STATE, Inspection
from offload.recompute.measurement import Stopwatch
from offload.recompute.record import CallRecord
from offload.recompute.saved import Placeholder, VersionWatch, nbytes_of, without_graph

OnTensor = Callable[[int, bool], None]
"""Is told the size of each tensor that the layer saves (True) or that its backward uses (False)."""

_RUNS_BACKWARD = "it runs a backward pass inside its forward"
_USES_ITERATOR = "it may take items from an iterator, which can't be put back"
_FREES_ACTIVATION = "it frees the memory of a tensor that it has saved"
_CANNOT_BE_CHECKED = "it saves a tensor that can't be checked, by itself or by what is computed from it"


class FirstRun:
    def __init__(self, record: CallRecord, holds_saves: bool, on_tensor: OnTensor | None) -> None:
        """Without `holds_saves`, the run lets go of each activation at once. See scores.py."""
        self.has_ended = False
        self.is_repeatable = True
        """False if this run can't be repeated. Its tensors have then been saved as usual."""
        self._record = record
        self._holds_saves = holds_saves
        self._on_tensor = on_tensor
        self._saves: list[weakref.ref[Placeholder]] = []
        self._inspection = Inspection(record) if record.is_inspected else None
        self._is_watched = record.is_inspected or record.level is not Level.ALL
        self.measurement = self._inspection.measurement if self._inspection and record.is_timed else None

    def run(self, unpack: Callable[[Placeholder], Tensor]) -> Any:
        arguments = self._record.snapshot.arguments
        try:
            output = self._run_layer(unpack)
            versions = self._finish(output)
        finally:
            # The graph keeps the pack hook, and so this object.
            for placeholder in self._live_placeholders():
                placeholder.held = None
            self.has_ended, self._saves, self._inspection, arguments.tensors = True, [], None, []
        versions.tensors_released()
        return output

    def unpack(self, placeholder: Placeholder) -> Tensor:
        """Serves a backward pass that comes before this run has ended."""
        self._record.profile.obstacle = _RUNS_BACKWARD
        if placeholder.held is None:
            raise self._too_late_error()
        placeholder.check_version(placeholder.held)
        return placeholder.held

    def _run_layer(self, unpack: Callable[[Placeholder], Tensor]) -> Any:
        record = self._record
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(saved_tensors_hooks(self._pack, unpack))
            if self._is_watched:
                contexts.enter_context(record.watch.sending_to(self._on_operator, self._on_function))
            if record.snapshot.effects:
                contexts.enter_context(record.snapshot.effects.tracing())
            if self.measurement:
                self.measurement.start()
                contexts.callback(self.measurement.stop)
            return record.run_layer(*record.call.args, **record.call.kwargs)

    @never_compiled
    def _pack(self, tensor: Tensor) -> Placeholder:
        placeholder = Placeholder(tensor, len(self._saves))
        if self._holds_saves or not self._can_let_go(tensor):
            placeholder.hold(tensor)
        else:
            placeholder.version_alias = version_alias(tensor)
        self._saves.append(weakref.ref(placeholder))
        self._record.check.tensor_saved(placeholder, tensor)
        if self._inspection:
            self._inspection.tensor_saved(tensor, is_held=placeholder.held is not None)
        if self.measurement:
            self.measurement.until_last_save.stop()
            self.measurement.restart_after_save()
        self._record.results.tensor_saved()
        if self._on_tensor and not isinstance(tensor, nn.Parameter):
            self._on_tensor(nbytes_of(tensor), True)
        return placeholder

    def _on_operator(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._inspection:
            self._inspection.before_operator(operator, args, kwargs)
        measurement = self.measurement if self.measurement and kind_of(operator) is not Kind.OTHER else None
        stopwatch = Stopwatch(measurement.device) if measurement else None
        result = operator(*args, **kwargs)
        self._record.results.record(operator, args, kwargs, result, stopwatch and stopwatch.stop())
        return result

    def _on_function(self, function: type, forward: Forward, ctx: Any, args: Sequence[Any]) -> Any:
        return self._record.results.record_function(function, forward, ctx, args, self._record.is_timed)

    def _live_placeholders(self) -> list[Placeholder]:
        """Returns the placeholders that the graph still needs."""
        return [placeholder for save in self._saves if (placeholder := save())]

    def _can_let_go(self, tensor: Tensor) -> bool:
        is_activation = (
            tensor.requires_grad and is_plain(tensor) and not (is_weight(tensor) or tensor.is_meta)
        )
        return is_activation and not (self._obstacle() or self._record.snapshot.state.is_lazy)

    def _obstacle(self) -> str | None:
        """Returns why this run, as far as it has come, can't be repeated."""
        snapshot = self._record.snapshot
        if snapshot.changed_inputs():
            return WRITES_INPUT
        if snapshot.changed_state() or snapshot.writes.changed_array():
            return WRITES_STATE
        return _USES_ITERATOR if snapshot.may_advance_iterator() else self._record.profile.obstacle

    def _finish(self, output: Any) -> VersionWatch:
        record, profile = self._record, self._record.profile
        record.results.first_run_ended()
        if self._is_watched:
            record.watch.learn_from(record.results)
        live = self._live_placeholders()
        held = [(placeholder, placeholder.held) for placeholder in live if placeholder.held is not None]
        record.check.released = [placeholder.index for placeholder in live if placeholder.held is None]
        record.placeholders = {each.index: self._saves[each.index] for each in live}
        if self._inspection:
            self._inspection.first_run_ended([tensor for _, tensor in held])
            self._inspection.measurement.costly = record.results.costly
        profile.obstacle, versions = self._obstacle(), VersionWatch(held)
        # A lazy module's first call makes its weights, and a second run would make them again.
        self.is_repeatable = not (
            profile.obstacle or record.snapshot.state.is_lazy or self._note_unversioned_writes()
        )
        if live and self.is_repeatable:
            record.check.first_run_ended(record.placeholders, held, output)
            if record.saw_freed_activation(record.check.first):
                profile.obstacle = _FREES_ACTIVATION
            elif record.check.has_uncheckable_tensor:
                profile.obstacle = _CANNOT_BE_CHECKED
        if profile.obstacle or not self.is_repeatable:
            self._save_after_all(held)
            return versions
        profile.calls += 1
        if record.will_rehearse:
            made = by_storage(tensor for each, tensor in held if each.owner and each.owner() is None)
            record.storage_sizes = [storage.nbytes() for storage in made]
        if live:
            # This comes last, since the second run wants the inputs first, and the engine reads newest first.
            record.snapshot.first_run_ended()
        return versions

    def _note_unversioned_writes(self) -> bool:
        """Whether the run has changed a weight through `.data`. Later calls copy a small one beforehand."""
        profile = self._record.profile
        written = self._record.snapshot.unversioned_writes(waits_for_gpu=self._record.will_rehearse)
        profile.side_effects.written_weights.update(map(id, filter(is_small, written)))
        if not all(map(is_small, written)):
            profile.obstacle = WRITES_STATE
        return bool(written)

    def _save_after_all(self, held: Sequence[tuple[Placeholder, Tensor]]) -> None:
        if self._record.check.released:
            raise self._too_late_error()
        self.is_repeatable = False
        self._record.results.discard()
        del self._record.snapshot
        for placeholder, tensor in held:
            placeholder.fallback = SavedTensors(without_graph(tensor))

    def _too_late_error(self) -> OffloadError:
        return OffloadError(
            f"{self._record.call.name} can't be recomputed, because "
            f"{self._record.profile.obstacle or WRITES_STATE}. That showed only after it had let go of its "
            "activations. Leave the layer out with layers=."
        )
