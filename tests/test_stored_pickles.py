"""Pickles that release 0.1.0 made, as trainers put them in checkpoints."""

import pickle
from pathlib import Path

import pytest

import offload
from offload.options import Config
from tests.harness.parity import KIB, chain, gradients, leaf


def load(name):
    return pickle.loads((Path(__file__).parent / "stored" / f"{name}.pickle").read_bytes())


def test_an_offloader(tmp_path, monkeypatch):
    monkeypatch.setattr("offload.engine.engine.Scratch", lambda directories, cap: scratch)
    scratch = offload.storage.scratch.Scratch([str(tmp_path)])  # In place of the folder that it names.
    ssd, x = load("offloader"), leaf(16 * KIB)
    assert ssd._config == Config(("/tmp/offload-format-1",), min_bytes=0, keep=KIB, max_write_rate=10**9)
    gradients(lambda: chain(x, 3), [x], ssd)
    assert ssd.stats.bytes_read == 48 * KIB


def test_stats():
    stats = load("stats")
    assert isinstance(stats, offload.Stats)
    assert (stats.bytes_written, stats.reads, stats.bytes_kept) == (48 * KIB, 3, {"parameter": 16 * KIB})
    assert "48.0 KiB in 3 reads" in str(stats)


def test_training_arguments():
    pytest.importorskip("transformers")
    arguments = load("training_arguments")
    assert (arguments.offload_dir, arguments.max_steps) == ("scratch", 2)
    assert arguments.to_dict()["offload_keep"] == arguments.offload_keep


def test_the_lightning_callback():
    pytest.importorskip("lightning")
    callback = load("lightning_callback")
    assert callback.state_dict() == {"total_bytes_written": 12345.0}
    assert callback.stats.bytes_written == 0


def test_the_trainers_callback():
    pytest.importorskip("transformers")
    callback = load("trainer_callback")
    assert callback._settings == ("/tmp/offload-format-1", {"recompute": "all", "memory": "8GiB"}, False)
    assert callback.report is None


def test_a_report_and_a_verification():
    report, verification = load("report"), load("verification")
    assert (type(report), type(verification)) == (offload.Report, offload.Verification)
    assert "Sequential (all)" in str(report)
    assert str(verification).startswith("Equal: the loss and all gradients (6)")


def test_the_old_names_hide_no_public_function():
    load("verification")
    assert callable(offload.verify)
