"""Records the trace of a job's step on the meta device, where tensors have shapes but no memory.

The model is the library's own, built from its configuration. `SimulatedGpu` gives each operator a time.
"""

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
from offload.planning.estimates import Mode
from offload.planning.job import Job
from offload.planning.models import DiffusersConfig
from offload.planning.models.diffusion import DiffusionModel
from offload.planning.models.language import LanguageModel
from offload.planning.models.libraries import first_line, silenced
from offload.planning.models.lora import add_adapters, lora_settings
from offload.planning.models.quantization import quantizable_layers, quantize
from offload.planning.recorder import record
from offload.planning.simulated_gpu import SimulatedGpu
from offload.planning.thread_time import with_thread_waits
from offload.planning.trace import Trace
from offload.planning.training_state import TrainingState
from offload.recompute.levels import FixedLevels
from offload.weights.candidates import frozen_bytes_by_layer

# Only two tiles of a call are traced, but all are listed, so very many would still take hours.
_MOST_TILES = 1 << 16
_USUAL_TILE = 2048
_WARM_UP_TOKENS = 16


class MetaTracer:
    """Builds a job's model once, and traces its step in any mode and at any size."""

    def __init__(self, job: Job, longest: float = math.inf) -> None:
        """`longest` is the most tokens that a sequence will have."""
        self._job = job
        self._gpu = SimulatedGpu(job.gpu)
        with self._failures_explained():
            is_diffusion = isinstance(job.config, DiffusersConfig)
            self.family = DiffusionModel(job) if is_diffusion else LanguageModel(job, longest)
            self.model = self._build()
        self.layers = find_layers(self.model)
        if (job.tile or job.stream_weights) and not self.layers:
            raise ConfigError(
                f"--{'tile' if job.tile else 'stream-weights'}: {job.name} has no repeated layers"
            )
        self.supports_checkpointing = self.family.supports_checkpointing(self.model)
        self._state = TrainingState(job, self.model, self.layers)

    def trace(self, mode: Mode, batch: int, seq: int) -> Trace:
        job = self._job
        if batch * seq > _MOST_TILES * (job.tile if type(job.tile) is int else _USUAL_TILE):
            raise ConfigError(f"{batch * seq:,} tokens make over {_MOST_TILES:,} tiles, too many to trace")
        with self._failures_explained():
            if mode == "plain":
                return self._record(self.model, [Level.NONE], batch, seq)
            if mode == "checkpoint":
                with self.family.checkpointing(self.model):
                    return self._record(self.model, [Level.ALL], batch, seq)
            trace = self._record(self._attached, [mode] if isinstance(mode, Level) else mode, batch, seq)
        if not job.stream_weights:
            return trace
        # The layers that the step doesn't call, such as a vision tower's, come last.
        sizes = frozen_bytes_by_layer(self.model, self.layers, Config.min_bytes)
        indices = dict.fromkeys([*trace.called_layers, *range(len(sizes))])
        return replace(trace, streamed=[sizes[index] for index in indices])

    @functools.cached_property
    def _attached(self) -> Any:
        """A copy of the model with recomputation and tiles installed."""
        model = copy.deepcopy(self.model)
        self._patch = ModelPatch(model, find_layers(model), ModelConfig(recompute="all", tile=self._job.tile))
        with self._simulating(model):  # A layer's first call is inspected, and so isn't typical.
            self._loss(model, 1, _WARM_UP_TOKENS).backward()
        return model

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

    def _loss(self, model: Any, batch: int, seq: int) -> torch.Tensor:
        is_tiled = bool(self._job.tile) and model is not self.model
        return self.family.loss(model, batch, seq, own_loss=self._job.full_logits or is_tiled)

    def _record(self, model: Any, levels: Sequence[Level], batch: int, seq: int) -> Trace:
        """The layers' calls get the `levels` in turn, which start again when they run out."""
        layers = self.layers if model is self.model else self._patch.layers
        model.zero_grad()
        self._gpu.begin_step()
        with self._simulating(model), listening_to(layers, FixedLevels(levels)):
            trace = record(lambda: self._loss(model, batch, seq), self._gpu, Config.min_bytes, layers)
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
    """Wraps `torch.autocast.__init__`, which refuses the meta device when a model turns autocast off for it.

    See https://github.com/pytorch/pytorch/issues/130067.
    """

    def on_any_device(autocast: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        initialize(autocast, "cpu" if device_type == "meta" else device_type, *args, **kwargs)

    return on_any_device
