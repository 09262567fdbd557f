"""Makes the plan of `offload plan`: a projection for a model on a GPU, with neither at hand."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from offload.options import Level, ModelConfig, TileScope
from offload.planning.advice import Question, describe_streaming, describe_thread, recommend
from offload.planning.estimates import ROWS, Estimate, Estimator, Mode, Traces, levels_with
from offload.planning.hardware import Hardware
from offload.planning.job import Job
from offload.planning.largest import PRECISION, largest_size
from offload.planning.meta_tracer import MetaTracer
from offload.planning.models import DiffusersConfig
from offload.planning.models.quantization import unquantized_expert_bytes
from offload.planning.report import Plan
from offload.planning.savings import candidates, describe_tiles, first_that_fits
from offload.planning.snippet import python_for, with_loading, yaml_for
from offload.planning.trace import Trace
from offload.sizes import format_size

Dimension = Literal["seq", "batch"]
DIMENSIONS: tuple[Dimension, ...] = ("seq", "batch")
Progress = Callable[[str, int], contextlib.AbstractContextManager[Callable[[str], None]]]
"""Takes a title and a count of units of work. Its context is a function that marks one as done."""

# A search starts at this many tokens, where the memory that doesn't grow with them hardly matters.
_FIRST_TOKENS = 1 << 17
_TOKENS_UNIT = 256
_TRACES_KEPT = 16


class Projection:
    """Estimates the rows of one job at any size. It traces only the modes that a row needs.

    A "size" is the length of a sequence, or the number of sequences if the `searched` dimension is "batch".
    """

    def __init__(self, job: Job, hardware: Hardware, searched: Dimension | None = None) -> None:
        self.job, self.hardware, self._searched = job, hardware, searched
        self.tracer = MetaTracer(job, math.inf if searched == "seq" else job.seq)
        self._recorded = functools.lru_cache(_TRACES_KEPT)(self._record)
        self._unit = 1 if searched == "batch" else _TOKENS_UNIT
        others = job.batch if searched == "seq" else job.seq
        self.first_size = max(1, _FIRST_TOKENS // others // self._unit) * self._unit if searched else job.seq
        """The size at which a search starts, or the job's own if there is no search."""

    def shape(self, size: int) -> tuple[int, int]:
        return (size, self.job.seq) if self._searched == "batch" else (self.job.batch, size)

    def estimator(self, size: int, keep: int | None = None) -> Estimator:
        job = self.job
        settings = ModelConfig(tile=job.tile, tile_layers=job.tile_layers, stream_weights=job.stream_weights)
        modes: list[Mode] = ["plain", "checkpoint"] if self.tracer.supports_checkpointing else ["plain"]
        modes += levels_with(settings) if self.tracer.layers else []
        return Estimator(Traces(modes, lambda mode: self.trace(mode, size), settings), self.hardware, keep)

    def estimate(self, name: str, size: int, keep: int | None = None) -> Estimate:
        return self.estimator(size, keep).estimate(name)

    def largest(self, name: str) -> tuple[int, Estimate]:
        """Returns the largest size that fits for a row, or the smallest if none does, and its estimate."""
        unit, (mode, destination) = self._unit, ROWS[name]
        if destination == "ram" and not self.hardware.ram:
            return unit, replace(self.estimate(name, unit, 0), fits=False, short_of="ram")
        empty = self.trace(mode, self.first_size).static_bytes / self.hardware.usable_memory
        size = largest_size(lambda size: self.estimator(size).fullness(name), empty, self.first_size, unit)
        # Searching for `keep` is slow. At the limit there is no room for any, unless RAM is what is short.
        keep = None if destination == "ram" else 0
        # The search replayed only the first step, and a later one may have a higher peak.
        retreat = PRECISION
        while not (estimate := self.estimate(name, size, keep)).fits and size > unit:
            size, retreat = max(unit, int(size * (1 - retreat)) // unit * unit), 2 * retreat
        return size, estimate

    def choose_savings(self, asked: ModelConfig) -> None:
        """Streams and tiles as `auto=True` would. A search takes whatever gives the lowest peak."""
        can_stream = bool(self.job.lora_rank) and self.job.gpus == 1
        choices = candidates(asked, can_stream) if self.tracer.layers else []
        if self._searched:
            choices = [each for each in choices if each.least_tiling.scope >= TileScope.MODULES] or choices

        def trace_of(settings: ModelConfig) -> Trace:
            self._use(settings)
            return self.trace(Level.ALL, self.first_size)

        if choices:
            self._use(
                first_that_fits(choices, trace_of, 0 if self._searched else self.hardware.usable_memory)
            )

    def trace(self, mode: Mode, size: int) -> Trace:
        job = self.job
        if mode in ("plain", "checkpoint"):
            return self._recorded(mode, size, None)
        if mode is Level.NONE and not job.tile and job.attaches_to_own_loss == job.full_logits:
            trace = self.trace("plain", size)
        else:
            trace = self._recorded(mode, size, (job.tile, job.tile_layers))
        return self.tracer.with_streamed_weights(trace) if job.stream_weights else trace

    def _use(self, settings: ModelConfig) -> None:
        self.job = with_savings(self.job, settings)
        self.tracer.use_tiles_of(self.job)

    def _record(self, mode: Mode, size: int, tiles: object) -> Trace:
        """The `tiles` are the job's. They are an argument so that the cache tells them apart."""
        return self.tracer.trace(mode, *self.shape(size))


def with_savings(job: Job, settings: Any) -> Job:
    """Returns the job with the tiles and the streaming of a `ModelConfig` that leaves nothing to "auto"."""
    return replace(
        job, tile=settings.tile, tile_layers=settings.tile_layers, stream_weights=settings.stream_weights
    )


def project(
    job: Job,
    hardware: Hardware,
    searched: Dimension | None,
    asked: ModelConfig,
    auto_options: Mapping[str, object] | None,
    progress: Progress,
) -> tuple[Job, Plan]:
    """Returns the job at the recommended size, and its plan. In a search, each row is at its own largest.

    `asked` has the user's options for tiles and streaming, and `auto_options` is as for a `Question`.
    """
    job = replace(with_savings(job, candidates(asked, can_stream=False)[0]), auto=asked.tile == "auto")
    projection = Projection(job, hardware, searched)
    projection.choose_savings(asked)
    job, tracer = projection.job, projection.tracer
    names, rows, sizes = projection.estimator(job.seq).rows, {}, {}
    with progress(
        f"Finding the largest {searched} for each row" if searched else "Planning", len(names)
    ) as advance:
        for name in names:
            size, row = (
                projection.largest(name) if searched else (job.seq, projection.estimate(name, job.seq))
            )
            found: dict[str, Any] = {searched: size if row.fits else 0} if searched else {}
            rows[name], sizes[name] = replace(row, **found), size
            advance(name)
    estimates = list(rows.values())
    chunks_loss = not (job.full_logits or isinstance(job.config, DiffusersConfig))
    question = Question(auto_options, chunks_loss, leaves_tiles_open=job.auto)
    advice = recommend(estimates, hardware, tracer.family.checkpointing_code(), question)
    advice = replace(advice, reason=f"{advice.reason}\nThis is a projection: nothing ran on a GPU.")
    batch, seq = projection.shape(sizes[advice.name or "plain"])
    job = replace(job, batch=batch, seq=seq)
    if (best := rows.get(advice.name or "")) and advice.code:
        advice = replace(
            advice,
            short_code=with_loading(advice.code, best, hardware, question),
            code=python_for(job, tracer, best, hardware, question),
            yaml=yaml_for(job, best, hardware, question),
        )
    trace = projection.trace(ROWS[names[-1]].mode, projection.first_size)
    return job, Plan(
        subject=f"{job.name}, {job.batch} x {job.seq:,} tokens, {job.describe()}",
        memory_bytes=hardware.usable_memory,
        estimates=rows,
        assumptions=(
            *_assumptions(job, projection.tracer, trace),
            *describe_thread(estimates),
            *describe_streaming(trace, estimates, hardware, job.batch * job.seq),
            *hardware.describe(),
        ),
        recommendation=advice,
    )


def _assumptions(job: Job, tracer: MetaTracer, trace: Trace) -> Iterator[str]:
    yield (
        f"A projection from shapes. {job.gpu.describe()} A step is one forward and one "
        "backward pass, not compiled."
    )
    gradients = (
        f"kept over {job.accumulate} steps, and counted with the optimizer"
        if job.accumulate > 1
        else "freed after each step"
    )
    yield (
        f"Peaks include weights ({format_size(trace.weight_bytes)}, in {job.quantize or 'bfloat16'}), "
        f"gradients ({format_size(trace.trained_bytes)}, in "
        f"{'float32' if job.float32_adapters else 'bfloat16'}, {gradients}) "
        f"and the state of {job.optimizer} ({format_size(trace.optimizer_bytes)}"
        f"{', with float32 master weights' * job.master_weights})."
    )
    if job.quantize and (experts := unquantized_expert_bytes(tracer.model)):
        yield (
            f"The experts ({format_size(experts)}) stay in bfloat16, since they are fused, and bitsandbytes "
            "quantizes only linear layers. See --stream-weights."
        )
    if job.quantize == "int8":
        yield (
            "In int8, bitsandbytes holds each linear layer's input where neither checkpointing nor "
            "offloading can free it. For long contexts, see --quantize nf4."
        )
    if job.dequantize:
        yield "The checkpoint is in mxfp4, which can't be trained through, so it is loaded in bfloat16."
    yield from tracer.family.assumptions(job.batch, job.seq)
    if job.tile:
        yield f"The rows for recompute tile {describe_tiles(job.tile, job.tile_layers)}. The others don't."
    for name, why in tracer.untiled_layers.items():
        yield f"{name} can't be tiled as a whole, because {why}."
    if job.gpus > 1:
        yield (
            f"FSDP2 shards each layer over {job.gpus} ranks, which share the RAM and the drives. Figures "
            "are for one rank, apart from wear. Communication is taken to hide behind computation."
        )
    if not tracer.supports_checkpointing:
        yield "This model doesn't support checkpointing."
