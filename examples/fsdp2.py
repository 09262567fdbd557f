"""FSDP2 with offloading. DDP and tensor parallelism take the same `with` block.

    torchrun --nproc-per-node 2 examples/fsdp2.py '/mnt/nvme{local_rank}'

Each rank uses a GPU if there is one, else the CPU.
"""

import argparse
import os

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import offload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", nargs="?", help="a folder on the SSD (default: $OFFLOAD_DIR, else the cache)")
    directory = parser.parse_args().dir
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(24)))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    ssd = offload.to_ssd(directory)

    torch.manual_seed(distributed.get_rank())
    for _ in range(3):
        batch = torch.randn(8192, 64, device=device)
        with ssd:
            loss = nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    print(f"rank {distributed.get_rank()}, loss {loss.item():.7f}\n{ssd.stats}\n", end="")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
