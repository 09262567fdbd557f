"""Fine-tunes SmolLM2-135M on Python's language reference within a memory target.

Needs `pip install transformers`. The first run downloads the model.
"""

import argparse
import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import offload

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dir", help="a folder on the SSD (default: $OFFLOAD_DIR, else the cache)")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
parser.add_argument("--memory", default="4GiB", help="the target for the peak (default: 4GiB)")
parser.add_argument("--length", type=int, default=1024, help="tokens in a step (default: 1024)")
parser.add_argument("--steps", type=int, default=4)
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, use_kernels=False)
model.to(device).train()
text = AutoTokenizer.from_pretrained(arguments.model).encode("\n".join(topics.values()), verbose=False)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

# Without tiles, the losses are the same at every target, bit for bit. Allow tiles to reach a lower one.
handle = offload.attach(model, arguments.dir, auto=True, memory=arguments.memory, tile=False)

for tokens in torch.tensor([text], device=device).split(arguments.length, dim=1)[: arguments.steps]:
    began = time.perf_counter()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.4f} in {time.perf_counter() - began:.1f} s")
print(handle.report)
