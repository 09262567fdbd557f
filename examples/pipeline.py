"""A 1F1B pipeline with offloading. The schedule runs forward and backward, so the stage is attached.

    torchrun --nproc-per-node 2 examples/pipeline.py '/mnt/nvme{local_rank}'

Each rank uses a GPU if there is one, else the CPU.
"""

import argparse
import os

import torch
from torch import distributed, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import offload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", nargs="?", help="a folder on the SSD (default: $OFFLOAD_DIR, else the cache)")
    directory = parser.parse_args().dir
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()

    torch.manual_seed(rank)
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(24))).to(device)
    handle = offload.attach(layers, directory)
    micro_batches = 2 * ranks
    schedule = Schedule1F1B(PipelineStage(layers, rank, ranks, device), micro_batches, loss_fn=nn.MSELoss())
    optimizer = torch.optim.AdamW(layers.parameters())

    torch.manual_seed(0)  # The first rank's input is the last rank's target.
    for _ in range(2):
        batch = torch.randn(micro_batches * 8192, 64, device=device)
        inputs = [batch] if rank == 0 else []
        schedule.step(*inputs, target=batch if rank == ranks - 1 else None)
        optimizer.step()
        optimizer.zero_grad()

    print(f"rank {rank}\n{handle.stats}\n", end="")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
