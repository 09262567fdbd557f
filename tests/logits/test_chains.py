"""Random chains of operations give lazy logits the values and gradients of real ones.

Each operation takes the tensor so far and a `Draw`, which has a second model's logits in the same shape and
makes seeded operands. All have the vocabulary last.
"""

import random

import pytest
import torch
from torch.nn import functional

from offload.tiling.logits.lazy import LazyLogits
from tests.harness.tiling import assert_within_rounding
from tests.logits.small import Gpt, attached, gradients, words


class Draw:
    def __init__(self, seed, other):
        self.other = other
        self.generator = torch.Generator().manual_seed(seed)
        self.learnt = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def below(self, limit, *shape):
        return torch.randint(limit, shape, generator=self.generator)

    def labels(self, x):
        return self.below(x.shape[-1], *x.shape[:-1])

    def some_labels(self, x):
        labels = self.labels(x)
        labels.view(-1)[1::3] = -100
        return labels

    def mask(self, *shape):
        mask = self.normal(*shape) > -0.5
        mask.view(-1)[0] = True
        return mask


def reuses_its_operand(x, draw):
    shift = draw.normal(*x.shape[:-1], 1)
    shifted = x + shift
    shift.zero_()
    return shifted


def without_gradient(x, _):
    with torch.no_grad():
        part = x.tanh()
    return x * part


def in_inference_mode(x, _):
    with torch.inference_mode():
        part = x.sigmoid()
    return x + part


FOR_EACH_TOKEN = {
    "scale": lambda x, _: 2 - x / 1.7,
    "soft cap": lambda x, _: torch.tanh(x / 3) * 3,
    "log_softmax": lambda x, _: functional.log_softmax(x, dim=-1),
    "softmax": lambda x, _: x.softmax(x.dim() - 1) * 9,
    "cast": lambda x, _: x.to(device=x.device, dtype=torch.float32, copy=True).double().contiguous(),
    "bias": lambda x, draw: x + draw.normal(x.shape[-1]),
    "learnt temperature": lambda x, draw: x / draw.learnt.exp(),
    "shift for each token": reuses_its_operand,
    "weight for each row": lambda x, draw: draw.normal(len(x), *[1] * (x.dim() - 1)) * x,
    "ordinary logits": lambda x, draw: x - draw.normal(*x.shape) * draw.learnt,
    "masked words": lambda x, draw: x.masked_fill(~draw.mask(x.shape[-1]), -4.0),
    "where": lambda x, _: torch.where(x > 0.1, x, 0.2 * x),
    "centred": lambda x, _: x - x.logsumexp(-1, keepdim=True),
    "normalized": lambda x, _: functional.normalize(x, dim=-1),
    "cumsum": lambda x, _: x.cumsum(-1) / 7,
    "detached part": lambda x, _: x * x.detach().cos(),
    "no_grad part": without_gradient,
    "inference part": in_inference_mode,
    "scatter": lambda x, draw: x.scatter(-1, draw.labels(x).unsqueeze(-1), 0.5),
    "other model": lambda x, draw: x - 0.5 * draw.other.log_softmax(-1),
    "mixture": lambda x, draw: torch.stack([x, draw.other]).logsumexp(0),
    "divergences": lambda x, draw: functional.kl_div(x, draw.other.softmax(-1), reduction="none"),
}
# These are applied to the other model's logits too.
OF_TOKENS = {
    "shift": lambda x, _: x[..., :-1, :] if x.shape[-2] > 1 else x,
    "difference of neighbours": lambda x, _: x[..., 1:, :] - x[..., :-1, :] if x.shape[-2] > 1 else x,
    "every other": lambda x, _: x[::2],
    "one row": lambda x, _: x[-1] if x.dim() > 2 else x,
    "flat": lambda x, _: x.reshape(-1, x.shape[-1]),
    "new dimension": lambda x, _: x.unsqueeze(0).flatten(0, 1)[None] if x.dim() < 4 else x,
    "transposed": lambda x, _: x.transpose(0, -2),
    "chunk": lambda x, _: x.chunk(2)[-1],
    "mask": lambda x, draw: x[draw.mask(*x.shape[:-1])],
    "repeated rows": lambda x, draw: x[draw.below(len(x), 5)],
    "fewer words": lambda x, _: x[..., : x.shape[-1] - 2],
}


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


def write_through_a_view(x, _):
    x = x * 1
    earlier, view = x + 1, x[..., 3]
    view.zero_()
    return x * earlier


def dropout(x, draw):
    torch.manual_seed(int(draw.below(99, 1)))
    return functional.dropout(x.contiguous(), 0.3)


NEED_WHOLE = {
    "softmax of tokens": lambda x, _: x.softmax(0),
    "cumsum of tokens": lambda x, _: x.cumsum(-2) / 5,
    "rolled": lambda x, _: x.roll(1),
    "mean of tokens": lambda x, _: x - x.mean(-2, keepdim=True),
    "renorm": lambda x, _: x.renorm(2, -1, 0.5),
    "scrambled": lambda x, _: x.reshape(x.shape[-1], -1).t().reshape(x.shape),
    "scatter to the first token": lambda x, draw: x.scatter(-1, draw.below(9, *[1] * x.dim()), 0.5),
    "product": lambda x, draw: x @ draw.normal(x.shape[-1], x.shape[-1]) / 7,
    "in place": lambda x, _: (x + 1).div_(2),
    "write through a view": write_through_a_view,
    "dropout": dropout,
    "custom function": lambda x, _: Cube.apply(x.tanh()),
}


def flat(x):
    return x.reshape(-1, x.shape[-1])


def soft_targets(x, draw):
    return functional.cross_entropy(flat(x), flat(draw.other).softmax(-1))


def weighted_loss(x, draw):
    labels, weight = draw.some_labels(x).flatten(), draw.normal(x.shape[-1]).exp()
    return functional.cross_entropy(flat(x), labels, weight, label_smoothing=0.1)


def classes_second(x, draw):
    return functional.cross_entropy(x.movedim(-1, 1), draw.some_labels(x), reduction="none")


def indexed_by_labels(x, draw):
    return flat(x)[torch.arange(len(flat(x))), draw.labels(x).flatten() - 2]


RESULTS = {
    "gather": lambda x, draw: x.gather(-1, draw.labels(x).unsqueeze(-1)).masked_fill_(draw.mask(1) ^ True, 0),
    "z-loss": lambda x, _: x.logsumexp(dim=-1).square().mean(),
    "entropy": lambda x, _: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1),
    "argmax": lambda x, draw: (x + draw.normal(x.shape[-1]) / 99).argmax(-1),
    "topk": lambda x, draw: torch.mul(*(x + draw.normal(x.shape[-1]) / 99).topk(3)),
    "variance": lambda x, _: x.var(-1),
    "total": lambda x, _: x.square().sum() + x.mean() + x.sum((0, -1)).sum(),
    "checks": lambda x, _: x.isnan().any() + x.detach().max(),
    "two words": lambda x, _: x[..., [1, -1]] + x[..., 4].exp()[..., None],
    "indexed by labels": indexed_by_labels,
    "cross-entropy": lambda x, draw: functional.cross_entropy(flat(x), draw.some_labels(x).flatten()),
    "weighted": weighted_loss,
    "classes second": classes_second,
    "soft targets": soft_targets,
    "nll": lambda x, draw: functional.nll_loss(flat(x), draw.some_labels(x).flatten(), reduction="sum"),
    "divergence": lambda x, draw: functional.kl_div(x, draw.other, reduction="batchmean", log_target=True),
    "ordinary student": lambda x, draw: functional.kl_div(
        draw.normal(*x.shape), x.softmax(-1), reduction="sum"
    ),
    "squared error": lambda x, draw: functional.mse_loss(x, draw.other),
}
OPERATIONS = FOR_EACH_TOKEN | OF_TOKENS | NEED_WHOLE


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two models as they are, and the same two with tiles of different sizes."""
    path = tmp_path_factory.mktemp("scratch")
    return (Gpt(0), Gpt(1)), (attached(Gpt(0), path), attached(Gpt(1), path, tile=9))


def run(models, seed, chain, results):
    shape = random.Random(seed).choice([(3, 14), (1, 37), (40,), (2, 3, 7)])
    x = models[0](words(*shape))
    with [torch.enable_grad, torch.no_grad, torch.inference_mode][seed % 3]():
        draw = Draw(seed, models[1](words(*shape)))
    if seed % 3 == 2 and not isinstance(draw.other, LazyLogits):
        draw.other = draw.other.clone()  # Backward can't use a tensor that was made in inference mode.
    for name in chain:
        if name in OF_TOKENS:
            draw.other = OF_TOKENS[name](draw.other, Draw(seed, None))
        x = OPERATIONS[name](x, Draw(seed, None) if name in OF_TOKENS else draw)
    values = [RESULTS[name](x, draw) for name in results]
    loss = sum((each * draw.normal(*each.shape)).sum() for each in values)
    if loss.requires_grad:
        loss.backward()
    return values, [draw.learnt.grad, *gradients(*models)]


def assert_same_as_real(models, seed, chain, results):
    (values, gradients), (wanted_values, wanted) = (run(each, seed, chain, results) for each in models[::-1])
    for value, wanted_value in zip(values, wanted_values, strict=True):
        assert (type(value), value.requires_grad) == (torch.Tensor, wanted_value.requires_grad)
        torch.testing.assert_close(value, wanted_value, rtol=1e-6, atol=1e-6)
    assert_within_rounding(gradients, wanted, 1e-6)


@pytest.mark.parametrize("seed", range(90))
def test_a_chain_that_treats_each_token_alone_never_makes_whole_logits(models, made_whole, seed):
    choose = random.Random(seed)
    chain = choose.choices([*FOR_EACH_TOKEN, *OF_TOKENS], k=choose.randint(1, 5))
    assert_same_as_real(models, seed, chain, choose.sample(list(RESULTS), 2))
    assert not made_whole, chain


@pytest.mark.parametrize("seed", range(60))
def test_any_other_chain_gets_the_real_logits(models, seed):
    choose = random.Random(seed)
    chain = choose.choices(list(OPERATIONS), k=choose.randint(0, 4))
    chain.insert(choose.randint(0, len(chain)), list(NEED_WHOLE)[seed % len(NEED_WHOLE)])
    assert_same_as_real(models, seed, chain, choose.sample(list(RESULTS), 2))


def test_the_models_in_these_tests_have_lazy_logits(models):
    assert all(isinstance(model(words()), LazyLogits) for model in models[1])
