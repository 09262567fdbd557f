"""The docs' commands that take minutes, each run as written but on a smaller model.

`make test-slow` runs them. pytest collects this file only when it is named.
"""

import dataclasses
import importlib
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import transformers

from offload import cli
from offload.benchmark.workloads import BuiltInTransformer
from offload.cli import comparison
from offload.errors import OffloadError
from offload.recompute.call import RecomputedCall
from tests.docs.pages import COMMANDS, ROOT, fences_of, trains
from tests.harness.scripts import run_python

pytestmark = pytest.mark.timeout(900)

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGEST = {"layers": 4, "batch": 16, "length": 4096}
KINDS = {
    "compares": r"offload (demo|bench train)|python -m benchmarks\.(training|memory_targets) ",
    "recomputes": r"python -m benchmarks\.(thread_time|second_run)",
    "transfers": r"offload bench io|python -m benchmarks\.(compare_io|hook_time)",
    "overlaps": r"python -m benchmarks\.overlap",
    "plans": r"offload plan",
    "exports": r"export ",
    "finetunes": r".* examples/finetune_smollm2\.py",
    # .ci/run has `make test` and gpu_check.sh, and `make demo` is `offload demo` after installing.
    "installs or checks": r"make |pip install |apt-get install |.* scripts/gpu_check\.sh",
}


def commands_that(kind):
    lines = dict.fromkeys(map(tuple, COMMANDS))
    chosen = [words for words in lines if re.match(KINDS[kind], " ".join(words))]
    assert chosen
    return pytest.mark.parametrize("words", chosen, ids=" ".join)


def test_no_command_is_left_out():
    lines = [" ".join(words) for words in COMMANDS if not trains(words)]
    assert [line for line in lines if not re.match("|".join(KINDS.values()), line)] == []


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs `offload ...` or `python -m ...` in this process, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("OFFLOAD_DIR", str(tmp_path / "drive"))
    Path("docs").mkdir()

    def run_command(words):
        words = [word.replace("/mnt/", f"{tmp_path}/") for word in words]
        if words[0] == "offload":
            if cli.main(words[1:]):
                raise OffloadError(capsys.readouterr().err)
        else:
            monkeypatch.setattr(sys, "argv", words[2:])
            importlib.import_module(words[2]).main()
        for flag, picture in itertools.pairwise(words):
            assert flag != "--plot" or Path(picture).read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def assert_compares(run, monkeypatch):
    runs, compare = [], comparison.compare

    def compare_smaller(setup, variants, rounds, *arguments):
        sizes = dataclasses.asdict(setup.workload)
        smaller = {name: min(most, sizes[name]) for name, most in LARGEST.items() if name in sizes}
        setup = dataclasses.replace(setup, workload=dataclasses.replace(setup.workload, **smaller))
        latest = compare(setup, variants, min(rounds, 1), *arguments)
        runs.extend(each for each in latest if re.search("offload|recompute", each.variant))
        return latest

    monkeypatch.setattr(comparison, "compare", compare_smaller)
    # Its many processes would each import transformers.
    monkeypatch.setattr("benchmarks.memory_targets.MODEL", BuiltInTransformer(layers=3))

    def check(words):
        if HUB_MODEL in words:
            config = transformers.LlamaConfig(
                vocab_size=1024, hidden_size=512, intermediate_size=1024, num_hidden_layers=4
            )
            transformers.LlamaForCausalLM(config).save_pretrained(HUB_MODEL)  # A folder of that name wins.
        run(words)
        assert any(step.traffic.bytes_read for each in runs for step in each.steps), "offloading did nothing"

    return check


@commands_that("compares")
def test_a_comparison_moves_bytes(words, assert_compares):
    assert_compares(words)


def test_a_comparison_fails_without_offloading(assert_compares, monkeypatch):
    monkeypatch.setenv("OFFLOAD_ENABLED", "0")
    with pytest.raises(AssertionError, match="offloading did nothing"):
        assert_compares(["offload", "bench", "train", "--variant", "offload"])


@commands_that("recomputes")
def test_a_timing_recomputes(words, run, monkeypatch):
    monkeypatch.setattr("benchmarks.second_run.CASES", {"short": (64, 16)})
    second_runs = mock.create_autospec(RecomputedCall._run_again, side_effect=RecomputedCall._run_again)
    monkeypatch.setattr(RecomputedCall, "_run_again", second_runs)
    assert re.search(r"\d\.\d\d \[", run([*words, "--rounds", "1"]))
    assert second_runs.called


@commands_that("transfers")
def test_a_transfer_is_measured(words, run):
    """`bench io` and `compare_io` fail unless what comes back is what was written."""
    smaller = {"benchmarks.compare_io": ["--size", "64MiB"], "benchmarks.hook_time": ["--tensors", "50"]}
    output = run(
        [*(word.replace("1GiB", "64MiB") for word in words), *smaller.get(words[2], ()), "--rounds", "1"]
    )
    assert re.search(r"offloaded +[1-9]\d*%|Read +GB/s|Read GB/s", output)


@commands_that("overlaps")
def test_the_overlap_is_measured(words, tmp_path):
    """Whether it meets its target depends on the machine's load."""
    command = [sys.executable, *words[1:4], "--rounds", "1", "--dir", tmp_path]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    assert len(re.findall(r"MiB +[5-9]\d% +[\d.]+% ", output)) == 2  # Bytes came back, in both rows.


@commands_that("plans")
def test_a_plan_is_what_the_docs_quote(words, run, tmp_path):
    output = " ".join(run(words).replace(f"{tmp_path}/", "/mnt/").split())
    if "llama-70b" in words:
        slowdown = re.search(r"at\s\*\*([\d.]+).\*\* the time", (ROOT / "docs/performance.md").read_text())[1]
        assert re.search(rf"recompute=auto [\d.]+ GiB yes [\d.]+ s {slowdown}x", output)
    else:
        (session,) = (code for kind, code in fences_of(ROOT / "docs/will-it-help.md") if kind == "console")
        assert output.startswith(" ".join(session[session.index("Estimates for") :].split()))


@commands_that("exports")
def test_a_script_offloads_under_a_variable(words, tmp_path):
    name, _, value = words[1].partition("=")
    script = Path(__file__).with_name("train.py")
    result = run_python("-m", "offload", "run", "--dir", tmp_path, script, env={name: value})
    assert re.search(r"^read [1-9]\d* MiB", result.stdout, re.MULTILINE)
    assert "cannot be preloaded" not in result.stderr


@commands_that("finetunes")
def test_the_example_runs_on_the_stand_in(words, tmp_path):
    """It fails unless its losses are plain PyTorch's and bytes came back."""
    line = " ".join([*words, "--random-weights", "--layers", "3", "--dir", str(tmp_path)])
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    subprocess.run(["bash", "-c", line], cwd=ROOT, env=os.environ | {"PATH": path}, check=True)


def test_make_has_the_targets():
    targets = [words[1] for words in COMMANDS if words[0] == "make"]
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)
