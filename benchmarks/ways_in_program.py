"""The training program of `ways_in.py`. For each line that it reads, it trains a step and prints the cost."""

import json
import sys
import time
from types import SimpleNamespace
from typing import Any

import peft
import torch
import transformers

import offload
from offload.benchmark.measurements import reset_peak_memory
from offload.benchmark.workloads import enable_checkpointing
from offload.engine.devices import open_device
from offload.integrations.transformers import OffloadTrainer, OffloadTrainingArguments

CPU = torch.device("cpu")


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self._memory_before, self._began = open_device(CPU).usage().now, 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        input()
        reset_peak_memory(CPU)
        self._began = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        growth = open_device(CPU).usage().peak - self._memory_before
        print(json.dumps([time.perf_counter() - self._began, growth]), flush=True)


def build_model(settings: SimpleNamespace) -> Any:
    config = transformers.Qwen3Config(
        vocab_size=settings.vocabulary,
        hidden_size=settings.width,
        intermediate_size=3 * settings.width,
        num_hidden_layers=settings.layers,
        num_attention_heads=settings.width // 32,
        num_key_value_heads=settings.width // 64,
        head_dim=32,
        use_cache=False,
    )
    model = transformers.Qwen3ForCausalLM(config)
    if settings.checkpointing:
        enable_checkpointing(model)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))


def train_in_a_loop(model: Any, tokens: torch.Tensor, settings: SimpleNamespace) -> None:
    optimizer, stopwatch = torch.optim.AdamW(model.parameters()), Stopwatch()
    if settings.options:
        offload.attach(model, settings.dir, **settings.options)
    while True:
        stopwatch.on_step_begin()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        stopwatch.on_step_end()


def train_with_a_trainer(model: Any, tokens: torch.Tensor, settings: SimpleNamespace) -> None:
    flags = {f"offload_{name}": value for name, value in settings.options.items()}
    if flags:
        flags |= {"offload_dir": settings.dir, "offload_report": False}
    batches = {"per_device_train_batch_size": len(tokens), "max_steps": 1000, "use_cpu": True}
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    arguments = OffloadTrainingArguments(output_dir=settings.dir, **batches, **quiet, **flags)
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    OffloadTrainer(model, arguments, train_dataset=rows, callbacks=[Stopwatch()]).train()


def main() -> None:
    settings = SimpleNamespace(**json.loads(sys.argv[1]))
    torch.manual_seed(0)
    model = build_model(settings).train()
    tokens = torch.randint(settings.vocabulary, (settings.batch, settings.length))
    (train_with_a_trainer if settings.trainer else train_in_a_loop)(model, tokens, settings)


if __name__ == "__main__":
    main()
