"""Layers are put together at random. A global changes one of their steps between forward and backward.

The memory format of the input, the hooks in backward, and the call in which a side effect starts vary too.
"""

import contextlib
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import offload
from offload.recompute import inspection
from tests.harness.functions import QuantizedProduct
from tests.harness.parity import assert_same_bits
from tests.harness.training import LEVELS, attach_flushing

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

WIDTH = 32
CHANGED_STEP = None
TALLY = []


class Masked(torch.autograd.Function):
    """A fused kernel, which saves a mask that it has made itself."""

    @staticmethod
    def forward(ctx, hidden, weight, every):
        mask = (torch.arange(WIDTH) % every).float()
        ctx.save_for_backward(hidden, weight, mask)
        return hidden * weight * mask

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight, mask = ctx.saved_tensors
        return gradient * weight * mask, (gradient * hidden * mask).sum(0), None


def attend(hidden, **options):
    return functional.scaled_dot_product_attention(*[hidden[None, None]] * 3, **options)[0, 0]


def pattern(hidden, changed):
    return (torch.arange(hidden.numel()).view(hidden.shape) + changed) % 3


# Each gets the layer, an activation, and 1 if the global has changed this step or else 0.
STEPS = {
    "shift": lambda layer, x, changed: x + changed,
    "scale": lambda layer, x, changed: x * (0.5 + changed),
    "roll": lambda layer, x, changed: x.roll(changed, 0),
    "saves its input": lambda layer, x, changed: (x.sin, x.cos)[changed](),
    "saves its result": lambda layer, x, changed: (x.tanh, x.sigmoid)[changed](),
    "in place": lambda layer, x, changed: (x + changed).relu_(),
    "in a view": lambda layer, x, changed: (x + changed).T.sigmoid_().T,
    "product": lambda layer, x, changed: x @ layer.trained[changed],
    "frozen product": lambda layer, x, changed: x @ layer.frozen[changed],
    "cast weight": lambda layer, x, changed: (x.double() @ layer.frozen[changed].double()).float(),
    "softmax": lambda layer, x, changed: x.softmax(changed),
    "dropout": lambda layer, x, changed: functional.dropout(x, 0.2 + changed / 2),
    "mask": lambda layer, x, changed: x.masked_fill(pattern(x, changed) == 0, 0),
    "gather": lambda layer, x, changed: x.gather(1, pattern(x, changed)),
    "lerp": lambda layer, x, changed: x.lerp(x.flip(0), pattern(x, changed) / 3),
    "layer norm": lambda layer, x, changed: functional.layer_norm(x, [WIDTH], eps=1e-5 + changed),
    "batch norm": lambda layer, x, changed: functional.batch_norm(
        x, None, None, training=True, eps=0.1 + changed
    ),
    "attention": lambda layer, x, changed: attend(x, is_causal=bool(changed)),
    "attention's mask": lambda layer, x, changed: attend(x, attn_mask=pattern(x[:, :1].T, changed) > 0),
    "fused kernel": lambda layer, x, changed: Masked.apply(x, layer.trained[0][0], 2 + changed),
    "int8": lambda layer, x, changed: QuantizedProduct.apply(x + changed, layer.trained[0], torch.int8),
    "sparse": lambda layer, x, changed: torch.sparse.mm((x + changed).to_sparse(), layer.trained[0]),
    "cross-entropy": lambda layer, x, changed: functional.cross_entropy(
        x, pattern(x, changed)[:, 0], reduction="none"
    ).outer(torch.linspace(-1, 1, WIDTH)),
}


def reverse_gradient(layer, hidden):
    hidden.register_hook(lambda gradient: -0.5 * gradient)


# Each gets the layer and its input.
EFFECTS = {
    "none": lambda layer, x: None,
    "global": lambda layer, x: TALLY.append(x.sum().item()),
    "array": lambda layer, x: np.add(layer.load, 1, out=layer.load),
    "draw": lambda layer, x: torch.rand(1),
    ".data": lambda layer, x: layer.count.data.add_(1),
    "hook on the input": reverse_gradient,
    "hook on a weight": lambda layer, x: layer.trained[0].register_hook(lambda gradient: gradient * 0.9),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "with gaps": lambda x: torch.cat([x, x], 1)[:, :WIDTH],
}


class RandomLayer(nn.Module):
    """Each step takes an earlier one's result. What no step takes goes to the output or to a local loss."""

    def __init__(self, rng):
        super().__init__()
        self.trained, self.frozen = (
            nn.ParameterList(torch.randn(WIDTH, WIDTH) / 6 for _ in range(2)) for _ in range(2)
        )
        self.frozen.requires_grad_(False)
        self.steps = [(rng.choice(list(STEPS)), rng.randint(0, place)) for place in range(rng.randint(1, 6))]
        ends = set(range(1, len(self.steps) + 1)) - {source for _, source in self.steps}
        self.ends = {end: rng.random() < 0.25 for end in sorted(ends)}
        self.effect, self.is_on = rng.choice(list(EFFECTS)), False
        self.load, self.count = np.zeros(1), nn.Parameter(torch.zeros(1), requires_grad=False)

    def forward(self, hidden):
        if self.is_on:
            EFFECTS[self.effect](self, hidden)
        results = [hidden]
        for place, (name, source) in enumerate(self.steps):
            results.append(STEPS[name](self, results[source], int(place == CHANGED_STEP)))
        self.local_loss = sum(results[end].mean() for end, is_local in self.ends.items() if is_local)
        return hidden + sum(results[end] for end, is_local in self.ends.items() if not is_local)


def gradients(seed, monkeypatch, attach=None, changes=False):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), layer := RandomLayer(rng))
    batch, steps = torch.randn(rng.choice([24, 600]), WIDTH), rng.choice([1, 4])
    layout, first_effect = LAYOUTS[rng.choice(list(LAYOUTS))], rng.randrange(steps)
    model[0].register_forward_hook(lambda _, __, output: layout(output))
    if rng.random() < 0.3:
        layer.register_full_backward_hook(lambda _, gradients, __: (gradients[0] * 2,))
    TALLY.clear()
    handle = attach and attach(model, layer)
    for step in range(steps):
        layer.is_on = step >= first_effect
        loss = model(batch).square().mean() + layer.local_loss
        with monkeypatch.context() as patch:
            if changes and step == steps - 1:
                patch.setitem(globals(), "CHANGED_STEP", rng.randrange(len(layer.steps)))
            loss.backward()
    # The call in which a write through `.data` begins saves its activations, and may be the one reported.
    is_explained = not handle or handle.report.notes or layer.effect == ".data"
    assert is_explained or handle.report.coverage.startswith("recomputed 1 of 1")
    traces = [torch.tensor(TALLY), torch.from_numpy(layer.load), layer.count, torch.rand(1)]
    return [*(weight.grad for weight in model.parameters() if weight.grad is not None), *traces]


@pytest.mark.filterwarnings("ignore:.*is not recomputed, because .*can't be checked")
@pytest.mark.parametrize("seed", range(200))
def test_it_gives_plain_bits_and_after_a_change_those_or_an_error(tmp_path, monkeypatch, seed):
    def attach(model, layer):
        return attach_flushing(model, tmp_path, recompute=LEVELS[seed % 3], layers=[layer])

    allows_rounding = seed % 2 == 1  # As on a GPU.
    monkeypatch.setattr(inspection, "may_round_differently", lambda *_: allows_rounding)
    expected = gradients(seed, monkeypatch)
    assert_same_bits(gradients(seed, monkeypatch, attach), expected)
    with contextlib.suppress(offload.OffloadError):
        actual = gradients(seed, monkeypatch, attach, changes=True)
        (torch.testing.assert_close if allows_rounding else assert_same_bits)(actual, expected)
