"""The check of a second run sees a change that shows only in tensors other than dense floats."""

import pytest
import torch
from torch import nn

import offload
from offload.recompute import inspection
from tests.harness.functions import QuantizedProduct
from tests.harness.training import LEVELS, assert_trains_alike, loss_on, tower

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

LOSS = loss_on(48, 32)
SHIFT = 1.0


def jagged_sine(hidden, _):
    return torch.nested.nested_tensor_from_jagged(hidden, torch.tensor([0, 20, 48])).sin().values()


ENDINGS = {
    "int8": lambda hidden, weight: QuantizedProduct.apply(hidden, weight, torch.int8),
    "int8, and then floats": lambda hidden, weight: QuantizedProduct.apply(hidden, weight, torch.int8).sin(),
    "int16": lambda hidden, weight: QuantizedProduct.apply(hidden, weight, torch.int16),
    "float8": lambda hidden, weight: QuantizedProduct.apply(hidden, weight, torch.float8_e4m3fn),
    "complex": lambda hidden, _: torch.fft.ifft(torch.fft.fft(hidden).conj() ** 2).real / 30,
    "sparse": lambda hidden, weight: torch.sparse.mm(hidden.to_sparse(), weight),
    "jagged": jagged_sine,
}


def tower_ending_in(ending):
    class Layer(nn.Linear):
        def __init__(self, width):
            super().__init__(width, width)
            self.second = nn.Parameter(torch.randn(width, width) / 6)

        def forward(self, hidden):
            return ending(super().forward(hidden).sin() + SHIFT, self.second)

    return tower(Layer)


@pytest.fixture(params=["exactly", "by operators, as on a GPU"])
def _each_way_to_check(request, monkeypatch):
    monkeypatch.setattr(inspection, "may_round_differently", lambda *_: request.param != "exactly")


@pytest.mark.usefixtures("_each_way_to_check")
@pytest.mark.parametrize("level", ["cheap", "all"])
@pytest.mark.parametrize("kind", ENDINGS)
def test_it_trains_alike_and_a_late_change_is_loud(tmp_path, monkeypatch, kind, level):
    model = tower_ending_in(ENDINGS[kind])
    options = {"recompute": level, "layers": list(model[1:])}
    assert_trains_alike(model, LOSS, tmp_path, options, steps=4)
    loss = LOSS(model)
    monkeypatch.setitem(globals(), "SHIFT", 2.0)
    with pytest.raises(offload.OffloadError, match="computed other values"):
        loss.backward()


def test_a_layer_that_ends_in_sparse_tensors_alone_is_not_recomputed(tmp_path):
    class Sparse(nn.Linear):
        def forward(self, hidden):
            return (super().forward(hidden.to_dense()) + SHIFT).to_sparse().relu()

    torch.manual_seed(0)
    model, batch = nn.Sequential(Sparse(32, 32), Sparse(32, 32)), torch.randn(48, 32)
    with pytest.warns(
        offload.OffloadWarning, match="is not recomputed, because it saves a tensor that can't be"
    ):
        assert_trains_alike(
            model,
            lambda model: model(batch).to_dense().sum(),
            tmp_path,
            {"recompute": "all", "layers": list(model)},
        )


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("sequences", [2, 24])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_attention_over_jagged_tensors_that_the_layer_makes_from_its_arguments(tmp_path, sequences, level):
    class Packed(nn.Linear):
        def forward(self, hidden, offsets):
            jagged = super().forward(torch.nested.nested_tensor_from_jagged(hidden, offsets))
            heads = jagged.unflatten(-1, (4, 8)).transpose(1, 2)
            attended = nn.functional.scaled_dot_product_attention(heads, heads, heads)
            return attended.transpose(1, 2).values().flatten(1).sin()

    class Passing(nn.Sequential):
        def forward(self, hidden):
            for layer in self:
                hidden = layer(hidden, torch.arange(0, 49, 48 // sequences))
            return hidden

    model = Passing(Packed(32, 32), Packed(32, 32))
    options = {"recompute": level, "layers": list(model)}
    assert assert_trains_alike(model, LOSS, tmp_path, options, steps=4).report.recomputed


def test_a_small_conjugated_argument_is_no_alarm(tmp_path):
    class Rotating(nn.Linear):
        def forward(self, hidden, phase):
            pairs = torch.view_as_complex(super().forward(hidden).unflatten(-1, (16, 2)))
            return torch.view_as_real(pairs * phase).flatten(-2)

    class Passing(nn.Sequential):
        def forward(self, hidden):
            for layer in self:
                hidden = layer(hidden, torch.polar(torch.ones(16), torch.arange(16.0)).conj())
            return hidden

    model = Passing(Rotating(32, 32), Rotating(32, 32))
    options = {"recompute": "all", "layers": list(model)}
    assert assert_trains_alike(model, LOSS, tmp_path, options, steps=4).report.recomputed
