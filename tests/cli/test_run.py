"""`offload run`, on scripts that know nothing of it."""

import os
import re
import signal
import sys
import textwrap

import pytest

from offload.cli import main
from offload.cli.run import split_command
from tests.harness.forked import run_forked
from tests.harness.ranks import run_ranks, torchrun
from tests.harness.scripts import run_python

PRELUDE = """
import hashlib, os, sys
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
layer = lambda: nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 64))
model, batch = nn.Sequential(*(layer() for _ in range(8))), torch.randn(512, 64)

def train(model, forward, steps=5):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        forward(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
    os.write(1, f"weights {hashlib.sha256(weights).hexdigest()}\\n".encode())
"""
# A target of this size makes each hook wait for its write, so that no count depends on the drive's speed.
FRUGAL = ["--memory", "2MiB", "--min-bytes", "0"]


@pytest.fixture
def script(tmp_path):
    def write(body, name="train.py"):
        (tmp_path / name).write_text(PRELUDE + textwrap.dedent(body))
        return tmp_path / name

    return write


@pytest.fixture
def run(tmp_path):
    def call(*words, **options):
        return run_python("-m", "offload", "run", "--dir", tmp_path / "drive", *words, **options)

    return call


def assert_stored(stderr):
    assert re.search(r"^stored +[\d.]+ [KM]iB", stderr, re.MULTILINE), stderr
    assert stderr.count("report of the first steps") == 1


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("train(model, model)", ["--recompute", "cheap"]),
        ("head = nn.Linear(64, 3); train(nn.ModuleList([model, head]), lambda x: head(model(x)))", []),
        ("train(model, model.forward)", []),
    ],
    ids=["call", "two modules", "forward"],
)
@pytest.mark.slow
def test_the_weights_are_the_same(script, tmp_path, body, options):
    path = script(body)
    offloaded = run_forked("-m", "offload", "run", "--dir", tmp_path / "drive", *FRUGAL, *options, path)
    assert offloaded.stdout == run_forked(path).stdout != ""
    assert_stored(offloaded.stderr)
    assert bool(re.search("recomputed +nothing", offloaded.stderr)) != bool(options)


def test_the_script_sees_what_python_would_show_it(script, run, tmp_path):
    (tmp_path / "neighbour.py").write_text("NAME = 'found'")
    path = script("import neighbour; print(__name__, sys.argv[1:], neighbour.NAME); sys.exit(7)")
    result = run(path, "--dir", "its own", "-h", "--", "--tile", check=False)
    assert result.returncode == 7
    assert result.stdout == "__main__ ['--dir', 'its own', '-h', '--', '--tile'] found\n"
    assert "no training step was seen" in result.stderr


def test_a_module_that_only_evaluates_and_is_killed(script, run, tmp_path):
    body = """
        with torch.no_grad():
            model(batch)
        print(sys.argv[1:], os.path.exists("drive"), flush=True)
        os.kill(os.getpid(), 15)
    """
    script(body, "evaluate.py")
    result = run("-m", "evaluate", "-m", check=False, cwd=tmp_path, env={"PYTHONPATH": os.getcwd()})
    assert result.stdout == "['-m'] False\n"
    assert result.returncode == -signal.SIGTERM


@pytest.mark.slow
def test_under_torchrun_only_the_first_rank_reports(script, tmp_path):
    body = """
        torch.distributed.init_process_group("gloo")
        batch += torch.distributed.get_rank()
        train(model, nn.parallel.DistributedDataParallel(model))
        torch.distributed.destroy_process_group()
    """
    path = script(body)
    offloaded = torchrun("-m", "offload", "run", "--dir", tmp_path, *FRUGAL, "--recompute", "all", path)
    assert offloaded.stdout == run_ranks(path).stdout != ""
    assert_stored(offloaded.stderr)


@pytest.mark.parametrize(
    ("words", "ours"),
    [
        ("--tile train.py --tile", "--tile"),
        ("--tile 512 train.py", "--tile 512"),
        ("--tile-layers train.py", "--tile-layers"),
        ("--keep=1GiB --no-report train.py -m", "--keep=1GiB --no-report"),
        ("--dir a -m package --dir b", "--dir a -m"),
    ],
)
def test_our_options_end_where_the_script_begins(words, ours):
    assert split_command(words.split()) == (ours.split(), words.removeprefix(ours).split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs a script"),
        (["missing.py"], "there is no script 'missing.py'"),
        (["python", "train.py"], "Leave out the interpreter"),
        (["-m", "no_such_module"], "no module named"),
        (["--tile", "9" * 5000, __file__], "up to 16,777,216"),
        (["--keep", "9" * 5000, __file__], "the largest size is"),
        (["--recompute", "some", __file__], "expected one of"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input(words, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    assert main(["run", *words]) == 1
    assert message in capsys.readouterr().err


def test_a_bad_report_variable_is_refused_before_the_script_starts(capsys, monkeypatch):
    monkeypatch.setenv("OFFLOAD_REPORT", "nah")
    assert main(["run", "train.py"]) == 1
    assert capsys.readouterr().err == "offload: OFFLOAD_REPORT='nah': expected true or false\n"


def test_a_frozen_model_that_gradients_flow_through_is_recomputed(script, run):
    body = """
        frozen = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
        frozen.requires_grad_(False)
        frozen[0][0].register_forward_hook(lambda *_: print("ran"))
        loss = frozen(torch.ones(8, 4, requires_grad=True)).sum()
        print("backward")
        loss.backward()
    """
    # Forward has the first run and its rehearsal.
    assert run("--recompute", "all", script(body)).stdout.split() == ["ran", "ran", "backward", "ran"]
