"""Trains a small Llama under DeepSpeed's ZeRO, with and without offloading, and compares the weights.

    torchrun --nproc-per-node 2 examples/deepspeed_zero.py --stage 3 --dir /mnt/nvme

Needs `pip install deepspeed transformers`.
"""

import argparse
import sys
from typing import Any

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import offload


def train(stage: int, path: str | None, **options: Any) -> tuple[list[torch.Tensor], offload.Stats]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))
    handle = offload.attach(model, path, **options)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters()),
        config={"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage}},
    )
    torch.manual_seed(torch.distributed.get_rank())
    for _ in range(4):
        tokens = torch.randint(256, (2, 512), device=engine.device)
        engine.backward(engine(tokens, labels=tokens, use_cache=False).loss)
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=stage == 3):
        return [weight.detach().clone() for weight in model.parameters()], handle.stats


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dir", help="a folder on the SSD (default: $OFFLOAD_DIR, else the cache)")
    parser.add_argument("--stage", type=int, choices=(2, 3), default=3)
    parser.add_argument("--recompute", default="all_but_attention", help="default: all_but_attention")
    arguments = parser.parse_args()
    deepspeed.init_distributed(None if torch.cuda.is_available() else "gloo")

    expected, _ = train(arguments.stage, None, enabled=False)
    weights, stats = train(arguments.stage, arguments.dir, recompute=arguments.recompute)
    if not all(map(torch.equal, weights, expected)):
        sys.exit("The weights differ.")
    if not stats.bytes_read:
        sys.exit("Nothing came back from the disk.")
    print(f"The weights are identical, and {stats.bytes_read:,} bytes came back from the disk.")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
