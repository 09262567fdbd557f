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
from offload.model.listener import ModelListener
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
from offload.planning.sampled_layers import sampling_layer_tiles
from offload.planning.simulated_gpu import SimulatedGpu
from offload.planning.skipping import find_templates, kind_of, skipping, with_skipped_layers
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
        self.untiled_layers: dict[str, str] = {}
        """For each class of layers that can't run in tiles as a whole, the reason."""
        self._patch: ModelPatch | None = None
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
        name_of = {module: name for name, module in self.model.named_modules()}
        self._names = [name_of[layer] for layer in self.layers]
        self._kinds = list(map(kind_of, self._names, self.layers))
        self._skips_layers = True
        self._called_layers: Sequence[int] = ()
        self._warmed_up: set[int] = set()

    def use_tiles_of(self, job: Job) -> None:
        """Later traces are of this job, which differs from the last only in its tiles or its streaming."""
        if self._patch and (job.tile, job.tile_layers) != (self._job.tile, self._job.tile_layers):
            self._patch.remove()
            self._patch, self._warmed_up = None, set()
        self._job = job
        if isinstance(self.family, LanguageModel):
            self.family.tiles_layers = job.tile_layers

    def with_streamed_weights(self, trace: Trace) -> Trace:
        # The layers that the step doesn't call, such as a vision tower's, come last.
        indices = dict.fromkeys([*trace.called_layers, *range(len(self.layers))])
        return replace(trace, streamed=[self._frozen_bytes[index] for index in indices])

    def trace(self, mode: Mode, batch: int, seq: int) -> Trace:
        job = self._job
        if batch * seq > _MOST_TILES * (job.tile if type(job.tile) is int else _USUAL_TILE):
            raise ConfigError(f"{batch * seq:,} tokens make over {_MOST_TILES:,} tiles, too many to trace")
        if self._skips_layers:
            try:
                return self._trace(mode, batch, seq)
            except OffloadError:  # The model may need its skipped layers. Any other error comes again below.
                self._skips_layers = False
        return self._trace(mode, batch, seq)

    def _trace(self, mode: Mode, batch: int, seq: int) -> Trace:
        is_attached = mode not in ("plain", "checkpoint")
        mix = (
            mode
            if isinstance(mode, tuple)
            else [Level({"plain": "none", "checkpoint": "all"}.get(mode, mode))]
        )
        # A mix has a level for each call, and the last trace has shown which layers those calls are of.
        level_of = (
            dict(zip(self._called_layers, mix, strict=True)) if len(mix) > 1 and self._skips_layers else {}
        )
        kinds = [(kind, level_of.get(index)) for index, kind in enumerate(self._kinds)]
        templates = find_templates(kinds) if self._skips_layers else list(range(len(kinds)))
        running_mix = [level for index, level in level_of.items() if templates[index] == index] or mix
        with self._failures_explained(), contextlib.ExitStack() as stack:
            model, layers = self._attached() if is_attached else (self.model, self.layers)
            if mode == "checkpoint":
                stack.enter_context(self.family.checkpointing(model))
            stack.enter_context(skipping(model, self._names, templates))
            stack.enter_context(self._simulating(model))
            own_loss = self._job.attaches_to_own_loss if is_attached else self._job.full_logits
            if is_attached and not self._warmed_up.issuperset(templates):
                # A layer's first call is inspected, and so isn't typical.
                self.family.loss(model, 1, _WARM_UP_TOKENS, own_loss).backward()
                self._warmed_up.update(templates)
            model.zero_grad()
            self._gpu.begin_step()
            stack.enter_context(listening_to(layers, FixedLevels(running_mix)))
            trace = record(
                lambda: self.family.loss(model, batch, seq, own_loss), self._gpu, Config.min_bytes, layers
            )
            if len(set(templates)) < len(templates):
                trace = with_skipped_layers(trace, templates)
        self._called_layers = trace.called_layers
        return with_thread_waits(self._state.added_to(trace), mix)

    def _attached(self) -> tuple[Any, Sequence[torch.nn.Module]]:
        """Returns a copy of the model with recomputation and tiles installed, and its layers."""
        if self._patch is None:
            config = ModelConfig(recompute="all", tile=self._job.tile, tile_layers=self._job.tile_layers)
            self._patch = ModelPatch(self._copy, find_layers(self._copy), config)
        return self._copy, self._patch.layers

    @functools.cached_property
    def _copy(self) -> Any:
        return copy.deepcopy(self.model)

    @functools.cached_property
    def _frozen_bytes(self) -> Sequence[int]:
        return frozen_bytes_by_layer(self.model, self.layers, Config.min_bytes)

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

    @contextlib.contextmanager
    def _simulating(self, model: Any) -> Iterator[None]:
        current.visit_tiles = self._gpu.visit_tiles
        try:
            with (
                self.family.kernels(model),
                sampling_layer_tiles(self._gpu),
                patched(ModelListener, "skipped", lambda _: self._note_skipped),
                patched(torch.autocast, "__init__", _accepting_meta),
            ):
                yield
        finally:
            current.visit_tiles = iter

    def _note_skipped(self, technique: str, module: torch.nn.Module, why: str, warn: bool = False) -> None:
        if technique == "tiled as a whole":
            self.untiled_layers[type(module).__name__] = why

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
