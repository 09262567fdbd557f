"""The option through the variable, `verify`, `plan` and the commands."""

import json

import pytest

import offload
from offload.benchmark.trainer import Trainer
from offload.cli import main
from offload.cli.run import split_command
from tests.harness.forked import run_forked
from tests.harness.streaming import evicted_count, frozen_bytes, frozen_tower
from tests.harness.training import loss_on, train

LOSS = loss_on(2, 16, 32)


def test_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_STREAM_WEIGHTS", "1")
    model = frozen_tower()
    assert offload.attach(model, tmp_path, min_bytes=0).stats.weight_bytes_written == frozen_bytes(model)


@pytest.mark.slow
def test_verify(tmp_path):
    model = frozen_tower()
    result = offload.verify(lambda: LOSS(model), tmp_path, stream_weights=True, recompute="all")
    assert result, str(result)
    assert result.stats.weight_bytes_read >= frozen_bytes(model)
    assert evicted_count(model) == 0


@pytest.mark.usefixtures("search_only_tests")
def test_plan_for_a_step(tmp_path):
    model, unused = frozen_tower(), frozen_tower()
    settings = {"recompute": "all", "min_bytes": 0, "drive_speed": "1MB/s", "memory": "400KiB"}
    plan = offload.plan(lambda: unused and LOSS(model), tmp_path, stream_weights=True, **settings)
    streamed, resident = plan.estimates["recompute=all"], plan.estimates["checkpoint+offload"]
    assert streamed.peak_bytes < resident.peak_bytes
    assert 0 < streamed.weight_bytes_read <= 2 * frozen_bytes(model)
    assert "too short to hide the reads" in " ".join(plan.assumptions)


def test_plan_for_a_model_that_fits_only_when_streamed(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 6, "vocab_size": 1000}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path)
    flags = f"plan --model {tmp_path} --seq 512 --gpu h100 --drive-speed 3GB/s --memory 2.5GiB --ram 0"
    assert main([*flags.split(), "--stream-weights"]) != 0
    assert "give --lora" in capsys.readouterr().err
    assert main([*flags.split(), "--stream-weights", "--lora", "4", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert all(row["fits"] == row["streams_weights"] for row in plan["estimates"].values())
    code = plan["recommendation"]["code"]
    assert code.index("load_to_ssd") < code.index("from_pretrained") < code.index("stream_weights=True")
    compile(code, "recommendation", "exec")
    assert any("too short to hide the reads" in each and "tokens" in each for each in plan["assumptions"])


@pytest.mark.slow
def test_offload_run(tmp_path):
    assert split_command(["--stream-weights", "train.py", "1"]) == (["--stream-weights"], ["train.py", "1"])
    (tmp_path / "train.py").write_text(
        "import torch; torch.set_num_threads(1)\n"
        "from tests.harness.training import loss_on, train\n"
        "from tests.harness.streaming import frozen_tower\n"
        "print([each.tolist() for each in train(frozen_tower(), loss_on(2, 16, 32))])\n"
    )
    flags = "-m", "offload", "run", "--dir", tmp_path, "--min-bytes", "0", "--stream-weights"
    result = run_forked(*flags, tmp_path / "train.py")
    assert result.stdout == f"{[each.tolist() for each in train(frozen_tower(), LOSS)]}\n"
    assert "streamed        288.8 KiB (drive 288.8 KiB)" in result.stderr


def test_bench_train_freezes_the_layers_in_every_variant(tmp_path, monkeypatch, capsys):
    def train_here(setup, variants, *_, **__):
        """Worker processes would take ten seconds to start."""
        plain, streamed = (Trainer(setup, variant)() for variant in variants)
        assert streamed.gradient_digest == plain.gradient_digest
        assert streamed.traffic.bytes_read > 0 == streamed.traffic.bytes_written
        raise offload.OffloadError("compared")

    monkeypatch.setattr("offload.cli.bench_train.train", train_here)
    monkeypatch.setattr("offload.cli.bench_train.scratch_needed", lambda *_: 0)
    flags = (
        "bench train --device cpu --layers 5 --width 64 --length 16 --batch 1 --min-bytes 8KiB --keep 1GiB"
    )
    main([*flags.split(), "--dir", str(tmp_path), "--variant", "plain", "--stream-weights"])
    assert "compared" in capsys.readouterr().err
