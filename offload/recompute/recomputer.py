"""Gives each call of a model's layers its level of recomputation."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from offload._torch import innermost_hooks, is_recomputing, never_compiled, tree_unflatten
from offload.model.arguments import Call, flatten
from offload.model.calls import ModelCall, refuse_compiling
from offload.model.hugging_face import copy_cache, is_cache
from offload.model.listener import ModelListener
from offload.model.wrapping import Forward
from offload.options import Level
from offload.recompute.call import RecomputedCall
from offload.recompute.inspection import Inspection
from offload.recompute.levels import Choice, Cost, InputSize, LayerCosts, LevelChooser


@dataclass
class _Findings:
    """What a layer's first run showed."""

    obstacle: str | None
    communicates: bool
    saved_bytes: int


class Recomputer:
    def __init__(
        self,
        call: ModelCall,
        listener: ModelListener,
        chooser: LevelChooser,
        layer_count: int,
        recomputes: bool,
    ) -> None:
        self.chooser = chooser
        self._call = call
        self._listener = listener
        self._layer_count = layer_count
        self._recomputes = recomputes
        self._findings: weakref.WeakKeyDictionary[nn.Module, _Findings] = weakref.WeakKeyDictionary()

    def around_layer(self, layer: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        refuse_compiling()
        if _is_inside_checkpoint():
            if self._recomputes:
                self._listener.skipped("recomputed", layer, "the model checkpoints it already", warn=True)
            return forward(*args, **kwargs)
        return self._run(layer, forward, (args, kwargs))

    @never_compiled
    def _run(self, layer: nn.Module, forward: Forward, call: Call) -> Any:
        leaves, structure = flatten(call)
        device, size = _describe_inputs(leaves)
        self._listener.layer_begins(self._layer_count)
        if self._recomputes and any(map(is_cache, leaves)) and self._call.discards_cache:
            self._call.unfilled_caches += filter(is_cache, leaves)
            call = tree_unflatten(
                [copy_cache(leaf) if is_cache(leaf) else leaf for leaf in leaves], structure
            )
        del leaves

        choice = self.chooser.choose_level(device, size)
        findings = self._findings.get(layer)
        level = Level.NONE if findings and findings.obstacle else choice.level
        if level is Level.NONE:
            output = forward(*call[0], **call[1])
        else:
            on_tensor = (
                functools.partial(self._on_tensor, device, choice) if self._listener.watches_tensors else None
            )
            recomputed = RecomputedCall(layer, forward, level, on_tensor)
            output = recomputed.run(call, inspect=findings is None or choice.measure is not None)
            if inspection := recomputed.inspection:
                findings = self._note_findings(layer, recomputed, inspection)
                if choice.measure:
                    costs = functools.partial(_costs, inspection, recomputed.results.costly, findings)
                    choice.measure(type(layer).__qualname__, costs)
                recomputed.inspection = None
            if findings and not findings.obstacle:
                spared = findings.saved_bytes - recomputed.results.stored_bytes
                self._listener.spared("recomputed", f"{type(layer).__name__} ({level})", spared)
        self.chooser.layer_ends()
        return output

    def _on_tensor(self, device: torch.device, choice: Choice, nbytes: int, saving: bool) -> None:
        if choice.resume:
            choice.resume()
        self._listener.layer_tensor(device, nbytes, saving)

    def _note_findings(self, layer: nn.Module, call: RecomputedCall, inspection: Inspection) -> _Findings:
        self._findings[layer] = _Findings(call.obstacle, inspection.communicates, inspection.saved_bytes)
        if call.obstacle:
            self._listener.skipped("recomputed", layer, call.obstacle, warn=True)
        return self._findings[layer]


def _is_inside_checkpoint() -> bool:
    hooks = innermost_hooks()
    return is_recomputing() or (
        hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
    )


def _describe_inputs(leaves: Sequence[Any]) -> tuple[torch.device, InputSize]:
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_nested]
    size = InputSize(
        sum(tensor.numel() for tensor in tensors),
        max((length for tensor in tensors for length in tensor.shape[:-1]), default=0),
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
