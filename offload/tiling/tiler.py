"""Decides which of a model's modules run in tiles."""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offload._torch import call_attribute, current_backward, has_forward_hooks, never_compiled
from offload.model.calls import ModelCall, in_tile, refuse_compiling
from offload.model.hugging_face import is_pretrained_model
from offload.model.layers import parts_of
from offload.model.listener import ModelListener
from offload.model.wrapping import Forward, Wrapping
from offload.tiling.logits import Head, LazyLogits
from offload.tiling.probe import Verdict, as_batch, probe
from offload.tiling.tiles import ModuleSnapshot, TiledComputation

# For `tile=True`: an eighth of the tokens, but enough for efficient products, and no more than they need.
_AUTO_TILES, _SMALLEST_TILE, _LARGEST_TILE = 8, 128, 2048

# The logits in float32, their log-softmax, and the gradients of both.
_LOGIT_COPIES = 3


def tile_size(tile: bool | int, tokens: int) -> int:
    return min(max(tokens // _AUTO_TILES, _SMALLEST_TILE), _LARGEST_TILE) if tile is True else tile


class Tiler:
    def __init__(self, call: ModelCall, listener: ModelListener, tile: bool | int) -> None:
        self._call = call
        self._listener = listener
        self._obstacles: dict[str, None] = {}
        self._tile = tile
        self._verdicts: weakref.WeakKeyDictionary[nn.Module, dict[Any, Verdict]] = weakref.WeakKeyDictionary()
        self._accepted_any = False

    def install(self, model: nn.Module, layers: Sequence[nn.Module]) -> list[Wrapping]:
        heads = {head: None for head in map(_output_layer, model.modules()) if head is not None}
        wrappings = [Wrapping(head, self._around_head) for head in heads]
        compiled = [
            layer for layer in layers if call_attribute(layer) != "forward" or hasattr(layer, "_orig_mod")
        ]
        for layer in compiled:
            self._skip(layer, "it is compiled", warn=True)
        candidates = _candidates(model, [layer for layer in layers if layer not in compiled], layers)
        return wrappings + [
            Wrapping(module, self._around) for module in dict.fromkeys(candidates) if module not in heads
        ]

    def warn_if_idle(self) -> None:
        if not self._accepted_any:
            reasons = (
                " ".join(self._obstacles) or "No module takes just one tensor with a row for each token."
            )
            self._listener.warn("nothing tiled", f"`tile` found nothing to tile. {reasons}")

    def _skip(self, module: nn.Module, why: str, warn: bool = False) -> None:
        self._obstacles[f"{type(module).__name__} is not tiled, because {why}."] = None
        self._listener.skipped("tiled", module, why, warn)

    def _around(self, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        hidden = _only_input(args, kwargs)
        if hidden is None:
            return forward(*args, **kwargs)
        call = functools.partial(_call_by_keyword, forward, next(iter(kwargs))) if kwargs else forward
        return self._run_tiled(module, call, hidden)

    @never_compiled
    def _run_tiled(self, module: nn.Module, forward: Forward, hidden: Tensor) -> Any:
        verdict = self._verdict(module, forward, hidden)
        # Input and output stay whole, so a module that makes little else, such as a Linear, gains nothing.
        if verdict.obstacle or verdict.temporaries_per_token < hidden.shape[-1] * hidden.element_size() / 2:
            return forward(hidden)
        self._accepted_any = True
        tokens, rank = hidden.shape[:-1].numel(), hidden.dim()
        snapshot = ModuleSnapshot(module, hidden.device)
        if tokens <= tile_size(self._tile, tokens) or not (hidden.requires_grad or snapshot.trained):
            return forward(hidden)
        if current_backward() == -1:
            self._listener.spared("tiled", type(module).__name__, int(tokens * verdict.saved_per_token))

        def compute(rows: Tensor, _: slice) -> Tensor:
            output: Tensor = forward(as_batch(rows, rank))
            return output.reshape(len(rows), -1)

        return TiledComputation(compute, snapshot, tile_size(self._tile, tokens)).apply(hidden)

    def _around_head(self, head: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        hidden = _only_input(args, {}) if self._call.has_labels and not kwargs else None
        return forward(*args, **kwargs) if hidden is None else self._defer_logits(head, forward, hidden)

    @never_compiled
    def _defer_logits(self, head: nn.Module, forward: Forward, hidden: Tensor) -> Any:
        if has_forward_hooks(head):
            self._skip(head, "it is the output layer, and has hooks, as sharding it alone gives it")
            return forward(hidden)
        verdict = self._verdict(head, forward, hidden)
        if verdict.has_dropout:
            self._skip(head, "it is the output layer, and has dropout")
        if verdict.obstacle or verdict.has_dropout:
            return forward(hidden)
        self._accepted_any = True
        tokens = hidden.shape[:-1].numel()
        snapshot = ModuleSnapshot(head, hidden.device)
        if tokens <= tile_size(self._tile, tokens) or not (hidden.requires_grad or snapshot.trained):
            return forward(hidden)
        with torch.no_grad(), snapshot.applied():
            sample = forward(hidden.new_zeros(1, hidden.shape[-1]))
        self._listener.spared("tiled", type(head).__name__, _LOGIT_COPIES * 4 * tokens * sample.shape[-1])
        on_whole = functools.partial(self._skip, head, "the program reads its whole logits")
        return LazyLogits.of(Head(forward, snapshot, tile_size(self._tile, tokens), on_whole), hidden, sample)

    def _verdict(self, module: nn.Module, forward: Forward, hidden: Tensor) -> Verdict:
        verdicts = self._verdicts.setdefault(module, {})
        situation = module.training, hidden.dim(), hidden.dtype
        if situation not in verdicts:
            verdicts[situation] = probe(module, forward, hidden)
            if obstacle := verdicts[situation].obstacle:
                self._skip(module, obstacle)
        return verdicts[situation]


def _only_input(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The call's argument, if this is training, and it has just one that could be tokens."""
    if not torch.is_grad_enabled() or len(args) + len(kwargs) != 1:
        return None
    refuse_compiling()
    (hidden,) = *args, *kwargs.values()
    is_tokens = (
        type(hidden) is Tensor and hidden.dim() > 1 and hidden.is_floating_point() and not hidden.is_nested
    )
    return hidden if is_tokens and not in_tile.active else None


def _call_by_keyword(forward: Forward, keyword: str, hidden: Tensor) -> Any:
    return forward(**{keyword: hidden})


def _candidates(
    model: nn.Module, tileable: Sequence[nn.Module], layers: Sequence[nn.Module]
) -> Iterator[nn.Module]:
    """The layers, their parts, and small modules beside them, such as a final norm."""
    for layer in tileable:
        yield from (layer, *parts_of(layer))
    for module in model.modules():
        parts = list(parts_of(module))
        if any(part in layers for part in parts):
            yield from (
                part for part in parts if part not in layers and not any(True for _ in part.children())
            )


def _output_layer(module: Any) -> nn.Module | None:
    head = module.get_output_embeddings() if is_pretrained_model(module) else None
    return head if isinstance(head, nn.Module) else None
