"""`tiled_loss` gives the untiled sum and its gradients, and `verify` notices tiles that don't."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import offload
from offload.tiling import split
from tests.harness.tiling import TILE, WIDTH, Mlp, assert_within_rounding, tokens


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize(("tile", "rows"), [(70, [70] * 4 + [20]), (None, [128, 128, 44]), (300, [300])])
def test_distillation_has_the_untiled_gradients(tile, rows, reduction):
    student, teacher, hidden = nn.Linear(WIDTH, 50), nn.Linear(WIDTH, 50), tokens(300)
    heat, labels, seen, arrivals = torch.ones((), requires_grad=True), torch.randint(50, (300,)), [], []
    student.weight.register_hook(arrivals.append)

    def results(add_up):
        temperature = heat.exp()

        def loss_of(hidden, teachers, labels):
            seen.append(len(hidden))
            with torch.no_grad():
                wanted = teacher(teachers).softmax(-1)
            logits = student(hidden) / temperature
            return sum(
                functional.cross_entropy(logits, each, reduction=reduction) for each in (labels, wanted)
            )

        loss = add_up(loss_of, hidden.sin(), hidden.cos(), labels) / 300
        wanted = [hidden, heat, *student.parameters(), *teacher.parameters()]
        first = torch.autograd.grad(loss, wanted, allow_unused=True, retain_graph=True)
        return [loss, *first, *torch.autograd.grad(3 * loss, wanted, allow_unused=True)]

    expected = results(lambda function, *tensors: function(*tensors).sum())
    seen.clear()
    assert_within_rounding(
        results(lambda *arguments: offload.tiled_loss(*arguments, tile=tile)), expected, 1e-5
    )
    assert (seen, len(arrivals)) == (rows, 4)


def test_bfloat16_is_summed_in_float32_and_evaluation_builds_no_graph():
    ones = torch.ones(1000, dtype=torch.bfloat16)
    weight = torch.ones((), dtype=torch.bfloat16, requires_grad=True)
    loss = offload.tiled_loss(lambda rows: rows * weight, ones, tile=1)
    loss.backward()
    assert (loss.item(), weight.grad.item(), loss.dtype) == (1000, 1000, torch.bfloat16)
    with torch.no_grad():
        loss = offload.tiled_loss(lambda rows: rows * weight, ones, tile=100)
    assert (loss.item(), loss.requires_grad) == (1000, False)


@pytest.mark.parametrize(
    ("function", "tensors", "tile", "message"),
    [
        (torch.sum, [], None, "one or more tensors"),
        (torch.add, [torch.ones(3), torch.ones(4)], None, "equal length"),
        (torch.sum, [torch.ones(3)], 0, "rows in a tile"),
        (len, [torch.ones(3)], 1, "but got int"),
    ],
)
def test_a_wrong_call_raises(function, tensors, tile, message):
    with pytest.raises(offload.ConfigError, match=message):
        offload.tiled_loss(function, *tensors, tile=tile)


class Gpt(nn.Module):
    def __init__(self, is_tiled):
        super().__init__()
        self.words, self.blocks = nn.Embedding(50, WIDTH), nn.Sequential(Mlp(), Mlp())
        self.head, self.is_tiled = nn.Linear(WIDTH, 50), is_tiled

    def loss_of(self, hidden, labels):
        return functional.cross_entropy(self.head(hidden), labels, reduction="sum")

    def forward(self, words):
        tensors = self.blocks(self.words(words)), words
        return (
            offload.tiled_loss(self.loss_of, *tensors, tile=TILE) if self.is_tiled else self.loss_of(*tensors)
        )


@pytest.mark.parametrize("is_tiled", [False, True])
def test_a_head_of_your_own_is_tiled_by_tile_or_by_tiled_loss(tmp_path, is_tiled):
    model = Gpt(is_tiled)
    handle = offload.attach(model, tmp_path, tile=TILE, recompute="all")
    model(torch.randint(50, (40,))).backward()
    assert ("Linear" in handle.report.tiled) != is_tiled
    assert not any("Linear" in note for note in handle.report.notes)


@pytest.mark.usefixtures("search_only_tests")
@pytest.mark.parametrize(
    ("spoil", "text"),
    [(lambda total: None, "is missing"), (lambda total: total * 1.01, "moves by 1.0e-02")],
    ids=["lost", "off"],
)
def test_verify_is_false_if_tiles_spoil_a_gradient(tmp_path, monkeypatch, spoil, text):
    model, hidden, take = Mlp(), tokens(), split.GradientSums.take

    def faulty(sums, number):
        total = take(sums, number)
        return spoil(total) if total.shape == model.down.bias.shape else total

    monkeypatch.setattr(split.GradientSums, "take", faulty)
    result = offload.verify(lambda: model(hidden.sin()).square().mean(), tmp_path, tile=TILE, layers=[Mlp])
    assert (bool(result), result.outcome, result.first_difference) == (False, "tiles_differ", "down.bias")
    assert text in str(result)


@pytest.mark.usefixtures("search_only_tests")
@pytest.mark.parametrize("autocast", [False, True])
def test_verify_blames_neither_dropout_nor_rounding_on_tiles(tmp_path, autocast):
    model, hidden = Mlp(lambda _, hidden: functional.dropout(functional.dropout(hidden))), tokens()

    def step():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            # The softmax leaves the tokens' shared bias a gradient that is nothing but rounding.
            return model(hidden.sin()).float().softmax(-2).square().sum()

    result = offload.verify(step, tmp_path, tile=TILE, layers=[Mlp])
    assert result.outcome == "equal"
    assert result.distance_from_untiled > 0
