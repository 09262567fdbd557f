"""Training through Lightning's Trainer."""

import csv
import inspect
import pickle
from pathlib import Path

import pytest

from tests.harness.extras import require

# ruff: noqa: E402
require("lightning")

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

import offload
from offload.integrations.lightning import OffloadCallback
from offload.options import ALL_OPTIONS
from tests.harness.parity import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

LAYERS = 4
BATCHES = torch.randn(4, 64, 32, generator=torch.Generator().manual_seed(0))
SAVED_BYTES = LAYERS * BATCHES[0].nbytes


class Tower(LightningModule):
    """`training_step` calls its children, so hooks on the module itself would see nothing."""

    forwards_per_batch = 1

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(LAYERS)))

    def loss(self, batch):
        loss = self.layers(batch).mean()
        # So that no count depends on how fast the drive is. Equal settings share an engine.
        offload.to_ssd("scratch", min_bytes=0).flush()
        return loss

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("validation_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class ManualTower(Tower):
    """A second forward follows the first backward, as in a GAN."""

    forwards_per_batch = 2

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for _ in range(self.forwards_per_batch):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers().step()


def fit(module, *callbacks, resume=None, **settings):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": CSVLogger("."),
        "log_every_n_steps": 1,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = Trainer(callbacks=list(callbacks), **defaults | settings)
    batches = DataLoader(BATCHES, batch_size=None)
    trainer.fit(module, batches, batches, ckpt_path=resume)
    return trainer


def weights(trainer):
    return list(trainer.lightning_module.parameters())


def logged(trainer, name):
    with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row.get(name)]


def assert_no_hooks_are_left():
    assert torch.func.grad(torch.sin)(torch.zeros(())) == 1  # It refuses to run under any hooks.


@pytest.mark.parametrize(
    ("module", "settings"), [(Tower, {}), (Tower, {"accumulate_grad_batches": 2}), (ManualTower, {})]
)
def test_the_same_weights_as_without_the_callback(module, settings):
    callback = OffloadCallback("scratch", min_bytes=0)
    assert_same_bits(weights(fit(module(), callback, **settings)), weights(fit(module(), **settings)))
    forwards = len(BATCHES) * module.forwards_per_batch
    assert callback.stats.bytes_written == callback.stats.bytes_read == forwards * SAVED_BYTES
    assert_no_hooks_are_left()


def test_the_logger_gets_figures_for_each_optimizer_step():
    callback = OffloadCallback("scratch", min_bytes=0)
    trainer = fit(Tower(), callback, accumulate_grad_batches=2)
    assert logged(trainer, "offload/bytes_written") == [2 * SAVED_BYTES] * 2
    assert logged(trainer, "offload/bytes_read") == [2 * SAVED_BYTES] * 2
    assert logged(trainer, "offload/total_bytes_written") == [2 * SAVED_BYTES, 4 * SAVED_BYTES]
    assert sum(logged(trainer, "offload/bytes_kept_parameter")) == callback.stats.bytes_kept["parameter"]
    assert sum(logged(trainer, "offload/prefetch_misses")) == callback.stats.prefetch_misses
    assert sum(logged(trainer, "offload/stall_seconds")) == pytest.approx(callback.stats.stall_seconds)


def test_resuming_gives_the_same_weights_and_carries_the_total_on():
    fit(Tower(), OffloadCallback("scratch", min_bytes=0)).save_checkpoint("first.ckpt")
    resumed = fit(Tower(), OffloadCallback("scratch", min_bytes=0), resume="first.ckpt", max_epochs=2)
    assert_same_bits(weights(resumed), weights(fit(Tower(), max_epochs=2)))
    assert logged(resumed, "offload/total_bytes_written")[-1] == 2 * len(BATCHES) * SAVED_BYTES


def test_an_exception_leaves_no_hooks_behind():
    module = Tower()
    module.loss = lambda batch: 1 / 0
    with pytest.raises(ZeroDivisionError):
        fit(module, OffloadCallback("scratch"), limit_val_batches=0)
    assert_no_hooks_are_left()


def test_a_skipped_epoch_leaves_no_hooks_behind():
    module = Tower()
    module.on_train_batch_start = lambda *_: -1
    fit(module, OffloadCallback("scratch"))
    assert_no_hooks_are_left()


def test_disabled_logs_and_touches_nothing():
    trainer = fit(Tower(), OffloadCallback("unused", enabled=False))
    assert list(trainer.logged_metrics) == ["validation_loss"]
    assert not Path("unused").exists()


def test_the_rank_is_filled_in_by_the_process_that_trains(monkeypatch):
    callback = pickle.loads(pickle.dumps(OffloadCallback("nvme{local_rank}")))
    monkeypatch.setenv("LOCAL_RANK", "3")
    fit(Tower(), callback)
    assert [path.name for path in Path().glob("nvme*")] == ["nvme3"]


@pytest.mark.parametrize("name", ALL_OPTIONS)
def test_each_option_is_checked_at_once(name):
    assert name in inspect.signature(OffloadCallback).parameters
    with pytest.raises(offload.OffloadError, match=rf"{name}=\[\]"):
        OffloadCallback("scratch", **{name: []})


def test_recompute_and_the_report(capsys):
    def fit(*callbacks):
        module = Tower()
        settings = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(accelerator="cpu", max_epochs=1, callbacks=list(callbacks), **settings)
        trainer.fit(module, DataLoader(BATCHES, batch_size=None))
        return list(module.parameters())

    callback = OffloadCallback("scratch", min_bytes=0, recompute="all")
    assert_same_bits(fit(callback), fit())
    assert callback.stats.bytes_read > 0
    assert list(callback.report.recomputed) == ["Sequential (all)"]
    assert capsys.readouterr().err.count("report of the first steps") == 1


def test_streamed_weights():
    def frozen_tower():
        module = Tower()
        for layer in module.layers:
            layer[0].weight.requires_grad_(False)
        return module

    callback = OffloadCallback("scratch", min_bytes=0, stream_weights=True)
    trainer = fit(frozen_tower(), callback, enable_checkpointing=True)
    expected = weights(fit(frozen_tower()))
    assert_same_bits(weights(trainer), expected)
    assert callback.stats.weight_bytes_read > callback.stats.weight_bytes_written == LAYERS * 32 * 32 * 4
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)["state_dict"]
    assert_same_bits(list(saved.values()), [each.detach() for each in expected])
    with pytest.raises(offload.ConfigError, match="only frozen weights"):
        fit(Tower(), callback)
