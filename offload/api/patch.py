"""Installs recomputation and tiles on a model, and takes them off again."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from offload._torch import call_attribute
from offload.errors import ConfigError
from offload.model.calls import ModelCall, refuse_compiling
from offload.model.hugging_face import entry_points, own_checkpointing_off
from offload.model.layers import choose_layers
from offload.model.listener import ModelListener
from offload.model.wrapping import Forward, Wrapping
from offload.options import Level, ModelConfig
from offload.recompute.checkpoints import watching_checkpoints
from offload.recompute.levels import FixedLevels, frugal_level
from offload.recompute.recomputer import Recomputer
from offload.run.run import Run
from offload.tiling.tiler import Tiler


class ModelPatch:
    """Without a `run`, as in the planner's trials, nothing is reported and there is no memory target."""

    def __init__(
        self, model: nn.Module, layers: Sequence[nn.Module], config: ModelConfig, run: Run | None = None
    ) -> None:
        self.layers = layers
        self._call = ModelCall()
        self._recomputes = config.recompute != Level.NONE
        listener, chooser = run or ModelListener(), run or FixedLevels([frugal_level(config.recompute)])
        places = {module: name for name, module in model.named_modules()}
        names = {layer: places[layer] for layer in layers}
        self.recomputer = Recomputer(names, self._call, listener, chooser, self._recomputes)
        self._tiler = Tiler(self._call, listener, config.tile) if config.tile else None
        self.wrappings = self._tiler.install(model, layers) if self._tiler else []
        """Innermost first."""
        self.wrappings += [
            Wrapping(layer, self.recomputer.around_layer, call_attribute(layer)) for layer in layers
        ]
        self.wrappings += [Wrapping(entry, self._around_entry) for entry in entry_points(model)]

    def remove(self) -> None:
        while self.wrappings:
            self.wrappings.pop().remove()

    @contextlib.contextmanager
    def calling(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Iterator[None]:
        """Around a call of the model, or of a transformers model inside it."""
        is_outermost = self._call.depth == 0
        takes_over = is_outermost and self._recomputes
        with (
            self._call.entered(module, args, kwargs),
            own_checkpointing_off(self.layers if takes_over else ()),
            watching_checkpoints() if takes_over else contextlib.nullcontext(),
        ):
            yield
        if is_outermost and self._tiler:
            self._tiler.warn_if_idle()

    def _around_entry(self, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        refuse_compiling()
        with self.calling(module, args, kwargs):
            return forward(*args, **kwargs)


@contextlib.contextmanager
def patching(
    models: Sequence[nn.Module], config: ModelConfig, run: Run | None = None
) -> Iterator[list[ModelPatch]]:
    """Patches those of the models that have layers. Raises ConfigError if none has."""
    patches: list[ModelPatch] = []
    refusal = ConfigError("recompute and tile need a model, and step() refers to no torch.nn.Module")
    try:
        for model in models if config.changes_model else ():
            try:
                patches.append(ModelPatch(model, choose_layers(model, config.layers), config, run))
            except ConfigError as error:
                refusal = error
        if config.changes_model and not patches:
            raise refusal
        yield patches
    finally:
        while patches:
            patches.pop().remove()
