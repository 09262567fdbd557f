"""Every tensor that a tiled module used gets its gradient, and backward's run is forward's, or raises."""

import copy
import gc
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import offload
from tests.harness.tiling import (
    WIDTH,
    Mlp,
    assert_refused,
    assert_within_rounding,
    attach,
    came_from_tiles,
    compare,
    tokens,
    train,
)

SETTINGS = {"scale": 1.0}
either_way = pytest.mark.parametrize("recompute", ["none", "all"])


class Scale(torch.autograd.Function):
    """Like Liger's norms, it takes its weight unseen by any mode, and writes into the incoming gradient."""

    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.hidden, ctx.weight = hidden * 1, weight
        return hidden * weight

    @staticmethod
    def backward(ctx, gradient):
        for_weight = (gradient * ctx.hidden).flatten(0, -2).sum(0)
        return gradient.mul_(ctx.weight), for_weight


@either_way
@pytest.mark.parametrize("use", [torch.mul, Scale.apply], ids=["operator", "function"])
@pytest.mark.parametrize("where", ["closure", "list", "attribute"])
@pytest.mark.parametrize("is_computed", [False, True], ids=["leaf", "computed"])
def test_a_tensor_from_outside_gets_its_gradient(tmp_path, recompute, use, where, is_computed):
    def program(attach):
        source = torch.randn(4 * WIDTH, requires_grad=True)
        vector = source.sin() if is_computed else source
        finders = {
            "closure": lambda _: vector,
            "list": lambda mlp: mlp.tied[0],
            "attribute": lambda mlp: mlp.own,
        }
        model = Mlp(lambda mlp, hidden: use(hidden, finders[where](mlp)))
        model.tied, model.own = [vector] * (where == "list"), vector if where == "attribute" else None
        return [*train(attach(model)), source.grad]

    assert "Mlp" in compare(program, tmp_path, recompute=recompute).tiled


@pytest.mark.parametrize("use", [torch.mul, Scale.apply], ids=["operator", "function"])
def test_a_weight_and_a_tensor_made_from_it_count_once_each(tmp_path, use):
    def program(attach):
        model = Mlp(lambda _, hidden: use(hidden, vector))
        vector = model.up.bias.flip(0)
        return train(attach(model))

    report = compare(program, tmp_path)
    if use is torch.mul:
        assert "Mlp" in report.tiled
    else:
        assert_refused(report, "custom autograd function")


def test_a_tensor_that_was_a_leaf_at_first(tmp_path):
    def program(attach):
        source, held = torch.randn(4 * WIDTH, requires_grad=True), {}
        model = attach(Mlp(lambda _, hidden: hidden * held["vector"]))
        for held["vector"] in (source, source.cos()):
            results = train(model)
        return [*results, source.grad]

    report = compare(program, tmp_path)
    assert "Mlp" in report.tiled
    assert not report.notes


def test_an_adapter_that_is_patched_in_from_outside(tmp_path):
    class Lora(nn.Sequential):
        def __init__(self, linear):
            super().__init__(nn.Linear(linear.in_features, 2), nn.Linear(2, linear.out_features))
            self.original, linear.forward = linear.forward, self.forward

        def forward(self, hidden):
            return self.original(hidden) + super().forward(hidden)

    def program(attach):
        model = Mlp().requires_grad_(False)
        adapter = Lora(model.up)
        return [*train(attach(model)), *(weight.grad for weight in adapter.parameters())]

    assert "Mlp" in compare(program, tmp_path).tiled


@pytest.mark.parametrize("when", ["before forward", "before backward"])
def test_hooks_on_tensors_fire_once_with_the_whole_gradient(tmp_path, when):
    def program(attach):
        vector, seen = torch.randn(4 * WIDTH, requires_grad=True).exp(), []
        model = attach(Mlp(lambda _, hidden: hidden * vector))

        def add_hooks():
            vector.retain_grad()
            vector.register_hook(seen.append)
            model.up.weight.register_hook(lambda gradient: seen.append(gradient) or gradient.sign())
            model.down.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad))

        if when == "before forward":
            add_hooks()
        loss = model(tokens()).square().mean()
        if when == "before backward":
            add_hooks()
        loss.backward()
        return [*sorted(seen, key=lambda each: each.shape), vector.grad, model.up.weight.grad]

    assert "Mlp" in compare(program, tmp_path).tiled


@either_way
def test_settings_are_put_back_for_backward(tmp_path, recompute):
    def program(attach):
        model = attach(Mlp(lambda mlp, hidden: hidden * mlp.scales["default"] * mlp.gain))
        model.scales, model.gain = {"default": 0.3}, torch.tensor(2.0)
        loss = model(tokens()).square().mean()
        model.scales["default"] = 1.0
        model.gain = torch.tensor(3.0)
        loss.backward()
        return [weight.grad for weight in model.parameters()]

    assert "Mlp" in compare(program, tmp_path, recompute=recompute).tiled


@pytest.mark.parametrize("change", ["global", "frozen weight"])
def test_what_cannot_be_put_back_raises(tmp_path, monkeypatch, change):
    model = Mlp(lambda _, hidden: hidden * SETTINGS["scale"])
    attach(model, tmp_path)
    loss = model(tokens()).sum()
    if change == "global":
        monkeypatch.setitem(SETTINGS, "scale", 1.001)
    else:
        model.down.bias.data[0] += 1e-3  # No saved tensor shows this.
    with pytest.raises(offload.OffloadError, match="Mlp ran differently when its tiles ran again"):
        loss.backward()


def test_a_bias_that_is_changed_in_place_before_backward_raises(tmp_path):
    """Plain PyTorch never reads it again, but the tiles do."""
    model = Mlp()
    attach(model, tmp_path)
    loss = model(tokens()).sum()
    with torch.no_grad():
        model.up.bias.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_retained_graphs_work_and_double_backward_raises(tmp_path):
    model, hidden = Mlp(), tokens()
    expected = torch.autograd.grad(model(hidden).sum(), hidden)
    attach(model, tmp_path)
    loss = model(hidden + 0).sum()
    with pytest.raises(offload.OffloadError, match="no double backward"):
        torch.autograd.grad(loss, hidden, create_graph=True)
    for keep in (True, False):
        assert_within_rounding(torch.autograd.grad(loss, hidden, retain_graph=keep), expected)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_the_model_has_its_own_weights_inside_every_tile(tmp_path):
    """So no Ctrl-C, and no other thread, can find others there."""

    def check(mlp, hidden):
        assert id(mlp.up.weight) == own
        return hidden

    model = Mlp(check)
    own, handle = id(model.up.weight), attach(model, tmp_path)
    train(model)
    assert "Mlp" in handle.report.tiled


def test_two_threads_train_one_model(tmp_path):
    model, hidden, interval = Mlp(), tokens().detach(), sys.getswitchinterval()
    expected = [10 * each for each in torch.autograd.grad(model(hidden).sum(), list(model.parameters()))]
    attach(model, tmp_path)
    threads = [
        threading.Thread(target=lambda: [model(hidden).sum().backward() for _ in range(5)]) for _ in range(2)
    ]
    sys.setswitchinterval(1e-4)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert_within_rounding([weight.grad for weight in model.parameters()], expected)
    assert came_from_tiles(model(hidden))


def test_a_deep_copy_is_tiled_and_can_be_freed(tmp_path):
    model = Mlp()
    attach(model, tmp_path)
    twin = copy.deepcopy(model)
    assert came_from_tiles(train(twin)[0])
    weight = weakref.ref(twin.up.weight)
    del twin
    gc.collect()
    assert weight() is None


class Conditioned(Mlp):
    def forward(self, hidden, residual, *, shift, gain):
        return super().forward(hidden + shift) * gain + residual


@either_way
@pytest.mark.parametrize("same", [False, True], ids=["two tensors", "one tensor twice"])
def test_a_residual_a_shared_vector_and_a_number(tmp_path, recompute, same):
    def program(attach):
        model, hidden, shift = attach(Conditioned()), tokens(), torch.randn(WIDTH, requires_grad=True)
        output = model(hidden, hidden if same else hidden.cos(), shift=shift * 2, gain=0.5)
        output.square().mean().backward()
        return [output, hidden.grad, shift.grad, *(weight.grad for weight in model.parameters())]

    assert "Conditioned" in compare(program, tmp_path, recompute=recompute).tiled


class Experts(Mlp):
    """The first tiles reach only some of them. Each takes up to `capacity` of the tokens."""

    def __init__(self, capacity):
        nn.Module.__init__(self)
        self.experts, self.capacity = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4)), capacity

    def forward(self, hidden, indices, weights):
        output = torch.zeros_like(hidden)
        for number, expert in enumerate(self.experts):
            rows = (indices == number).nonzero()[: int(self.capacity * len(hidden)), 0]
            if len(rows):
                output.index_add_(0, rows, expert(hidden[rows]).tanh() * weights[rows])
        return output


@pytest.mark.parametrize("capacity", [1, 0.9])
def test_experts_are_tiled_unless_they_drop_tokens(tmp_path, capacity):
    def program(attach):
        model, hidden, weights = attach(Experts(capacity)), tokens(80), torch.rand(80, 1, requires_grad=True)
        indices = torch.arange(80) % 2 + (torch.arange(80) > 60)
        model(hidden, indices, weights).square().mean().backward()
        return [hidden.grad, weights.grad, *(weight.grad for weight in model.parameters())]

    report = compare(program, tmp_path)
    assert ("Experts" in report.tiled) == (capacity == 1)
    assert any("depends on other tokens" in note for note in report.notes) == (capacity != 1)
