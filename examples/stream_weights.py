"""Fine-tunes a pretrained model with LoRA while its weights stay on the drive, and then with them in memory.

    python examples/stream_weights.py --dir /mnt/nvme

It prints the weights' size, and each run's losses and peak memory. The losses are identical.
"""

import argparse
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import offload

TEXT = "The weights are read from the drive ahead of time, and only the adapters are trained. " * 999


def finetune(arguments: argparse.Namespace, streams: bool) -> str:
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32  # Many CPUs only emulate bfloat16.
    rest = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], device)
    with tempfile.TemporaryDirectory() as folder:  # For weights that transformers has to convert.
        places = {"model.layers": "disk", **rest} if streams else device
        model = AutoModelForCausalLM.from_pretrained(
            arguments.model, dtype=dtype, device_map=places, offload_folder=folder
        )
        # Before PEFT, which would put its adapters on the meta device.
        handle = offload.attach(model, arguments.dir, stream_weights=streams, recompute="all")
    weight_bytes = sum(weight.nbytes for weight in model.parameters())

    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=3e-4)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(TEXT, return_tensors="pt", truncation=True, max_length=arguments.length).input_ids
    losses = []
    for _ in range(arguments.steps):
        loss = model(input_ids=tokens.to(device), labels=tokens.to(device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(f"{loss.item():.6f}")

    on_cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else on_cpu
    return (
        f"stream_weights={streams}: weights {weight_bytes / 2**30:.2f} GiB, "
        f"of which {handle.stats.weight_bytes_written >> 10:,} KiB streamed; "
        f"peak {peak / 2**30:.2f} GiB on {device}; losses {' '.join(losses)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="a folder on the SSD")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--length", type=int, default=128, help="tokens in a step")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    for streams in (True, False):
        # A process for each, so that each has its own peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(finetune, arguments, streams).result(), flush=True)


if __name__ == "__main__":
    main()
