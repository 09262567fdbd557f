"""A saved tensor that checksums skip is covered by what is computed from it, or else is read after all."""

import types

import pytest
import torch
from torch import nn
from torch.nn import functional

import offload
from offload.recompute import inspection
from tests.harness.training import (
    LEVELS,
    Block,
    Log,
    assert_trains_alike,
    attach_flushing,
    garbage,
    loss_on,
    tower,
)

LOSS = loss_on(24, 32)
CHANGED = 0


@pytest.fixture
def _allows_rounding(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(inspection, "may_round_differently", lambda *_: True)


def assert_alike_until_a_change(model, loss_of, path, monkeypatch, level="all"):
    assert_trains_alike(model, loss_of, path, {"recompute": level, "layers": list(model[1:])}, steps=3)
    loss = loss_of(model)
    monkeypatch.setitem(globals(), "CHANGED", 1)
    with pytest.raises(offload.OffloadError, match="computed other values"):
        loss.backward()


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("drops_a_reader", [False, True])
def test_a_fused_operator_on_a_side_branch(tmp_path, monkeypatch, drops_a_reader, level):
    class Layer(nn.Linear):
        def __init__(self, width):
            super().__init__(width, width)

        def forward(self, hidden):
            side = functional.layer_norm(hidden, [32], eps=1e-5 + CHANGED)
            if drops_a_reader:
                side.sin()
            return side + super().forward(hidden).cos()

    assert_alike_until_a_change(tower(Layer), LOSS, tmp_path, monkeypatch, level)


@pytest.mark.parametrize("level", LEVELS)
def test_the_labels_of_a_local_loss(tmp_path, monkeypatch, level):
    class Layer(nn.Linear):
        def __init__(self, width):
            super().__init__(width, width)

        def forward(self, hidden):
            self.local_loss = functional.cross_entropy(hidden, torch.arange(24) + CHANGED)
            return super().forward(hidden).cos()

    def loss_of(model):
        return LOSS(model) + sum(layer.local_loss for layer in model[1:])

    assert_alike_until_a_change(tower(Layer), loss_of, tmp_path, monkeypatch, level)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(_, hidden):
        return hidden.sin()


class Fused(torch.autograd.Function):
    """It calls another function, and leaves its workspace unset."""

    @staticmethod
    def forward(ctx, hidden, shift):
        ctx.save_for_backward(hidden, (hidden + shift).cos(), torch.full([64], garbage()))
        return Sine.apply(hidden + shift)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[1], None


def test_a_workspace_is_no_alarm_on_a_side_branch_that_ends_in_an_object(tmp_path, monkeypatch):
    class Layer(nn.Linear):
        def __init__(self, width):
            super().__init__(width, width)

        def forward(self, state):
            hidden = getattr(state, "hidden", state)
            return types.SimpleNamespace(hidden=Fused.apply(hidden, CHANGED) + super().forward(hidden).cos())

    def loss_of(model):
        return LOSS(lambda batch: model(batch).hidden)

    assert_alike_until_a_change(tower(Layer), loss_of, tmp_path, monkeypatch)


def test_a_fused_operator_that_feeds_a_saved_activation_still_lets_the_second_run_stop_early(tmp_path):
    class Layer(nn.Module):
        def forward(self, hidden):
            hidden = (Fused.apply(hidden, 0) + 1).tanh()
            ends.append(self)
            return hidden

    ends, model = Log(), nn.Sequential(nn.Linear(32, 32), Layer(), Layer())
    handle = attach_flushing(model, tmp_path, recompute="all", layers=list(model[1:]))
    LOSS(model).backward()
    assert handle.report.recomputed
    assert ends.items == [model[1], model[1], model[2], model[2]]  # The first runs and their rehearsals.


@pytest.mark.usefixtures("_allows_rounding")
def test_a_loss_that_hardly_moves_does_not_stand_for_its_labels(tmp_path, monkeypatch):
    class Layer(nn.Linear):
        def __init__(self, width):
            super().__init__(width, width)

        def forward(self, hidden):
            local_loss = functional.cross_entropy(hidden * 1e-4, torch.arange(24) + CHANGED)
            return super().forward(hidden).cos() * local_loss

    assert_alike_until_a_change(tower(Layer), LOSS, tmp_path, monkeypatch)


def padding(value, length):
    return torch.zeros(2, 1, 1, 128).masked_fill(torch.arange(128) >= length, value)


MASKS = {
    "one more token": lambda value: padding(value, 90 + CHANGED).repeat(1, 1, 128, 1),
    "expanded": lambda value: padding(value, 64 + 16 * CHANGED).expand(2, 4, 128, 128),
    "transposed": lambda value: torch.full((128, 128), value).triu(1).transpose(0, CHANGED).contiguous(),
    "padded on the left": lambda value: (
        padding(value, 64).roll(64 * CHANGED, -1).repeat(1, 1, 128, 2)[..., :128]
    ),
}


@pytest.mark.usefixtures("_allows_rounding")
@pytest.mark.parametrize("value", [-torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("mask", MASKS)
def test_the_mask_of_a_stored_attention(tmp_path, monkeypatch, mask, value):
    class Layer(Block):
        def attend(self, *inputs):
            heads = (each[:, 0].unflatten(-1, (4, 8)).transpose(1, 2) for each in inputs)
            attended = functional.scaled_dot_product_attention(*heads, attn_mask=MASKS[mask](value))
            return attended.transpose(1, 2).flatten(2)[:, None]

    assert_alike_until_a_change(tower(Layer), loss_on(2, 128, 32), tmp_path, monkeypatch, "all_but_attention")
