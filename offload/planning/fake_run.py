"""Traces a language model's step on fake tensors, which have shapes but no memory."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from offload.api.patch import ModelPatch
from offload.errors import ConfigError, OffloadError
from offload.model.calls import in_tile
from offload.model.layers import find_layers
from offload.options import Config, Level, ModelConfig
from offload.planning.estimates import Traces
from offload.planning.job import Job, with_training_state
from offload.planning.models import add_lora, first_line, import_transformers
from offload.planning.recorder import record
from offload.planning.simulated_gpu import ChunkedLoss, SimulatedGpu, flash_attention
from offload.planning.trace import Trace
from offload.recompute.levels import FixedLevels
from offload.weights.finding import frozen_bytes_by_layer

_ATTENTION = "offload_plan"
# A trace lists the tiles of every module, so very many would take hours.
_MOST_TILES = 1 << 16
# What `tile=True` gives the MLP of a large model.
_USUAL_TILE = 2048


class FakeRun:
    def __init__(self, job: Job, min_bytes: int = Config.min_bytes) -> None:
        self.used_flash = False
        self._job = job
        self._min_bytes = min_bytes
        self._gpu = SimulatedGpu(job.gpu)
        with self._failures_explained():
            self._model = self._build()
            self._layers = find_layers(self._model)
            self._patched = self._build() if self._layers else None
        if job.tile and not self._layers:
            raise ConfigError(f"--tile: {job.name} has no repeated layers")
        if job.stream_weights and not self._layers:
            raise ConfigError(f"--stream-weights: {job.name} has no repeated layers")
        self.streamed = (
            frozen_bytes_by_layer(self._model, self._layers, Config.min_bytes) if job.stream_weights else []
        )
        settings = ModelConfig(recompute="all", tile=job.tile)
        self._patch = (
            None if self._patched is None else ModelPatch(self._patched, find_layers(self._patched), settings)
        )
        self._is_warm = False

    def traces(self, batch: int, seq: int) -> Traces:
        plain = self.trace_plain(batch, seq)
        if self._patch is None:
            return Traces(plain)
        tried = [level for level in Level if self._job.tile or level is not Level.NONE]
        levels = {Level.NONE: plain} | {level: self.trace_mix(level, batch, seq) for level in tried}
        checkpointed = self._trace_checkpointed(batch, seq) if self._job.tile else levels[Level.ALL]
        if not self._model.supports_gradient_checkpointing:
            checkpointed = None
        traces = Traces(plain, checkpointed, levels, lambda mix: self.trace_mix(mix, batch, seq))
        return traces.streaming(self.streamed) if self.streamed else traces

    def trace_plain(self, batch: int, seq: int) -> Trace:
        return self._trace(self._model, self._layers, batch, seq, self._job.full_logits)

    def trace_mix(self, mix: Level | Sequence[Level], batch: int, seq: int) -> Trace:
        assert self._patch is not None
        tokens = batch * seq
        tile = _USUAL_TILE if self._job.tile is True else self._job.tile
        if tile and tokens > _MOST_TILES * tile:
            raise ConfigError(f"--tile: {tokens:,} tokens make over {_MOST_TILES:,} tiles, too many to trace")
        labels = self._job.full_logits or bool(self._job.tile)
        if not self._is_warm:  # A layer's first call is inspected, and not typical.
            self._is_warm = True
            self.trace_mix(Level.ALL, 1, 16)
        self._patch.recomputer.chooser = FixedLevels([mix] if isinstance(mix, Level) else mix)
        return self._trace(self._patched, list(self._patch.layers), batch, seq, labels)

    def _trace_checkpointed(self, batch: int, seq: int) -> Trace | None:
        if not self._model.supports_gradient_checkpointing:
            return None
        with self._failures_explained():
            self._model.gradient_checkpointing_enable()
            trace = self.trace_plain(batch, seq)
            self._model.gradient_checkpointing_disable()
            self._model.disable_input_require_grads()  # The first call turns that on, and the second not off.
        return trace

    def _build(self) -> Any:
        transformers, job = import_transformers(), self._job
        config = copy.deepcopy(job.config)
        vars(config).pop("quantization_config", None)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            if job.lora_rank:
                dtype = torch.float32 if job.float32_adapters else torch.bfloat16
                add_lora(model, job.lora_rank, dtype, job.quantize)
        model.train().set_attn_implementation(_ATTENTION)
        return model

    def _trace(self, model: Any, layers: list[Any], batch: int, seq: int, labels: bool) -> Trace:
        def loss() -> Any:
            tokens = torch.zeros(batch, seq, dtype=torch.int64, device="meta")
            if labels:
                return model(input_ids=tokens, labels=tokens, use_cache=False).loss
            hidden = model.base_model(input_ids=tokens, use_cache=False)[0]
            return ChunkedLoss.apply(hidden, model.get_output_embeddings().weight, self._gpu)

        in_tile.visit = self._gpu.visit_tiles
        try:
            with self._failures_explained():
                trace = record(loss, self._gpu, self._min_bytes, layers)
        finally:
            in_tile.visit = iter
        model.zero_grad()
        return with_training_state(trace, self._job, model, layers)

    def _attend(
        self, _layer: object, query: Tensor, key: Tensor, value: Tensor, *_: object, **options: Any
    ) -> tuple[Tensor, None]:
        self.used_flash = True
        return flash_attention(query, key, value, options.get("sliding_window") or query.shape[-2])[0], None

    @contextlib.contextmanager
    def _failures_explained(self) -> Iterator[None]:
        """Also silences transformers, which gives advice on a run that won't happen."""
        import_transformers().AttentionInterface.register(_ATTENTION, self._attend)
        before = logging.root.manager.disable
        logging.disable(logging.ERROR)
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except OffloadError:
            raise
        except Exception as error:  # A model's code can raise anything.
            raise OffloadError(
                f"can't trace {self._job.name} without weights: {first_line(error)}. "
                "offload.plan(step) runs the real model."
            ) from error
        finally:
            logging.disable(before)
