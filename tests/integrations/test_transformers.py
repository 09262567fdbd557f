"""Training through Hugging Face's Trainer and TRL's SFTTrainer."""

from dataclasses import dataclass

import pytest

from tests.harness.extras import require

# ruff: noqa: E402
require("transformers", "accelerate", "peft", "trl")

import datasets
import peft
import transformers
import trl

from offload import OffloadError, OffloadWarning
from offload.integrations.transformers import (
    OffloadArgumentsMixin,
    OffloadCallback,
    OffloadTrainer,
    OffloadTrainerMixin,
    OffloadTrainingArguments,
)
from tests.harness import language_model
from tests.harness.language_model import LAYERS, LENGTH, WIDTH
from tests.harness.parity import assert_same_bits

STEPS = 4
BATCH = 2
LAYER_INPUT_BYTES = BATCH * LENGTH * WIDTH * 4
FLAG = {"offload_dir": "scratch", "offload_min_bytes": 0}
TOTAL = "offload/total_bytes_written"


@dataclass
class OffloadSFTConfig(OffloadArgumentsMixin, trl.SFTConfig):
    pass


class OffloadSFTTrainer(OffloadTrainerMixin, trl.SFTTrainer):
    pass


STOCK = transformers.Trainer, transformers.TrainingArguments
OFFLOAD = OffloadTrainer, OffloadTrainingArguments
STOCK_SFT = trl.SFTTrainer, trl.SFTConfig
OFFLOAD_SFT = OffloadSFTTrainer, OffloadSFTConfig


def make_trainer(classes, lora=False, **settings):
    trainer_class, arguments_class = classes
    model = language_model.flushing_llama("scratch")
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
    defaults = {
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    }
    data = datasets.Dataset.from_list(language_model.rows())
    return trainer_class(
        model=model,
        args=arguments_class(**defaults | settings),
        train_dataset=data,
        eval_dataset=data,
        processing_class=language_model.tokenizer(),
    )


def train(classes, resume=None, **settings):
    trainer = make_trainer(classes, **settings)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def weights(trainer):
    return list(trainer.model.parameters())


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize("classes", [(STOCK, OFFLOAD), (STOCK_SFT, OFFLOAD_SFT)], ids=["trainer", "sft"])
@pytest.mark.parametrize(
    "settings",
    [
        {"activation_checkpointing": False},
        {"activation_checkpointing": False, "lora": True, "bf16": True},
        {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
        {
            "activation_checkpointing": True,
            "lora": True,
            "gradient_accumulation_steps": 2,
            "eval_strategy": "steps",
            "eval_steps": 2,
        },
    ],
    ids=["plain", "lora-bf16", "reentrant", "lora-checkpointed-accumulated-evaluated"],
)
def test_the_same_weights_as_the_stock_trainer(classes, settings):
    stock, offloaded = train(classes[0], **settings), train(classes[1], **settings, **FLAG)
    assert_same_bits(weights(offloaded), weights(stock))
    for name in ("loss", "eval_loss"):
        assert logged(offloaded, name) == logged(stock, name)
    # The first layer's input is the embedding, which the model holds on to.
    forwards = STEPS * settings.get("gradient_accumulation_steps", 1)
    stats = offloaded.offload_stats
    assert stats.bytes_written >= stats.bytes_read >= forwards * (LAYERS - 1) * LAYER_INPUT_BYTES


@pytest.mark.parametrize("settings", [{}, {"offload_dir": "unused", "offload_enabled": False}])
def test_without_the_flag_it_is_the_stock_trainer(tmp_path, monkeypatch, settings):
    monkeypatch.setenv("OFFLOAD_DIR", "unused")
    stock, trainer = train(STOCK), train(OFFLOAD, **settings)
    assert_same_bits(weights(trainer), weights(stock))
    assert list(map(set, trainer.state.log_history)) == list(map(set, stock.state.log_history))
    assert trainer.offload_stats is None
    assert not (tmp_path / "unused").exists()


def test_resuming_gives_the_same_weights_and_carries_the_total_on():
    settings = {"lora": True, "activation_checkpointing": True, "save_strategy": "steps", "save_steps": 2}
    whole = train(OFFLOAD, output_dir="whole", **settings, **FLAG)
    resumed = train(OFFLOAD, resume="whole/checkpoint-2", **settings, **FLAG)
    resumed_by_stock = train(STOCK, resume="whole/checkpoint-2", **settings)
    assert_same_bits(weights(resumed), weights(whole))
    assert_same_bits(weights(resumed_by_stock), weights(whole))
    at_checkpoint = logged(whole, TOTAL)[1]
    assert logged(resumed, TOTAL)[-1] == at_checkpoint + resumed.offload_stats.bytes_written
    assert logged(resumed, TOTAL)[-1] > at_checkpoint > 0


def test_reporters_get_means_for_one_optimizer_step():
    reported = []

    class Reporter(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            reported.append(dict(logs))

    trainer = make_trainer(OFFLOAD, logging_steps=3, gradient_accumulation_steps=2, **FLAG)
    trainer.add_callback(Reporter())
    trainer.train()
    trainer.evaluate()
    third_step, summary, evaluation = reported
    stats = trainer.offload_stats
    totals = {
        "bytes_written": stats.bytes_written,
        "bytes_read": stats.bytes_read,
        "bytes_kept": sum(stats.bytes_kept.values()),
        "bytes_kept_parameter": stats.bytes_kept["parameter"],
        "stall_seconds": stats.stall_seconds,
        "prefetch_misses": stats.prefetch_misses,
    }
    for name, total in totals.items():
        assert 3 * third_step[f"offload/{name}"] + summary[f"offload/{name}"] == pytest.approx(total), name
    assert logged(trainer, TOTAL) == [round(3 * third_step["offload/bytes_written"]), stats.bytes_written]
    assert summary["offload/bytes_read"] > 0
    assert not any(name.startswith("offload") for name in evaluation)


def test_trl_keeps_its_own_defaults():
    ours, theirs = (config(use_cpu=True).to_dict() for config in (OffloadSFTConfig, trl.SFTConfig))
    assert {name: value for name, value in ours.items() if not name.startswith("offload_")} == theirs


@pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("activation_offloading", True),
        ("activation_checkpointing_kwargs", {"offload": True}),
        ("gradient_checkpointing_kwargs", '{"offload": true}'),
    ],
)
def test_a_competing_option_is_refused_by_name(name, value):
    OffloadSFTConfig(use_cpu=True, **{name: value})
    with pytest.raises(OffloadError, match=f"offload_dir competes with .*{name}"):
        OffloadSFTConfig(use_cpu=True, offload_dir="scratch", **{name: value})


def test_data_parallel_is_refused(monkeypatch):
    monkeypatch.setattr(OffloadTrainingArguments, "n_gpu", 2)
    with pytest.raises(OffloadError, match=r"DataParallel.*Launch with torchrun"):
        make_trainer(OFFLOAD, **FLAG)


def test_a_mixin_that_would_do_nothing_is_refused():
    with pytest.raises(TypeError, match="Backwards must list OffloadTrainerMixin before the trainer"):
        type("Backwards", (trl.SFTTrainer, OffloadTrainerMixin), {})


@pytest.mark.parametrize(
    "classes", [(STOCK[0], OFFLOAD[1]), (STOCK_SFT[0], OFFLOAD_SFT[1])], ids=["trainer", "sft"]
)
def test_the_flag_with_a_stock_trainer_says_that_it_does_nothing(classes):
    make_trainer(classes)
    with pytest.warns(OffloadWarning, match=f"offload_dir has no effect with {classes[0].__name__}"):
        make_trainer(classes, **FLAG)


@pytest.mark.parametrize("classes", [STOCK, STOCK_SFT], ids=["trainer", "sft"])
@pytest.mark.parametrize("options", [{}, {"recompute": "all_but_attention"}], ids=["plain", "recompute"])
def test_the_callback_with_a_stock_trainer(classes, options, capsys):
    settings = {"lora": True, "gradient_accumulation_steps": 2}
    trainer, callback = make_trainer(classes, **settings), OffloadCallback("scratch", min_bytes=0, **options)
    trainer.add_callback(callback)
    trainer.train()

    assert capsys.readouterr().err.count("report of the first steps") == 1
    assert_same_bits(weights(trainer), weights(train(classes, **settings)))
    assert callback.stats.bytes_read >= STEPS * (LAYERS - 1) * LAYER_INPUT_BYTES
    assert logged(trainer, TOTAL)[-1] == callback.stats.bytes_written
    assert bool(callback.report.recomputed) == bool(options)
    assert not any("forward" in vars(layer) for layer in trainer.model.get_base_model().model.layers)


@pytest.mark.parametrize("classes", [(STOCK, OFFLOAD), (STOCK_SFT, OFFLOAD_SFT)], ids=["trainer", "sft"])
def test_the_flags_for_recompute_and_tiles(classes, capsys):
    flags = {"offload_recompute": "all", "offload_tile": 8, "offload_report": False}
    trainer, stock = train(classes[1], **FLAG, **flags), train(classes[0])

    assert "report" not in capsys.readouterr().err
    assert trainer.offload_report.recomputed
    assert "LlamaMLP" in trainer.offload_report.tiled
    assert trainer.offload_stats.bytes_read >= STEPS * (LAYERS - 1) * LAYER_INPUT_BYTES
    # SFT's metrics come from the logits.
    for name in ("loss", "entropy", "mean_token_accuracy"):
        assert logged(trainer, name) == pytest.approx(logged(stock, name), rel=1e-4)


def preference_trainer(kind):
    settings = {"max_steps": 2, "per_device_train_batch_size": 2, "logging_steps": 1, "learning_rate": 1e-2}
    settings |= {"save_strategy": "no", "use_cpu": True, "bf16": False, "disable_tqdm": True}
    common = {
        "model": language_model.flushing_llama("scratch"),
        "processing_class": language_model.tokenizer(),
    }
    if kind == "dpo":
        pair = {"prompt": "two and two make", "chosen": " four, I think", "rejected": " five, surely"}
        data = datasets.Dataset.from_list([pair] * 4)
        return trl.DPOTrainer(
            ref_model=language_model.llama(), args=trl.DPOConfig(**settings), train_dataset=data, **common
        )
    return trl.GRPOTrainer(
        reward_funcs=lambda completions, **_: [float(sum(map(ord, text))) for text in completions],
        args=trl.GRPOConfig(num_generations=2, max_completion_length=8, **settings),
        train_dataset=datasets.Dataset.from_list([{"prompt": "two and two make"}] * 4),
        **common,
    )


@pytest.mark.parametrize("kind", ["dpo", "grpo"])
def test_dpo_and_grpo_with_tiles(kind):
    callback = OffloadCallback("scratch", min_bytes=0, recompute="all_but_attention", tile=8)
    trainer = preference_trainer(kind)
    trainer.add_callback(callback)
    trainer.train()
    stock = preference_trainer(kind)
    stock.train()

    assert "LlamaMLP" in callback.report.tiled
    assert not callback.report.notes
    assert callback.stats.bytes_read > 0
    assert logged(stock, "grad_norm")[0] > 0
    assert logged(trainer, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), rel=1e-3)
