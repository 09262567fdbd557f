"""Fine-tunes SmolLM2 on Python's language reference, with and without offloading, and compares the losses.

Needs `pip install transformers`. The first run downloads the model. By default the losses must be identical.
With tiles or torch's default kernels, as in this run of everything at once, they may differ by rounding:

    python examples/finetune_smollm2.py --dtype bfloat16 --default-kernels --lora 16 \\
        --recompute auto --memory 300MiB --tile 128 --stream-weights
"""

import argparse
import os
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import offload

ATTACH_OPTIONS = ("recompute", "memory", "tile", "stream_weights")
# The relative difference between two losses that still counts as rounding. For bfloat16 it is the last bit.
ROUNDING = {"float32": 1e-4, "bfloat16": 2**-7}


def load_model(arguments: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    dtype = getattr(torch, arguments.dtype)
    if not arguments.random_weights:
        # On a GPU, transformers would otherwise fetch kernels from the Hub.
        return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype, use_kernels=False)
    smollm2_135m = LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=arguments.layers or 30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    return AutoModelForCausalLM.from_config(smollm2_135m, dtype=dtype)


def load_tokens(arguments: argparse.Namespace) -> list[int]:
    text = "\n".join(topics.values())
    if arguments.random_weights:
        return list(text.encode())
    return AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False)


def finetune(arguments: argparse.Namespace, batches: torch.Tensor, offloads: bool) -> list[float]:
    model = load_model(arguments).to(batches.device).train()
    if arguments.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if arguments.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=arguments.lora, target_modules="all-linear"))
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-3 if arguments.lora else 5e-5)
    options = {name: value for name in ATTACH_OPTIONS if (value := getattr(arguments, name))}
    handle = offload.attach(model, arguments.dir, **options) if offloads else None

    losses = []
    for step, tokens in enumerate(batches, start=1):
        # A cache would hold every layer's keys and values in memory.
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.get_total_norm(weight.grad.float() for weight in trainable)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"  step {step}  loss {losses[-1]:.7f}  gradient norm {norm:.5f}")
    if handle:
        print(handle.stats, handle.report, sep="\n\n")
        require_that_it_offloaded(arguments, handle)
        handle.remove()
    return losses


def require_that_it_offloaded(arguments: argparse.Namespace, handle: offload.Attachment) -> None:
    """Equal losses would otherwise show nothing."""
    if not handle.stats.bytes_read:
        sys.exit("No activation came back from the disk. Try a greater --length.")
    if arguments.stream_weights and not handle.stats.weight_bytes_read:
        sys.exit("No weight came back from the disk.")
    if arguments.tile and not handle.report.tiled:
        sys.exit("Nothing was tiled. Try a smaller --tile.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dir", help="a folder on the SSD (default: $OFFLOAD_DIR, else the cache)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--length", type=int, default=512, help="tokens in a step")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--dtype", choices=ROUNDING, default="float32")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only adapters; needs peft")
    parser.add_argument("--checkpointing", action="store_true", help="checkpoint each layer, in both runs")
    parser.add_argument("--default-kernels", action="store_true", help="don't ask for deterministic ones")
    parser.add_argument(
        "--random-weights", action="store_true", help="the same architecture, with no download"
    )
    parser.add_argument("--layers", type=int, help="with --random-weights (default: 30)")
    options = parser.add_argument_group("options of offload.attach")
    options.add_argument("--recompute", metavar="LEVEL")
    options.add_argument("--memory", metavar="SIZE")
    options.add_argument("--tile", type=int, metavar="TOKENS")
    options.add_argument("--stream-weights", action="store_true", help="needs --lora, which freezes them")
    arguments = parser.parse_args()
    if arguments.layers and not arguments.random_weights:
        parser.error("--layers needs --random-weights")
    if arguments.stream_weights and not arguments.lora:
        parser.error("--stream-weights needs --lora, since only frozen weights are streamed")
    if arguments.steps < 1 or arguments.length < 2:
        parser.error("expected 1 or more --steps of --length 2 or more")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if not arguments.default_kernels:
        # Without these, two runs on a GPU differ anyway.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    tokens, needed = load_tokens(arguments), arguments.steps * arguments.length
    if needed > len(tokens):
        sys.exit(f"--steps times --length is {needed} tokens, and the text has only {len(tokens)}.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batches = torch.tensor(tokens[:needed], device=device).view(arguments.steps, 1, arguments.length)

    # This run comes first, so that it meets torch as a user's program does, with nothing set up yet.
    print("With offloading")
    losses = finetune(arguments, batches, offloads=True)
    print("Without offloading")
    expected = finetune(arguments, batches, offloads=False)

    if losses == expected:
        print(f"The losses are identical, on {device}.")
        return
    tolerance = ROUNDING[arguments.dtype] if arguments.tile or arguments.default_kernels else 0
    errors = [abs(loss / exact - 1) for loss, exact in zip(losses, expected, strict=True)]
    if not all(error <= tolerance for error in errors):
        sys.exit("The losses differ.")
    print(f"The losses are equal up to rounding, within {max(errors):.1e} of their value, on {device}.")


if __name__ == "__main__":
    main()
