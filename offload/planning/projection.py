"""Makes the plan of `offload plan`: a projection for a model on a GPU, with neither at hand."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal

from offload.options import Level
from offload.planning.advice import describe_streaming, describe_thread, recommend
from offload.planning.estimates import ROWS, Estimate, Estimator, Mode, Traces
from offload.planning.hardware import Hardware
from offload.planning.job import Job
from offload.planning.largest import PRECISION, largest_size
from offload.planning.meta_tracer import MetaTracer
from offload.planning.models.quantization import unquantized_expert_bytes
from offload.planning.report import Plan
from offload.planning.snippet import python_for, yaml_for
from offload.planning.trace import Trace
from offload.sizes import format_size

Dimension = Literal["seq", "batch"]
DIMENSIONS: tuple[Dimension, ...] = ("seq", "batch")
Progress = Callable[[str, int], contextlib.AbstractContextManager[Callable[[str], None]]]
"""Takes a title and a count of units of work. Its context is a function that marks one as done."""

# A search starts at this many tokens, where the memory that doesn't grow with them hardly matters.
_FIRST_TOKENS = 1 << 17
_TOKENS_UNIT = 256
# Among the rows that reach this share of the largest size, the fastest is recommended.
_NEARLY = 0.97
_TRACES_KEPT = 16


class Projection:
    """Estimates the rows of one job at any size. It traces only the modes that a row needs.

    A "size" is the length of a sequence, or the number of sequences if the `searched` dimension is "batch".
    """

    def __init__(self, job: Job, hardware: Hardware, searched: Dimension | None = None) -> None:
        self.job, self.hardware, self._searched = job, hardware, searched
        self.tracer = MetaTracer(job, math.inf if searched == "seq" else job.seq)
        self.trace = functools.lru_cache(_TRACES_KEPT)(self._record)
        self._modes: list[Mode] = ["plain", "checkpoint"] if self.tracer.supports_checkpointing else ["plain"]
        if self.tracer.layers:
            self._modes += [
                level for level in Level if job.tile or job.stream_weights or level is not Level.NONE
            ]
        self._unit = 1 if searched == "batch" else _TOKENS_UNIT
        others = job.batch if searched == "seq" else job.seq
        self.first_size = max(1, _FIRST_TOKENS // others // self._unit) * self._unit if searched else job.seq
        """The size at which a search starts, or the job's own if there is no search."""

    def shape(self, size: int) -> tuple[int, int]:
        return (size, self.job.seq) if self._searched == "batch" else (self.job.batch, size)

    def estimator(self, size: int, keep: int | None = None) -> Estimator:
        return Estimator(Traces(self._modes, lambda mode: self.trace(mode, size)), self.hardware, keep)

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

    def _record(self, mode: Mode, size: int) -> Trace:
        is_plain = mode is Level.NONE and mode not in self._modes
        return self.trace("plain", size) if is_plain else self.tracer.trace(mode, *self.shape(size))


def project(job: Job, hardware: Hardware, searched: Dimension | None, progress: Progress) -> tuple[Job, Plan]:
    """Returns the job at the recommended size, and its plan. In a search, each row is at its own largest."""
    projection = Projection(job, hardware, searched)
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
    largest = max(row.seq or row.batch or 0 for row in estimates)
    contenders = [row for row in estimates if (row.seq or row.batch or 0) >= _NEARLY * largest]
    advice = recommend(contenders, hardware, None, job.tile)
    batch, seq = projection.shape(sizes[advice.name or "plain"])
    job = replace(job, batch=batch, seq=seq)
    if best := rows.get(advice.name or ""):
        code = python_for(job, projection.tracer, best, hardware)
        advice = replace(advice, code=code, yaml=yaml_for(job, best, hardware))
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
        f"A projection from shapes: nothing ran on a GPU. {job.gpu.describe()} A step is one forward and one "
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
        yield "The rows for recompute use tiles, for any logits too. The other rows don't."
    if job.gpus > 1:
        yield (
            f"FSDP2 shards each layer over {job.gpus} ranks, which share the RAM and the drives. Figures "
            "are for one rank, apart from wear. Communication is taken to hide behind computation."
        )
    if not tracer.supports_checkpointing:
        yield "This model doesn't support checkpointing."
