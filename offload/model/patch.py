"""Installs recomputation and tiles on a model, and takes them off again."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from offload._torch import call_attribute
from offload.autograd.hooks import Hooks
from offload.config import Level, ModelConfig
from offload.errors import ConfigError
from offload.model.arguments import flatten
from offload.model.context import ModelContext
from offload.model.hugging_face import is_cache, is_pretrained_model, mark_unfilled, own_checkpointing_off
from offload.model.layers import choose_layers
from offload.model.recomputer import Recomputer
from offload.model.tiler import Tiler
from offload.model.wrapping import Forward, Wrapping


class ModelPatch:
    """`hooks` gives the offloader's hooks, if any. Raises ConfigError if the model has no layers."""

    def __init__(
        self, model: nn.Module, config: ModelConfig, hooks: Callable[[], Hooks | None] = lambda: None
    ) -> None:
        self.layers = choose_layers(model, config.layers)
        self.context = ModelContext(model, self.layers, hooks, {})
        self.recomputer = Recomputer(self.context, config.recompute)
        self._recomputes = config.recompute != Level.NONE
        self._tiler = Tiler(self.context, config.tile) if config.tile else None
        # Innermost first.
        self._wrappings = self._tiler.install(model, self.layers) if self._tiler else []
        self._wrappings += [
            Wrapping(layer, self.recomputer.around_layer, call_attribute(layer)) for layer in self.layers
        ]
        self._wrappings += [Wrapping(entry, self._around_entry) for entry in entry_points(model)]

    def remove(self) -> None:
        while self._wrappings:
            self._wrappings.pop().remove()

    @contextlib.contextmanager
    def calling(self, args: Any, kwargs: dict[str, Any], is_pretrained: bool) -> Iterator[None]:
        """Around a call of the model, or of a transformers model inside it."""
        context = self.context
        had_labels, was_inside = context.has_labels, context.inside_transformers
        context.has_labels |= any(kwargs.get(name) is not None for name in ("labels", "shift_labels"))
        is_outermost = context.depth == 0
        if is_outermost:
            context.discards_cache = True
        # Inner models are handed `use_cache=True` by outer ones, when it only comes from the configuration.
        if not was_inside:
            context.discards_cache &= not (
                kwargs.get("use_cache") or any(map(is_cache, flatten((args, kwargs))[0]))
            )
        context.depth += 1
        context.inside_transformers |= is_pretrained
        try:
            with own_checkpointing_off(self.layers if is_outermost and self._recomputes else ()):
                yield
            if is_outermost and self._tiler:
                self._tiler.warn_if_idle()
        finally:
            context.depth -= 1
            context.has_labels, context.inside_transformers = had_labels, was_inside
            if is_outermost:
                context.discards_cache = False
                while context.unfilled_caches:
                    mark_unfilled(context.unfilled_caches.pop())

    def _around_entry(self, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        with self.calling(args, kwargs, is_pretrained_model(module)):
            return forward(*args, **kwargs)


def entry_points(model: nn.Module) -> list[nn.Module]:
    """The model, and the transformers models inside it, which trainers often call directly."""
    return [module for module in model.modules() if module is model or is_pretrained_model(module)]


@contextlib.contextmanager
def patching(
    models: Sequence[nn.Module], config: ModelConfig, hooks: Callable[[], Hooks | None] = lambda: None
) -> Iterator[list[ModelPatch]]:
    """Patches those of the models that have layers. Raises ConfigError if none has."""
    patches: list[ModelPatch] = []
    refusal = ConfigError("recompute and tile need a model, and step() refers to no torch.nn.Module")
    try:
        for model in models if config.changes_model else ():
            try:
                patches.append(ModelPatch(model, config, hooks))
            except ConfigError as error:
                refusal = error
        if config.changes_model and not patches:
            raise refusal
        yield patches
    finally:
        while patches:
            patches.pop().remove()


def set_mix(patches: Sequence[ModelPatch], mix: Level | Sequence[Level]) -> None:
    """For the planner: one level for all layers, or one for each call of a layer in a step."""
    levels = itertools.cycle([mix] if isinstance(mix, Level) else mix)
    for patch in patches:
        patch.recomputer.fixed_mix = levels
