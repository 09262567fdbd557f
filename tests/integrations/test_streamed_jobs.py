"""Whole jobs on streamed weights: loading, training, evaluating, checkpointing and resuming."""

import runpy
import sys
from types import SimpleNamespace

import pytest

from tests.harness.extras import require

# ruff: noqa: E402
require("transformers", "peft")

import torch
import transformers

import offload
from offload.cli import main
from offload.integrations.transformers import OffloadCallback, OffloadTrainer, OffloadTrainingArguments
from offload.weights.evicted import is_evicted
from tests.harness import language_model as harness
from tests.harness.checkpoints import TOKENS, language_loss, language_model, load, on_disk, with_lora
from tests.harness.parity import assert_same_bits
from tests.harness.streaming import layer_bytes, watching_weights

ROWS = [{"input_ids": row, "labels": row} for row in TOKENS.tolist()]
SETTINGS = {"max_steps": 2, "save_steps": 1, "eval_steps": 1, "eval_strategy": "steps", "use_cpu": True}
SETTINGS |= {"per_device_train_batch_size": 1, "report_to": [], "disable_tqdm": True, "learning_rate": 0.01}


@pytest.fixture
def checkpoint(tmp_path):
    language_model(num_hidden_layers=8).float().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def adapters_of(model):
    return [weight.detach() for name, weight in model.named_parameters() if "lora_" in name]


def stock_trainer(model, folder, callbacks):
    arguments = transformers.TrainingArguments(folder, **SETTINGS)
    return transformers.Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS, callbacks=callbacks)


def trl_trainer(model, folder, callbacks):
    require("trl")
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rows, arguments = Dataset.from_list(ROWS), SFTConfig(str(folder), bf16=False, **SETTINGS)
    return SFTTrainer(model, arguments, None, rows, rows, harness.tokenizer(), callbacks=callbacks)


@pytest.mark.parametrize("make_trainer", [stock_trainer, trl_trainer])
def test_a_trainer_evaluates_checkpoints_and_resumes(tmp_path, checkpoint, make_trainer):
    size = layer_bytes(load(checkpoint))
    plain = make_trainer(with_lora(load(checkpoint)), tmp_path / "plain", [])
    plain.train()
    for name, resume in (("streamed", None), ("resumed", str(tmp_path / "streamed/checkpoint-1"))):
        callback = OffloadCallback(tmp_path, recompute="all", report=False)
        with watching_weights() as seen:
            trainer = make_trainer(with_lora(load(checkpoint, tmp_path)), tmp_path / name, [callback])
            trainer.train(resume)
            assert trainer.evaluate()["eval_loss"] == plain.evaluate()["eval_loss"]
        assert_same_bits(adapters_of(trainer.model), adapters_of(plain.model))
        assert seen.written == size
        assert 0 < seen.peak <= 3 * size / 8


@pytest.mark.filterwarnings("ignore:PEFT left the LoRA weights")
@pytest.mark.parametrize("make_trainer", [stock_trainer, trl_trainer])
def test_a_disk_map_trains_and_resumes(tmp_path, checkpoint, make_trainer):
    results = []
    for resume in (None, str(tmp_path / "out/checkpoint-1")):
        model = with_lora(load(checkpoint, device_map=on_disk("cpu"), offload_folder=tmp_path / "offloaded"))
        callback = OffloadCallback(tmp_path, stream_weights=True, min_bytes=0, report=False)
        make_trainer(model, tmp_path / "out", [callback]).train(resume)
        assert callback.stats.weight_bytes_read > callback.stats.weight_bytes_written > 0
        results.append(adapters_of(model))
    assert_same_bits(*results)


def test_weights_stay_streamed_until_the_user_removes_the_handle(tmp_path, checkpoint):
    model = load(checkpoint)
    with offload.attach(model, tmp_path, stream_weights=True, min_bytes=0):
        arguments = OffloadTrainingArguments(
            tmp_path / "out", offload_dir=tmp_path, offload_report=False, **SETTINGS
        )
        trainer = OffloadTrainer(with_lora(model), arguments, train_dataset=ROWS, eval_dataset=ROWS)
        trainer.train()
        assert trainer.offload_stats.weight_bytes_read > 0 == trainer.offload_stats.weight_bytes_written
        assert is_evicted(model.model.layers[4].mlp.up_proj.weight)
        del trainer
    assert not any(map(is_evicted, model.parameters()))
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_validates_checkpoints_and_resumes(tmp_path, checkpoint):
    require("lightning")
    from lightning.pytorch import LightningModule, Trainer

    from offload.integrations.lightning import OffloadCallback

    class Task(LightningModule):
        def __init__(self, drive):
            super().__init__()
            self.model = with_lora(load(checkpoint, drive))

        def training_step(self, _):
            return language_loss(self.model)

        def validation_step(self, _):
            self.log("loss", language_loss(self.model))

        def configure_optimizers(self):
            return torch.optim.AdamW(each for each in self.parameters() if each.requires_grad)

    def fit(drive, epochs, resume=None):
        task, callbacks = Task(drive), [OffloadCallback(drive, report=False)] if drive else []
        settings = {
            "accelerator": "cpu",
            "logger": False,
            "enable_progress_bar": False,
            "callbacks": callbacks,
        }
        trainer = Trainer(max_epochs=epochs, default_root_dir=tmp_path / f"{epochs}{bool(drive)}", **settings)
        trainer.fit(task, [torch.ones(1)], [torch.ones(1)], ckpt_path=resume)
        return trainer.checkpoint_callback.best_model_path

    expected, size = torch.load(fit(None, 2))["state_dict"], layer_bytes(load(checkpoint))
    with watching_weights() as seen:
        first = fit(tmp_path, 1)
    with watching_weights() as resumed:
        state = torch.load(fit(tmp_path, 2, first))["state_dict"]
    assert_same_bits(list(state.values()), list(expected.values()))
    assert seen.written == resumed.written == size
    assert max(seen.peak, resumed.peak) <= size / 2


@pytest.mark.filterwarnings("ignore:.*(can't be reached|went .* over)")
@pytest.mark.parametrize(
    ("options", "streams"), [("--stream-weights", True), ("--auto --memory 1MiB", True), ("--auto", False)]
)
def test_offload_run_loads_an_unmodified_script_to_the_drive(
    tmp_path, checkpoint, monkeypatch, capsys, options, streams
):
    (tmp_path / "train.py").write_text(
        "import sys, transformers\n"
        "from tests.harness.checkpoints import language_loss, with_lora\n"
        "from tests.harness.training import train\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map='auto')\n"
        "print([each.tolist() for each in train(with_lora(model), language_loss)])\n"
    )
    monkeypatch.setattr(sys, "argv", ["train.py", str(checkpoint)])
    monkeypatch.setattr(sys, "path", list(sys.path))
    runpy.run_path(str(tmp_path / "train.py"))
    expected, size = capsys.readouterr().out, layer_bytes(load(checkpoint))
    flags = ["--dir", tmp_path, "--min-bytes", "0", *options.split(), tmp_path / "train.py", checkpoint]
    with watching_weights() as seen:
        assert main(["run", *map(str, flags)]) == 0
    assert capsys.readouterr().out == expected
    assert seen.written == size * streams
    assert seen.peak <= 3 * size / 8


def test_the_axolotl_plugin_loads_to_the_drive(tmp_path, checkpoint, monkeypatch):
    """Axolotl pins other libraries, so only scripts/check_axolotl.py has the real one."""
    require("pydantic")
    monkeypatch.setitem(sys.modules, "axolotl.integrations.base", SimpleNamespace(BasePlugin=object))
    plugin = runpy.run_module("offload.integrations.axolotl")["OffloadPlugin"]()
    settings = {"offload_dir": str(tmp_path), "offload_stream_weights": True, "offload_min_bytes": 0}
    plugin.pre_model_load(settings)
    model = load(checkpoint)
    plugin.post_model_build(settings, model)
    assert all(map(is_evicted, model.model.layers.parameters()))
    assert not any(map(is_evicted, load(checkpoint).parameters()))
