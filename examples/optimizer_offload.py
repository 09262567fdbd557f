"""Trains all weights on one GPU, with the optimizer's state in RAM and the activations on an SSD.

    python examples/optimizer_offload.py torchao --dir /mnt/nvme
    python examples/optimizer_offload.py fsdp2 --dir /mnt/nvme

offload moves activations, and leaves the optimizer to one of these libraries. Both take AdamW's step on the
CPU, and keep its two moments and the gradients in RAM. torchao leaves the weights on the GPU. FSDP2 moves
them too, and uploads each layer's for its forward and its backward. Needs `pip install transformers torchao`.
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import distributed, nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import offload

LEARNING_RATE = 5e-5


def with_torchao(model: nn.Module) -> torch.optim.Optimizer:
    from torchao.optim import CPUOffloadOptimizer

    # `offload_gradients` frees each gradient once it is in RAM, so leave it out to accumulate gradients.
    return CPUOffloadOptimizer(model.cuda().parameters(), offload_gradients=True, lr=LEARNING_RATE)


def with_fsdp2(model: nn.Module) -> torch.optim.Optimizer:
    # FSDP2 needs a process group, even for one GPU. This one has a single member, and needs no torchrun.
    distributed.init_process_group(store=distributed.HashStore(), rank=0, world_size=1)
    for module in [*model.model.layers, model]:
        fully_shard(module, offload_policy=CPUOffloadPolicy())
    return torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)


def main() -> None:
    optimizers = {"torchao": with_torchao, "fsdp2": with_fsdp2}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=optimizers, help="what moves the optimizer's state")
    parser.add_argument("--dir", help="a folder on the SSD (default: $OFFLOAD_DIR, else the cache)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--memory", default="auto", help="the target for the peak (default: what is free)")
    parser.add_argument("--length", type=int, default=1024, help="tokens in a step (default: 1024)")
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU, since on a CPU the optimizer's state is in RAM already")

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32, use_kernels=False)
    text = AutoTokenizer.from_pretrained(arguments.model).encode("\n".join(topics.values()), verbose=False)
    optimizer = optimizers[arguments.library](model.train())

    handle = offload.attach(model, arguments.dir, auto=True, memory=arguments.memory)

    for tokens in torch.tensor([text], device="cuda").split(arguments.length, dim=1)[: arguments.steps]:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.4f}")
    print(handle.report)
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
