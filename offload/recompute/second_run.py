"""A later run of a layer, which makes again the tensors that its first run saved.

The graph that backward follows is the first run's. So the gradients are right exactly if this run saves the
same tensors in the same order, and that is what it checks.
"""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from offload._torch.dispatch import never_compiled
from offload._torch.tensors import is_plain, is_sole_user
from offload.errors import OffloadError
from offload.model.checksums import LIKELY_CAUSES, expect_same
from offload.model.hugging_face import own_checkpointing_off
from offload.model.layer_call import LayerPhase
from offload.recompute.check import RunChecksums
from offload.recompute.measurement import Measurement
from offload.recompute.record import CallRecord
from offload.recompute.saved import without_graph

# Most activations are let go within a few saves. Asking about all of them at each save would be quadratic.
_RECENT_SAVES = 16


class FailedRehearsal(Exception):
    """A layer's rehearsal has not repeated its first run. The message says how it differed."""


class _StopEarly(Exception):
    """The second run has made the last tensor that backward needs."""


class SecondRun:
    def __init__(self, record: CallRecord, is_rehearsal: bool = False) -> None:
        self.checksums = RunChecksums()
        self._record = record
        self._is_rehearsal = is_rehearsal
        self._recent_activations: deque[int] = deque(maxlen=_RECENT_SAVES)

    def run(self) -> dict[int, Tensor]:
        """Runs for backward, and returns the saved tensors by their index. Call `expect_same_values` next."""
        inputs, results = self._inputs(), self._record.results
        contexts = []
        # Torch may pick other operators under a dispatch mode, unless the rehearsal has ruled that out.
        needs_mode = self._record.watch.has_used_mode and not self._record.will_rehearse
        if (loaded := results.load(self.checksums)) or needs_mode:
            replay = functools.partial(results.replay, loaded)
            replay_function = functools.partial(results.replay_function, loaded)
            contexts.append(self._record.watch.sending_to(replay, replay_function))
        tensors, _ = self._run(inputs, contexts)
        return tensors

    def rehearse(self, inputs: Sequence[Tensor], measurement: Measurement | None) -> Any:
        """Runs the whole layer with no stored results and no operator watched, and returns its output."""
        _, output = self._run(self._record.snapshot.inputs(inputs), [], measurement)
        return output

    def expect_same_values(self, unused: Container[int]) -> None:
        """When backward ends, raises if a tensor that isn't `unused` by then differs from the first run's."""
        record, known = self._record, self._record.check.repeatability
        error = functools.partial(_ran_differently, record.call.name, "it computed other values")
        # A layer that has never been seen to round gets no tolerance while there is a likelier cause.
        is_strict = (
            known and not known.has_rounded and any(not each.exact for each in self.checksums.values())
        )
        is_strict = is_strict and record.snapshot.external_state_changed_since_forward()
        for precision, checksums in self.checksums.items():
            if is_strict:
                record.check.first[precision].rounding = 0
            expect_same(record.check.first[precision], checksums, error, unused)

    def _run(
        self,
        inputs: list[Tensor],
        contexts: Sequence[contextlib.AbstractContextManager[Any]],
        measurement: Measurement | None = None,
    ) -> tuple[dict[int, Tensor], Any]:
        record, check, needed = self._record, self._record.check, self._record.placeholders
        tensors: dict[int, Tensor] = {}
        differences: list[str] = []
        indices, last_needed, released = itertools.count(), max(needed), set(check.released)
        # A fused kernel may fill its last saved tensor afterwards, and then the output is needed too.
        drops_early = self._is_rehearsal and not check.needs_output

        @never_compiled
        def collect(tensor: Tensor) -> None:
            if (index := next(indices)) in needed:
                if index in released:
                    self.checksums.add([(index, tensor)], check.precisions_at(index))
                if not (self._is_rehearsal and index in released):
                    tensors[index] = without_graph(tensor)
                # This is the moment, while a view still knows its base, and a sharded weight is gathered.
                if (placeholder := needed[index]()) and (difference := placeholder.difference_from(tensor)):
                    differences.append(difference)
            if measurement:
                measurement.until_last_save.stop()
            if index == last_needed and drops_early:
                # The rest of the layer would come on top of these tensors and of the first run's output.
                check.add_saved(self.checksums, tensors)
                tensors.clear()
            elif self._is_rehearsal and not measurement:  # Its time would include the checksums.
                # A leaf is held as the same object, so its storage doesn't show whether the layer has it too.
                self._recent_activations.extend([] if tensor.is_leaf else [index])
                self._drop_finished(tensors)
            elif index == last_needed and not (check.needs_output or self._is_rehearsal):
                raise _StopEarly
            if measurement:
                measurement.restart_after_save()

        with own_checkpointing_off([record.call.layer]), record.snapshot.restored():
            if measurement:
                measurement.start()
            output = self._run_layer(inputs, saved_tensors_hooks(collect, _refuse_unpack), *contexts)
            if measurement:
                measurement.stop()
            if next(indices) <= last_needed:
                raise self._error("it saved fewer tensors")
            if differences:
                raise self._error(differences[0])
            if not drops_early:
                check.add_saved(self.checksums, tensors)
            check.add_output(self.checksums, output)
        if record.saw_freed_activation(self.checksums):
            raise self._error("it freed the memory of a tensor that it had saved")
        # The hook outlives this call, in any of this run's tensors that the layer has let out.
        collected = tensors.copy()
        tensors.clear()
        return collected, output

    def _drop_finished(self, tensors: dict[int, Tensor]) -> None:
        """Checks and drops the tensors that the layer has let go of, and so can't change any more.

        A rehearsal runs beside the model's own temporaries, so holding all would take more than backward.
        """
        recent = tensors.keys() & self._recent_activations
        finished = [index for index in recent if is_plain(tensors[index]) and is_sole_user(tensors[index])]
        if finished:
            self._record.check.add_saved(self.checksums, {index: tensors.pop(index) for index in finished})

    def _inputs(self) -> list[Tensor]:
        try:
            return self._record.snapshot.inputs()
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            # Where plain PyTorch would raise, its error is the better one.
            for placeholder in self._record.live_placeholders():
                if placeholder.version_alias is not None:
                    placeholder.check_version(placeholder.version_alias)
            raise OffloadError(
                f"{self._record.call.name} can't be recomputed, because one of its inputs was changed in "
                "place after its forward. Give it a clone, or leave it out with layers=."
            ) from error

    def _run_layer(self, inputs: list[Tensor], *contexts: contextlib.AbstractContextManager[Any]) -> Any:
        """Returns the layer's output, or `None` if it stopped early."""
        call = self._record.call
        try:
            with contextlib.ExitStack() as undo:
                undo.callback(setattr, call, "phase", call.phase)
                call.phase = LayerPhase.SECOND_RUN
                for context in (torch.enable_grad(), *contexts):
                    undo.enter_context(context)
                return self._record.snapshot.arguments.call(self._record.run_layer, inputs)
        except _StopEarly:
            return None
        except (OffloadError, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # It comes from the layer's own code, which got by the first time.
            raise self._error(f"it raised {type(error).__name__}: {error}") from error

    def _error(self, what: str) -> Exception:
        return FailedRehearsal(what) if self._is_rehearsal else _ran_differently(self._record.call.name, what)


def _refuse_unpack(_: None) -> Tensor:
    raise OffloadError(
        "Backward has reached a tensor from a layer's second run, which a hook or a global has kept. Use the "
        "one from forward, or leave the layer out with layers=."
    )


def _ran_differently(name: str, what: str) -> OffloadError:
    return OffloadError(
        f"{name} ran differently when it was recomputed for backward: {what}. {LIKELY_CAUSES} Keep that as "
        "it is until backward, or leave the layer out with layers=. This step's gradients are wrong, so "
        "discard them. An optimizer that is fused into backward, and other ranks, may have seen them already."
    )
