"""Fine-tunes SmolLM2 on Python's language reference, with and without offloading, and compares the losses.

Needs `pip install transformers`. The first run downloads the model.
"""

import argparse
import os
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import offload


def finetune(name: str, batches: torch.Tensor, ssd: offload.Offloader) -> list[float]:
    torch.manual_seed(0)
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to(batches.device).train()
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
    arguments = parser.parse_args()
    ssd = offload.to_ssd(arguments.dir)
    # Without these, two runs on a GPU differ anyway.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)

    tokens = AutoTokenizer.from_pretrained(arguments.model).encode("\n".join(topics.values()), verbose=False)
    needed = arguments.steps * arguments.length
    if arguments.steps < 1 or arguments.length < 2 or needed > len(tokens):
        parser.error(
            f"expected 1 or more --steps of --length 2 or more, and at most {len(tokens)} tokens in all"
        )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batches = torch.tensor(tokens[:needed], device=device).view(arguments.steps, 1, arguments.length)

    print("Without offloading")
    expected = finetune(arguments.model, batches, offload.to_ssd(enabled=False))
    print("With offloading")
    losses = finetune(arguments.model, batches, ssd)
    print(ssd.stats)
    if losses != expected:
        sys.exit("The losses differ.")
    print("The losses are identical.")


if __name__ == "__main__":
    main()
