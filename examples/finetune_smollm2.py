"""Fine-tunes SmolLM2 on Python's language reference, with and without offloading, and compares the losses.

Needs `pip install transformers`. The first run downloads the model.
"""

import argparse
import os
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import offload


def load_model(arguments: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    if not arguments.random_weights:
        # On a GPU, transformers would otherwise fetch kernels from the Hub.
        return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, use_kernels=False)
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
    return AutoModelForCausalLM.from_config(smollm2_135m)


def load_tokens(arguments: argparse.Namespace) -> list[int]:
    text = "\n".join(topics.values())
    if arguments.random_weights:
        return list(text.encode())
    return AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False)


def finetune(arguments: argparse.Namespace, batches: torch.Tensor, ssd: offload.Offloader) -> list[float]:
    model = load_model(arguments).to(batches.device).train()
    if arguments.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses = []
    for step, tokens in enumerate(batches, start=1):
        with ssd:
            # A cache would hold every layer's keys and values in memory.
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"  step {step}  loss {losses[-1]:.7f}")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="a folder on the SSD (default: $OFFLOAD_DIR, else the cache)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--length", type=int, default=512, help="tokens in a step")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--checkpointing", action="store_true", help="checkpoint each layer, in both runs")
    parser.add_argument(
        "--random-weights", action="store_true", help="the same architecture, with no download"
    )
    parser.add_argument("--layers", type=int, help="with --random-weights (default: 30)")
    arguments = parser.parse_args()
    if arguments.layers and not arguments.random_weights:
        parser.error("--layers needs --random-weights")
    ssd = offload.to_ssd(arguments.dir)
    # Without these, two runs on a GPU differ anyway.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)

    tokens = load_tokens(arguments)
    needed = arguments.steps * arguments.length
    if arguments.steps < 1 or arguments.length < 2 or needed > len(tokens):
        parser.error(
            f"expected 1 or more --steps of --length 2 or more, and at most {len(tokens)} tokens in all"
        )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batches = torch.tensor(tokens[:needed], device=device).view(arguments.steps, 1, arguments.length)

    print("Without offloading")
    expected = finetune(arguments, batches, offload.to_ssd(enabled=False))
    print("With offloading")
    losses = finetune(arguments, batches, ssd)
    print(ssd.stats)
    if losses != expected:
        sys.exit("The losses differ.")
    if not ssd.stats.bytes_read:
        sys.exit("Nothing came back from the disk. Try a greater --length.")
    print(f"The losses are identical, on {device}.")


if __name__ == "__main__":
    main()
