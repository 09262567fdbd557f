"""`offload bench`, and the instruments behind it."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch

from offload import OffloadError
from offload.benchmark import measurements, throughput
from offload.benchmark.rounds import Estimate, caption, take_turns
from offload.benchmark.trainer import Setup, StepResult
from offload.benchmark.training import VariantResult
from offload.benchmark.variants import Traffic
from offload.benchmark.worker import OutOfMemory, Worker
from offload.benchmark.workloads import BuiltInCnn, BuiltInTransformer, Pretrained, enable_checkpointing
from offload.cli import main
from offload.cli.comparison import Comparison
from offload.engine.drive_speed import BackendTimer, random_storages
from offload.options import Config
from offload.sizes import parse_size
from offload.storage.native import as_bytes

CPU = torch.device("cpu")
SMALL_CNN = ["--model=cnn", "--batch=16", "--length=32", "--layers=12", "--threads=1", "--device=cpu"]


@pytest.fixture
def bench(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_DIR", str(tmp_path / "default"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run(*arguments):
        try:
            status = main(["bench", *map(str, arguments)])
        except SystemExit as refusal:
            status = refusal.code
        return status, *capsys.readouterr()

    return run


def test_variants_take_turns_in_alternating_order():
    assert "".join(take_turns("abc", 3)) == "abccbaabc"


@pytest.mark.parametrize(
    ("count", "ranks"), [(1, (1, 1)), (8, (1, 8)), (9, (2, 8)), (15, (4, 12)), (100, (40, 61))]
)
def test_the_interval_has_the_ranks_of_the_sign_test(count, ranks):
    assert Estimate.of(range(count, 0, -1)) == ((count + 1) / 2, *ranks)


def test_too_few_rounds_claim_no_confidence():
    assert "range" in caption(5)
    assert "95%" in caption(6)


def test_paired_ratios_cancel_drift():
    assert Estimate.of_ratios([2, 20, 200], [1, 10, 100]) == (2, 2, 2)


def test_the_digest_sees_the_sign_of_a_zero():
    model = torch.nn.Linear(2, 2, dtype=torch.bfloat16)
    model.weight.grad = torch.zeros_like(model.weight)
    before = measurements.gradient_digest(model)
    model.weight.grad[1, 1] = -0.0
    assert measurements.gradient_digest(model) != before


def test_the_data_is_incompressible():
    data = b"".join(as_bytes(storage).numpy().tobytes() for storage in random_storages(3, 10_001, CPU))
    assert len(zlib.compress(data)) >= len(data) == 30_003


def test_a_carrier_makes_a_verified_round_trip(device, tmp_path):
    sources = [
        torch.randint(256, (300_001,), dtype=torch.uint8).to(device).untyped_storage()[1:] for _ in "abc"
    ]
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    assert min(BackendTimer(Config((str(tmp_path),)), device).round_trip(sources, verify=True)) > 0


def test_io_covers_every_size_drive_count_and_checksum(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(throughput, "_ROUND_BYTES", 2 << 20)
    drives, plot = [tmp_path / "a", tmp_path / "b"], tmp_path / "io.png"
    sizes = ["--size", "100kB", "--size", "1MiB"]
    status, output, _ = bench(
        "io", *drives, *sizes, "--device", "cpu", "--rounds", 2, "--json", "--plot", plot
    )

    report = json.loads(output)
    assert (status, report["schema"]) == (0, 1)
    native = [result for result in report["results"] if result["backend"] == "native"]
    assert sorted((result["tensor_bytes"], result["drives"], result["checksum"]) for result in native) == [
        (size, count, checksum)
        for size in (100_000, 1 << 20)
        for count in (1, 2)
        for checksum in (False, True)
    ]
    assert all(len(result["read_latency_seconds"]["samples"]) == 2 for result in native)
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert not any(file for drive in drives for file in drive.iterdir())


def test_a_backend_that_cannot_run_is_reported_and_fails_only_if_named(bench, monkeypatch):
    def refuse_others(config):
        if config.backend != "native":
            raise OffloadError(f"no {config.backend} here")

    monkeypatch.setattr("offload.engine.drive_speed.check_backend", refuse_others)
    status, output, _ = bench("io", "--size", "4KiB", "--rounds", 1, "--device", "cpu")
    assert status == 0
    assert "native, cpu, 1 drive, checksum on" in output
    assert "Not run: dali, cpu, checksum on: no dali here" in output
    assert bench("io", "--backend", "dali") == (1, "", "offload: no dali here\n")


def test_a_backend_with_no_checksums_is_measured_without(bench, monkeypatch):
    def refuse_checksums(config):
        if config.checksum:
            raise OffloadError("no checksums here")

    monkeypatch.setattr("offload.engine.drive_speed.check_backend", refuse_checksums)
    _, output, _ = bench(
        "io", "--backend", "native", "--size", "4KiB", "--rounds", 1, "--device", "cpu", "--json"
    )
    report = json.loads(output)
    assert [result["checksum"] for result in report["results"]] == [False]
    assert [missing["reason"] for missing in report["unavailable"]] == ["no checksums here"]


class InProcess(contextlib.nullcontext):
    """A worker that spares the seconds of starting a process. Its peaks mean nothing."""

    def __init__(self, name, build, environment):
        super().__init__(self)
        self._call = build()

    def wait_until_built(self):
        pass

    def __call__(self):
        return self._call()


@pytest.fixture
def in_process(monkeypatch):
    """The tests of Ctrl-C and of the demo have real workers."""
    for module in ("training", "disk_space"):
        monkeypatch.setattr(f"offload.benchmark.{module}.Worker", InProcess)
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    # Forward waits for its writes, so that no count depends on how fast the drive is.
    monkeypatch.setattr("offload.engine.devices.Device.window", 1)


@pytest.mark.usefixtures("in_process")
def test_train_compares_the_variants(bench, tmp_path):
    variants = ["plain", "torch-save", "offload", "checkpoint+offload"]
    choice = [word for variant in variants for word in ("--variant", variant)]
    plot = tmp_path / "train.svg"
    status, output, _ = bench("train", *SMALL_CNN, *choice, "--rounds", 2, "--json", "--plot", plot)

    report = json.loads(output)
    assert (status, report["schema"], report["baseline"]) == (0, 1, "plain")
    plain, torch_save, offloaded, both = report["results"]
    assert [result["variant"] for result in report["results"]] == variants
    assert [result["gradients_equal"] for result in report["results"]] == [None, True, True, True]
    assert 0 == plain["bytes_written"] < both["bytes_written"] < offloaded["bytes_written"]
    assert offloaded["bytes_read"] == offloaded["bytes_written"] <= torch_save["bytes_written"]
    assert len(offloaded["step_seconds"]["samples"]) == 2
    assert "checkpoint+offload" in plot.read_text()
    assert list((tmp_path / "default").iterdir()) == []


@pytest.fixture
def tiny_train(bench, in_process):
    def run(*flags):
        sizes = ["--batch", 2, "--length", 256, "--layers", 3, "--width", 64, "--device", "cpu"]
        status, output, errors = bench("train", *sizes, "--min-bytes", 0, "--rounds", 1, "--json", *flags)
        return errors if status else {result["variant"]: result for result in json.loads(output)["results"]}

    return run


@pytest.mark.filterwarnings("ignore:memory=.* can't be reached")
def test_train_takes_the_options_of_attach(tiny_train):
    results = tiny_train("--recompute", "all", "--recompute", "cheap", "--memory", "2MiB")
    everything, cheap = (results[f"recompute={level},memory=2MiB"] for level in ("all", "cheap"))
    assert list(results)[:2] == ["plain", "checkpoint"]
    assert everything["gradients_equal"] is cheap["gradients_equal"] is True
    assert 0 < everything["bytes_written"] < cheap["bytes_written"]
    assert tiny_train("--tile")["tile=true"]["gradients_equal"] is None
    assert "expected one of plain" in tiny_train("--variant", "offlaod")
    assert "recompute='some'" in tiny_train("--recompute", "some")


def test_only_some_layers_can_be_checkpointed(tiny_train, tmp_path, monkeypatch):
    runs, attend = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention",
        lambda *args, **kwargs: runs.append(None) or attend(*args, **kwargs),
    )
    plot = tmp_path / "train.svg"
    results = tiny_train(
        "--variant", "plain", "--variant", "checkpoint=1", "--variant", "checkpoint=2", "--plot", plot
    )
    assert len(runs) == 2 * (3 + 4 + 5)  # Two steps of three layers, and of those that run twice.
    assert results["checkpoint=2"]["gradients_equal"] is True
    assert plot.read_text().count("checkpoint=") == 1
    assert "the model has 3 layers" in tiny_train("--variant", "checkpoint=4")
    assert "checkpoint=N for N layers" in tiny_train("--variant", "checkpoint=0")


@pytest.mark.filterwarnings("ignore:memory=.* can't be reached")
def test_the_plot_has_a_curve_of_memory_targets(tiny_train, tmp_path, monkeypatch):
    peaks = {"plain": 9 << 30, "recompute=all": 5 << 30}
    monkeypatch.setattr(VariantResult, "peak_bytes", property(lambda run: peaks.get(run.variant, 0)))
    results = tiny_train("--plot", tmp_path / "train.svg")
    targets = [parse_size(name.rpartition("=")[2]) for name in results if name.startswith("recompute=auto")]
    assert targets == pytest.approx([size * 1.03 * 2**30 for size in range(5, 10)], rel=0.001)
    assert (tmp_path / "train.svg").read_text().count("recompute=auto") == 1


@pytest.mark.parametrize("command", [["io", "--size", "32MiB"], ["train", *SMALL_CNN]])
def test_free_space_is_checked_first(bench, in_process, monkeypatch, command):
    usage = shutil.disk_usage(".")._replace(free=10 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: usage)
    status, output, errors = bench(*command)
    assert (status, output) == (1, "")
    assert "has 10.0 MiB free, and this run needs" in errors


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_no_file(tmp_path):
    arguments = [*SMALL_CNN, "--variant", "torch-save", "--rounds", 30, "--dir", tmp_path]
    command = [sys.executable, "-m", "offload", "bench", "train", *map(str, arguments)]
    # A shell that runs the tests in the background has them ignore Ctrl-C.
    heed_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c) as process:
        next(line for line in process.stderr if "loss" in line)
        workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert [Path("/proc", worker).exists() for worker in workers] == [False]
    assert list(tmp_path.iterdir()) == []


def test_a_worker_reports_running_out_of_memory():
    build = functools.partial(functools.partial, torch.empty, 1 << 60, dtype=torch.uint8)
    with Worker("greedy", build, {}) as worker:
        worker.wait_until_built()
        with pytest.raises(OutOfMemory):
            worker()


def run_with(variant, gradients):
    step = StepResult(1.0, gradients, 0.5, 2048, 1024, Traffic(512, 512, 0.0), measurements.DiskTraffic(0, 0))
    return VariantResult(variant, Setup(BuiltInCnn(), Config(("unused",)), CPU), [step, step])


def test_wrong_gradients_fail_the_comparison(capsys):
    comparison = Comparison([run_with("plain", "a"), run_with("offload", "b")])
    comparison.print()
    assert "DIFFERENT" in capsys.readouterr().out
    with pytest.raises(OffloadError, match="offload differ from those of plain"):
        comparison.check()


def test_offloading_is_not_blamed_for_what_checkpointing_changes():
    Comparison(
        [run_with("plain", "a"), run_with("checkpoint", "b"), run_with("checkpoint+offload", "b")]
    ).check()


def test_a_variant_that_runs_out_of_memory_is_a_result(capsys):
    plain = dataclasses.replace(run_with("plain", "a"), steps=[], failure=OutOfMemory("no room"))
    comparison = Comparison([plain, run_with("offload", "a")])
    comparison.print()
    assert "plain did not finish: no room" in capsys.readouterr().out
    assert comparison.as_json()["baseline"] == "offload"


def test_bytes_that_went_to_ram_get_a_column_and_no_warning(capsys):
    in_ram = run_with("recompute=all,host=1GiB", "a")
    in_ram.steps = [dataclasses.replace(step, traffic=Traffic(0, 0, 0.0, 3 << 20)) for step in in_ram.steps]
    comparison = Comparison([run_with("plain", "a"), in_ram])
    comparison.print()
    output = capsys.readouterr().out
    assert re.search(r"To RAM.*host=1GiB[^\n]* 3.0 MiB", output, re.DOTALL)
    assert "wrote nothing" not in output
    assert comparison.as_json()["results"][1]["bytes_to_ram"] == 3 << 20


def test_transformers_own_offloading_is_a_variant(bench, in_process, plain_cuda, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).save_pretrained(tmp_path)
    copies = mock.Mock(wraps=torch.autograd.graph.save_on_cpu)
    monkeypatch.setattr("transformers.modeling_utils.save_on_cpu", copies)
    flags = ["train", "--variant", "checkpoint+transformers-offload", "--length", 8, "--rounds", 1]
    assert bench(*flags, "--model", tmp_path)[0] == 0
    assert copies.call_count == 3 * 2  # Three steps of two layers.
    assert "needs a Hugging Face model" in bench(*flags)[2]


def test_a_hugging_face_folder_is_a_workload(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    task = Pretrained(str(tmp_path), length=8).build()
    enable_checkpointing(task.model)
    assert task.model.transformer.h[0].gradient_checkpointing
    assert task.loss(*task.draw_batch()).requires_grad
    with pytest.raises(OffloadError, match="takes at most 8 tokens"):
        Pretrained(str(tmp_path), length=9).build()
    with pytest.raises(OffloadError, match="can't load a causal language model"):
        Pretrained(str(tmp_path.parent)).build()
    with pytest.raises(OffloadError, match="no such folder"):
        Pretrained(str(tmp_path / "missing")).build()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["io", "--size", "big"], "'big': expected a size"),
        (["io", "--size", "0"], "above zero"),
        (["io", "--rounds", "-1"], "above zero"),
        (["io", "--device", "cuda:99"], "GPUs here"),
        (["io", "--device", "cuda:" + "9" * 5000], "GPUs here"),
        (["io", "--size", "9" * 5000], "the largest size is"),
        (["io", "--rounds", "\N{ARABIC-INDIC DIGIT ZERO}"], "above zero"),
        (["io", "--device", "tpu"], "expected cpu, cuda or cuda:N"),
        (["io", os.devnull], "found a file"),
        (["io", "--plot", "io.docx"], "ends in .png"),
        (["io", "--plot", "no/such/io.png"], "there is no folder no/such"),
        (["train", "--dir", os.devnull], "found a file"),
        (["train", "--width", "100"], "multiple of 64"),
        (["train", "--model", "some/name", "--layers", "2"], "--layers is for the built-in models"),
        (["train", "--device", "cpu", "--variant", "save-on-cpu"], "needs a GPU"),
    ],
)
def test_bad_input_is_named(bench, arguments, message):
    status, output, errors = bench(*arguments)
    assert status != 0
    assert output == ""
    assert message in errors


@pytest.fixture
def nothing_may_start(monkeypatch):
    for name in ("training.Worker", "disk_space.Worker", "throughput.random_storages"):
        monkeypatch.setattr(f"offload.benchmark.{name}", lambda *_: pytest.fail("it was not refused at once"))


@pytest.mark.usefixtures("nothing_may_start")
@pytest.mark.parametrize("digits", [12, 5000])
@pytest.mark.parametrize(
    "flag",
    [
        *(f"train --{name}" for name in ("threads", "layers", "rounds", "batch", "length", "width")),
        "io --rounds",
    ],
)
def test_a_huge_count_is_refused_at_once(bench, flag, digits):
    status, output, errors = bench(*flag.split(), "9" * digits)
    assert (status, output) == (2, "")
    assert re.search(rf"{flag.split()[1]}: '[9.]{{12,30}}': the limit is [\d,]+$", errors)


@pytest.mark.usefixtures("nothing_may_start")
@pytest.mark.parametrize(
    "command",
    [
        "train --batch 1000000 --length 1000000",
        "train --layers 10000 --width 65536",
        "train --model cnn --length 1000000",
        "train --model ./llama --batch 1000000 --length 1000000",
        "io --size 500TiB",
    ],
)
def test_sizes_that_cannot_fit_are_refused_at_once(bench, command):
    status, output, errors = bench(*command.split(), "--device", "cpu")
    assert (status, output) == (1, "")
    assert re.fullmatch(r"offload: .* needs at least [\d.]+ TiB, and cpu has .*\n", errors)


@pytest.mark.parametrize("kind", [BuiltInTransformer, BuiltInCnn])
def test_no_size_that_fits_is_refused(kind):
    workload = kind(batch=8, length=32, layers=2, width=64)
    task = workload.build()
    first_layer_saves = {}

    def count(tensor):
        first_layer_saves[tensor.untyped_storage()] = tensor.untyped_storage().nbytes() // 4

    task.model.layers[1].forward = lambda hidden: hidden
    with torch.autograd.graph.saved_tensors_hooks(count, lambda _: None):
        task.loss(*task.draw_batch())
    weights = {weight.untyped_storage(): weight.numel() for weight in task.model.parameters()}
    assert workload.least_elements() <= sum(weights.values()) + sum((first_layer_saves | weights).values())


def test_a_plot_without_matplotlib_fails_before_the_run(bench, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    status, _, errors = bench("train", "--plot", tmp_path / "train.png")
    assert status == 1
    assert errors.startswith("offload: --plot needs matplotlib")
