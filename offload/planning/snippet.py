"""The code that a projection recommends, complete, with every assumption that it relied on."""

import json
from collections.abc import Iterator

from offload.planning.advice import as_python, call_arguments, settings_of
from offload.planning.estimates import Estimate
from offload.planning.hardware import Hardware
from offload.planning.job import Job
from offload.planning.models import HUB_NAMES

_CHUNKED_LOSS = """\
# The loss in chunks, so that the logits are never whole. Add the model's soft cap or scale, if it has one.
rows = hidden[:, :-1].flatten(0, 1)
losses, gradients = [], []
for chunk, targets in zip(rows.detach().split(2048), tokens[:, 1:].flatten().split(2048)):
    logits = model.get_output_embeddings()(chunk.requires_grad_()).float()
    losses.append(torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / len(rows))
    losses[-1].backward()
    gradients.append(chunk.grad)
rows.backward(torch.cat(gradients))
loss = sum(losses)"""

_TRAINER_OPTIMIZERS = {"adamw": "adamw_torch_fused", "adamw-8bit": "adamw_8bit", "sgd": "sgd"}


def python_for(job: Job, best: Estimate, hardware: Hardware) -> str:
    return "\n".join(
        [*_imports(job, best), "", *_model(job, best, hardware), "", *_step(job, best, hardware)]
    )


def yaml_for(job: Job, best: Estimate, hardware: Hardware) -> str:
    """JSON's values are YAML's too."""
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
            f"offload_{name}": value for name, value in settings_of(best, hardware, job.tile).items()
        }
    return "\n".join(f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())


def _imports(job: Job, best: Estimate) -> Iterator[str]:
    needs = {"bitsandbytes": job.optimizer == "adamw-8bit", "peft": job.lora_rank, "offload": _offloads(best)}
    yield "import torch, transformers" + "".join(f", {name}" for name, needed in needs.items() if needed)


def _model(job: Job, best: Estimate, hardware: Hardware) -> Iterator[str]:
    if job.gpus > 1:
        yield f"# Start with: torchrun --nproc-per-node {job.gpus}"
        yield "torch.distributed.init_process_group()"
        yield "if torch.cuda.is_available():"
        yield "    torch.cuda.set_device(torch.distributed.get_node_local_rank())"
    yield 'device = "cuda" if torch.cuda.is_available() else "cpu"'
    options = "dtype=torch.bfloat16"
    if job.quantize:
        nf4 = 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, '
        nf4 += "bnb_4bit_compute_dtype=torch.bfloat16"
        settings = nf4 if job.quantize == "nf4" else "load_in_8bit=True"
        yield f"quantized = transformers.BitsAndBytesConfig({settings})"
        options += ", quantization_config=quantized"
    # bitsandbytes quantizes on the device, and can't load to "disk".
    if best.streams_weights and not job.quantize:
        options += ', device_map="auto", offload_folder="offloaded"'
    elif job.gpus == 1:
        options += ", device_map=device"
    name = HUB_NAMES.get(job.name.lower(), job.name)
    yield f"model = transformers.AutoModelForCausalLM.from_pretrained({as_python(name)}, {options}).train()"
    if best.name.startswith("checkpoint"):
        yield 'model.gradient_checkpointing_enable({"use_reentrant": False})'
    attach = f"offload.attach(model, {call_arguments(best, hardware, job.tile)})"
    if best.streams_weights:
        yield f"{attach}  # Before PEFT, whose adapters would land on the meta device."
    if job.lora_rank:
        yield f'adapters = peft.LoraConfig(r={job.lora_rank}, target_modules="all-linear")'
        yield f"model = peft.get_peft_model(model, adapters, autocast_adapter_dtype={job.float32_adapters})"
        yield "model = model.get_base_model()"
    if job.gpus > 1:
        yield "from torch.distributed.fsdp import fully_shard"
        yield "for module in reversed(list(model.modules())):"
        yield "    if type(module).__name__ in model._no_split_modules:"
        yield "        fully_shard(module)"
        if _chunks_the_loss(job, best):  # Each chunk would gather the output layer, so it isn't sharded.
            yield "head = model.get_output_embeddings().to(device)  # If trained, all-reduce its gradient."
            yield "fully_shard(model.base_model, ignored_params=set(head.parameters()))"
        else:
            yield "fully_shard(model)"
    if best.recompute and not best.streams_weights:
        yield attach
    yield "weights = [weight for weight in model.parameters() if weight.requires_grad]"
    if job.master_weights:
        yield "masters = [weight.detach().float() for weight in weights]"
    optimizers = {
        "adamw": "torch.optim.AdamW({}, lr=1e-5, fused=True)",
        "adamw-8bit": "bitsandbytes.optim.AdamW8bit({}, lr=1e-5)",
        "sgd": "torch.optim.SGD({}, lr=1e-5)",
    }
    yield "optimizer = " + optimizers[job.optimizer].format("masters" if job.master_weights else "weights")


def _step(job: Job, best: Estimate, hardware: Hardware) -> Iterator[str]:
    yield f"tokens = torch.zeros({job.batch}, {job.seq}, dtype=torch.long, device=device)  # Your batch."
    lines = []
    if _offloads(best) and not best.recompute:
        lines.append(f"with offload.to_ssd({call_arguments(best, hardware)}):")
    indent = "    " * len(lines)
    if _chunks_the_loss(job, best):
        lines += [
            f"{indent}hidden = model.base_model(tokens, use_cache=False)[0]",
            *_CHUNKED_LOSS.splitlines(),
        ]
    else:
        lines += [f"{indent}loss = model(tokens, labels=tokens, use_cache=False).loss", "loss.backward()"]
    if job.accumulate > 1:
        lines = [f"for _ in range({job.accumulate}):", *(f"    {line}" for line in lines)]
    yield from lines
    if job.master_weights:
        yield "for weight, master in zip(weights, masters):  # One at a time, to spare float32 gradients."
        yield "    master.grad, weight.grad = weight.grad.float(), None"
        yield "    optimizer.step()"
        yield "    optimizer.zero_grad()"
        yield "    weight.detach().copy_(master)"
    else:
        yield "optimizer.step()"
        yield "optimizer.zero_grad()"


def _offloads(best: Estimate) -> bool:
    return best.name not in ("plain", "checkpoint")


def _chunks_the_loss(job: Job, best: Estimate) -> bool:
    return not (job.full_logits or (job.tile and best.recompute))
