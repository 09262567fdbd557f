"""A layer's run in backward, which makes again the tensors that its first run saved."""

import contextlib
import functools
import itertools
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from offload._torch.dispatch import never_compiled
from offload.errors import OffloadError
from offload.model.checksums import LIKELY_CAUSES, Checksums, expect_same
from offload.model.hugging_face import own_checkpointing_off
from offload.model.layer_call import LayerPhase
from offload.recompute.record import CallRecord
from offload.recompute.saved import without_graph


class _StopEarly(Exception):
    """The second run has made the last tensor that backward needs."""


class SecondRun:
    def __init__(self, record: CallRecord) -> None:
        self._record = record
        self._checksums = Checksums(record.check.first.exact)

    def run(self) -> dict[int, Tensor]:
        """Returns the tensors by their placeholders' indices. Call `expect_same_values` next."""
        record, inputs = self._record, self._inputs()
        tensors: dict[int, Tensor] = {}
        differences: list[str] = []
        needed, indices, stops_early = record.placeholders, itertools.count(), not record.check.needs_output

        @never_compiled
        def collect(tensor: Tensor) -> None:
            if (index := next(indices)) in needed:
                tensors[index] = without_graph(tensor)
                # Now, while a view still knows its base, and a sharded weight is gathered.
                if (placeholder := needed[index]()) and (difference := placeholder.difference_from(tensor)):
                    differences.append(difference)
            if stops_early and len(tensors) == len(needed):
                raise _StopEarly

        replaying = self._load_results()
        with own_checkpointing_off([record.layer]), record.snapshot.restored():
            output = self._run_layer(inputs, saved_tensors_hooks(collect, _refuse_unpack), *replaying)
            if len(tensors) != len(needed):
                raise self._error("it saved fewer tensors")
            if differences:
                raise self._error(differences[0])
            record.check.second_run_ended(self._checksums, tensors, output, record.let_go)
        if record.saw_freed_activation(self._checksums):
            raise self._error("it freed the memory of a tensor that it had saved")
        # The hook outlives this call, in any of this run's tensors that the layer has let out.
        collected = tensors.copy()
        tensors.clear()
        return collected

    def expect_same_values(self, unused: Container[int]) -> None:
        """When backward ends, raises if a tensor that isn't `unused` by then differs from the first run's."""
        error = functools.partial(_ran_differently, self._record.name, "it computed other values")
        expect_same(self._record.check.first, self._checksums, error, unused)

    def _inputs(self) -> list[Tensor]:
        try:
            return self._record.snapshot.inputs()
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            # Where plain PyTorch would raise, its error is the better one.
            for placeholder in self._record.live_placeholders():
                if placeholder.witness is not None:
                    placeholder.check_version(placeholder.witness)
            raise OffloadError(
                f"{self._record.name} can't be recomputed, because one of its inputs was changed in place "
                "after its forward. Give it a clone, or leave it out with layers=."
            ) from error

    def _load_results(self) -> list[contextlib.AbstractContextManager[None]]:
        """Returns the context that hands the layer its stored results, if it has any."""
        results = self._record.results
        if not (loaded := results.load(self._checksums)):
            return []
        replay = functools.partial(results.replay, loaded)
        return [self._record.watch.sending_to(replay, functools.partial(results.replay_function, loaded))]

    def _run_layer(self, inputs: list[Tensor], *contexts: contextlib.AbstractContextManager[Any]) -> Any:
        """Returns its output, or `None` if it stopped early."""
        try:
            with contextlib.ExitStack() as undo:
                self._record.call.phase = LayerPhase.SECOND_RUN
                for context in (torch.enable_grad(), *contexts):
                    undo.enter_context(context)
                return self._record.snapshot.arguments.call(self._record.run_layer, inputs)
        except _StopEarly:
            return None
        except (OffloadError, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # The layer's own code, which got by the first time.
            raise self._error(f"it raised {type(error).__name__}: {error}") from error

    def _error(self, what: str) -> OffloadError:
        return _ran_differently(self._record.name, what)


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
