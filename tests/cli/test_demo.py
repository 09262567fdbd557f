"""`offload demo`, on a smaller model."""

import dataclasses
import re
import sys

import pytest
import torch

from offload.benchmark.workloads import BuiltInTransformer
from offload.cli import demo, main
from offload.sizes import format_size, parse_size

pytestmark = pytest.mark.slow

LAYERS = 8


@pytest.fixture(scope="module")
def small_demo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            demo, "_WORKLOAD", BuiltInTransformer(batch=64, length=64, layers=LAYERS, width=64, words=512)
        )
        # This target forces tiles on so small a model too.
        patch.setitem(demo._VARIANTS, demo._AUTO, "auto=true,tile_layers=false,memory=+1MiB")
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


def demo_in(directory, *flags):
    return main(["demo", str(directory), "--rounds", "1", *map(str, flags)])


def row(output, name):
    return re.split(r"\s{2,}", re.search(rf"^ {name}  +(.*)", output, re.MULTILINE)[1].strip())


def test_demo_compares_four_ways_to_train(small_demo, tmp_path, capsys):
    directory, plot = tmp_path / "[red] drive", tmp_path / "demo.svg"
    assert demo_in(directory, "--plot", plot) == 0

    output, progress = capsys.readouterr()
    plain, checkpointed, exact, tiled = rows = [row(output, name) for name in demo._VARIANTS]
    assert [checkpointed[0], exact[0], tiled[0]] == ["identical", "identical", "equal to rounding"]
    assert plain[0] == checkpointed[1] == exact[1]
    assert float(plain[0]) < small_demo[0].steps[0].loss
    assert [each[-3] for each in rows] == [format_size(run.growth_bytes) for run in small_demo]
    assert plain[-1] == checkpointed[-1] == "0 B"
    assert min(parse_size(exact[-1]), parse_size(tiled[-1])) >= (LAYERS - 2) * 64 * 64 * 64 * 4  # The inputs.
    assert str(directory) in output
    assert len(re.findall(r"^  offload, auto=True +#+ +\d", output, re.MULTILINE)) == 2
    assert "equal to rounding" in plot.read_text()
    assert "8/8" in progress
    assert "\x1b" not in output + progress
    assert list(directory.iterdir()) == []


def with_one_gradient_times(factor):
    return lambda step: {"gradient_values": [*step.gradient_values[:-1], step.gradient_values[-1] * factor]}


@pytest.mark.parametrize(
    ("variant", "index", "spoil", "message"),
    [
        (2, 1, lambda step: {"loss": step.loss + 1e-7}, "not those of plain training"),
        (2, 1, lambda step: {"gradient_digest": "other"}, "not those of plain training"),
        (2, 1, lambda step: {"traffic": step.traffic._replace(bytes_written=0)}, "nothing was offloaded"),
        (3, 1, lambda step: {"loss": step.loss * 1.001}, "by more than rounding"),
        (3, 0, with_one_gradient_times(1.001), "by more than rounding"),
        (3, 0, with_one_gradient_times(float("nan")), "by more than rounding"),
    ],
)
def test_demo_fails_on_a_wrong_result(
    small_demo, tmp_path, capsys, monkeypatch, variant, index, spoil, message
):
    assert demo_in(tmp_path) == 0
    steps = list(small_demo[variant].steps)
    steps[index] = dataclasses.replace(steps[index], **spoil(steps[index]))
    monkeypatch.setattr(small_demo[variant], "steps", steps)
    capsys.readouterr()

    assert demo_in(tmp_path) == 1
    output, errors = capsys.readouterr()
    assert message in errors
    assert "of checkpointing's memory" not in output


def test_only_the_plot_needs_matplotlib(small_demo, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert demo_in(tmp_path) == 0
    capsys.readouterr()
    assert demo_in(tmp_path, "--plot", tmp_path / "demo.png") == 1
    output, errors = capsys.readouterr()
    assert not output
    assert "pip install matplotlib" in errors


def test_demo_refuses_a_file_as_its_directory(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["demo", str(tmp_path / "file")]) == 1
    assert "found a file" in capsys.readouterr().err
