"""A hand-written Accelerate loop with one flag for offloading.

    python examples/accelerate_loop.py --offload_dir /mnt/nvme

Needs `pip install accelerate`. It runs under `accelerate launch` too.
"""

import argparse

import torch
from accelerate import Accelerator
from torch import nn

import offload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--offload_dir", nargs="+", help="one directory for each drive")
    directories = parser.parse_args().offload_dir

    accelerator = Accelerator()
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(24)))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    handle = offload.attach(model, directories, auto=True, enabled=directories is not None)

    for step in range(1, 4):
        batch = torch.randn(8192, 64, device=accelerator.device)
        loss = nn.functional.mse_loss(model(batch), batch)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"step {step}  loss {loss.item():.7f}")
    accelerator.print(handle.stats)


if __name__ == "__main__":
    main()
