"""Installs recomputation, tiles and weight streaming on a model, and takes them off again."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from offload._torch.dispatch import outside_inference_mode
from offload.auto.fitter import Fitter
from offload.engine.counters import Counters
from offload.errors import ConfigError
from offload.layer_tiling.runner import LayerTiler
from offload.model.caches import CacheEmptier
from offload.model.hugging_face import entry_points, own_checkpointing_off
from offload.model.layer_call import LayerWrapper, Runner, listening_to, run_plainly
from offload.model.layers import choose_layers
from offload.model.listener import ModelListener
from offload.model.model_call import ModelCall
from offload.model.wrapping import CompiledCallWrapping, Forward, Wrapping
from offload.options import Level, ModelConfig
from offload.recompute.checkpoints import watching_checkpoints
from offload.recompute.levels import frugal_level
from offload.recompute.recomputer import Recomputer
from offload.run.run import Run
from offload.tiling.rule import TilingRule
from offload.tiling.tiler import Tiler
from offload.weights.streamer import Streamer


class ModelPatch:
    """Owns the wrappers on one model. Without a `run`, as in the planner, nothing is reported."""

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[nn.Module],
        config: ModelConfig,
        run: Run | None = None,
        streamer: Streamer | None = None,
        counters: Counters | None = None,
    ) -> None:
        """Weights that "auto" streams later count in the `counters`."""
        self._model, self._run, self._counters = model, run, counters or Counters()
        self.layers = layers
        self.streamer = streamer
        self.handle: object = None
        """An attachment that nobody else holds any longer, and that must live as long as the model."""
        self.has_tiles = bool(config.tile)
        self._call = ModelCall()
        self._recomputes = config.recompute != Level.NONE
        listener = run or ModelListener()
        fitter = (
            Fitter(model, layers, config, self._call, run, self) if run and config.chooses_savings else None
        )
        self.tiling_rule = fitter or TilingRule(config.least_tiling)
        self._tiler = Tiler(self._call, listener, self.tiling_rule) if config.tile else None
        tiled = self._tiler.wrappers_for(model, layers) if self._tiler else {}
        level = frugal_level(config.recompute)
        self.recomputer = Recomputer(set(layers), self._call, listener, level)
        runner = self.recomputer.run if self._recomputes else run_plainly
        inference_runner: Runner = run_plainly
        if self._tiler and config.tile_layers:
            layer_tiler = LayerTiler(model, level, self._call, listener, self._tiler, fallback=runner)
            runner, inference_runner = layer_tiler.run, layer_tiler.evaluate
        if fitter:
            inference_runner = fitter.before(inference_runner)
        listeners = [each for each in (streamer, fitter, listener) if each]
        places = {module: name for name, module in model.named_modules()}
        self.wrappings: list[Wrapping] = [
            LayerWrapper(
                layer,
                places[layer],
                listeners,
                runner,
                tiled.pop(layer, None),
                inference_runner,
                self._may_tile,
            )
            for layer in layers
        ]
        self.wrappings += [self._tiler.wrap(*each) for each in tiled.items()] if self._tiler else []
        self.wrappings += streamer.wrap_encoders() if streamer else []
        self.wrappings += [
            Wrapping(entry, self._around_entry, is_idle=self._is_idle) for entry in entry_points(model)
        ]
        self.follow_compiled_parts()

    def follow_compiled_parts(self) -> None:
        """Wraps the call of each of the model's parts that has been compiled by hand by now."""
        parts = (each for each in self._model.modules() if each is not self._model)
        self.wrappings += map(CompiledCallWrapping, filter(CompiledCallWrapping.is_missing_on, parts))

    def start_streaming(self) -> Streamer:
        """Streams the weights from now on. The layers' calls that have begun don't hear of that."""
        assert self._run is not None
        with outside_inference_mode():
            self.streamer = self._run.stream_weights(
                self._model, self.layers, self._counters, is_optional=True
            )
        for wrapping in self.wrappings:
            if isinstance(wrapping, LayerWrapper):
                wrapping.listeners = (self.streamer, *wrapping.listeners)
        self.wrappings += self.streamer.wrap_encoders()
        return self.streamer

    def remove(self) -> None:
        """Takes the wrappers off. Raises OffloadError, and changes nothing, if streamed weights don't fit."""
        if self.streamer:
            self.streamer.bring_back()
        while self.wrappings:
            self.wrappings.pop().remove()

    @contextlib.contextmanager
    def calling(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Iterator[None]:
        """Goes around a call of the model, or of a transformers model inside it."""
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

    @contextlib.contextmanager
    def _evaluating(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Iterator[None]:
        """Around the same calls under `no_grad`."""
        is_outermost = self._call.depth == 0
        with self._call.entered(module, args, kwargs):
            empties = is_outermost and self._call.discards_cache and (self._recomputes or self._tiler)
            with listening_to(self.layers if empties else (), CacheEmptier(self._call)):
                yield

    def _may_tile(self) -> bool:
        return self._tiler is not None and self._tiler.may_tile()

    def _is_idle(self) -> bool:
        return not (torch.is_grad_enabled() or self.streamer or self._may_tile())

    def _around_entry(self, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        with (
            self.streamer.around_model() if self.streamer else contextlib.nullcontext(),
            (self.calling if torch.is_grad_enabled() else self._evaluating)(module, args, kwargs),
        ):
            return forward(*args, **kwargs)


@contextlib.contextmanager
def patching(
    models: Sequence[nn.Module], config: ModelConfig, run: Run | None = None, counters: Counters | None = None
) -> Iterator[list[ModelPatch]]:
    """Patches those of the models that have layers. Raises ConfigError if none has.

    Weights are streamed only in a `run`, and count in its offloader's `counters`.
    """
    patches: list[ModelPatch] = []
    refusal = ConfigError("recompute and tile need a model, and step() refers to no torch.nn.Module")
    try:
        for model in models if config.changes_model else ():
            try:
                layers = choose_layers(model, config.layers, config.needs_layers)
                streamer = (
                    run.stream_weights(model, layers, counters)
                    if run and counters and config.stream_weights is True
                    else None
                )
                patches.append(ModelPatch(model, layers, config, run, streamer, counters))
            except ConfigError as error:
                refusal = error
        if config.changes_model and not patches:
            raise refusal
        yield patches
    finally:
        while patches:
            patches.pop().remove()
