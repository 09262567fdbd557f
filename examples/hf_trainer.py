"""Fine-tunes a language model with LoRA in Hugging Face's Trainer, on Python's language reference.

    python examples/hf_trainer.py --offload_auto --offload_dir /mnt/nvme --max_steps 5 --logging_steps 1
    python examples/hf_trainer.py examples/hf_trainer.yaml

Needs `pip install transformers accelerate peft`. The first run downloads the model.
"""

import sys
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, set_seed

from offload.integrations.transformers import OffloadTrainer, OffloadTrainingArguments


@dataclass
class Task:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    length: int = 256


def main() -> None:
    parser = HfArgumentParser([Task, OffloadTrainingArguments])
    from_yaml = len(sys.argv) == 2 and sys.argv[1].endswith((".yaml", ".yml"))
    task, args = parser.parse_yaml_file(sys.argv[1]) if from_yaml else parser.parse_args_into_dataclasses()

    tokens = AutoTokenizer.from_pretrained(task.model).encode("\n".join(topics.values()), verbose=False)
    rows = torch.tensor(tokens).unfold(0, task.length, task.length)
    set_seed(args.seed)
    model = AutoModelForCausalLM.from_pretrained(task.model, dtype=torch.float32)
    trainer = OffloadTrainer(
        model=get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")),
        args=args,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    )
    trainer.train()
    print(trainer.offload_stats or "Nothing was offloaded: pass --offload_auto.")


if __name__ == "__main__":
    main()
