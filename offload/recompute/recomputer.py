"""Gives each call of a model's layers its level of recomputation."""

import functools
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from offload._torch.dispatch import never_compiled
from offload.model.arguments import Call, leaves_of
from offload.model.caches import empty_new_entries, tensors_in
from offload.model.calls import ModelCall, refuse_compiling
from offload.model.hugging_face import is_cache
from offload.model.listener import ModelListener
from offload.model.wrapping import Forward
from offload.options import Level
from offload.recompute.call import RecomputedCall
from offload.recompute.checkpoints import is_inside_checkpoint, is_rerun_for_others, outside_checkpoints
from offload.recompute.inspection import Measurement
from offload.recompute.layer import Findings, run_as_layer, running
from offload.recompute.levels import Choice, Cost, InputSize, LayerCosts, LevelChooser
from offload.recompute.record import CallRecord
from offload.recompute.scores import ReturnedScores

_CHECKPOINTED = "the model checkpoints it already: reentrantly, selectively, or together with other work"
_ATTENTION_CLASS = re.compile("Attention|Attn|Mamba|DeltaNet")
_NO_ATTENTION = "it calls no kernel that is known as attention and whose results are worth storing"


class Recomputer:
    def __init__(
        self,
        names: Mapping[nn.Module, str],
        call: ModelCall,
        listener: ModelListener,
        chooser: LevelChooser,
        recomputes: bool,
    ) -> None:
        """`names` has each layer's place in the model. Without `recomputes`, it only follows the calls."""
        self.chooser = chooser
        self._names = names
        self._call = call
        self._listener = listener
        self._recomputes = recomputes
        self._scores = ReturnedScores()
        self._findings: weakref.WeakKeyDictionary[nn.Module, dict[bool, Findings]] = (
            weakref.WeakKeyDictionary()
        )

    def around_layer(self, layer: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        refuse_compiling()
        if running.inside_layer:
            return forward(*args, **kwargs)
        if is_rerun_for_others(layer):
            self._findings_on(layer).shares_checkpoint = True
            with saved_tensors_hooks(
                lambda _: None, lambda _: torch.empty(0)
            ):  # We have what backward needs.
                return forward(*args, **kwargs)
        if not is_inside_checkpoint():
            return self._run(layer, forward, (args, kwargs))
        if self._recomputes and not self._findings_on(layer).shares_checkpoint:
            with outside_checkpoints(layer) as is_ours:
                if is_ours:
                    return self._run(layer, forward, (args, kwargs))
        if self._recomputes:
            self._listener.covered("recomputed", layer, "offered")
            self._listener.skipped("recomputed", layer, _CHECKPOINTED, warn=True)
        return forward(*args, **kwargs)

    @never_compiled
    def _run(self, layer: nn.Module, forward: Forward, call: Call) -> Any:
        leaves = leaves_of(call)
        device, size = _describe_inputs(leaves)
        unwanted = filter(is_cache, leaves) if self._recomputes and self._call.discards_cache else ()
        caches = [(cache, tensors_in(cache)) for cache in unwanted]
        holds_saves = not self._scores.are_kept_during(layer, leaves)
        del leaves
        self._listener.layer_begins(len(self._names))
        if self._recomputes:
            self._listener.covered("recomputed", layer, "offered")
        choice = self.chooser.choose_level(device, size)
        findings = self._findings_on(layer)
        if not self._recomputes:
            output = forward(*call[0], **call[1])
        elif choice.level is Level.NONE or findings.obstacle:
            output = run_as_layer(
                forward, findings, not findings.has_several_checkpoints, *call[0], **call[1]
            )
        else:
            output = self._run_recomputed(layer, forward, call, device, choice, holds_saves)
        if layer not in self._names:  # It is a deep copy's, and its picture would keep it alive.
            findings.habits.state = findings.habits.state_with_no_draws = None
        for cache, earlier in caches:
            empty_new_entries(cache, earlier)
        self.chooser.layer_ends()
        return output

    def _run_recomputed(
        self,
        layer: nn.Module,
        forward: Forward,
        call: Call,
        device: torch.device,
        choice: Choice,
        holds_saves: bool,
    ) -> Any:
        kind, findings = type(layer).__name__, self._findings_on(layer)
        name = f"{kind} {self._names[layer]!r}" if self._names.get(layer) else kind
        on_tensor = (
            functools.partial(_on_tensor, self._listener, device, choice)
            if self._listener.watches_tensors
            else None
        )
        record = CallRecord(layer, name, forward, call, choice.level, findings, choice.measure is not None)
        recomputed = RecomputedCall(record, holds_saves, on_tensor)
        output = recomputed.run(call)
        if choice.measure and (measurement := recomputed.first_run.measurement):
            costs = functools.partial(_costs, measurement, findings.obstacle, findings.communicates)
            choice.measure(type(layer).__qualname__, costs)
        if findings.obstacle:
            self._listener.skipped("recomputed", layer, findings.obstacle, warn=True)
        elif recomputed.first_run.is_repeatable:
            self._scores.layer_returned(layer, output)
            spared = findings.saved_bytes - record.results.stored_bytes
            self._listener.spared("recomputed", f"{kind} ({choice.level})", spared)
            self._listener.covered("recomputed", layer, "layer")
            if record.results.has_attention:
                self._listener.covered("recomputed", layer, "attention")
            elif choice.level is Level.ALL_BUT_ATTENTION and findings.calls <= 2 and _has_attention(layer):
                self._listener.note(f"{kind}'s attention is recomputed, because {_NO_ATTENTION}.")
        return output

    def _findings_on(self, layer: nn.Module) -> Findings:
        """Side effects that only training has would be missed if evaluation came first."""
        by_mode = self._findings.setdefault(layer, {})
        return by_mode.get(layer.training) or by_mode.setdefault(layer.training, Findings())


def _on_tensor(
    listener: ModelListener, device: torch.device, choice: Choice, nbytes: int, saving: bool
) -> None:
    if choice.resume:
        choice.resume()
    listener.layer_tensor(device, nbytes, saving)


def _has_attention(layer: nn.Module) -> bool:
    return any(_ATTENTION_CLASS.search(type(part).__name__) for part in layer.modules())


def _describe_inputs(leaves: Sequence[Any]) -> tuple[torch.device, InputSize]:
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_nested]
    size = InputSize(
        sum(tensor.numel() for tensor in tensors),
        max((length for tensor in tensors for length in tensor.shape[:-1]), default=0),
    )
    return tensors[0].device if tensors else torch.device("cpu"), size


def _costs(measurement: Measurement, obstacle: str | None, communicates: bool) -> LayerCosts:
    costs = measurement.costs()
    if obstacle:
        return costs._replace(levels={Level.NONE: Cost(0, 0.0)})
    if communicates:
        # Ranks choose alone, and one that ran a collective again without the others would hang.
        return costs._replace(levels={Level.ALL: costs.levels[Level.ALL]})
    return costs
