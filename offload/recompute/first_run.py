"""A layer's run in forward. It saves only its inputs, unless it turns out that it can't run twice."""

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
from offload.model.arguments import Call
from offload.model.saving import SavedTensors
from offload.model.wrapping import Forward
from offload.options import Level
from offload.recompute.inspection import (
    CANNOT_BE_CHECKED,
    FREES_ACTIVATION,
    WRITES_INPUT,
    WRITES_STATE,
    Inspection,
    Measurement,
)
from offload.recompute.record import CallRecord
from offload.recompute.saved import Placeholder, VersionWatch, nbytes_of, without_graph

OnTensor = Callable[[int, bool], None]
"""Is told the size of each tensor that the layer saves (True) or that its backward uses (False)."""


class FirstRun:
    def __init__(self, record: CallRecord, holds_saves: bool, on_tensor: OnTensor | None) -> None:
        """Without `holds_saves`, it lets go of its activations at once: see scores.py."""
        self.has_ended = False
        self.is_repeatable = True
        """False if the layer turned out to be unsafe. Its tensors were then saved as usual."""
        self.measurement: Measurement | None = None
        self._record = record
        self._holds_saves = holds_saves
        self._on_tensor = on_tensor
        self._saves: list[weakref.ref[Placeholder]] = []
        self._inspection: Inspection | None = None
        if record.is_inspected:
            self._inspection = Inspection(record.snapshot, record.profile.side_effects, record.is_timed)
        self._is_watched = record.is_inspected or record.level is not Level.ALL

    def run(self, call: Call, unpack: Callable[[Placeholder], Tensor]) -> Any:
        arguments = self._record.snapshot.arguments
        try:
            output = self._run_layer(call, unpack)
            versions = self._finish(output)
        finally:
            # The graph keeps the pack hook, and so this object.
            for placeholder in self._live_placeholders():
                placeholder.held = None
            self.has_ended, self._saves, self._inspection, arguments.tensors = True, [], None, []
        versions.tensors_released()
        return output

    def unpack(self, placeholder: Placeholder) -> Tensor:
        """For a backward pass that comes before this run has ended."""
        self._record.profile.obstacle = "it runs a backward pass inside its forward"
        if placeholder.held is None:
            raise self._too_late_error()
        placeholder.check_version(placeholder.held)
        return placeholder.held

    def _run_layer(self, call: Call, unpack: Callable[[Placeholder], Tensor]) -> Any:
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(saved_tensors_hooks(self._pack, unpack))
            if self._is_watched:
                contexts.enter_context(self._record.watch.sending_to(self._on_operator, self._on_function))
            if self._inspection:
                contexts.enter_context(self._inspection.draw_finder)
            return self._record.run_layer(*call[0], **call[1])

    @never_compiled
    def _pack(self, tensor: Tensor) -> Placeholder:
        placeholder = Placeholder(tensor, len(self._saves))
        if self._holds_saves or not self._can_let_go(tensor):
            placeholder.hold(tensor)
        else:
            self._record.check.letting_go(placeholder.index, tensor)
            placeholder.witness = version_alias(tensor)
        self._saves.append(weakref.ref(placeholder))
        self._record.check.blind_spots.tensor_saved(placeholder, tensor)
        if self._inspection:
            self._inspection.tensor_saved(tensor, is_held=placeholder.held is not None)
        self._record.results.tensor_saved()
        if self._on_tensor and not isinstance(tensor, nn.Parameter):
            self._on_tensor(nbytes_of(tensor), True)
        return placeholder

    def _on_operator(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._inspection:
            result, stopwatch = self._inspection.run(operator, args, kwargs)
        else:
            result, stopwatch = operator(*args, **kwargs), None
        self._record.results.record(operator, args, kwargs, result, stopwatch)
        return result

    def _on_function(self, function: type, forward: Forward, ctx: Any, args: Sequence[Any]) -> Any:
        return self._record.results.record_function(function, forward, ctx, args, self._record.is_timed)

    def _live_placeholders(self) -> list[Placeholder]:
        """Those that the graph still needs."""
        return [placeholder for save in self._saves if (placeholder := save())]

    def _can_let_go(self, tensor: Tensor) -> bool:
        is_activation = (
            tensor.requires_grad and is_plain(tensor) and not (is_weight(tensor) or tensor.is_meta)
        )
        return is_activation and not (self._obstacle() or self._record.snapshot.state.is_lazy)

    def _obstacle(self) -> str | None:
        """Why this run, as far as it has come, can't be repeated."""
        if self._record.snapshot.changed_inputs():
            return WRITES_INPUT
        if self._record.snapshot.changed_state():
            return WRITES_STATE
        return self._record.profile.obstacle or (self._inspection.obstacle if self._inspection else None)

    def _finish(self, output: Any) -> VersionWatch:
        record, profile, saves = self._record, self._record.profile, self._saves
        record.results.first_run_ended()
        if self._is_watched:
            record.watch.learn_from(record.results)
        live = self._live_placeholders()
        held = [(placeholder, placeholder.held) for placeholder in live if placeholder.held is not None]
        record.let_go = [placeholder.index for placeholder in live if placeholder.held is None]
        record.placeholders = {each.index: saves[each.index] for each in live}
        if self._inspection:
            self._learn_from(self._inspection, [tensor for _, tensor in held])
        profile.obstacle, is_lazy = self._obstacle(), record.snapshot.state.is_lazy
        versions = VersionWatch(held)
        if live and not (profile.obstacle or is_lazy):
            record.check.first_run_ended(record.placeholders, held, output)
            if record.saw_freed_activation(record.check.first):
                profile.obstacle = FREES_ACTIVATION
            elif record.check.is_blind:
                profile.obstacle = CANNOT_BE_CHECKED
        if profile.obstacle or is_lazy:
            self._save_after_all(held)
            return versions
        profile.calls += 1
        if live:
            # Last, because the second run wants the inputs first, and the engine prefetches the newest first.
            record.snapshot.first_run_ended()
        return versions

    def _learn_from(self, inspection: Inspection, saved: Sequence[Tensor]) -> None:
        inspection.first_run_ended(saved)
        profile, self.measurement = self._record.profile, inspection.measurement
        self.measurement.costly = self._record.results.costly
        profile.communicates = inspection.communicates
        profile.may_round_differently = inspection.may_round_differently
        profile.saved_bytes = self.measurement.saved_bytes

    def _save_after_all(self, held: Sequence[tuple[Placeholder, Tensor]]) -> None:
        if self._record.let_go:
            raise self._too_late_error()
        self.is_repeatable = False
        self._record.results.discard()
        del self._record.snapshot
        for placeholder, tensor in held:
            placeholder.kept = SavedTensors(without_graph(tensor))

    def _too_late_error(self) -> OffloadError:
        return OffloadError(
            f"{self._record.name} can't be recomputed, because {self._record.profile.obstacle}. That showed "
            "only after it had let go of its activations. Leave the layer out with layers=."
        )
