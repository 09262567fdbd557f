"""A plan for a language model on a GPU, with neither at hand."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from offload.planning.advice import Recommendation, describe_streaming, recommend
from offload.planning.estimates import Estimate, Estimator, Traces
from offload.planning.fake_run import FakeRun
from offload.planning.gpus import BANDWIDTH_EFFICIENCY, MATH_EFFICIENCY
from offload.planning.hardware import Hardware
from offload.planning.job import Job
from offload.planning.largest import SizeSearch
from offload.planning.report import Plan
from offload.planning.snippet import python_for, yaml_for
from offload.sizes import format_size
from offload.tiling.sizes import FULL_SIZE_FROM

Dimension = Literal["seq", "batch"]

# Large enough that kernels aren't bound by their launch.
_TOKENS_TO_SCALE_FROM = 16384
# So that whatever grows with the tokens is offloaded at both of the sizes that are traced.
_MIN_BYTES_FOR_SCALING = _TOKENS_TO_SCALE_FROM // 2
_TOKENS_UNIT = 256
# Rows within this share of the largest size are told apart by their speed.
_NEARLY = 0.97


def project(job: Job, hardware: Hardware) -> Plan:
    run = FakeRun(job)
    traces = run.traces(job.batch, job.seq)
    estimates = Estimator(traces, hardware).estimate_all()
    return _plan(job, hardware, run, traces, estimates, recommend(estimates, hardware, None, job.tile))


def searcher_for(job: Job, hardware: Hardware, what: Dimension, run: FakeRun | None = None) -> SizeSearch:
    run = run or FakeRun(job, _MIN_BYTES_FOR_SCALING)
    # A batch of one makes views where larger ones make copies.
    tokens = FULL_SIZE_FROM if job.tile else _TOKENS_TO_SCALE_FROM
    base = tokens if what == "seq" else max(2, tokens // job.seq)
    return SizeSearch(
        lambda size: run.traces(*_shape(job, what, size)),
        lambda mix, size: replace(run.trace_mix(mix, *_shape(job, what, size)), streamed=run.streamed),
        hardware,
        base,
        _TOKENS_UNIT if what == "seq" else 1,
    )


def project_largest(job: Job, hardware: Hardware, what: Dimension) -> tuple[Job, Plan]:
    """Each row is at its own largest `what`. The job that is returned has the recommended one."""
    run = FakeRun(job, _MIN_BYTES_FOR_SCALING)
    search = searcher_for(job, hardware, what, run)
    found = [search.largest(name) for name in Estimator(search.small, hardware).rows]
    estimates = [
        replace(row, seq=size * row.fits) if what == "seq" else replace(row, batch=size * row.fits)
        for size, row in found
    ]
    largest = max(size * row.fits for size, row in found)
    contenders = [row for row in estimates if (row.seq or row.batch or 0) >= _NEARLY * largest]
    recommendation = recommend(contenders, hardware, None, job.tile)
    size = next((size for size, row in found if row.name == recommendation.name), found[0][0])
    batch, seq = _shape(job, what, size)
    job = replace(job, batch=batch, seq=seq)
    return job, _plan(job, hardware, run, search.small, estimates, recommendation)


def _shape(job: Job, what: Dimension, size: int) -> tuple[int, int]:
    return (job.batch, size) if what == "seq" else (size, job.seq)


def _plan(
    job: Job,
    hardware: Hardware,
    run: FakeRun,
    traces: Traces,
    estimates: Sequence[Estimate],
    advice: Recommendation,
) -> Plan:
    by_name = {estimate.name: estimate for estimate in estimates}
    if advice.name:
        best = by_name[advice.name]
        advice = replace(advice, code=python_for(job, best, hardware), yaml=yaml_for(job, best, hardware))
    return Plan(
        subject=f"{job.name}, {job.batch} x {job.seq:,} tokens, {job.describe()}",
        memory_bytes=hardware.usable_memory,
        estimates=by_name,
        assumptions=(
            *_assumptions(job, traces, run.used_flash),
            *describe_streaming(
                traces,
                estimates,
                hardware,
                None if estimates[0].seq or estimates[0].batch else job.batch * job.seq,
            ),
            *hardware.describe(),
        ),
        recommendation=advice,
    )


def _assumptions(job: Job, traces: Traces, flash: bool) -> Iterator[str]:
    plain = traces.plain
    assert plain is not None
    yield (
        f"A projection from shapes: nothing ran on a GPU. Kernels reach {MATH_EFFICIENCY:.0%} of its "
        f"published {job.gpu.teraflops:g} TFLOP/s and {BANDWIDTH_EFFICIENCY:.0%} of its memory and PCIe "
        "bandwidth. A step is one forward and one backward pass, not compiled."
    )
    gradients = (
        f"kept over {job.accumulate} steps, and counted with the optimizer"
        if job.accumulate > 1
        else "freed after each step"
    )
    yield (
        f"Peaks include weights ({format_size(plain.weight_bytes)}, in {job.quantize or 'bfloat16'}), "
        f"gradients ({format_size(plain.trained_bytes)}, in "
        f"{'float32' if job.float32_adapters else 'bfloat16'}, {gradients}) "
        f"and the state of {job.optimizer} ({format_size(plain.optimizer_bytes)}"
        f"{', with float32 master weights' * job.master_weights})."
    )
    attention = (
        "Flash attention." if flash else "The model's own attention, as it can't swap in a flash kernel."
    )
    text = job.config.get_text_config()
    if job.full_logits:
        yield f"{attention} The loss is transformers' own, which makes all logits at once."
    else:
        logits = format_size(4 * job.batch * job.seq * text.vocab_size)
        yield (
            f"{attention} The loss is computed in chunks, as by Liger Kernel. transformers' own makes "
            f"several tensors of {logits}: see --full-logits."
        )
    if job.tile:
        yield "The rows for recompute use tiles, for the loss too. The other rows don't."
    if job.gpus > 1:
        yield (
            f"FSDP2 shards each layer over {job.gpus} ranks, which share the RAM and the drives. Figures "
            "are for one rank, apart from wear. Communication is taken to hide behind computation."
        )
    if traces.checkpointed is None:
        yield "This model doesn't support checkpointing."
    if job.seq > (longest := getattr(text, "max_position_embeddings", job.seq)):
        yield f"The model is extended beyond the {longest:,} positions in its configuration."
