"""Trains SmolLM2-135M for a step at its full context, with and without `tile_layers`, and prints the peaks.

`auto=True` alone would tile whole layers only if the step didn't fit otherwise. Here we choose, to compare.

Needs `pip install transformers`. The first run downloads the model.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import offload

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dir", help="a folder on the SSD (default: $OFFLOAD_DIR, else the cache)")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
parser.add_argument("--length", type=int, help="tokens in a step (default: the model's full context)")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, use_kernels=False)
model.to(device).train()
text = AutoTokenizer.from_pretrained(arguments.model).encode("\n".join(topics.values()), verbose=False)
tokens = torch.tensor([text[: arguments.length or model.config.max_position_embeddings]], device=device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

# The lower peak goes first, since only a new record can be measured exactly.
for tiles in (True, False):
    handle = offload.attach(model, arguments.dir, auto=True, tile_layers=tiles)
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"tile_layers={tiles}: {tokens.numel():,} tokens, loss {loss.item():.4f}\n{handle.report}\n")
    handle.remove()
