"""Runs a whole fine-tuning job with a pretrained model's weights on the drive, and then in memory.

    python examples/stream_weights.py --dir /mnt/nvme

Each job loads the model, trains LoRA with evaluation and checkpoints, resumes from its first checkpoint,
merges the adapters and saves the result. It prints its peak memory, its losses and a digest of the merged
model. The losses and the digests of the two jobs are identical.
"""

import argparse
import hashlib
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import offload
from offload.integrations.transformers import OffloadCallback

TEXT = "The weights are read from the drive ahead of time, and only the adapters are trained. " * 999


def finetune(arguments: argparse.Namespace, streams: bool) -> str:
    peak = PeakMemory()
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32  # Many CPUs only emulate bfloat16.
    with offload.load_to_ssd(arguments.dir, enabled=streams):
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype, device_map="auto")
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))

    tokens = AutoTokenizer.from_pretrained(arguments.model)(TEXT)["input_ids"]
    rows = [tokens[start : start + arguments.length] for start in range(arguments.steps + 1)]
    *training, evaluation = [{"input_ids": row, "labels": row} for row in rows]
    # It finds the weights on the drive, and goes on streaming them.
    callback = OffloadCallback(arguments.dir, recompute="all", report=False)
    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        settings = TrainingArguments(
            folder,
            max_steps=arguments.steps,
            per_device_train_batch_size=1,
            learning_rate=3e-4,
            eval_strategy="steps",
            eval_steps=1,
            save_steps=1,
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = Trainer(model, settings, None, training, [evaluation], callbacks=[callback])
        trainer.train()
        trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-1")
        model.merge_and_unload().save_pretrained(f"{folder}/merged", max_shard_size="1GB")
        digest = digest_of(Path(folder, "merged"))

    losses = [f"{entry['eval_loss']:.6f}" for entry in trainer.state.log_history if "eval_loss" in entry]
    return (
        f"streamed={streams}: weights {weight_bytes / 2**30:.2f} GiB, "
        f"of which {sum(callback.report.streamed.values()) >> 10:,} KiB on the drive; "
        f"peak {peak.stop() / 2**30:.2f} GiB; evaluation losses {' '.join(losses)}; merged model {digest}"
    )


def digest_of(folder: Path) -> str:
    digests = []
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


class PeakMemory:
    """Measures the GPU, or else the RAM without the pages of mapped files, which the system can drop."""

    def __init__(self) -> None:
        self._peak, self._is_running = 0, True
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> int:
        self._is_running = False
        return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else self._peak

    def _watch(self) -> None:
        while self._is_running:
            kibibytes = Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]
            self._peak = max(self._peak, int(kibibytes) << 10)
            time.sleep(0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="a folder on the SSD")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--length", type=int, default=128, help="tokens in a step")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    for streams in (True, False):
        # A process for each, so that each has its own peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(finetune, arguments, streams).result(), flush=True)


if __name__ == "__main__":
    main()
