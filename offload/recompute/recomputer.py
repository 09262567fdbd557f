"""The runner that recomputes a layer's call, at the level that was chosen for it."""

import functools
import re
import weakref
from collections.abc import Container
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from offload._torch.runtime import is_function_transform_active
from offload.model.caches import empty_new_entries, tensors_in
from offload.model.contents import leaves_of
from offload.model.hugging_face import is_cache
from offload.model.layer_call import LayerCall, run_plainly
from offload.model.listener import ModelListener
from offload.model.model_call import ModelCall
from offload.options import Level
from offload.recompute.call import RecomputedCall
from offload.recompute.checkpoints import (
    is_in_shared_checkpoint_rerun,
    is_inside_checkpoint,
    outside_checkpoints,
)
from offload.recompute.levels import Cost, LayerCosts
from offload.recompute.measurement import Measurement
from offload.recompute.profile import LayerProfile, run_layer
from offload.recompute.record import CallRecord
from offload.recompute.rehearsal import DifferentRounding
from offload.recompute.scores import ReturnedScores
from offload.recompute.second_run import FailedRehearsal

_CHECKPOINTED = "the model checkpoints it already: reentrantly, selectively, or together with other work"
_TRANSFORMED = "it runs under a function transform, such as vmap or jvp"
_ATTENTION_CLASS = re.compile("Attention|Attn|Mamba|DeltaNet")
_NO_ATTENTION = "it calls no kernel that is known as attention and whose results are worth storing"


class Recomputer:
    """Serves all layers of one model, and keeps a `LayerProfile` of each."""

    def __init__(
        self, layers: Container[nn.Module], model_call: ModelCall, listener: ModelListener, level: Level
    ) -> None:
        """`level` applies to the calls for which no listener chooses one."""
        self._layers = layers
        self._model_call = model_call
        self._listener = listener
        self._level = level
        self._scores = ReturnedScores()
        self._profiles: weakref.WeakKeyDictionary[nn.Module, dict[bool, LayerProfile]] = (
            weakref.WeakKeyDictionary()
        )

    def run(self, call: LayerCall) -> Any:
        """Runs the call in forward, in place of any checkpoint that the model has put around it."""
        if call.is_nested:
            return run_plainly(call)
        profile = self._profile_of(call.layer)
        if is_in_shared_checkpoint_rerun(call.layer):
            profile.shares_checkpoint = True
            # Our first run has all that backward needs, so this one saves nothing.
            with saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
                return run_plainly(call)
        self._listener.count_module("recomputed", call.layer, "offered")
        if is_function_transform_active():
            self._listener.skipped("recomputed", call.layer, _TRANSFORMED)
            return run_plainly(call)
        if not is_inside_checkpoint():
            return self._run_at_level(call, profile)
        if not profile.shares_checkpoint:
            with outside_checkpoints(call.layer) as is_ours:
                if is_ours:
                    return self._run_at_level(call, profile)
        self._listener.skipped("recomputed", call.layer, _CHECKPOINTED, warn=True)
        return run_plainly(call)

    def _run_at_level(self, call: LayerCall, profile: LayerProfile) -> Any:
        leaves = leaves_of((call.args, call.kwargs))
        unwanted = filter(is_cache, leaves) if self._model_call.discards_cache else ()
        caches = [(cache, tensors_in(cache)) for cache in unwanted]
        holds_saves = not self._scores.are_kept_during(call.layer, leaves)
        del leaves
        level = call.level or self._level
        try:
            if level is Level.NONE or profile.obstacle:
                output = _run_saving_activations(call, profile)
            else:
                output = self._run_or_fall_back(call, level, profile, holds_saves)
        finally:
            if call.layer not in self._layers:  # It is a deep copy's, and its snapshot would keep it alive.
                profile.side_effects.state = None
        for cache, earlier in caches:
            empty_new_entries(cache, earlier)
        return output

    def _run_or_fall_back(
        self, call: LayerCall, level: Level, profile: LayerProfile, holds_saves: bool
    ) -> Any:
        """Recomputes the call, unless the layer fails its rehearsal twice.

        A layer's first call is watched by a dispatch mode, under which torch picks other operators for
        `ctc_loss` and a broadcast `matmul`. So the second try is without that mode.
        """
        observed, was_slight = profile.side_effects, False
        while not profile.obstacle:
            try:
                output = self._run_recomputed(call, level, profile, holds_saves)
            except FailedRehearsal as difference:
                if not observed.allows_dispatch_mode:
                    profile.obstacle = f"it didn't repeat itself when it was run twice: {difference}"
                observed.allows_dispatch_mode, was_slight = False, isinstance(difference, DifferentRounding)
                continue
            if was_slight and profile.repeatability and profile.repeatability.has_rounded:
                observed.allows_dispatch_mode = True  # It rounds without the mode too.
            return output
        self._listener.skipped("recomputed", call.layer, profile.obstacle, warn=True)
        return _run_saving_activations(call, profile)

    def _run_recomputed(self, call: LayerCall, level: Level, profile: LayerProfile, holds_saves: bool) -> Any:
        layer, kind, on_tensor = call.layer, type(call.layer).__name__, None
        if self._listener.watches_tensors:
            on_tensor = functools.partial(self._listener.layer_tensor, call.device())
        record = CallRecord(call, level, profile)
        recomputed = RecomputedCall(record, holds_saves, on_tensor)
        output = recomputed.run()
        if call.on_measured and (measurement := recomputed.first_run.measurement):
            call.on_measured(functools.partial(_costs, measurement, profile.obstacle, profile.communicates))
        if profile.obstacle:
            self._listener.skipped("recomputed", layer, profile.obstacle, warn=True)
        elif recomputed.first_run.is_repeatable:
            self._scores.layer_returned(layer, output)
            spared = profile.saved_bytes - record.results.stored_bytes
            self._listener.count_unsaved_bytes("recomputed", f"{kind} ({level})", spared)
            self._listener.count_module("recomputed", layer, "layer")
            if record.results.has_attention:
                self._listener.count_module("recomputed", layer, "attention")
            elif level is Level.ALL_BUT_ATTENTION and profile.calls <= 2 and _has_attention(layer):
                self._listener.note(f"{kind}'s attention is recomputed, because {_NO_ATTENTION}.")
        return output

    def _profile_of(self, layer: nn.Module) -> LayerProfile:
        """Each mode has its own, or side effects of training would be missed if evaluation came first."""
        by_mode = self._profiles.setdefault(layer, {})
        return by_mode.get(layer.training) or by_mode.setdefault(layer.training, LayerProfile())


def _run_saving_activations(call: LayerCall, profile: LayerProfile) -> Any:
    return run_layer(call, profile, not profile.has_several_checkpoints, *call.args, **call.kwargs)


def _has_attention(layer: nn.Module) -> bool:
    return any(_ATTENTION_CLASS.search(type(part).__name__) for part in layer.modules())


def _costs(measurement: Measurement, obstacle: str | None, communicates: bool) -> LayerCosts:
    costs = measurement.costs()
    if obstacle:
        return costs._replace(levels={Level.NONE: Cost(0, 0.0)})
    if communicates:
        # Ranks choose alone, and one that ran a collective again without the others would hang.
        return costs._replace(levels={Level.ALL: costs.levels[Level.ALL]})
    return costs
