"""What each of two ranks runs: every kind of parallelism, with and without offloading.

One launch serves all the cases, as starting the ranks takes longer than running them.
"""

import functools
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Shard, parallel
from torch.utils.checkpoint import checkpoint

import offload
from offload.engine.block import Block
from offload.engine.devices import Device

RANKS = 2
WIDTH = 64
LAYERS = 8
STEPS = 3
MICRO_BATCHES = 8

# A prime, so that an activation's size is never a weight's.
ROWS = 509


class Layer(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.checkpointed = checkpointed
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, hidden):
        return checkpoint(self.mix, hidden, use_reentrant=False) if self.checkpointed else self.mix(hidden)

    def mix(self, hidden):
        return self.down(nn.functional.gelu(self.up(hidden))).tanh() + hidden


class Flush(nn.Module):
    """Forces out whatever may leave memory, so that no count depends on how fast the drive is."""

    def __init__(self, ssd):
        super().__init__()
        self.ssd = ssd

    def forward(self, hidden):
        self.ssd.flush()
        return hidden


def tower(ssd, seed=0, **options):
    torch.manual_seed(seed)
    return nn.Sequential(*(Layer(**options) for _ in range(LAYERS)), Flush(ssd))


def batch(seed, rows=ROWS):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed))


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().clone()


def train(model, forward_and_backward):
    """This rank's gradients in every step, then its final weights."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    tensors = []
    for step in range(STEPS):
        forward_and_backward(step)
        tensors += [local(parameter.grad) for parameter in model.parameters()]
        optimizer.step()
        optimizer.zero_grad()
    return tensors + [local(parameter) for parameter in model.parameters()]


def train_in_block(model, ssd, data_rank):
    def forward_and_backward(step):
        with ssd:
            loss = model(batch(step * RANKS + data_rank)).square().mean()
        ssd.flush()
        loss.backward()

    return train(model, forward_and_backward), [ssd.stats]


def ddp(path, **options):
    ssd = offload.to_ssd(path, **options)
    return train_in_block(nn.parallel.DistributedDataParallel(tower(ssd)), ssd, distributed.get_rank())


def fsdp2(path, reshard=True, checkpointed=False, **options):
    ssd = offload.to_ssd(path, **options)
    model = sharded(tower(ssd, checkpointed=checkpointed), reshard)
    return train_in_block(model, ssd, distributed.get_rank())


def attached(wrap, path, enabled=True, tile=False, recompute="none", **options):
    """With tiles the reference has them too, and the ranks have different numbers of them."""
    model = tower(offload.to_ssd(path, enabled=enabled, **options))
    if not enabled:
        options = {"keep": "1GiB"}
    handle = offload.attach(model, path, tile=tile, recompute=recompute if enabled else "none", **options)
    wrapped, rank = wrap(model), distributed.get_rank()

    def forward_and_backward(step):
        wrapped(batch(step * RANKS + rank, ROWS * (1 + rank * bool(tile)))).square().mean().backward()

    tensors = train(model, forward_and_backward)
    assert not enabled or bool(handle.report.tiled) == bool(tile)
    assert not enabled or tile or handle.report.recomputed  # A layer that is tiled whole saves no more.
    return tensors, [handle.stats]


def sharded(model, reshard=True):
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in [*model[:LAYERS], model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
    return model


def tensor_parallel(path, sequence=False, **options):
    ssd = offload.to_ssd(path, **options)
    model = tower(ssd)
    mesh = init_device_mesh("cpu", (RANKS,))
    layout = Shard(0) if sequence else None
    for layer in model[:LAYERS]:
        plan = {
            "up": parallel.ColwiseParallel(input_layouts=layout),
            "down": parallel.RowwiseParallel(output_layouts=layout),
        }
        parallel.parallelize_module(layer, mesh, plan)
    return train_in_block(model, ssd, distributed.get_rank() if sequence else 0)


def dtensor_between_layers(path, **options):
    """Tensor and sequence parallelism with checkpointing, where all that is saved is a DTensor."""
    ssd = offload.to_ssd(path, **options)
    model = tower(ssd, checkpointed=True)
    mesh = init_device_mesh("cpu", (RANKS,))
    for layer in model[:LAYERS]:
        plan = {
            "up": parallel.ColwiseParallel(input_layouts=Shard(0)),
            "down": parallel.RowwiseParallel(output_layouts=Shard(0), use_local_output=False),
        }
        parallel.parallelize_module(layer, mesh, plan)
    model.register_forward_pre_hook(lambda _, inputs: DTensor.from_local(inputs[0], mesh, [Shard(0)]))
    model.register_forward_hook(lambda _, inputs, output: output.to_local())
    return train_in_block(model, ssd, distributed.get_rank())


def pipeline(schedule_class, path, stages_per_rank=1, **options):
    rank, count = distributed.get_rank(), RANKS * stages_per_rank
    ssd = offload.to_ssd(path, **options)
    modules = {index: tower(ssd, seed=index) for index in range(rank, count, RANKS)}
    handles = [offload.attach(module, path, **options) for module in modules.values()]
    cpu = torch.device("cpu")
    stages = [pipelining.PipelineStage(module, index, count, cpu) for index, module in modules.items()]
    schedule = schedule_class(stages if len(stages) > 1 else stages[0], MICRO_BATCHES, loss_fn=nn.MSELoss())

    def forward_and_backward(step):
        data = batch(step, MICRO_BATCHES * ROWS)
        if rank == 0:
            schedule.step(data)
        else:
            schedule.step(target=data.flip(0))

    return train(nn.ModuleList(modules.values()), forward_and_backward), [handle.stats for handle in handles]


CASES = {
    "ddp": ddp,
    "fsdp2": fsdp2,
    "fsdp2_unsharded": functools.partial(fsdp2, reshard=False),
    "fsdp2_checkpointed": functools.partial(fsdp2, checkpointed=True),
    "tensor_parallel": tensor_parallel,
    "sequence_parallel": functools.partial(tensor_parallel, sequence=True),
    "dtensor_between_layers": dtensor_between_layers,
    "gpipe": functools.partial(pipeline, pipelining.ScheduleGPipe),
    "1f1b": functools.partial(pipeline, pipelining.Schedule1F1B),
    "zero_bubble": functools.partial(pipeline, pipelining.ScheduleInterleavedZeroBubble, stages_per_rank=2),
}
for _name, _wrap in (("ddp", nn.parallel.DistributedDataParallel), ("fsdp2", sharded)):
    for _level in ("cheap", "all_but_attention", "all"):
        CASES[f"{_name}_{_level}"] = functools.partial(attached, _wrap, recompute=_level)
    CASES[f"{_name}_tiles"] = functools.partial(attached, _wrap, recompute="all", tile=100)


def tiled_language_model(parallelism, path, length=45, **options):
    """Gradients with the options and without, and the report, for a model with tied embeddings."""
    import transformers

    def gradients(**options):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=211, tie_word_embeddings=True, **sizes)
        model = wrapped = transformers.LlamaForCausalLM(config)
        if parallelism == "ddp":
            wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        elif parallelism == "fsdp1":
            policy = ModuleWrapPolicy({type(model.model.layers[0])})
            wrapped = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
        else:
            for module in [*model.model.layers, model]:
                fully_shard(module, mesh=init_device_mesh("cpu", (RANKS,)))
        handle = offload.attach(model, path, **options)
        tokens = torch.randint(211, (2, length + 30 * distributed.get_rank()))
        for _ in range(2):
            wrapped(tokens, labels=tokens).loss.backward()
        return [local(weight.grad) for weight in wrapped.parameters()], handle.report

    return *gradients(**options), gradients(keep="1GiB")[0]


def record_writes():
    """The list to which the size of every storage that starts on its way to disk is added."""
    sizes = []
    start_write = Block.start_write

    def recording(block, *args, **kwargs):
        sizes.append(block.nbytes)
        start_write(block, *args, **kwargs)

    Block.start_write = recording
    return sizes


def open_files_under(directory):
    links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    targets = [os.readlink(link) for link in links if os.path.exists(link)]
    return [target for target in targets if target.startswith(f"{directory}/")]


def streamed_weights(path):
    """The ranks start from different weights, so DDP has to overwrite one rank's on its drive."""
    results = {}
    for name, streams in (("tensors", True), ("expected", False)):
        model = tower(offload.to_ssd(enabled=False), seed=distributed.get_rank())
        for layer in model[:LAYERS]:
            layer.up.requires_grad_(False)
        handle = offload.attach(model, path, stream_weights=True, min_bytes=0, enabled=streams)
        parallel_model = nn.parallel.DistributedDataParallel(model)
        for step in range(STEPS):
            parallel_model(batch(step * RANKS + distributed.get_rank())).square().mean().backward()
        results.setdefault("stats", handle.stats)
        results[name] = [local(each if each.grad is None else each.grad) for each in model.parameters()]
    try:
        offload.attach(sharded(model, True), path, stream_weights=True)
    except offload.ConfigError as error:
        results["refusal"] = str(error)
    return results


def main(folder):
    warnings.simplefilter("error", offload.OffloadWarning)
    warnings.filterwarnings("ignore", "A step spent most of its time waiting")  # As in the other tests.
    distributed.init_process_group("gloo", timeout=timedelta(seconds=120))
    # Or the whole of these small graphs would be prefetched at once, in whatever order.
    Device.window = 4 * ROWS * WIDTH * 4
    sizes = record_writes()
    os.environ["OFFLOAD_DIR"] = str(folder / "shared")
    results = {}
    for name, case in CASES.items():
        sizes.clear()
        tensors, stats = case(folder / "shared", min_bytes=0)
        expected, _ = case(None, enabled=False)
        results[name] = {"tensors": tensors, "expected": expected, "stats": stats, "sizes": set(sizes)}

    tiles = {"tile": 16, "recompute": "all_but_attention", "keep": "1GiB"}
    results["language_model"] = {
        name: tiled_language_model(name, folder / "shared", **tiles) for name in ("ddp", "fsdp1", "fsdp2")
    }

    results["whole_layers"] = {
        name: tiled_language_model(name, folder / "shared", tile_layers=True, **tiles)
        for name in ("ddp", "fsdp2")
    }

    # Only the first rank is short of memory, so the ranks make different choices.
    auto = {"auto": True, "memory": "1MiB" if distributed.get_rank() == 0 else "auto", "length": 1000}
    results["auto"] = {}
    for name in ("ddp", "fsdp2"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", offload.OffloadWarning)
            outcome = tiled_language_model(name, folder / "shared", **auto)
        results["auto"][name] = (*outcome, [str(warning.message) for warning in caught])

    results["streamed"] = streamed_weights(folder / "shared")

    os.environ["LOCAL_RANK"] = str(10 + distributed.get_rank())  # On one machine it equals the rank.
    _, stats = ddp(f"{folder}/own/drive{{local_rank}}/rank{{rank}}", min_bytes=0)
    results["placeholders"] = {"stats": stats, "files": open_files_under(folder / "own")}
    torch.save(results, folder / f"rank{distributed.get_rank()}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
