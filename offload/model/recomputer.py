"""Gives each call of a model's layers its level of recomputation."""

import functools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from offload._torch import innermost_hooks, is_recomputing, never_compiled, tree_unflatten
from offload.autograd.hooks import Hooks
from offload.config import Level
from offload.engine.target import MemoryTarget
from offload.errors import OffloadError
from offload.model.arguments import Call, flatten
from offload.model.context import ModelContext
from offload.model.hugging_face import copy_cache, is_cache
from offload.model.inspection import Inspection
from offload.model.mix import Cost, LayerCosts
from offload.model.recompute import OnTensor, RecomputedCall
from offload.model.tuner import InputSize, Tuner
from offload.model.wrapping import Forward


@dataclass
class _Findings:
    """What a layer's first run showed."""

    obstacle: str | None
    communicates: bool
    saved_bytes: int


class Recomputer:
    def __init__(self, context: ModelContext, recompute: str) -> None:
        self.fixed_mix: Iterator[Level] = iter(())
        """Overrides the level, for the planner."""
        self._context = context
        self._is_auto = recompute == "auto"
        self._level = Level.ALL if self._is_auto else Level(recompute)
        self._findings: weakref.WeakKeyDictionary[nn.Module, _Findings] = weakref.WeakKeyDictionary()
        self._tuner: Tuner | None = None

    def around_layer(self, layer: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            refuse_compiling()
        if _is_inside_checkpoint():
            if self._level is not Level.NONE:
                self._context.skip("recomputed", layer, "the model checkpoints it already", warn=True)
            return forward(*args, **kwargs)
        return self._run(layer, forward, (args, kwargs))

    @never_compiled
    def _run(self, layer: nn.Module, forward: Forward, call: Call) -> Any:
        hooks = self._context.hooks()
        leaves, structure = flatten(call)
        device, size = _describe_inputs(leaves)
        self._context.layer_begins()
        if self._level is not Level.NONE and any(map(is_cache, leaves)) and self._context.discards_cache:
            # Nobody asked for it, and it would hold every layer's keys and values in memory. The layer still
            # gets one, since attention's inputs would otherwise be laid out differently, and give other bits.
            self._context.unfilled_caches += filter(is_cache, leaves)
            call = tree_unflatten(
                [copy_cache(leaf) if is_cache(leaf) else leaf for leaf in leaves], structure
            )
        del leaves

        tuner = self._tuner_for(hooks, device)
        index, chosen = tuner.begin_call(size, hooks.counters.stall_seconds) if tuner and hooks else (0, None)
        measuring = self._is_auto and tuner is not None and chosen is None
        level = next(self.fixed_mix, chosen if self._is_auto and chosen else self._level)
        findings = self._findings.get(layer)
        if findings and findings.obstacle:
            level = Level.NONE

        if level is Level.NONE:
            output = forward(*call[0], **call[1])
        else:
            recomputed = RecomputedCall(layer, forward, level, _watcher(hooks, tuner, index))
            output = recomputed.run(call, inspect=findings is None or measuring)
            if recomputed.inspection:
                findings = self._note_findings(layer, recomputed, recomputed.inspection)
                if tuner and measuring:
                    costs = functools.partial(
                        _costs, recomputed.inspection, recomputed.results.costly, findings
                    )
                    tuner.measured(index, type(layer).__qualname__, costs)
                recomputed.inspection = None
            if findings and not findings.obstacle:
                self._context.note_recomputed(
                    layer, level, findings.saved_bytes - recomputed.results.stored_bytes
                )
        if tuner:
            tuner.target.layers = index + 1
        return output

    def _note_findings(self, layer: nn.Module, call: RecomputedCall, inspection: Inspection) -> _Findings:
        self._findings[layer] = _Findings(call.obstacle, inspection.communicates, inspection.saved_bytes)
        if call.obstacle:
            self._context.skip("recomputed", layer, call.obstacle, warn=True)
        return self._findings[layer]

    def _tuner_for(self, hooks: Hooks | None, device: torch.device) -> Tuner | None:
        if hooks is None or hooks.engine.config.memory is None or device.type not in ("cpu", "cuda"):
            return None
        target = hooks.engine.scheduler_for(device).budget
        if not isinstance(target, MemoryTarget):
            return None
        if self._tuner is None:
            self._tuner = Tuner(hooks.engine, device, target, chooses=self._is_auto)
            target.describe_baseline = self._context.describe_weights
        # Layers on a further GPU keep to their own target, at the most frugal level.
        return self._tuner if self._tuner.target is target else None


@never_compiled
def refuse_compiling() -> None:
    raise OffloadError(
        "recompute and tile can't run inside torch.compile, which would trace them away. Compile each layer "
        "by itself, before attach; or leave them out."
    )


def _is_inside_checkpoint() -> bool:
    hooks = innermost_hooks()
    return is_recomputing() or (
        hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
    )


def _describe_inputs(leaves: Sequence[Any]) -> tuple[torch.device, InputSize]:
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_nested]
    size = (
        sum(tensor.numel() for tensor in tensors),
        max((n for t in tensors for n in t.shape[:-1]), default=0),
    )
    return tensors[0].device if tensors else torch.device("cpu"), size


def _costs(inspection: Inspection, costly: Any, findings: _Findings) -> LayerCosts:
    costs = inspection.costs(costly)
    if findings.obstacle:
        return costs._replace(levels={Level.NONE: Cost(0, 0.0)})
    if findings.communicates:
        # Ranks choose alone, and one that ran a collective again without the others would hang.
        return costs._replace(levels={Level.ALL: costs.levels[Level.ALL]})
    return costs


def _watcher(hooks: Hooks | None, tuner: Tuner | None, index: int) -> OnTensor | None:
    """The engine's hooks see nothing of a recomputed layer's tensors, though they may make the peak."""
    if hooks is None or not (tuner or hooks.recorder.active):
        return None

    def on_tensor(nbytes: int, saving: bool) -> None:
        if hooks.recorder.active:
            hooks.recorder.look(nbytes, saving)
        if tuner:
            tuner.target.layers = index
            tuner.target.look(nbytes, saving)

    return on_tensor
