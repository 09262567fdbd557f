"""Layers that are built from known parts are tiled within rounding, or refused."""

import contextlib
import copy
import random
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import offload
from tests.harness.tiling import assert_within_rounding

WIDTH, HEADS, TILE = 32, 4, 16
SETTINGS = {"scale": 1.0}


class Layer(nn.Module):
    """`before` and `after` come around its attention, and take the hidden states and the positions."""

    def __init__(self, attend, before=(), after=()):
        super().__init__()
        self.attend, self.before, self.after = attend, before, after
        self.query, self.key_value = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, positions, shift, mask=None):
        inner = hidden + shift[:, None]
        for part in self.before:
            inner = part(inner, positions)
        query = self.query(inner).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        key, value = self.key_value(inner).unflatten(-1, (HEADS, -1)).transpose(1, 2).chunk(2, 1)
        inner = self.out(self.attend(query, key, value, mask).transpose(1, 2).flatten(2))
        for part in self.after:
            inner = part(inner, positions)
        return hidden + inner


def sdpa(**options):
    return lambda *inputs: functional.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)


def distances(length):
    return torch.arange(length)[:, None] - torch.arange(length)


def lengths_of(rows, length):
    return (length - 7 * torch.arange(rows) % (length // 2)).view(rows, 1, 1, 1)


SEAMS = {
    "causal": (sdpa(is_causal=True), lambda rows, length: None),
    "both ways": (sdpa(scale=0.5), lambda rows, length: None),
    "a window both ways": (sdpa(), lambda rows, length: distances(length).abs() < 20),
    "a prefix": (sdpa(), lambda rows, length: (distances(length) >= 0) | (torch.arange(length) < 25)),
    "only earlier tokens": (sdpa(), lambda rows, length: (distances(length) > 3)[None, None]),
    "padded keys": (sdpa(), lambda rows, length: torch.arange(length) < lengths_of(rows, length)),
    "a bias": (
        sdpa(),
        lambda rows, length: torch.where(distances(length) < 0, -3e38, distances(length) / -9),
    ),
}
TOKEN_WISE = [
    lambda h, positions: functional.gelu(h),
    lambda h, positions: functional.layer_norm(h, h.shape[-1:]),
    lambda h, positions: h * positions[..., None].cos(),
    lambda h, positions: h - h.topk(2).values.mean(-1, keepdim=True),
]
WITHIN_ROWS = [
    lambda h, positions: h - h.mean(1, keepdim=True),
    lambda h, positions: h + h.roll(1, 1),
    lambda h, positions: h + 0 * h.cumsum(1),
    lambda h, positions: h * (torch.arange(h.shape[1]) < 55)[:, None],
    lambda h, positions: h * h.shape[1] / 60,
    lambda h, positions: h * (positions - positions[:, :1])[..., None].cos(),
    lambda h, positions: h + functional.scaled_dot_product_attention(*[h[:, None]] * 3)[:, 0],
]
ACROSS_ROWS = [
    lambda h, positions: h + 1e-6 * h.mean(0, keepdim=True),
    lambda h, positions: h / h.abs().amax(),
    lambda h, positions: h + h.flip(0),
]


def inputs_for(rows, length, mask_of=lambda *_: None, device="cpu", dtype=torch.float32):
    torch.manual_seed(1)
    hidden, shift = (
        torch.randn(*shape, WIDTH).to(device, dtype).requires_grad_() for shape in ((rows, length), (rows,))
    )
    mask = mask_of(rows, length)
    return hidden, torch.arange(length)[None].to(device), shift, None if mask is None else mask.to(device)


def gradients(layer, inputs, run=lambda layer, inputs: layer(*inputs)):
    output = run(layer, inputs)
    leaves = inputs[0], inputs[2], *layer.parameters()
    return [output, *torch.autograd.grad(output.float().sin().sum(), leaves)]


def attach(model, path, **options):
    options = {"recompute": "all_but_attention", "tile": TILE, "min_bytes": 0} | options
    return offload.attach(model, path, tile_layers=True, layers=[Layer], **options)


def is_tiled(output):
    return type(output.grad_fn).__name__ == "_TiledLayerBackward"


@contextlib.contextmanager
def allowing_refusal():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(not tiled as a whole|found nothing to tile)")
        yield


@pytest.mark.parametrize("seed", range(42))
def test_random_layers_are_within_rounding_and_tiled_if_they_can_be(tmp_path, seed):
    choose, (attend, mask_of) = random.Random(seed), list(SEAMS.values())[seed % len(SEAMS)]
    mixers = choose.choices([[], WITHIN_ROWS, ACROSS_ROWS][seed % 3], k=min(1, seed % 3))
    parts = choose.choices(TOKEN_WISE[: 3 if mixers else 4], k=2) + mixers
    choose.shuffle(parts)
    rows, length = choose.choice([2, 5] if seed % 3 == 2 else [1, 2, 5]), choose.randint(60, 90)
    layer, inputs = Layer(attend, parts[:1], parts[1:]), inputs_for(rows, length, mask_of)
    expected = gradients(copy.deepcopy(layer), inputs)
    attach(layer, tmp_path, recompute=choose.choice(["all", "all_but_attention"]))
    with allowing_refusal():
        actual = gradients(layer, inputs)
    assert_within_rounding(actual, expected, tolerance=3e-5)
    assert is_tiled(actual[0]) == (not mixers or (mixers[0] in WITHIN_ROWS and rows == 5))


@pytest.mark.parametrize("name", ["causal", "both ways"])
def test_dropout_has_the_same_masks_in_every_pass_and_others_for_each_tile_and_call(tmp_path, name):
    drop = lambda hidden, _: functional.dropout(hidden, 0.5)  # noqa: E731
    layer = Layer(SEAMS[name][0], [drop], [drop]).double()
    hidden, *others = inputs_for(1, 4 * TILE, dtype=torch.float64)
    attach(layer, tmp_path)

    def seeded(hidden):
        torch.manual_seed(0)
        return layer(hidden, *others)

    output, direction = seeded(hidden), torch.randn_like(hidden)
    masks = torch.cat([output == hidden, layer(hidden, *others) == hidden], 1).view(8, -1)
    assert len(masks.unique(dim=0)) == 8
    slope = (seeded(hidden + 1e-6 * direction) - seeded(hidden - 1e-6 * direction)).sum() / 2e-6
    assert is_tiled(output)
    torch.testing.assert_close(
        (torch.autograd.grad(output.sum(), hidden)[0] * direction).sum(), slope.detach()
    )


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        ("FLASH_ATTENTION", "causal"),
        ("CUDNN_ATTENTION", "causal"),
        ("EFFICIENT_ATTENTION", "both ways"),
        ("FLASH_ATTENTION", "only earlier tokens"),
    ],
)
def test_each_of_a_gpus_kernels(tmp_path, plain_cuda, kernel, name):
    attend, mask_of = SEAMS[name]
    layer = Layer(attend).bfloat16()
    expected = gradients(copy.deepcopy(layer).float(), inputs_for(1, 50, mask_of))
    handle = attach(layer.to(plain_cuda), tmp_path, tile=20)
    backends = [getattr(SDPBackend, kernel), SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(backends, set_priority=True):
        actual = gradients(layer, inputs_for(1, 50, mask_of, plain_cuda, torch.bfloat16))
    assert_within_rounding([each.cpu() for each in actual], expected, tolerance=0.02)
    assert is_tiled(actual[0])
    assert "tiled 1 whole layer" in handle.report.coverage


def test_a_retained_graph_works_and_double_backward_raises(tmp_path):
    layer, inputs = Layer(SEAMS["both ways"][0]), inputs_for(2, 50)
    expected = torch.autograd.grad(layer(*inputs).sum(), inputs[0])
    attach(layer, tmp_path)
    loss = layer(*inputs).sum()
    with pytest.raises(offload.OffloadError, match="no double backward"):
        torch.autograd.grad(loss, inputs[0], create_graph=True)
    for keep in (True, False):
        assert_within_rounding(torch.autograd.grad(loss, inputs[0], retain_graph=keep), expected)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("change", ["global", "queries", "attribute"])
def test_a_change_before_backward_is_put_back_or_raises(tmp_path, monkeypatch, change):
    layer, inputs = Layer(SEAMS["causal"][0], [lambda h, _: h * SETTINGS["scale"]]), inputs_for(1, 50)
    expected = torch.autograd.grad(layer(*inputs).sum(), inputs[0])
    attach(layer, tmp_path)
    loss = layer(*inputs).sum()
    if change == "attribute":
        layer.after = [TOKEN_WISE[0]]
        assert_within_rounding(torch.autograd.grad(loss, inputs[0]), expected)
        return
    monkeypatch.setitem(SETTINGS, "scale", 1.001) if change == "global" else layer.query.weight.data.mul_(
        1.001
    )
    with pytest.raises(offload.OffloadError, match="Layer ran differently when its tiles ran again"):
        loss.backward()


def test_a_checkpoint_that_covers_more_than_the_layer_sees_the_same_tiles(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = Layer(SEAMS["causal"][0], [lambda hidden, _: functional.dropout(hidden, 0.5)])

        def forward(self, *inputs):
            run = lambda *inputs: self.layer(*inputs).square()  # noqa: E731
            return checkpoint(run, *inputs, use_reentrant=False) if self.checkpoints else run(*inputs)

    model, results = Model(), []
    handle = attach(model, tmp_path)
    for model.checkpoints in (False, True, True):
        results.append(gradients(model, inputs_for(1, 50)))
        assert_within_rounding(results[-1], results[0], tolerance=0)
    assert "tiled 1 whole layer" in handle.report.coverage


class Sharing(Layer):
    def forward(self, hidden, positions, shift, shared):
        shared["hidden"] = hidden * 2
        return super().forward(hidden, positions, shift)


def test_a_layer_that_writes_to_an_argument_is_refused(tmp_path):
    layer, inputs, shared = Sharing(SEAMS["causal"][0]), inputs_for(1, 50)[:3], {}
    attach(layer, tmp_path)
    with allowing_refusal(), pytest.warns(offload.OffloadWarning, match="it writes to one of its arguments"):
        layer(*inputs, shared)
    assert torch.equal(shared["hidden"], inputs[0] * 2)


def test_a_mask_that_only_a_later_tile_shows_to_be_unfit_is_refused_in_time(tmp_path):
    def mask_of(rows, length):
        return torch.where((distances(length) < 0) | (torch.arange(length)[:, None] == 60), -3e38, 0)

    layer, inputs = Layer(sdpa()), inputs_for(1, 70, mask_of)
    expected = gradients(copy.deepcopy(layer), inputs)
    attach(layer, tmp_path)
    with allowing_refusal(), pytest.warns(offload.OffloadWarning, match="hides all keys from a query"):
        assert_within_rounding(gradients(layer, inputs), expected, tolerance=0)


@pytest.mark.parametrize("holder", ["nobody", "a hook", "a view", "an addition", "the caller"])
@pytest.mark.parametrize("under_dynamo", [False, True])
def test_the_incoming_gradient_is_overwritten_only_if_nobody_else_holds_it(tmp_path, holder, under_dynamo):
    backward = torch._dynamo.run(torch.Tensor.backward) if under_dynamo else torch.Tensor.backward

    def run(layer):
        (leaf, *others), kept, addresses = inputs_for(2, 50), [], []
        other, hidden = leaf.cos(), leaf * 1
        hidden.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
        output, given = layer(hidden, *others), torch.randn_like(leaf)
        keep = {"a hook": kept.append, "a view": lambda gradient: kept.append(gradient[0])}.get(holder, id)
        output.register_hook(lambda gradient: (keep(gradient), addresses.append(gradient.data_ptr()))[1])
        output = output + other if holder == "an addition" else output
        backward(output if holder == "the caller" else output * 2, given)
        return [leaf.grad, given, *kept], addresses[0] == addresses[1]

    layer = Layer(SEAMS["both ways"][0])
    expected, _ = run(layer)
    attach(layer, tmp_path)
    actual, is_overwritten = run(layer)
    assert_within_rounding(actual, expected)
    assert is_overwritten == (holder == "nobody")
