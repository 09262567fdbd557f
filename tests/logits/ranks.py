"""What each of two ranks runs for `test_parallelism.py`: a loss outside the model, and an evaluation."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import offload
from tests.harness.tiling import Mlp
from tests.logits.small import TILE, Gpt, words


class SoftCapped(Gpt):
    def forward(self, words):
        return 3 * torch.tanh(super().forward(words) / 3)


def sharded(model, **options):
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)), **options)
    return model


def with_fsdp1(model, **options):
    policy = ModuleWrapPolicy({Mlp})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


WRAPPERS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "ddp, unused": lambda model: nn.parallel.DistributedDataParallel(model, find_unused_parameters=True),
    "ddp, static": lambda model: nn.parallel.DistributedDataParallel(model, static_graph=True),
    "fsdp1": with_fsdp1,
    "fsdp1, original": lambda model: with_fsdp1(model, use_orig_params=True),
    "fsdp2": sharded,
    "fsdp2, resharding": lambda model: sharded(model, reshard_after_forward=True),
}


def train(wrap, path, has_tiles):
    model, results = SoftCapped(), []
    wrapped = wrap(model)
    handle = offload.attach(model, path, tile=TILE, layers=[Mlp], enabled=has_tiles)
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    tokens = words(2, 20 + 15 * distributed.get_rank(), seed=distributed.get_rank())
    for _ in range(2):
        scores = wrapped(tokens).log_softmax(-1)
        loss = -scores.gather(-1, tokens[..., None]).mean() - 0.1 * scores.mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        results += [loss.detach(), scores.detach().amax(-1)]
        with torch.no_grad():
            results.append(wrapped(tokens).logsumexp(-1))
    return results, handle.report


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    distributed.init_process_group("gloo", timeout=timedelta(seconds=120))
    results = {name: [train(wrap, folder, each) for each in (True, False)] for name, wrap in WRAPPERS.items()}
    torch.save(results, folder / f"rank{distributed.get_rank()}.pt")
    distributed.barrier()
    distributed.destroy_process_group()
