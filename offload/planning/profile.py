"""Traces a user's real step in each mode, for `offload.plan(step)`.

Tracing slows every operator, so the step is also timed without it, and each trace is scaled to that time.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from offload.api.offloader import open_offloader
from offload.api.patch import patching
from offload.api.step_results import StepFunction
from offload.engine.devices import open_device
from offload.errors import ConfigError, OffloadError
from offload.model.layer_call import listening_to
from offload.options import Config, Level, ModelConfig, Tiling
from offload.planning.estimates import Mode, Traces, levels_with
from offload.planning.hardware import usable
from offload.planning.live import LiveStep
from offload.planning.models.libraries import first_line
from offload.planning.replay import replay_plain
from offload.planning.savings import candidates, first_that_fits
from offload.planning.trace import Trace
from offload.recompute.levels import FixedLevels
from offload.sizes import format_size
from offload.weights.candidates import frozen_bytes_by_layer


class StepProfile:
    """The measurements of one step, which the constructor takes. `notes` become the plan's assumptions."""

    def __init__(
        self,
        step: StepFunction,
        config: Config,
        memory: int | None = None,
        for_model: ModelConfig | None = None,
    ) -> None:
        # The trials get a run of their own, so that they don't use up the warnings of the user's run.
        ssd = open_offloader(replace(config, keep=0, memory=None, host=0, trace=None, enabled=True))
        self._live = LiveStep(step, ssd, config.min_bytes)
        asked = for_model or ModelConfig()
        self.for_model = candidates(asked, can_stream=False)[0]
        """The settings of the rows for `recompute`, once what was left to "auto" has been decided."""
        layers: list[torch.nn.Module] = []
        with contextlib.suppress(ConfigError), self._patched([], Tiling()) as found:
            layers = found
        trace = self._live.trace(layers)
        called = [layers[index] for index in dict.fromkeys(trace.called_layers)]
        self.device = trace.device
        self._free = open_device(self.device).memory().free
        self.memory = memory or self._free + trace.weight_bytes
        self.notes = [_describe_weights(trace)]
        self.overhead_per_byte = 0.0
        self.checkpoint_code: str | None = None
        self.recorded: dict[Mode, Trace] = {
            "checkpoint" if trace.recomputes else "plain": self._calibrated(trace)
        }
        self._frozen: list[int] = []
        self._timed: dict[tuple[tuple[Level, ...], Tiling], Trace] = {}

        if trace.recomputes:
            self.notes.append(
                "The step checkpoints already. Slowdowns are against it as it is. Turn that off to have "
                "recompute, streaming and tiles tried too."
            )
            if asked.stream_weights is True:
                raise ConfigError("to plan for stream_weights, turn the step's own checkpointing off")
        elif called:
            self._frozen = self._frozen_bytes(called, config.min_bytes)
            if asked.stream_weights is True and not any(self._frozen):
                raise ConfigError("stream_weights moves only frozen weights, and the step's layers have none")
            self._try_recomputing(called, asked)
        elif asked.needs_layers:
            raise ConfigError("step() calls no repeated layers. Name them with layers=[...]")
        else:
            self.notes.append("The step has no list of repeated layers to try checkpointing on.")

    @property
    def traces(self) -> Traces:
        shown = ["plain", "checkpoint", *levels_with(self.for_model)]
        return Traces([mode for mode in self.recorded if mode in shown], self._trace, self.for_model)

    def _trace(self, mode: Mode) -> Trace:
        if mode in ("plain", "checkpoint"):
            return self.recorded[mode]
        return self._trace_with(mode if isinstance(mode, tuple) else (Level(mode),), self.for_model)

    def _trace_with(self, mix: tuple[Level, ...], settings: ModelConfig) -> Trace:
        key = mix, settings.least_tiling
        if key not in self._timed:
            self._timed[key] = self._timed_trace(*key)
        return replace(self._timed[key], streamed=self._frozen if settings.stream_weights else ())

    def _frozen_bytes(self, layers: Sequence[torch.nn.Module], min_bytes: int) -> list[int]:
        sizes = []
        for model in self._live.models:
            modules = set(model.modules())
            sizes += frozen_bytes_by_layer(model, [layer for layer in layers if layer in modules], min_bytes)
        return sizes

    def _calibrated(self, trace: Trace) -> Trace:
        """Scales the trace to the measured time, and measures how much moving a byte slows computation."""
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

    def _try_recomputing(self, layers: Sequence[torch.nn.Module], asked: ModelConfig) -> None:
        """Records checkpointing, for which our level "all" stands in, and the levels that were asked for."""
        self._timed[(Level.NONE,), Tiling()] = self.recorded["plain"]
        kinds = " and ".join(dict.fromkeys(type(layer).__name__ for layer in layers))
        try:
            checkpointed = self._trace_with((Level.ALL,), ModelConfig())
            if not checkpointed.recomputes:
                raise OffloadError("no layer could be run again. The report of attach says why.")
            fixed = None if asked.recompute in ("none", "auto") else Level(asked.recompute)
            self.for_model = settings = first_that_fits(
                candidates(asked, can_stream=any(self._frozen)),
                functools.partial(self._trace_with, (fixed or Level.ALL,)),
                usable(self.memory),
            )
            levels = [fixed] if fixed else levels_with(settings) if settings.tile_layers else list(Level)
            traces = [self._trace_with((level,), settings) for level in levels]
        except Exception as error:  # A layer with side effects outside the model can fail in any way.
            self.notes.append(f"Checkpointing each {kinds} was tried, and failed: {first_line(error)}")
            return
        self.recorded.update([*zip(levels, traces, strict=True), ("checkpoint", checkpointed)])
        self.checkpoint_code = (
            f"x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)  # {kinds}"
        )
        self.notes.append(
            f"Checkpointing and recompute are of each {kinds}, {len(checkpointed.by_layer())} in all."
        )

    def _timed_trace(self, mix: Sequence[Level], tiling: Tiling) -> Trace:
        with self._patched(mix, tiling) as layers:
            # A layer's first call is inspected, so it is slow.
            self._live.time_once(self.device, offloaded=True)
            trace = self._live.trace(layers)
            timing = self._live.time(self.device, offloaded=not self._can_run_plainly(trace))
        return trace.stretched_to(timing.forward, timing.backward)

    @contextlib.contextmanager
    def _patched(self, mix: Sequence[Level], tiling: Tiling) -> Iterator[list[torch.nn.Module]]:
        """Recomputes the models' layers at these levels for the block, and yields those layers."""
        settings = ModelConfig(recompute="all", layers=self.for_model.layers).with_tiling(tiling)
        with patching(self._live.models, settings) as patches:
            layers = [layer for patch in patches for layer in patch.layers]
            with listening_to(layers, FixedLevels(mix)):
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
