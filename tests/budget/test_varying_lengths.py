"""Inputs whose sizes vary, as in RL: a larger one is predicted, and seldom measured again."""

import copy
import gc
import random

import pytest
import torch

import offload
from offload.budget.target import MemoryTarget
from tests.harness.parity import assert_same_bits
from tests.harness.training import Block, tower

WIDTH = 32

pytestmark = pytest.mark.usefixtures("deterministic")


class WithScores(Block):
    """Its attention makes a tensor that grows with the square of the length."""

    def attend(self, query, key, value):
        return (query @ key.mT).softmax(-1) @ value


@pytest.fixture
def measured(monkeypatch):
    """Says for each backward whether its step was a measuring step."""
    steps, backward_began = [], MemoryTarget.backward_began
    monkeypatch.setattr(
        MemoryTarget,
        "backward_began",
        lambda target: steps.append(target.measuring) or backward_began(target),
    )
    return steps


def step(model, rows, length, context=None):
    device = next(model.parameters()).device
    batch = torch.randn(rows, length, WIDTH, generator=torch.Generator().manual_seed(length)).to(device)
    with context or torch.enable_grad():
        loss = model(batch).square().mean()
    loss.backward()


def peak_of(model, *shape, context=None):
    torch.cuda.reset_peak_memory_stats()
    step(model, *shape, context)
    model.zero_grad()
    return torch.cuda.max_memory_allocated()


def share_of_plain(model, share, *shape):
    """Returns a target that leaves this share of what a plain step grows by."""
    gc.collect()
    peak = peak_of(model, *shape)
    return int(torch.cuda.memory_allocated() * (1 - share) + peak * share)


@pytest.mark.parametrize("way_in", ["attach", "to_ssd"])
def test_with_ample_room_no_other_shape_is_measured(tmp_path, measured, way_in):
    model, options = tower(), {"memory": "auto", "min_bytes": 0}
    twin = copy.deepcopy(model)
    if way_in == "attach":
        handle, context = offload.attach(model, tmp_path, recompute="auto", **options), None
    else:
        handle = context = offload.to_ssd(tmp_path, **options)
    written = []
    for shape in [(4, 64), (4, 65), (4, 66), (2, 128), (1, 250), (8, 300)]:
        step(model, *shape, context)
        step(twin, *shape)
        written.append(handle.stats.bytes_written)

    assert measured == [True] + [False] * 5
    assert written[0] == written[-1] > 0
    assert_same_bits(*([weight.grad for weight in each.parameters()] for each in (model, twin)))


@pytest.mark.parametrize("block", [Block, WithScores])
def test_a_predicted_step_keeps_to_a_tight_target(tmp_path, plain_cuda, measured, block):
    model = tower(block, depth=6).to(plain_cuda)
    target = share_of_plain(model, 0.7, 2, 176)
    handle = offload.attach(model, tmp_path, recompute="auto", memory=target, min_bytes=0)
    peaks = [peak_of(model, 2, length) for length in (128, 128, 129, 150, 176)]

    assert measured == [True] + [False] * 4
    assert 0.7 * target < max(peaks) <= target
    assert handle.stats.bytes_read > 0


def test_a_longer_small_batch_leaves_what_is_known_of_a_large_one(tmp_path, plain_cuda, measured):
    model = tower(depth=4).to(plain_cuda)
    target = share_of_plain(model, 0.5, 32, 32)
    handle = offload.attach(model, tmp_path, recompute="auto", memory=target, min_bytes=0)
    peaks, saved = [], []
    for shape in [(32, 32), (32, 32), (1, 400), (32, 32)]:
        peaks.append(peak_of(model, *shape))
        tuner = handle._offloader._run._tuner
        saved.append([costs.levels["none"].nbytes for costs in tuner._costs])

    assert measured == [True, False, True, False]
    assert max(peaks) <= target
    assert saved[3] == saved[1]


def test_the_report_does_not_end_on_a_measuring_step(tmp_path, plain_cuda, measured):
    model = tower().to(plain_cuda)
    target = share_of_plain(model, 1.5, 2, 256)
    handle = offload.attach(model, tmp_path, recompute="auto", memory=target, min_bytes=0)
    for length in (32, 32, 256, 256):
        peak_of(model, 2, length)

    assert measured == [True, False, True, False]
    assert not handle.report.recomputed


@pytest.mark.parametrize("block", [Block, WithScores])
def test_two_lengths_predict_the_others(tmp_path, plain_cuda, measured, block):
    model = tower(block, depth=6).to(plain_cuda)
    target = share_of_plain(model, 0.7, 2, 320)
    handle = offload.attach(model, tmp_path, recompute="auto", memory=target, min_bytes=0)
    peaks = [peak_of(model, 2, length) for length in (32, 140, 210, 320)]

    assert measured == [True, True, False, False]
    assert 0.7 * target < max(peaks) <= target
    assert handle.stats.bytes_read > 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_fifty_random_lengths(tmp_path, plain_cuda, measured, seed):
    model, lengths = tower().to(plain_cuda), random.Random(seed).choices(range(32, 257), k=50)
    target = share_of_plain(model, 0.8, 2, 256)
    offload.attach(model, tmp_path, recompute="auto", memory=target, min_bytes=0)
    assert max(peak_of(model, 2, length) for length in lengths) <= target
    assert sum(measured) <= 2
