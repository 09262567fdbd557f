"""`auto=True` turns on what the target needs and no more, from the first step on."""

import copy
import gc
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import offload
from offload.budget.target import MemoryTarget
from offload.recompute.measurement import CostlyResult
from tests.harness.fitting import LanguageModel, collecting_warnings, cross_entropy, in_use, step, tokens_for
from tests.harness.parity import MIB, assert_same_bits
from tests.harness.training import Block, assert_trains_alike, loss_on, tower

pytestmark = pytest.mark.usefixtures("deterministic")

# With 1,024 tokens, a hidden state takes a quarter of a MiB, a layer about 5 MiB, and the loss 8 MiB.


def attach(model, path, room, **options):
    """Returns the handle and its target."""
    target = in_use() + int(room * MIB)
    return offload.attach(model, path, auto=True, memory=target, min_bytes=0, **options), target


@pytest.fixture
def model(plain_cuda):
    model = LanguageModel().to(plain_cuda)
    step(model, tokens_for(model, 1, 8))  # A real GPU's libraries allocate their workspaces at first use.
    return model


def test_no_bit_changes_where_the_step_fits_without_tiles(tmp_path, model):
    tokens = tokens_for(model)
    plain_peak, expected = step(model, tokens)
    handle, target = attach(model, tmp_path, 11)
    for is_first in (True, False):
        peak, results = step(model, tokens)
        assert peak <= target < plain_peak
        assert_same_bits(results, expected)
        assert handle.report.recomputed or not is_first  # Later steps may find the drive to be faster.
    assert not handle.report.tiled
    assert not handle.report.streamed


@pytest.mark.parametrize(
    ("words", "rows", "room", "phrase", "explicit"),
    [
        (16384, 4, 44, "the loss head runs in tiles", {"tile": "head", "tile_layers": False}),
        (256, 8, 4, "whole layers and the loss head run in tiles", {"tile": 512, "tile_layers": True}),
    ],
)
def test_the_first_step_fits_and_says_once_how_to_repeat_it(
    tmp_path, plain_cuda, words, rows, room, phrase, explicit
):
    model = LanguageModel(words).to(plain_cuda)
    tokens = tokens_for(model, rows)
    twin = copy.deepcopy(model)
    handle, target = attach(model, tmp_path, room, stream_weights=False)
    with collecting_warnings() as texts:
        steps = [step(model, tokens) for _ in range(2)]

    assert max(peak for peak, _ in steps) <= target
    (text,) = texts
    assert phrase in text
    assert ", ".join(f"{name}={value!r}" for name, value in explicit.items()) in text
    assert handle.report.tiled
    torch.testing.assert_close(steps[0][1], step(twin, tokens)[1], rtol=1e-3, atol=1e-6)
    offload.attach(twin, tmp_path, recompute="all", **explicit)
    assert_same_bits(steps[0][1], step(twin, tokens)[1])


@pytest.mark.parametrize("room", [1, -2], ids=["at the first layer", "at attach"])
@pytest.mark.slow
def test_streaming_comes_before_tiles(tmp_path, plain_cuda, room):
    model = LanguageModel(words=64, depth=16, width=128).to(plain_cuda)  # A layer has 0.75 MiB of weights.
    tokens = tokens_for(model, 2)
    _, expected = step(model, tokens)
    handle, target = attach(model, tmp_path, room + 0.5, host=0)
    assert (handle.stats.weight_bytes_written > 0) == (room < 0)
    for _ in range(3):
        peak, results = step(model, tokens)
        assert peak <= target
        assert_same_bits(results, expected)
    assert handle.stats.weight_bytes_read > 0
    assert not handle.report.tiled


@pytest.mark.slow
def test_a_longer_step_gets_tiles_when_it_comes(tmp_path, plain_cuda):
    model = LanguageModel(words=128).to(plain_cuda)
    short, long = tokens_for(model, 2), tokens_for(model, 8)
    _, expected = step(model, short)
    handle, target = attach(model, tmp_path, 4, stream_weights=False)
    for _ in range(2):
        assert_same_bits(step(model, short)[1], expected)
    with collecting_warnings() as texts:
        peaks = [step(model, tokens)[0] for tokens in (long, short, long, long)]
    assert max(peaks) <= target
    assert len(texts) == 1
    assert handle.stats.bytes_read > 0 or handle.stats.bytes_kept["host"]


@pytest.mark.slow
def test_a_graph_keeps_its_tiles_when_a_later_forward_gets_more(tmp_path, plain_cuda):
    model = LanguageModel(words=128).to(plain_cuda)

    def two_forwards(model, _):
        return cross_entropy(model, tokens_for(model, 3))[0] + cross_entropy(model, tokens_for(model))[
            0
        ], None

    _, expected = step(model, tokens_for(model), two_forwards)
    attach(model, tmp_path, 4.5, stream_weights=False)
    with pytest.warns(offload.OffloadWarning, match="whole layers"):
        _, results = step(model, tokens_for(model), two_forwards)
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-6)


def test_a_large_evaluation_gets_tiles_that_training_does_not(tmp_path, plain_cuda):
    model = LanguageModel(words=8192, depth=2).to(plain_cuda)
    short, long = tokens_for(model, 1), tokens_for(model, 8)
    _, expected = step(model, short)
    handle, target = attach(model, tmp_path, 30)
    with torch.no_grad(), pytest.warns(offload.OffloadWarning, match="An evaluation wouldn't fit"):
        assert step(model, long)[0] <= target
    assert_same_bits(step(model, short)[1], expected)
    assert not handle.report.tiled


@pytest.mark.slow
def test_work_on_the_logits_is_learnt_for_the_second_step(tmp_path, plain_cuda):
    model = LanguageModel(words=8192, depth=2).to(plain_cuda)

    def elaborate_loss(model, tokens):
        logits = model(tokens)
        return sum((logits * scale).softmax(-1).log().square().sum(-1).mean() for scale in (1, 2)), None

    tokens = tokens_for(model, 3)
    handle, target = attach(model, tmp_path, 56)
    with collecting_warnings() as texts:
        first, *later = (step(model, tokens, elaborate_loss)[0] for _ in range(3))
    assert first > target >= max(later)
    assert ["Later steps leave room" in texts[0], "the loss head runs in tiles" in texts[1]] == [True, True]
    assert handle.report.tiled


def test_the_first_step_leaves_room_for_two_moments(tmp_path, plain_cuda):
    def first_warnings(trains):
        model = LanguageModel(words=8192, depth=2, width=128).to(plain_cuda)
        model.embedding.requires_grad_(trains)  # It takes 4 MiB, and so does its gradient.
        attach(model, tmp_path, 34 + 8, stream_weights=False)
        with collecting_warnings() as texts:
            step(model, tokens_for(model, 2))
        return texts

    assert not first_warnings(trains=False)
    assert "in tiles" in first_warnings(trains=True)[0]


def test_a_given_option_is_left_as_it_is(tmp_path):
    model = LanguageModel()
    _, expected = step(model, tokens_for(model))
    handle = offload.attach(model, tmp_path, auto=True, memory="1MiB", tile=False, min_bytes=0)
    with pytest.warns(offload.OffloadWarning, match="can't be reached"):
        assert_same_bits(step(model, tokens_for(model))[1], expected)
    assert handle.stats.bytes_read > 0


def test_a_model_without_layers_gets_what_applies(tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))

    assert_trains_alike(build(), loss_on(8, 64, 32), tmp_path, {"auto": True})
    with pytest.raises(offload.ConfigError, match="no list of repeated layers"):
        offload.attach(build(), tmp_path, auto=True, recompute="all")


class Restless(Block):
    """It draws random numbers, counts its calls in three ways, and has running statistics."""

    def __init__(self, width):
        super().__init__(width)
        self.dropout, self.statistics = nn.Dropout(0.1), nn.BatchNorm1d(width)
        self.calls, self.lengths = 0, []

    def forward(self, hidden):
        self.calls += 1
        self.lengths.append(hidden.shape[1])
        return self.dropout(super().forward(hidden))


class RestlessWithStatistics(Restless):
    def forward(self, hidden):
        return self.statistics(super().forward(hidden).mT).mT


@pytest.mark.parametrize("block", [Restless, RestlessWithStatistics])
def test_the_sample_leaves_no_trace(tmp_path, unslowed_device, block):
    model = tower(block).to(unslowed_device)
    assert_trains_alike(model, loss_on(4, 128, 32, device=unslowed_device), tmp_path, {"auto": True})
    assert [(layer.calls, layer.lengths) for layer in model[1:]] == [(2, [128, 128])] * 3


def test_a_hook_never_sees_the_sample(tmp_path, capsys):
    model = tower()
    model[1].mlp.register_forward_hook(lambda _, args, output: print(tuple(output.shape)))
    assert_trains_alike(model, loss_on(4, 128, 32), tmp_path, {"auto": True})
    assert set(capsys.readouterr().out.splitlines()) == {"(4, 128, 32)"}


def test_verify_checks_the_tiles_that_were_chosen(tmp_path, search_only_tests):
    model = LanguageModel()
    tokens = tokens_for(model, 4)
    assert (
        offload.verify(lambda: cross_entropy(model, tokens)[0], tmp_path, auto=True).distance_from_untiled
        is None
    )
    with collecting_warnings():
        result = offload.verify(lambda: cross_entropy(model, tokens)[0], tmp_path, auto=True, memory="1MiB")
    assert result, str(result)
    assert 0 < result.distance_from_untiled < 1e-4


def test_too_few_tokens_get_no_tiles_and_no_warning_about_them(tmp_path):
    model = LanguageModel(words=384, depth=2)
    handle = offload.attach(model, tmp_path, auto=True, memory="1MiB", stream_weights=False)
    with collecting_warnings() as texts:
        for _ in range(2):
            step(model, tokens_for(model, 1, 128))
    assert ["can't be reached" in text for text in texts] == [True]
    assert "Nothing needs changing" not in handle.report.advice


def test_a_small_step_that_fits_needs_no_change(tmp_path):
    model = LanguageModel()
    handle = offload.attach(model, tmp_path, auto=True)
    step(model, tokens_for(model, 1, 8))
    assert handle.report.advice.startswith("Nothing needs changing")


def test_nothing_is_recomputed_where_everything_fits(tmp_path, monkeypatch):
    """The products seem to take an hour, as a kernel that is tuned in the first run might."""
    slow = SimpleNamespace(seconds=lambda: 3600.0)
    monkeypatch.setattr(
        "offload.recompute.stored_results.CostlyResult",
        lambda kind, nbytes, _: CostlyResult(kind, nbytes, slow),
    )
    model = tower()
    handle = offload.attach(model, tmp_path, auto=True)
    for _ in range(3):
        loss_on(4, 128, 32)(model).backward()
    assert not handle.report.recomputed


def test_the_head_decides_once_for_steps_that_are_alike(tmp_path):
    """On a CPU, a decision may trim the heap, whose pages the next step then has to fault in again."""
    gc.collect()  # Memory that is freed between the steps would be a reason to decide again.
    model, decisions = LanguageModel(), []
    handle = offload.attach(model, tmp_path, auto=True)
    real = MemoryTarget.free_bytes
    for length in (128, 128, 128, 64, 256):
        with mock.patch.object(MemoryTarget, "free_bytes", autospec=True, side_effect=real) as free_bytes:
            step(model, tokens_for(model, 8, length))
        decisions.append(free_bytes.call_count)
    assert decisions[2:4] == [0, 0]
    assert decisions[4] == 2  # They are the first layer's and the head's.
    assert not handle.report.tiled
