"""Adds the `--offload_` flags to TRL's SFTTrainer, and fine-tunes on Python's language reference.

    python examples/trl_sft.py --offload_auto --offload_dir /mnt/nvme --max_steps 5 --logging_steps 1
    python examples/trl_sft.py --config examples/hf_trainer.yaml

Needs `pip install trl peft`. The first run downloads the model. Without a GPU, add `--use_cpu --bf16 false`.
"""

from dataclasses import dataclass
from pydoc_data.topics import topics

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer, TrlParser

from offload.integrations.transformers import OffloadArgumentsMixin, OffloadTrainerMixin


@dataclass
class OffloadSFTConfig(OffloadArgumentsMixin, SFTConfig):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"


class OffloadSFTTrainer(OffloadTrainerMixin, SFTTrainer):
    pass


def main() -> None:
    (args,) = TrlParser(OffloadSFTConfig).parse_args_and_config()
    trainer = OffloadSFTTrainer(
        model=args.model,
        args=args,
        train_dataset=Dataset.from_dict({"text": list(topics.values())}),
        peft_config=LoraConfig(task_type="CAUSAL_LM"),
    )
    trainer.train()
    print(trainer.offload_stats or "Nothing was offloaded: pass --offload_auto.")


if __name__ == "__main__":
    main()
