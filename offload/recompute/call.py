"""One call of a layer: a first run that saves only its inputs, and a second run in backward."""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from offload._torch.autograd import (
    after_backward,
    current_backward,
    innermost_hooks,
    keeps_graph,
    next_sequence_number,
)
from offload._torch.dispatch import never_compiled
from offload._torch.modules import is_compiled
from offload._torch.operators import Operator
from offload._torch.tensors import is_plain
from offload.autograd.rules import is_weight
from offload.autograd.saved import version_witness
from offload.errors import OffloadError
from offload.model.arguments import Call
from offload.model.calls import in_second_run
from offload.model.checksums import LIKELY_CAUSES, Checksums, expect_same
from offload.model.conditions import Conditions
from offload.model.hugging_face import own_checkpointing_off
from offload.model.saving import SavedTensors
from offload.model.wrapping import Forward
from offload.options import Level
from offload.recompute.check import RunCheck
from offload.recompute.inspection import (
    CANNOT_BE_CHECKED,
    FREES_ACTIVATION,
    WRITES_INPUT,
    WRITES_STATE,
    Inspection,
    Measurement,
)
from offload.recompute.layer import Findings, run_as_layer
from offload.recompute.saved import Placeholder, Save, VersionWatch, without_graph
from offload.recompute.stored_results import StoredResults, stays_in_memory
from offload.recompute.watch import OperatorWatch

OnTensor = Callable[[int, bool], None]
"""Is told the size of each tensor that the layer saves (True) or that its backward uses (False)."""


class _Latest(threading.local):
    call: "weakref.ref[RecomputedCall] | None" = None
    """The one that this thread last ran again."""


_latest = _Latest()


class _StopEarly(Exception):
    """The second run has made the last tensor that backward needs."""


class RecomputedCall:
    """The graph keeps this object alive, through its hooks, for as long as it needs one of the tensors."""

    def __init__(
        self,
        layer: nn.Module,
        name: str,
        forward: Forward,
        level: Level,
        findings: Findings,
        on_tensor: OnTensor | None,
    ) -> None:
        self.is_recomputed = True
        """False if the layer turned out to be unsafe. Its tensors were then saved as usual."""
        self.measurement: Measurement | None = None
        self._layer = layer
        self._name = name
        self._forward = forward
        self._level = level
        self._findings = findings
        self._on_tensor = on_tensor
        self._inspection: Inspection | None = None
        self._saves: list[Save] | None = []
        """Those of the first run, while it goes on."""
        self._unused: set[int] = set()

    def run(self, call: Call, is_timed: bool, holds_saves: bool) -> Any:
        """Without `holds_saves`, the first run lets go of its activations at once: see scores.py."""
        findings, self._holds_saves = self._findings, holds_saves
        self._conditions = conditions = Conditions(self._layer, call, findings.habits)
        if findings.calls == 0 or is_timed:
            self._inspection = Inspection(conditions, findings.habits, is_timed)
        self._watch = OperatorWatch(findings, self._inspection is not None or self._level is Level.CHEAP)
        self._dissolves_checkpoint = not findings.has_several_checkpoints
        self._check = RunCheck(findings, is_on_cpu=not conditions.gpus)
        # Compiled code reuses its buffers as it likes.
        self.results = StoredResults(
            self._level, innermost_hooks() or stays_in_memory(), is_compiled(self._layer), self._check.first
        )
        try:
            output = self._run_first(call)
            versions = self._first_run_ended(output)
        finally:
            for placeholder in self._live_placeholders():
                placeholder.held = None
            self._saves = self._inspection = None
            conditions.arguments.tensors = []
        versions.tensors_released()
        return output

    # The first run

    def _run_first(self, call: Call) -> Any:
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(saved_tensors_hooks(self._pack, self._unpack))
            if self._inspection or self._level is not Level.ALL:
                contexts.enter_context(self._watch.sending_to(self._record, self._record_function))
            if self._inspection:
                contexts.enter_context(self._inspection.draw_finder)
            return run_as_layer(
                self._forward, self._findings, self._dissolves_checkpoint, *call[0], **call[1]
            )

    @never_compiled
    def _pack(self, tensor: Tensor) -> Placeholder:
        assert self._saves is not None
        placeholder = Placeholder(tensor, len(self._saves))
        if self._holds_saves or not self._can_let_go(tensor):
            placeholder.hold(tensor)
        else:
            self._check.letting_go(placeholder.index, tensor)
            placeholder.witness = version_witness(tensor)
        self._saves.append(Save(weakref.ref(placeholder), next_sequence_number()))
        if self._inspection:
            self._inspection.tensor_saved(tensor, is_held=placeholder.held is not None)
        self.results.tensor_saved()
        if self._on_tensor and not isinstance(tensor, nn.Parameter):
            self._on_tensor(placeholder.nbytes, True)
        return placeholder

    def _live_placeholders(self) -> list[Placeholder]:
        """Those that the first run's graph still needs."""
        return [placeholder for save in self._saves or () if (placeholder := save.placeholder())]

    def _can_let_go(self, tensor: Tensor) -> bool:
        is_activation = (
            tensor.requires_grad and is_plain(tensor) and not (is_weight(tensor) or tensor.is_meta)
        )
        return is_activation and not (self._obstacle() or self._conditions.state.is_lazy)

    def _obstacle(self) -> str | None:
        """Why the first run, as far as it has come, can't be repeated."""
        if self._conditions.changed_inputs():
            return WRITES_INPUT
        if self._conditions.changed_state():
            return WRITES_STATE
        return self._findings.obstacle or (self._inspection.obstacle if self._inspection else None)

    def _record(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._inspection:
            result, stopwatch = self._inspection.run(operator, args, kwargs)
        else:
            result, stopwatch = operator(*args, **kwargs), None
        self.results.record(operator, args, kwargs, result, stopwatch)
        return result

    def _record_function(self, function: type, forward: Forward, ctx: Any, args: Sequence[Any]) -> Any:
        is_timed = self._inspection is not None and self._inspection.is_timed
        return self.results.record_function(function, forward, ctx, args, is_timed)

    def _first_run_ended(self, output: Any) -> VersionWatch:
        assert self._saves is not None
        findings, saves = self._findings, self._saves
        self.results.first_run_ended()
        if self._inspection or self._level is not Level.ALL:
            self._watch.learn_from(self.results)
        live = self._live_placeholders()
        held = [(placeholder, placeholder.held) for placeholder in live if placeholder.held is not None]
        self._let_go = [placeholder.index for placeholder in live if placeholder.held is None]
        if self._inspection:
            self._learn_from(self._inspection, [tensor for _, tensor in held])
        findings.obstacle, is_lazy = self._obstacle(), self._conditions.state.is_lazy
        versions = VersionWatch(held)
        self._placeholders = {each.index: saves[each.index].placeholder for each in live}
        if live and not (findings.obstacle or is_lazy):
            self._check.first_run_ended(saves, held, output)
            if self._saw_freed_activation(self._check.first):
                findings.obstacle = FREES_ACTIVATION
            elif self._check.is_blind:
                findings.obstacle = CANNOT_BE_CHECKED
        if findings.obstacle or is_lazy:
            if self._let_go:
                raise self._too_late_error()
            self._save_after_all(held)
            return versions
        findings.calls += 1
        if live:
            # Last, because the second run wants the inputs first, and the engine prefetches the newest first.
            self._conditions.first_run_ended()
        return versions

    def _saw_freed_activation(self, checksums: Checksums) -> bool:
        """The layer's hooks would fill the first run's again, and never the second's.

        What needs no gradient may be a sharded weight's data, which both runs share.
        """
        freed = (self._placeholders[key]() for key in checksums.freed if isinstance(key, int))
        return any(placeholder and placeholder.requires_grad for placeholder in freed)

    def _learn_from(self, inspection: Inspection, saved: Sequence[Tensor]) -> None:
        inspection.first_run_ended(saved)
        findings, self.measurement = self._findings, inspection.measurement
        self.measurement.costly = self.results.costly
        findings.communicates = inspection.communicates
        findings.may_round_differently = inspection.may_round_differently
        findings.saved_bytes = self.measurement.saved_bytes

    def _save_after_all(self, live: Sequence[tuple[Placeholder, Tensor]]) -> None:
        self.is_recomputed = False
        self.results.discard()
        del self._conditions
        for placeholder, tensor in live:
            placeholder.kept = SavedTensors(without_graph(tensor))

    # Backward

    @never_compiled
    def _unpack(self, placeholder: Placeholder) -> Tensor:
        if self._saves is not None:
            self._findings.obstacle = "it runs a backward pass inside its forward"
            if placeholder.held is None:
                raise self._too_late_error()
            placeholder.check_version(placeholder.held)
            return placeholder.held
        placeholder.check_version(placeholder.witness)
        if placeholder.kept:
            return placeholder.kept.get()[0]
        if placeholder.tensor is None:
            self._run_again(placeholder.index)
        tensor = placeholder.tensor
        assert tensor is not None
        self._unused.discard(placeholder.index)
        if keeps_graph():  # Otherwise autograd drops the placeholder.
            placeholder.tensor = None
        if self._on_tensor:
            self._on_tensor(placeholder.nbytes, False)
        return tensor

    def _run_again(self, wanted: int) -> None:
        # Backward finishes with one call before the next, so what the last one has left is for another pass.
        if (latest := _latest.call and _latest.call()) and latest is not self:
            latest._drop_tensors()
        _latest.call = weakref.ref(self)
        tensors, checksums = self._second_run(self._inputs())
        for index, tensor in tensors.items():
            if placeholder := self._placeholders[index]():
                placeholder.fill(tensor)

        # What this pass never asks for may differ, as after an optimizer's step on another part of the layer.
        self._unused = tensors.keys() - {wanted}
        error = functools.partial(_second_run_differs, self._name, "it computed other values")
        expect_same(self._check.first, checksums, error, self._unused)
        if current_backward() == -1:
            self._drop_tensors(but=wanted)
        else:
            after_backward(functools.partial(_drop_tensors_of, weakref.ref(self)))

    def _inputs(self) -> list[Tensor]:
        try:
            return self._conditions.inputs()
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            self._check_all_versions()
            raise OffloadError(
                f"{self._name} can't be recomputed, because one of its inputs was changed in place after its "
                "forward. Give it a clone, or leave it out with layers=."
            ) from error

    def _second_run(self, inputs: list[Tensor]) -> tuple[dict[int, Tensor], Checksums]:
        tensors: dict[int, Tensor] = {}
        differences: list[str] = []
        needed, indices, stops_early = self._placeholders, itertools.count(), not self._check.needs_output

        @never_compiled
        def collect(tensor: Tensor) -> None:
            if (index := next(indices)) in needed:
                tensors[index] = without_graph(tensor)
                # Now, while a view still knows its base, and a sharded weight is gathered.
                if (placeholder := needed[index]()) and (difference := placeholder.difference_from(tensor)):
                    differences.append(difference)
            if stops_early and len(tensors) == len(needed):
                raise _StopEarly

        checksums = Checksums(self._check.first.exact)
        loaded, output = self.results.load(checksums), None
        with own_checkpointing_off([self._layer]), self._conditions.restored():
            try:
                with contextlib.ExitStack() as contexts:
                    contexts.callback(setattr, in_second_run, "active", in_second_run.active)
                    in_second_run.active = True
                    contexts.enter_context(torch.enable_grad())
                    contexts.enter_context(saved_tensors_hooks(collect, _refuse_unpack))
                    if loaded:
                        replay = functools.partial(self.results.replay, loaded)
                        replay_function = functools.partial(self.results.replay_function, loaded)
                        contexts.enter_context(self._watch.sending_to(replay, replay_function))
                    output = self._conditions.arguments.call(
                        functools.partial(
                            run_as_layer, self._forward, self._findings, self._dissolves_checkpoint
                        ),
                        inputs,
                    )
            except _StopEarly:
                pass
            except (OffloadError, torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:  # The layer's own code, which got by the first time.
                raise self._error(f"it raised {type(error).__name__}: {error}") from error
            if len(tensors) != len(needed):
                raise self._error("it saved fewer tensors")
            if differences:
                raise self._error(differences[0])
            self._check.second_run_ended(checksums, tensors, output, self._let_go)
        if self._saw_freed_activation(checksums):
            raise self._error("it freed the memory of a tensor that it had saved")
        # The hook outlives this call, in any of the second run's tensors that the layer has let out.
        collected = tensors.copy()
        tensors.clear()
        return collected, checksums

    def _check_all_versions(self) -> None:
        """Where plain PyTorch would raise, its error is the better one."""
        for reference in self._placeholders.values():
            if placeholder := reference():
                placeholder.check_version(placeholder.witness)

    def _error(self, what: str) -> OffloadError:
        return _second_run_differs(self._name, what)

    def _too_late_error(self) -> OffloadError:
        return OffloadError(
            f"{self._name} can't be recomputed, because {self._findings.obstacle}. That showed only after it "
            "had let go of its activations. Leave the layer out with layers=."
        )

    def _drop_tensors(self, but: int = -1) -> None:
        for reference in self._placeholders.values():
            if (placeholder := reference()) and placeholder.index != but:
                placeholder.tensor = None


def _drop_tensors_of(call: weakref.ref[RecomputedCall]) -> None:
    if alive := call():
        alive._drop_tensors()


def _refuse_unpack(_: None) -> Tensor:
    raise OffloadError(
        "Backward has reached a tensor from a layer's second run, which a hook or a global has kept. Use the "
        "one from forward, or leave the layer out with layers=."
    )


def _second_run_differs(name: str, what: str) -> OffloadError:
    return OffloadError(
        f"{name} ran differently when it was recomputed for backward: {what}. {LIKELY_CAUSES} Keep that as "
        "it is until backward, or leave the layer out with layers=. This step's gradients are wrong, so "
        "discard them. An optimizer that is fused into backward, and other ranks, may have seen them already."
    )
