"""Unmodified trainers run whole layers in tiles, and get their own gradients up to rounding."""

import sys
from types import SimpleNamespace

import pytest

from tests.harness.extras import require

# ruff: noqa: E402
require("transformers", "peft")

import torch
import transformers

from offload.cli import main
from offload.integrations.transformers import OffloadCallback, OffloadTrainer, OffloadTrainingArguments
from tests.harness import language_model as harness
from tests.harness.checkpoints import with_lora
from tests.harness.tiling import assert_within_rounding
from tests.layer_tiling.test_models import OPTIONS, TILE, Work, batch, language_model

pytestmark = [pytest.mark.usefixtures("contained"), pytest.mark.slow]

LAYERS = 2
COVERAGE = (
    f"recomputed {LAYERS} of {LAYERS} layers; attention stored in {LAYERS}; tiled {LAYERS} whole layers"
)
ROWS = [{"input_ids": row, "labels": row} for row in batch(rows=4, length=3 * TILE)["input_ids"].tolist()]
# SGD changes the weights in proportion to their gradients. Adam would magnify the rounding of small ones.
SETTINGS = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "per_device_train_batch_size": 2}
SETTINGS |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "report_to": []}


def changes_made_by(train, model):
    before = [weight.detach().clone() for weight in model.parameters()]
    train(model)
    return [weight.detach() - old for weight, old in zip(model.parameters(), before, strict=True)]


def assert_trains_alike(train_tiled, train_plainly, kind="llama", prepare=lambda model: model):
    """The report covers only the first steps, so this also sees that attention never got a whole row."""
    model, twin = (prepare(language_model(kind, num_hidden_layers=LAYERS)) for _ in range(2))
    expected = changes_made_by(train_plainly, twin)
    with Work() as work:
        actual = changes_made_by(train_tiled, model)
    assert any(each.any() for each in expected)
    assert_within_rounding(actual, expected, 1e-3)  # A change is rounded like the weight that it is added to.
    assert 0 < work.most_pairs <= 4 * TILE**2  # A tile's queries attend to up to four tiles at once.


@pytest.mark.parametrize("given_by", ["callback", "arguments"])
def test_hugging_faces_trainer(tmp_path, capsys, given_by):
    settings = SETTINGS | {"activation_checkpointing": True, "eval_strategy": "steps", "eval_steps": 1}

    def train(model, *callbacks):
        arguments = transformers.TrainingArguments(tmp_path, **settings)
        transformers.Trainer(model, arguments, None, ROWS, ROWS, callbacks=list(callbacks)).train()

    def train_tiled(model):
        if given_by == "callback":
            return train(model, OffloadCallback(tmp_path, **OPTIONS))
        options = {f"offload_{name}": value for name, value in (OPTIONS | {"dir": str(tmp_path)}).items()}
        OffloadTrainer(
            model, OffloadTrainingArguments(tmp_path, **settings, **options), None, ROWS, ROWS
        ).train()

    assert_trains_alike(train_tiled, train)
    assert COVERAGE in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", {"padding_free": True, "max_length": None}), ("mixtral", {})]
)
def test_trls_sft(tmp_path, kind, settings):
    """TRL checkpoints by default, and asks a mixture of experts for its routers' logits."""
    require("trl")
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    callback = OffloadCallback(tmp_path, report=False, **OPTIONS)
    rows = Dataset.from_list([{"input_ids": row["input_ids"][5 * at :]} for at, row in enumerate(ROWS)])

    def train(model, *callbacks):
        arguments = SFTConfig(str(tmp_path), **SETTINGS | settings)
        SFTTrainer(model, arguments, None, rows, None, harness.tokenizer(), callbacks=list(callbacks)).train()

    assert_trains_alike(lambda model: train(model, callback), train, kind, with_lora)
    assert COVERAGE in callback.report.coverage


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning(tmp_path):
    require("lightning")
    from lightning.pytorch import LightningModule, Trainer

    from offload.integrations.lightning import OffloadCallback

    class Module(LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, tokens):
            return self.model(tokens, labels=tokens).loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def train(model, *callbacks):
        quiet = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        batches = torch.utils.data.DataLoader(torch.tensor([row["input_ids"] for row in ROWS]), batch_size=2)
        trainer = Trainer(
            accelerator="cpu", max_epochs=1, num_sanity_val_steps=0, callbacks=list(callbacks), **quiet
        )
        trainer.fit(Module(model), batches, batches)

    callback = OffloadCallback(tmp_path, report=False, **OPTIONS)
    assert_trains_alike(lambda model: train(model, callback), train)
    assert COVERAGE in callback.report.coverage


def test_offload_run(tmp_path, monkeypatch, capsys):
    """It attaches inside the model's first call, whose layers must be tiled too."""
    script, given = tmp_path / "train.py", SimpleNamespace()
    script.write_text("import given\ngiven.train(given.model)\n")
    monkeypatch.setitem(sys.modules, "given", given)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def train(model):
        transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **SETTINGS), None, ROWS).train()

    def train_tiled(model):
        given.model, given.train = model, train
        flags = f"--recompute all_but_attention --tile-layers --tile {TILE}".split()
        main(["run", "--dir", str(tmp_path), *flags, str(script)])

    assert_trains_alike(train_tiled, train)
    assert COVERAGE in capsys.readouterr().err
