"""Traces a model's step on fake tensors, which have shapes but no memory."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from offload.api.patch import ModelPatch
from offload.errors import ConfigError, OffloadError
from offload.model.layer_call import current, listening_to
from offload.model.layers import find_layers
from offload.model.patching import patched
from offload.options import Config, Level, ModelConfig
from offload.planning.job import Job
from offload.planning.models import DiffusersConfig
from offload.planning.models.diffusion import DiffusionModel
from offload.planning.models.family import Family
from offload.planning.models.language import LanguageModel
from offload.planning.models.libraries import first_line, silenced
from offload.planning.models.lora import add_adapters, lora_settings
from offload.planning.models.quantization import quantizable_layers, quantize
from offload.planning.recorder import record
from offload.planning.simulated_gpu import SimulatedGpu
from offload.planning.skipping import LayerSkipper
from offload.planning.thread_time import with_thread_waits
from offload.planning.trace import Trace
from offload.planning.training_state import TrainingState
from offload.recompute.levels import FixedLevels
from offload.weights.candidates import frozen_bytes_by_layer

# Every tile is listed, if not traced, so very many would take hours.
_MOST_TILES = 1 << 16
_USUAL_TILE = 2048
_WARM_UP_TOKENS = 16


class FakeRun:
    """`longest` is the most tokens that a sequence will have."""

    def __init__(self, job: Job, longest: float = math.inf) -> None:
        self._job = job
        self._gpu = SimulatedGpu(job.gpu)
        with self._failures_explained():
            is_diffusion = isinstance(job.config, DiffusersConfig)
            self.family: Family = DiffusionModel(job) if is_diffusion else LanguageModel(job, longest)
            self.model = self._build()
        self.layers = find_layers(self.model)
        if job.tile and not self.layers:
            raise ConfigError(f"--tile: {job.name} has no repeated layers")
        if job.stream_weights and not self.layers:
            raise ConfigError(f"--stream-weights: {job.name} has no repeated layers")
        self.supports_checkpointing = self.family.supports_checkpointing(self.model)
        self._state = TrainingState(job, self.model, self.layers)
        self._skipper = LayerSkipper(self.model, self.layers)
        self._inspected: set[int] = set()

    def trace_plain(self, batch: int, seq: int) -> Trace:
        return self._trace(self.model, self.layers, batch, seq, [Level.NONE])

    def trace_checkpointed(self, batch: int, seq: int) -> Trace:
        with self._failures_explained(), self.family.checkpointing(self.model):
            return self._trace(self.model, self.layers, batch, seq, [Level.ALL])

    def trace_mix(self, mix: Sequence[Level], batch: int, seq: int) -> Trace:
        """Under `attach`, with one level for all calls of layers, or one for each."""
        model, patch = self._attached
        trace = self._trace(model, patch.layers, batch, seq, mix, patch)
        return replace(trace, streamed=self._streamed) if self._job.stream_weights else trace

    @functools.cached_property
    def _attached(self) -> tuple[Any, ModelPatch]:
        with self._failures_explained():
            model = copy.deepcopy(self.model)
        return model, ModelPatch(model, find_layers(model), ModelConfig(recompute="all", tile=self._job.tile))

    @functools.cached_property
    def _streamed(self) -> list[int]:
        """In the order of the calls, and then the layers that the step doesn't call."""
        sizes = frozen_bytes_by_layer(self.model, self.layers, Config.min_bytes)
        return [sizes[index] for index in dict.fromkeys([*self._skipper.calls, *range(len(sizes))])]

    def _build(self) -> Any:
        job = self._job
        with torch.device("meta"):
            model = self.family.build()
            linears = quantizable_layers(model) if job.quantize else []
            self.lora = lora_settings(model, job.lora_rank, job.lora_targets) if job.lora_rank else None
            if self.lora:
                model = add_adapters(model, self.lora, job.float32_adapters)
            if job.quantize:
                quantize(linears, job.quantize)
        return model.train()

    def _trace(
        self,
        model: Any,
        layers: Sequence[Any],
        batch: int,
        seq: int,
        mix: Sequence[Level],
        patch: ModelPatch | None = None,
    ) -> Trace:
        tokens, tile = batch * seq, self._job.tile
        if tokens > _MOST_TILES * (tile if type(tile) is int else _USUAL_TILE):
            raise ConfigError(f"{tokens:,} tokens make over {_MOST_TILES:,} tiles, too many to trace")
        own_loss = self._job.full_logits or bool(patch and tile)

        def record_some(running: Sequence[int], levels: Sequence[Level], begin: Callable[[], None]) -> Trace:
            called = [layers[index] for index in running]
            if patch and not self._inspected.issuperset(running):  # A layer's first call is not typical.
                self.family.loss(model, 1, _WARM_UP_TOKENS, own_loss).backward()
                self._inspected.update(running)
            model.zero_grad()
            begin()
            self._gpu.begin_step()
            with listening_to(called, FixedLevels(levels)):
                return record(
                    lambda: self.family.loss(model, batch, seq, own_loss), self._gpu, Config.min_bytes, called
                )

        with self._failures_explained(), self._simulating(model):
            trace = self._skipper.trace(model, layers, mix, record_some)
        levels = list(mix) * (len(self._skipper.calls) if len(mix) == 1 else 1)
        return with_thread_waits(self._state.added_to(trace), levels)

    @contextlib.contextmanager
    def _simulating(self, model: Any) -> Iterator[None]:
        current.visit_tiles = self._gpu.visit_tiles
        try:
            with self.family.kernels(model), patched(torch.autocast, "__init__", _accepting_meta):
                yield
        finally:
            current.visit_tiles = iter

    @contextlib.contextmanager
    def _failures_explained(self) -> Iterator[None]:
        try:
            with silenced():
                yield
        except OffloadError:
            raise
        except Exception as error:  # A model's code can raise anything.
            raise OffloadError(
                f"can't trace {self._job.name} without weights: {first_line(error)}. "
                "offload.plan(step) runs the real model."
            ) from error


def _accepting_meta(initialize: Callable[..., None]) -> Callable[..., None]:
    """Models turn autocast off for their tensors' device, and torch refuses the meta device."""

    def on_any_device(autocast: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        initialize(autocast, "cpu" if device_type == "meta" else device_type, *args, **kwargs)

    return on_any_device
