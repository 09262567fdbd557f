"""Writes the complete program that a projection recommends, with every setting that it relied on."""

import json
from collections.abc import Iterator

from offload.planning.advice import Question, as_python, call_arguments, settings_of
from offload.planning.estimates import Estimate
from offload.planning.hardware import Hardware
from offload.planning.job import Job
from offload.planning.meta_tracer import MetaTracer
from offload.planning.models import DiffusersConfig, pretrained_name

_OPTIMIZERS = {
    "adamw": "torch.optim.AdamW({}, lr=1e-5, fused=True)",
    "adamw-8bit": "bitsandbytes.optim.AdamW8bit({}, lr=1e-5)",
    "sgd": "torch.optim.SGD({}, lr=1e-5)",
}
_TRAINER_OPTIMIZERS = {"adamw": "adamw_torch_fused", "adamw-8bit": "adamw_8bit", "sgd": "sgd"}


def python_for(job: Job, tracer: MetaTracer, best: Estimate, hardware: Hardware, question: Question) -> str:
    lines = [
        *_model(job, tracer, best, hardware, question),
        *_optimizer(job),
        "",
        *_step(job, tracer, best, hardware, question),
    ]
    needs = {
        "bitsandbytes": job.optimizer == "adamw-8bit",
        "peft": job.lora_rank,
        "offload": _offloads(best) or _chunks_the_loss(job, best),
    }
    libraries = ["torch", tracer.family.library, *(name for name, needed in needs.items() if needed)]
    return "\n".join([f"import {', '.join(libraries)}", "", *lines])


def with_loading(code: str, best: Estimate, hardware: Hardware, question: Question) -> str:
    """Puts before the lines that a row needs those that load a model whose weights are streamed."""
    if not best.streams_weights:
        return code
    lines = [
        _load_to_ssd(best, hardware, question),
        "    model = ...  # Load it as usual.",
        "model = peft.get_peft_model(model, adapters)",
    ]
    return "\n".join([*lines, code])


def yaml_for(job: Job, best: Estimate, hardware: Hardware, question: Question) -> str | None:
    """Returns the settings for a language model's trainer. Values are written as JSON, which YAML accepts."""
    if isinstance(job.config, DiffusersConfig):
        return None
    settings: dict[str, object] = {"bf16": True, "optim": _TRAINER_OPTIMIZERS[job.optimizer]}
    settings["per_device_train_batch_size"] = job.batch
    if job.accumulate > 1:
        settings["gradient_accumulation_steps"] = job.accumulate
    if best.name.startswith("checkpoint"):
        settings["gradient_checkpointing"] = True
    if _chunks_the_loss(job, best):
        settings["use_liger_kernel"] = True
    if _offloads(best):
        settings |= {
            f"offload_{name}": value for name, value in settings_of(best, hardware, question).items()
        }
    return "\n".join(f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())


def _model(
    job: Job, tracer: MetaTracer, best: Estimate, hardware: Hardware, question: Question
) -> Iterator[str]:
    yield 'device = "cuda" if torch.cuda.is_available() else "cpu"'
    if job.gpus > 1:
        yield f"torch.distributed.init_process_group()  # Start with: torchrun --nproc-per-node {job.gpus}"
        yield 'if device == "cuda":'
        yield "    torch.cuda.set_device(torch.distributed.get_node_local_rank())"
    yield from tracer.family.setup_code()
    yield from _loading(job, tracer, best, hardware, question)
    if best.name.startswith("checkpoint"):
        yield tracer.family.checkpointing_code()
    if tracer.lora:
        settings = ", ".join(f"{key}={as_python(value)}" for key, value in tracer.lora.items())
        yield f"adapters = peft.LoraConfig({settings})"
        yield "model = peft.get_peft_model(model, adapters).get_base_model()"
        if not job.float32_adapters:
            yield "for weight in model.parameters():"
            yield "    if weight.requires_grad:  # PEFT makes them float32, which saves more for backward."
            yield "        weight.data = weight.data.bfloat16()"
    yield from tracer.family.forward_code(own_loss=not _chunks_the_loss(job, best))
    if job.gpus > 1:
        yield "from torch.distributed.fsdp import fully_shard"
        yield "for module in list(model.modules()):"
        kinds = sorted({type(layer).__name__ for layer in tracer.layers})
        yield f"    if type(module).__name__ in {as_python(kinds)}:"
        yield "        fully_shard(module)"
        yield "fully_shard(model)"
    if best.recompute or best.streams_weights:
        yield f"offload.attach(model, {call_arguments(best, hardware, question)})"


def _loading(
    job: Job, tracer: MetaTracer, best: Estimate, hardware: Hardware, question: Question
) -> Iterator[str]:
    loader, options = tracer.family.loader_code()
    options = [as_python(pretrained_name(job.name)), *options, "dtype=torch.bfloat16"]
    if job.quantize:
        nf4 = 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, '
        nf4 += "bnb_4bit_compute_dtype=torch.bfloat16"
        nf4 += ", bnb_4bit_quant_storage=torch.bfloat16" * (job.gpus > 1)  # FSDP2 shards only floats.
        settings = nf4 if job.quantize == "nf4" else "load_in_8bit=True"
        yield f"quantized = {tracer.family.library}.BitsAndBytesConfig({settings})"
        options.append("quantization_config=quantized")
    if job.dequantize:
        options.append("quantization_config=transformers.Mxfp4Config(dequantize=True)")
    if job.gpus == 1:
        options.append("device_map=device")
    lines = [f"model = {loader}.from_pretrained(", f"    {', '.join(options)}", ").train()"]
    if best.streams_weights:
        yield _load_to_ssd(best, hardware, question)
    yield from (f"    {line}" if best.streams_weights else line for line in lines)


def _load_to_ssd(best: Estimate, hardware: Hardware, question: Question) -> str:
    return f"with offload.load_to_ssd({as_python(settings_of(best, hardware, question)['dir'])}):"


def _optimizer(job: Job) -> Iterator[str]:
    yield "weights = [weight for weight in model.parameters() if weight.requires_grad]"
    if _optimizes_copies(job):
        yield f"masters = [weight.detach(){_as_master(job)} for weight in weights]"
    yield "optimizer = " + _OPTIMIZERS[job.optimizer].format(
        "masters" if _optimizes_copies(job) else "weights"
    )


def _step(
    job: Job, tracer: MetaTracer, best: Estimate, hardware: Hardware, question: Question
) -> Iterator[str]:
    yield from tracer.family.batch_code(job.batch, job.seq)
    lines = [f"loss = {tracer.family.loss_code(own_loss=not _chunks_the_loss(job, best))}"]
    if _offloads(best) and not best.recompute:
        lines = [f"with offload.to_ssd({call_arguments(best, hardware, question)}):", f"    {lines[0]}"]
    if job.accumulate > 1:
        yield f"for _ in range({job.accumulate}):"
        yield from (f"    {line}" for line in [*lines, f"(loss / {job.accumulate}).backward()"])
    else:
        yield from [*lines, "loss.backward()"]
    if _optimizes_copies(job):
        yield "for weight, master in zip(weights, masters):  # One at a time, which spares memory."
        yield "    if weight.grad is not None:"
        yield f"        master.grad, weight.grad = weight.grad{_as_master(job)}, None"
        yield "        optimizer.step()"
        yield "        optimizer.zero_grad()"
        yield f"        weight.detach(){'.to_local()' * (job.gpus > 1)}.copy_(master)"
    else:
        yield "optimizer.step()"
        yield "optimizer.zero_grad()"


def _optimizes_copies(job: Job) -> bool:
    """Returns whether the optimizer gets copies of the weights: masters, or shards for bitsandbytes."""
    return job.master_weights or (job.gpus > 1 and job.optimizer == "adamw-8bit")


def _as_master(job: Job) -> str:
    return ".to_local()" * (job.gpus > 1) + ".float()" * job.master_weights


def _offloads(best: Estimate) -> bool:
    return best.name not in ("plain", "checkpoint")


def _chunks_the_loss(job: Job, best: Estimate) -> bool:
    has_logits = not isinstance(job.config, DiffusersConfig)
    return has_logits and not (job.full_logits or (job.attaches_to_own_loss and best.recompute))
