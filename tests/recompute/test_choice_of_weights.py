"""A global that chooses among weights or layouts changes no value that a layer saves, only which it saves."""

import accelerate
import pytest
import torch
from torch import nn

import offload
from tests.harness.training import LEVELS, assert_trains_alike, loss_on, tower

LOSS = loss_on(32, 32)
TASK = 0
OUTSIDE = [nn.Parameter(torch.full((32, 32), value)) for value in (0.01, 0.02)]

ENDINGS = {
    "a head": lambda layer, hidden: layer.heads[TASK](hidden),
    "a frozen head": lambda layer, hidden: layer.frozen[TASK](hidden),
    "a head on a side branch": lambda layer, hidden: layer.heads[TASK](hidden) + hidden.cos(),
    "a weight of no module": lambda _, hidden: hidden @ OUTSIDE[TASK],
    "a slice": lambda layer, hidden: hidden @ layer.stacked[TASK],
    "a transposed weight": lambda layer, hidden: hidden @ layer.weight.transpose(0, TASK),
    "a transposed activation": lambda layer, hidden: hidden.transpose(0, TASK) @ layer.weight,
}


class MultiTask(nn.Linear):
    ending = "a head"

    def __init__(self, width):
        super().__init__(width, width)
        self.heads, self.frozen = (nn.ModuleList(nn.Linear(width, width) for _ in range(2)) for _ in range(2))
        self.frozen.requires_grad_(False)
        self.stacked = nn.Parameter(torch.randn(2, width, width) / 6)

    def forward(self, hidden):
        return ENDINGS[self.ending](self, super().forward(hidden).sin())


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("ending", ENDINGS)
def test_another_choice_before_backward_is_loud(tmp_path, monkeypatch, ending, level):
    monkeypatch.setattr(MultiTask, "ending", ending)
    model = tower(MultiTask)
    assert_trains_alike(model, LOSS, tmp_path, {"recompute": level, "layers": list(model[1:])}, steps=3)
    loss = LOSS(model)
    monkeypatch.setitem(globals(), "TASK", 1)
    with pytest.raises(offload.OffloadError, match=r"another (weight|order)"):
        loss.backward()


@pytest.mark.parametrize("elements", [2 * 32 * 32, 1 << 20], ids=["copied", "aliased"])
def test_views_of_a_flat_weight_are_no_alarm_until_another_is_chosen(tmp_path, monkeypatch, elements):
    """As FSDP1 does, a hook gives the layer its weights as views, which aren't parameters."""

    class Flat(nn.Module):
        def __init__(self, _):
            super().__init__()
            self.flat = nn.Parameter(torch.randn(elements) / 6)
            self.register_forward_pre_hook(Flat.make_views)

        def make_views(self, _):
            self.views = list(self.flat[: 2 * 32 * 32].view(2, 32, 32))

        def forward(self, hidden):
            return hidden.sin() @ self.views[TASK]

    model = tower(Flat)
    assert_trains_alike(model, LOSS, tmp_path, {"recompute": "all", "layers": list(model[1:])}, steps=3)
    loss = LOSS(model)
    monkeypatch.setitem(globals(), "TASK", 1)
    with pytest.raises(offload.OffloadError, match="another weight"):
        loss.backward()


def test_a_weight_that_is_made_anew_for_each_call_is_no_alarm(tmp_path):
    def gradient(**options):
        model, batch = tower().requires_grad_(False), torch.ones(2, 24, 32).cumsum(-1).requires_grad_()
        accelerate.cpu_offload(model, execution_device="cpu")
        with offload.attach(model, tmp_path, **options) as handle:
            for _ in range(3):
                model(batch).square().mean().backward()
        assert bool(handle.report.recomputed) == bool(options)
        return batch.grad

    assert torch.equal(gradient(recompute="all"), gradient())
