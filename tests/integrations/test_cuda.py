"""Hugging Face's Trainer on a GPU. It needs nothing but transformers and accelerate."""

import pytest

from tests.harness.extras import require

# ruff: noqa: E402
require("transformers", "accelerate")

import transformers

from offload.integrations.transformers import OffloadTrainer, OffloadTrainingArguments
from tests.harness import language_model
from tests.harness.parity import assert_same_bits


@pytest.mark.usefixtures("deterministic")
def test_the_trainer_on_cuda(plain_cuda, monkeypatch):
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 1)

    def train(**flags):
        settings = {"max_steps": 2, "per_device_train_batch_size": 2, "save_strategy": "no", "optim": "sgd"}
        arguments = OffloadTrainingArguments(**settings, disable_tqdm=True, **flags)
        model = language_model.flushing_llama("scratch")
        trainer = OffloadTrainer(
            model, arguments, train_dataset=language_model.rows(), processing_class=language_model.tokenizer()
        )
        trainer.train()
        return trainer

    offloaded = train(offload_dir="scratch", offload_min_bytes=0)
    assert offloaded.model.device == plain_cuda
    assert_same_bits(list(offloaded.model.parameters()), list(train().model.parameters()))
    assert offloaded.offload_stats.bytes_read > 0
