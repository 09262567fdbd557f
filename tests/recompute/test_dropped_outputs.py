"""A layer's large extra outputs take no memory during its rehearsal, and the model still gets their bits."""

import queue
from collections import namedtuple

import pytest
import torch
from torch import nn

import offload
from tests.harness.parity import assert_same_bits
from tests.harness.training import LEVELS, attach_flushing, garbage

LENGTH = 256
SCORES_BYTES = 2 * LENGTH * LENGTH * 4

Result = namedtuple("Result", ["hidden", "scores"])


class Attention(nn.Linear):
    """Returns its scores, or `extra(layer, scores)`, beside the hidden state."""

    def __init__(self, extra):
        super().__init__(8, 8)
        self.extra = extra

    def forward(self, hidden):
        scores = (super().forward(hidden) @ hidden.mT).softmax(-1)
        return scores @ hidden, self.extra(self, scores)


def the_scores(layer, scores):
    return scores


def their_order(layer, scores):
    return scores.detach().argsort()


class Model(nn.Module):
    def __init__(self, extra=the_scores, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Attention(extra) for _ in range(depth))

    def forward(self, hidden):
        extras = []
        for layer in self.layers:
            hidden, extra = layer(hidden)
            extras.append(extra)
        return hidden.square().sum() + sum(each.float().square().sum() for each in extras), extras


def hidden_for(model):
    torch.manual_seed(1)
    return torch.randn(2, LENGTH, 8).to(model.layers[0].weight)


def step(model):
    loss, extras = model(hidden_for(model))
    loss.backward()
    return [loss.detach(), *(each.detach() for each in extras), *(each.grad for each in model.parameters())]


def attach(model, path, level="all"):
    return attach_flushing(model, path, recompute=level, layers=list(model.layers))


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("extra", [the_scores, their_order])
def test_outputs_and_gradients_have_plain_bits(tmp_path, unslowed_device, extra, level):
    model = Model(extra).to(unslowed_device)
    handle = attach(model, tmp_path, level)
    assert_same_bits(step(model), step(Model(extra).to(unslowed_device)))
    assert handle.report.coverage.startswith("recomputed 2 of 2")


def test_the_rehearsal_does_not_hold_the_scores_twice(tmp_path, plain_cuda):
    model, peaks = Model(depth=1).to(plain_cuda), []
    step(model)  # A real GPU's libraries allocate their workspaces at first use.
    offload.attach(model, tmp_path, recompute="all", layers=list(model.layers))
    model.layers[0].register_forward_hook(lambda *_: peaks.append(torch.cuda.max_memory_allocated()))
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        step(model)
    assert peaks[0] - peaks[1] < SCORES_BYTES / 2


def test_an_output_that_differs_in_the_rehearsal_is_that_of_the_run_that_counts(tmp_path):
    def noise(layer, scores):
        layer.noise = garbage()
        return torch.full_like(scores, layer.noise)

    model = Model(noise)
    handle = attach(model, tmp_path)
    loss, extras = model(hidden_for(model))
    loss.backward()
    assert [each.unique().item() for each in extras] == [layer.noise for layer in model.layers]
    assert handle.report.coverage.startswith("recomputed 2 of 2")


def test_scores_that_the_program_holds_are_whole_after_a_rehearsal_that_raised(tmp_path):
    logged = queue.SimpleQueue()  # No snapshot can put this back.

    def log_once(layer, scores):
        if not logged.empty():
            raise torch.OutOfMemoryError
        logged.put(scores)
        return scores

    model = Model(log_once)
    attach(model, tmp_path)
    with pytest.raises(torch.OutOfMemoryError):
        step(model)
    _, expected = Model()(hidden_for(model))
    assert torch.equal(logged.get(), expected[0])


@pytest.mark.parametrize("kind", [tuple, Result._make])
def test_an_output_that_the_program_holds_is_whole_after_a_rehearsal_that_raised(tmp_path, kind):
    logged = queue.SimpleQueue()

    class Logs(Attention):
        def forward(self, hidden):
            if not logged.empty():
                raise torch.OutOfMemoryError
            logged.put(output := kind(super().forward(hidden)))
            return output

    model = Model()
    _, expected = model(hidden_for(model))
    model.layers[0].__class__ = Logs
    attach(model, tmp_path)
    with pytest.raises(torch.OutOfMemoryError):
        step(model)
    assert torch.equal(logged.get()[1], expected[0])


def test_changing_the_scores_in_place_raises_as_in_plain_pytorch(tmp_path):
    def double_scores(layer, _, output):
        output[1].mul_(2)

    model = Model(depth=1)
    attach(model, tmp_path)
    model.layers[0].register_forward_hook(double_scores)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step(model)
