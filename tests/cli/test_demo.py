"""`offload demo`, on a smaller model."""

import dataclasses
import re

import pytest
import torch

from offload.benchmark.workloads import BuiltInTransformer
from offload.cli import demo, main
from offload.sizes import format_size, parse_size


@pytest.fixture(scope="module")
def small_demo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "_WORKLOAD", BuiltInTransformer(batch=64, length=64, layers=20, width=64))
        patch.setattr(demo, "_ROUNDS", 1)
        patch.setattr(demo, "best_device", lambda: torch.device("cpu"))
        patch.setenv("OMP_NUM_THREADS", "1")
        # The first run is real. Later ones replay it, so that a test can spoil the result cheaply.
        runs, train = [], demo.train

        def train_once(*arguments):
            if not runs:
                runs.extend(train(*arguments))
            return runs

        patch.setattr(demo, "train", train_once)
        yield runs


def row(output, label):
    return re.split(r"\s{2,}", re.search(rf"{label}\s+(.*)", output)[1].strip())


def test_demo_moves_bytes_with_identical_losses(small_demo, tmp_path, capsys):
    directory = tmp_path / "[red] drive"
    assert main(["demo", str(directory)]) == 0

    output, progress = capsys.readouterr()
    # How low the peak gets is a target of benchmarks/targets.py.
    assert row(output, "Peak memory for training") == [format_size(run.growth_bytes) for run in small_demo]
    for label in ("Written per step", "Read per step"):
        plain, checkpointed, offloaded = map(parse_size, row(output, label))
        assert plain == checkpointed == 0
        assert offloaded >= 20 * 64 * 64 * 64 * 4  # Each layer's input.
    first, last = row(output, "Loss at step 1"), row(output, "Loss at step 2")
    assert first[0] == first[1] == first[2]
    assert last[0] == last[1] == last[2]
    assert float(last[0]) < float(first[0])
    assert str(directory) in output
    assert len(re.findall(r"^  offload +#+ +\d", output, re.MULTILINE)) == 2
    assert "6/6" in progress
    assert "\x1b" not in output + progress
    assert list(directory.iterdir()) == []


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda step: {"loss": step.loss + 1e-7}, "losses differ at step 2"),
        (lambda step: {"gradients": "other"}, "gradients differ at step 2"),
        (lambda step: {"moved": step.moved._replace(bytes_written=0)}, "nothing was offloaded"),
    ],
)
def test_demo_fails_on_a_wrong_result(small_demo, tmp_path, capsys, monkeypatch, spoil, message):
    assert main(["demo", str(tmp_path)]) == 0
    first, last = small_demo[2].steps
    monkeypatch.setattr(small_demo[2], "steps", [first, dataclasses.replace(last, **spoil(last))])
    capsys.readouterr()

    assert main(["demo", str(tmp_path)]) == 1
    output, errors = capsys.readouterr()
    assert message in errors
    assert "identical" not in output


def test_demo_refuses_a_file_as_its_directory(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["demo", str(tmp_path / "file")]) == 1
    assert "found a file" in capsys.readouterr().err
