"""The trainers' examples. Each saves more than may be in flight, so bytes move however slow the drive is."""

import csv
import re
from pathlib import Path

import pytest

from tests.harness.extras import require
from tests.harness.scripts import EXAMPLES, run_script

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory")

SMALL_RUN = [
    *("--offload_dir", "scratch", "--offload_min_bytes", "0", "--use_cpu", "--bf16", "false"),
    *("--max_steps", "1", "--activation_checkpointing", "false"),
]


@pytest.fixture
def model_folder():
    require("transformers", "accelerate", "peft")
    from tests.harness import language_model

    language_model.llama(layers=12).save_pretrained("model")
    language_model.tokenizer().save_pretrained("model")
    return "model"


def assert_reads_back(output):
    assert re.search(r"^read +[\d.]+ MiB", output, re.MULTILINE), output


def test_hf_trainer_with_flags(run_example, model_folder):
    flags = ["--model", model_folder, "--per_device_train_batch_size", 16, *SMALL_RUN]
    assert_reads_back(run_example("hf_trainer.py", *flags))


@pytest.mark.slow
def test_hf_trainer_with_yaml(run_example, model_folder):
    text = (EXAMPLES / "hf_trainer.yaml").read_text()
    text = text.replace("checkpointing: true", "checkpointing: false").replace("size: 2", "size: 16")
    Path("run.yaml").write_text(f"{text}model: {model_folder}\noffload_min_bytes: 1KiB\n")
    output = run_example("hf_trainer.py", "run.yaml")
    assert_reads_back(output)
    assert "offload/bytes_kept_small" in output
    assert Path(".cache/offload").is_dir()


def test_trl_sft(run_example, model_folder):
    require("trl")
    flags = ["--model", model_folder, "--per_device_train_batch_size", 16, "--max_length", 256, *SMALL_RUN]
    assert_reads_back(run_example("trl_sft.py", "--config", EXAMPLES / "hf_trainer.yaml", *flags))


def test_accelerate_loop(run_example):
    require("accelerate")
    plain = run_example("accelerate_loop.py")
    offloaded = run_example("accelerate_loop.py", "--offload_dir", "scratch")
    assert_reads_back(offloaded)
    assert offloaded.splitlines()[:3] == plain.splitlines()[:3]


def test_lightning_cli(run_example):
    require("lightning", "jsonargparse")
    run_example("lightning_cli.py", "fit", "--config", EXAMPLES / "lightning_cli.yaml")
    with Path("lightning_logs/version_0/metrics.csv").open() as file:
        read = [float(row["offload/bytes_read"]) for row in csv.DictReader(file)]
    assert len(read) == 3
    assert min(read) > 1 << 20


@pytest.mark.parametrize(("typed", "named"), [("disk: 1,5 GB", "disk='1,5 GB'"), ("dsik: 8GiB", "dsik")])
def test_lightning_cli_names_a_mistake(run_example, capsys, typed, named):
    require("lightning", "jsonargparse")
    Path("run.yaml").write_text((EXAMPLES / "lightning_cli.yaml").read_text().replace("disk: 8GiB", typed))
    with pytest.raises((SystemExit, ValueError)) as raised:
        run_example("lightning_cli.py", "fit", "--config", "run.yaml")
    assert named in f"{raised.value}{capsys.readouterr().err}"


def test_importing_offload_loads_no_framework():
    loaded = run_script("import sys, offload, offload.integrations; print(*sys.modules)").stdout.split()
    assert not {"transformers", "accelerate", "trl", "lightning"} & set(loaded)
    assert not {"offload.cli", "offload.benchmark", "offload.diagnosis", "rich"} & set(loaded)
