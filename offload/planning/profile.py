"""Traces a real step, with checkpointing and without, and scales the traces to the measured times."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from offload.api.offloader import open_offloader
from offload.api.patch import patching
from offload.engine.devices import open_device
from offload.errors import ConfigError
from offload.model.layer_call import listening_to
from offload.options import Config, Level, ModelConfig
from offload.planning.estimates import Traces
from offload.planning.hardware import usable
from offload.planning.live import LiveStep
from offload.planning.models.libraries import first_line
from offload.planning.recorder import Step
from offload.planning.replay import replay_plain
from offload.planning.trace import Trace
from offload.recompute.levels import FixedLevels
from offload.sizes import format_size
from offload.weights.candidates import frozen_bytes_by_layer


class StepProfile:
    def __init__(
        self, step: Step, config: Config, memory: int | None = None, for_model: ModelConfig | None = None
    ) -> None:
        # With a run of their own, the trials leave the warnings to the user's.
        ssd = open_offloader(replace(config, keep=0, memory=None, host=0, trace=None, enabled=True))
        self._live = LiveStep(step, ssd, config.min_bytes)
        self.for_model = for_model or ModelConfig()
        trace = self._live.trace(self._layers())
        self.device = trace.device
        self._free = open_device(self.device).memory().free
        self.memory = memory or self._free + trace.weight_bytes
        self.notes = [_describe_weights(trace)]
        self.overhead_per_byte = 0.0
        self.checkpoint_code: str | None = None

        self.traces = Traces(self._calibrated(trace))
        if trace.recomputes:
            self.traces = Traces(None, self.traces.plain)
            self.notes.append("The step checkpoints already. Slowdowns are against it as it is.")
            if self.for_model.stream_weights:
                raise ConfigError("to plan for stream_weights, turn the step's own checkpointing off")
            return
        try:
            self._try_recomputing()
        except ConfigError:
            if self.for_model.changes_model:
                raise
            self.notes.append("The step has no list of repeated layers to try checkpointing on.")
        if self.for_model.stream_weights:
            self.traces = self.traces.streaming(self._streamed_bytes(config.min_bytes))

    def _streamed_bytes(self, min_bytes: int) -> list[int]:
        layers, sizes = self._layers(), []
        for model in self._live.models:
            modules = set(model.modules()) & self._live.called_layers  # The step may reach other models.
            sizes += frozen_bytes_by_layer(model, [each for each in layers if each in modules], min_bytes)
        if not any(sizes):
            raise ConfigError("stream_weights moves only frozen weights, and the step's layers have none")
        return sizes

    def _layers(self) -> list[torch.nn.Module]:
        with contextlib.suppress(ConfigError), self._patched([], tile=False) as layers:
            return layers
        return []

    def _calibrated(self, trace: Trace) -> Trace:
        """Also finds what moving a byte costs the computation."""
        plain = self._live.time(self.device, offloaded=False) if self._can_run_plainly(trace) else None
        offloaded = self._live.time(self.device, offloaded=True)
        if plain is None:
            self.notes.append(
                "The step is too large to run plainly, so it was timed with offloading, less the waits for "
                "the drive. Slowdowns leave out what moving bytes costs the processor."
            )
        else:
            self.notes.append("The step was timed here. A step is one forward and one backward pass.")
            if offloaded.bytes_moved:
                self.overhead_per_byte = max(0.0, offloaded.seconds - plain.seconds) / offloaded.bytes_moved
        timing = plain or offloaded
        return trace.stretched_to(timing.forward, timing.backward)

    def _try_recomputing(self) -> None:
        tile, wanted = self.for_model.tile, self.for_model.recompute
        assert self.traces.plain is not None
        if not self.traces.plain.by_layer():
            raise ConfigError("step() calls no repeated layers. Name them with layers=[...]")
        kinds = " and ".join(self._live.layer_kinds)
        try:
            checkpointed = self._timed_trace(Level.ALL, tile=False)
            known = {} if tile else {Level.NONE: self.traces.plain, Level.ALL: checkpointed}
            tried = list(Level) if wanted in ("none", "auto") else [Level(wanted)]
            levels = {level: known.get(level) or self._timed_trace(level, tile) for level in tried}
        except Exception as error:  # A layer with side effects outside the model can fail in any way.
            self.notes.append(f"Checkpointing each {kinds} was tried, and failed: {first_line(error)}")
            return
        with_mix = (lambda mix: self._timed_trace(mix, tile)) if len(levels) > 1 else None
        self.traces = Traces(self.traces.plain, checkpointed, levels, with_mix)
        self.checkpoint_code = (
            f"x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)  # {kinds}"
        )
        self.notes.append(
            f"Checkpointing and recompute are of each {kinds}, {len(checkpointed.by_layer())} in all."
        )

    def _timed_trace(self, mix: Level | Sequence[Level], tile: bool | int) -> Trace:
        with self._patched(mix, tile) as layers:
            self._live.run_once()  # A layer's first call is inspected, and not typical.
            trace = self._live.trace(layers)
            timing = self._live.time(self.device, offloaded=not self._can_run_plainly(trace))
        return trace.stretched_to(timing.forward, timing.backward)

    @contextlib.contextmanager
    def _patched(self, mix: Level | Sequence[Level], tile: bool | int) -> Iterator[list[torch.nn.Module]]:
        levels = FixedLevels([mix] if isinstance(mix, Level) else mix)
        with patching(self._live.models, replace(self.for_model, recompute="all", tile=tile)) as patches:
            layers = [layer for patch in patches for layer in patch.layers]
            with listening_to(layers, levels):
                yield layers

    def _can_run_plainly(self, trace: Trace) -> bool:
        peak = replay_plain(trace).peak_bytes
        growth = peak - trace.weight_bytes - trace.optimizer_bytes
        return peak <= usable(self.memory) and growth <= usable(self._free)


def _describe_weights(trace: Trace) -> str:
    return (
        f"Peaks count tensors only. They include weights and inputs ({format_size(trace.weight_bytes)}), "
        f"gradients ({format_size(trace.trained_bytes)}, freed after each step) and AdamW's state "
        f"({format_size(trace.optimizer_bytes)})."
    )
