"""A plan for a language model on a GPU, with neither at hand."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from offload.config import Config
from offload.errors import OffloadError
from offload.planning.advice import recommend
from offload.planning.estimates import estimate_all
from offload.planning.gpus import BANDWIDTH_EFFICIENCY, MATH_EFFICIENCY, Gpu
from offload.planning.hardware import Hardware
from offload.planning.models import add_lora, first_line, import_transformers
from offload.planning.recorder import record
from offload.planning.report import Plan
from offload.planning.simulated import ChunkedLoss, FlashAttention, SimulatedGpu
from offload.planning.trace import Trace
from offload.sizes import format_size

_ATTENTION = "offload_plan"


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    config: Any
    seq: int
    batch: int
    gpu: Gpu
    lora_rank: int | None = None
    full_logits: bool = False


def project(job: Job, hardware: Hardware) -> Plan:
    plain, checkpointed, flash = trace_model(job)
    estimates = estimate_all(plain, checkpointed, hardware)
    training = f"LoRA of rank {job.lora_rank}" if job.lora_rank else "full training"
    return Plan(
        subject=f"{job.name}, {job.batch} x {job.seq:,} tokens, {training}, on one {job.gpu.name}",
        memory_bytes=hardware.usable_memory,
        estimates={estimate.name: estimate for estimate in estimates},
        assumptions=(*_assumptions(job, plain, checkpointed, flash), *hardware.describe()),
        recommendation=recommend(estimates, hardware, f"model.{_checkpoint_method()}()"),
    )


def trace_model(job: Job) -> tuple[Trace, Trace | None, bool]:
    """Without checkpointing, with it if the model has it, and whether the flash kernel was used."""
    try:
        with _quiet():
            run = _FakeRun(job)
            plain = run.trace()
            if not run.model.supports_gradient_checkpointing:
                return plain, None, run.used_flash
            getattr(run.model, _checkpoint_method())()
            return plain, run.trace(), run.used_flash
    except Exception as error:  # A model's code can raise anything.
        raise OffloadError(
            f"can't trace {job.name} without weights: {first_line(error)}. "
            "offload.plan(step) runs the real model."
        ) from error


class _FakeRun:
    def __init__(self, job: Job) -> None:
        transformers = import_transformers()
        transformers.AttentionInterface.register(_ATTENTION, self._attend)
        self.used_flash = False
        self._job = job
        self._gpu = SimulatedGpu(job.gpu)
        with torch.device("meta"):
            self.model = transformers.AutoModelForCausalLM.from_config(job.config, dtype=torch.bfloat16)
            if job.lora_rank:
                add_lora(self.model, job.lora_rank)
        self.model.train().set_attn_implementation(_ATTENTION)

    def trace(self) -> Trace:
        trace = record(self._loss, self._gpu, Config.min_bytes)
        self.model.zero_grad()
        # Parts that text doesn't pass through, such as a vision tower, take memory too.
        weights = sum(tensor.nbytes for tensor in (*self.model.parameters(), *self.model.buffers()))
        trained = sum(weight.nbytes for weight in self.model.parameters() if weight.requires_grad)
        return replace(trace, device=torch.device("cuda", 0), weight_bytes=weights, trained_bytes=trained)

    def _loss(self) -> Tensor:
        tokens = torch.zeros(self._job.batch, self._job.seq, dtype=torch.int64, device="meta")
        if self._job.full_logits:
            loss: Tensor = self.model(input_ids=tokens, labels=tokens, use_cache=False).loss
        else:
            hidden = self.model.base_model(input_ids=tokens, use_cache=False)[0]
            loss = ChunkedLoss.apply(hidden, self.model.get_output_embeddings().weight, self._gpu)
        return loss

    def _attend(
        self, _layer: object, query: Tensor, key: Tensor, value: Tensor, *_: object, **options: Any
    ) -> tuple[Tensor, None]:
        self.used_flash = True
        span = options.get("sliding_window") or self._job.seq
        return FlashAttention.apply(query, key, value, span, self._gpu), None


def _checkpoint_method() -> str:
    """transformers has renamed it, and deprecated the old name."""
    renamed = "activation_checkpointing_enable"
    return (
        renamed
        if hasattr(import_transformers().PreTrainedModel, renamed)
        else "gradient_checkpointing_enable"
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """transformers gives advice on a run that won't happen."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _assumptions(job: Job, plain: Trace, checkpointed: Trace | None, flash: bool) -> Iterator[str]:
    yield (
        f"A projection from shapes: nothing ran on a GPU. Kernels reach {MATH_EFFICIENCY:.0%} of its "
        f"published {job.gpu.teraflops:g} TFLOP/s and {BANDWIDTH_EFFICIENCY:.0%} of its memory and PCIe "
        "bandwidth. A step is one forward and one backward pass, not compiled."
    )
    yield (
        f"Peaks include weights ({format_size(plain.weight_bytes)}), gradients "
        f"({format_size(plain.trained_bytes)}, freed after each step) and AdamW's state "
        f"({format_size(plain.optimizer_bytes)}), all in bfloat16."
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
    if checkpointed is None:
        yield "This model doesn't support checkpointing."
    if job.seq > (longest := getattr(text, "max_position_embeddings", job.seq)):
        yield f"The model is extended beyond the {longest:,} positions in its configuration."
