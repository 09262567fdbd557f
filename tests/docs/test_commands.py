"""The docs' shell commands that start a training script. The others are in long_commands.py."""

import re
import shutil
from pathlib import Path

import pytest

from tests.docs.pages import COMMANDS, ROOT, trains
from tests.harness.forked import run_forked
from tests.harness.ranks import run_ranks

TRAINING = list(filter(trains, COMMANDS))


@pytest.fixture
def assert_offloads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    Path("my_package").mkdir()
    for folder in ".", "my_package":
        shutil.copy(Path(__file__).with_name("train.py"), folder)

    def run(words):
        words = [word.replace("/mnt/", f"{tmp_path}/") for word in words]
        if words[0] == "torchrun":
            assert words[1:3] == ["--nproc-per-node", "2"]
            ranks, output = 2, run_ranks(*words[3:]).stdout
        else:
            ranks, output = 1, run_forked("-m", *words).stdout
        read = re.findall(r"^read +([\d.]+) MiB", output, re.MULTILINE)
        assert len(read) == ranks, output
        assert all(map(float, read)), "offloading did nothing"

    return run


@pytest.mark.parametrize("words", TRAINING, ids=" ".join)
def test_a_command_that_trains(words, assert_offloads):
    assert_offloads(words)


def test_a_command_fails_without_offloading(assert_offloads, monkeypatch):
    monkeypatch.setenv("OFFLOAD_ENABLED", "0")
    with pytest.raises(AssertionError, match="offloading did nothing"):
        assert_offloads(TRAINING[0])
