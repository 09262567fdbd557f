"""`plan(step)` against the real engine."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import offload
from offload.benchmark.workloads import BuiltInCnn, BuiltInTransformer, enable_checkpointing
from offload.planning import plan
from offload.planning.bandwidth import Bandwidth
from tests.harness.parity import MIB, assert_same_bits, chain, leaf, settle

TRANSFORMER = BuiltInTransformer(batch=4, length=64, layers=4, width=64)
CNN = BuiltInCnn(batch=4, length=32, layers=4, width=8)
# With a drive this fast, what is written doesn't depend on how fast this machine is.
INSTANT = {"drive_speed": "1000TB/s", "min_bytes": "4KiB"}

pytestmark = pytest.mark.usefixtures("search_only_tests")


def build(workload, checkpointed=False):
    task = workload.build()
    if checkpointed:
        enable_checkpointing(task.model)
    batch = task.draw_batch()
    return task.model, lambda: task.loss(*batch)


def bytes_written_by(step, path, **options):
    """In the second step. Each write is waited for, as on an instant drive."""
    for _ in range(2):
        with offload.to_ssd(path, min_bytes="4KiB", **options) as ssd:
            loss = step()
        settle(ssd)
        loss.backward()
    return ssd.stats.bytes_written


@pytest.mark.parametrize("workload", [TRANSFORMER, CNN])
@pytest.mark.parametrize("keep", [0, 200_000])
def test_bytes_match_the_engine(workload, keep, tmp_path):
    _, step = build(workload)
    estimates = plan(step, tmp_path, keep=keep, **INSTANT).estimates
    assert estimates["offload"].bytes_written == bytes_written_by(step, tmp_path, keep=keep) > 0
    if not keep:
        _, checkpointed = build(workload, checkpointed=True)
        assert estimates["checkpoint+offload"].bytes_written == bytes_written_by(checkpointed, tmp_path) > 0


def test_peaks_count_weights_gradients_and_optimizer_state(tmp_path):
    weight = nn.Parameter(leaf(MIB).detach())
    estimates = plan(lambda: chain(weight, 20), tmp_path, **INSTANT).estimates
    # The weight and two moments, the saved inputs, and the two tensors of one `sin` in backward.
    assert estimates["plain"].peak_bytes == pytest.approx((3 + 20 + 2) * MIB, abs=1000)
    assert estimates["offload"].scratch_bytes == 19 * MIB


def test_leaves_everything_as_it_was(tmp_path):
    model, loss = build(CNN)
    loss().backward()

    def state():
        gradients = [weight.grad for weight in model.parameters()]
        return [
            tensor.clone() for tensor in (*gradients, *model.state_dict().values(), torch.get_rng_state())
        ]

    before = state()
    report = plan(lambda: loss() * torch.rand(()), tmp_path, **INSTANT)
    assert "checkpoint" in report.estimates
    assert_same_bits(state(), before)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_step_that_is_too_large_never_runs_plainly(tmp_path):
    x = leaf(4 * MIB)
    hooked = []

    def step():
        hooked.append(torch._C._autograd._top_saved_tensors_default_hooks(False) is not None)
        return chain(x, 30)

    report = plan(step, tmp_path, memory="100MiB", drive_speed="2GB/s")
    assert all(hooked)
    assert not report.estimates["plain"].fits
    assert report.recommendation.name == "offload"

    # The recommended line runs, and holds what the plan says.
    line = report.recommendation.code.replace("): loss", ") as ssd: loss")
    names = {"offload": offload, "model": lambda _: step(), "batch": None}
    exec(line, names)
    names["loss"].backward()
    assert names["ssd"].stats.bytes_written > 0
    assert names["ssd"].stats.peak_resident_bytes <= report.memory_bytes


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::offload.OffloadWarning")
def test_a_step_gets_tiles_only_if_nothing_exact_fits(tmp_path):
    _, step = build(BuiltInTransformer(batch=1, length=1024, layers=2, width=64, words=4096))
    exact = plan(step, tmp_path, **INSTANT)
    assert not any(row.tile for row in exact.estimates.values())

    lowest = min(row.peak_bytes for row in exact.estimates.values())
    assert plan(step, tmp_path, memory=lowest // 2, auto=False, **INSTANT).recommendation.name is None
    tiled = plan(step, tmp_path, memory=lowest // 2, **INSTANT)
    assert tiled.estimates[tiled.recommendation.name].tile == "head"
    assert "Exact settings aren't enough" in tiled.recommendation.reason


def test_a_step_that_checkpoints_already(tmp_path):
    report = plan(build(TRANSFORMER, checkpointed=True)[1], tmp_path, **INSTANT)
    assert list(report.estimates) == ["checkpoint", "checkpoint+offload"]
    assert report.recommendation.code == "loss = model(batch)"


def test_layers_that_cannot_be_checkpointed_get_a_note(tmp_path):
    class Growing(nn.Sequential):
        calls = 0  # On the class, where a second run can't be given the earlier value.

        def forward(self, x):
            Growing.calls += 1
            return super().forward(x.repeat(self.calls, 1)).sin()[: len(x)]

    model = nn.Sequential(Growing(nn.Linear(8, 8)), Growing(nn.Linear(8, 8)))
    report = plan(lambda: model(torch.ones(2, 8)).sum(), tmp_path, **INSTANT)
    assert list(report.estimates) == ["plain", "offload"]
    assert any("Growing was tried, and failed" in note for note in report.assumptions)


def test_measures_the_drive_and_heeds_the_caps(tmp_path):
    x = leaf(MIB)
    text = str(plan(lambda: chain(x, 4), tmp_path, max_write_rate="1MB/s", tbw=600))
    assert "writes 1 MB/s" in text
    assert "in a short test" in " ".join(text.split())
    assert "You need no drive" in text


def test_on_cuda_there_is_a_row_for_pinned_ram(plain_cuda, tmp_path, monkeypatch):
    # Bytes reach the drive over the bus, so that must be instant too.
    monkeypatch.setattr("offload.planning.step._measure_bus", lambda device: Bandwidth(1e15, 1e15))

    class Block(nn.Sequential):
        def forward(self, hidden):
            return hidden.sin().sin()

    model = nn.Sequential(*(Block(nn.Identity()) for _ in range(4)))
    x = leaf(MIB, plain_cuda)
    estimates = plan(lambda: model(x + 1).sum(), tmp_path, **INSTANT).estimates
    assert list(estimates)[:5] == ["plain", "checkpoint", "offload", "checkpoint+ram", "checkpoint+offload"]
    # The first input is held throughout, and the last block's tensors are needed at once.
    assert estimates["offload"].bytes_written == 5 * MIB
    assert estimates["checkpoint+ram"].host_bytes == 2 * MIB


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (torch.ones(1), {}, "must be a function"),
        (lambda: None, {}, "not NoneType"),
        (lambda: leaf(16) * 2, {}, r"shape \[4\]"),
        (lambda: torch.ones(1), {}, "gradient"),
        (print, {"memory": 80}, "memory=80: .* with a unit"),
        (print, {"drive_speed": "fast"}, "drive_speed='fast'"),
        (print, {"tbw": -1}, "tbw=-1"),
        (print, {"tbw": 10**5000}, "tbw=a huge number"),
        (print, {"memory": 10**5000}, "memory=a huge number"),
        (print, {"tile_layers": True, "recompute": "cheap"}, "tile_layers runs whole layers again"),
        (print, {"kep": 1}, "did you mean keep"),
    ],
)
def test_bad_input(step, options, message, tmp_path):
    with pytest.raises(offload.OffloadError, match=message):
        plan(step, tmp_path, **options)


def test_importing_is_cheap():
    heavy = ["torch._dynamo", "torch.utils.flop_counter", "transformers", "matplotlib"]
    code = f"import sys, offload.planning, offload.cli.plan; print([m for m in {heavy} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
