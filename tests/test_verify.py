"""`verify`: its four outcomes, and the state that it leaves."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import offload
from tests.harness.parity import KIB, assert_same_bits, chain, leaf
from tests.harness.training import attach_flushing, tower

pytestmark = pytest.mark.usefixtures("search_only_tests")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.middle = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh())
        self.last = nn.Linear(8, 1)
        self.register_buffer("calls", torch.ones(()))

    def forward(self, batch):
        self.calls = self.calls + 1
        return self.last(self.middle(self.first(batch))).square().sum() * self.calls


def test_an_exact_step_is_equal_and_leaves_no_trace(tmp_path, device):
    model, batch = Net().to(device), torch.randn(16, 8).to(device)
    model(batch).backward()
    model.last.bias.grad = None

    def state():
        return [*model.buffers(), *(p.grad for p in model.parameters() if p.grad is not None)]

    before, values = state(), [tensor.clone() for tensor in state()]
    torch.manual_seed(0)
    report = offload.verify(lambda: model(batch), tmp_path)
    drawn = torch.rand(4, device=device)

    assert (bool(report), report.outcome, report.first_difference, report.gradients) == (
        True,
        "equal",
        None,
        6,
    )
    assert report.stats.bytes_read > 0
    assert str(report).startswith("Equal: the loss and all gradients (6) match bit for bit")
    assert all(now is then for now, then in zip(state(), before, strict=True))
    assert_same_bits(state(), values)
    torch.manual_seed(0)
    assert_same_bits([drawn], [torch.rand(4, device=device)])


def test_every_kind_of_generator_is_rewound(tmp_path):
    def make_draw():
        random.seed(0)
        np.random.seed(0)
        own = {"torch": torch.Generator().manual_seed(0)}
        others = [random.Random(0), np.random.default_rng(0), np.random.RandomState(0), random, np.random]
        return lambda: torch.rand((), generator=own["torch"]).item() + sum(rng.random() for rng in others)

    x, expected, draw = leaf(KIB), make_draw()(), make_draw()
    assert offload.verify(lambda: chain(x * draw(), 2), tmp_path)
    assert draw() == expected


@pytest.mark.parametrize("reentrant", [False, True])
def test_parameters_inside_a_checkpoint_are_compared(tmp_path, reentrant):
    model, x = Net(), leaf(512)
    report = offload.verify(lambda: checkpoint(model, x.view(16, 8) + 1, use_reentrant=reentrant), tmp_path)
    assert (report.outcome, report.gradients) == ("equal", 7)
    assert [tensor.grad for tensor in (x, *model.parameters())] == [None] * 7


def test_leaves_made_by_the_step_sparse_gradients_and_nan(tmp_path):
    table = nn.Embedding(10, 4, sparse=True)

    def step():
        scale = torch.randn(4, requires_grad=True)
        return (table(torch.tensor([1, 1, 3])) * scale - 100).sqrt().sum()

    with torch.no_grad():
        report = offload.verify(step, tmp_path)
    assert (report.outcome, report.gradients) == ("equal", 2)


def test_a_fault_of_offloading_is_traced_to_the_gradient_nearest_the_loss(tmp_path, faults):
    scales = nn.ParameterDict({name: torch.randn(16 * KIB) for name in ("early", "late")})

    def step():
        return ((scales["early"] + 1).exp() * scales["late"]).sum()

    assert offload.verify(step, tmp_path, checksum=False)
    faults.watch(tmp_path).corrupt_reads()
    report = offload.verify(step, tmp_path, checksum=False)
    assert (bool(report), report.outcome, report.first_difference) == (False, "different", "late")
    assert "first at late" in str(report)


@pytest.mark.parametrize(
    "noise", [[1, 2, 3], [2, 1, 1], [1, 2, 1, 1, 2]], ids=["always", "at-first", "seldom"]
)
def test_a_step_that_differs_from_itself_is_not_blamed_on_offloading(tmp_path, noise):
    model, batch, factors = Net(), torch.randn(16, 8), itertools.cycle(noise)
    model.first.weight.register_hook(lambda grad: grad * next(factors))
    report = offload.verify(lambda: model(batch), tmp_path)
    assert (bool(report), report.outcome, report.first_difference) == (
        False,
        "nondeterministic",
        "first.weight",
    )
    assert "without offloading already differ" in str(report)


@pytest.mark.parametrize(
    ("options", "cause"), [({"min_bytes": "1GiB"}, "small"), ({"enabled": False}, "is off")]
)
def test_it_does_not_pass_when_no_bytes_moved(tmp_path, options, cause):
    x = leaf(KIB)
    report = offload.verify(lambda: chain(x, 2), tmp_path, **options)
    assert (bool(report), report.outcome) == (False, "nothing_offloaded")
    assert cause in str(report)
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.outcome = "equal"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (torch.Tensor.item, "not float"),
        (torch.Tensor.detach, "require"),
        (lambda loss: loss.expand(2), "one element"),
    ],
)
def test_a_step_that_returns_no_loss_raises_and_leaves_no_trace(tmp_path, spoil, message):
    model, batch = Net(), torch.randn(16, 8)
    before = [buffer.clone() for buffer in model.buffers()]
    with pytest.raises(offload.OffloadError, match=message):
        offload.verify(lambda: spoil(model(batch)), tmp_path)
    assert_same_bits(list(model.buffers()), before)


def test_it_does_not_pass_when_a_hook_consumes_the_gradients(tmp_path):
    x = leaf(KIB)
    x.register_post_accumulate_grad_hook(lambda tensor: setattr(tensor, "grad", None))
    with pytest.raises(offload.OffloadError, match="no gradient"):
        offload.verify(lambda: chain(x, 2), tmp_path)


def test_the_stats_leave_out_the_untiled_run(tmp_path):
    model, batch = tower(), torch.randn(4, 64, 32)
    report = offload.verify(lambda: model(batch).sum(), tmp_path, tile=32)

    handle = attach_flushing(model, tmp_path, tile=32)
    model(batch).sum().backward()
    assert report
    assert report.stats.bytes_written == pytest.approx(handle.stats.bytes_written, rel=0.1)
