"""A probe runs a GPU's kernels on a sample, and must neither crash them nor mistune them."""

import contextvars
import types

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import offload
from offload.tiling.sizes import tokens_to_measure
from tests.harness.tiling import WIDTH, Mlp, assert_refused, attach, compare, tokens, train

LENGTH = 100
BOUNDS = torch.tensor([0, 60, LENGTH], dtype=torch.int32)
PACKING = contextvars.ContextVar("packing", default=BOUNDS)


def packed_kernel(hidden, bounds, overruns):
    """Like a Triton kernel, it takes the address of its lengths, and trusts them."""
    bounds.data_ptr()
    overruns.append(hidden.shape[-2] < LENGTH)
    return hidden


class Packed(Mlp):
    def forward(self, hidden, bounds):
        self.middle(hidden.shape[-2] < LENGTH)  # Like a C++ extension, it shows no sign of using `bounds`.
        return self.down(self.up(hidden).tanh())


@pytest.mark.parametrize("bounds", [BOUNDS, LENGTH], ids=["tensor", "number"])
def test_lengths_in_an_argument_stop_the_probe_before_it_runs(tmp_path, bounds):
    overruns = []
    model = Packed(overruns.append)
    handle = attach(model, tmp_path)
    with pytest.warns(match="found nothing to tile.*indices or lengths"):
        model(tokens(1, LENGTH), bounds).sum().backward()
    assert overruns == [False]
    assert not handle.report.tiled


@pytest.mark.parametrize("source", ["attribute", "buffer", "closure", "global", "context", "list"])
def test_lengths_from_elsewhere_reach_no_kernel_with_a_sample(tmp_path, source):
    overruns, enclosed = [], BOUNDS.clone()
    finders = {
        "attribute": lambda mlp: mlp.packing.bounds,
        "buffer": lambda mlp: mlp.bounds,
        "closure": lambda _: enclosed,
        "global": lambda _: BOUNDS,
        "context": lambda _: PACKING.get(),
        "list": lambda _: torch.tensor([0, 60, LENGTH]),
    }
    record = types.SimpleNamespace(append=overruns.append)  # The probe can't undo this.

    def program(attach):
        model = Mlp(lambda mlp, hidden: packed_kernel(hidden, finders[source](mlp), record))
        model.packing = types.SimpleNamespace(bounds=BOUNDS) if source == "attribute" else None
        model.register_buffer("bounds", BOUNDS if source == "buffer" else None)
        return train(attach(model), tokens(1, LENGTH))

    assert_refused(compare(program, tmp_path, tolerance=0), "indices or lengths")
    assert overruns == [False, False]


INDEXING = {
    "index_select": lambda h, index: h.index_select(1, index),
    "subscript": lambda h, index: h[:, index],
    "after a mask": lambda h, index: h[torch.ones(1, dtype=torch.bool), index],
    "from the end": lambda h, index: h[:, -index],
    "gather": lambda h, index: h.gather(1, index.view(1, -1, 1)),
    "embedding": lambda h, index: functional.embedding(index, h[0]),
    "take": lambda h, index: h.take(index * h.shape[-1]),
}


@pytest.mark.parametrize("name", INDEXING)
def test_indices_that_a_module_computes_are_checked_before_the_operator_runs(tmp_path, name):
    def middle(_, hidden):
        return hidden + INDEXING[name](hidden, torch.full((1,), LENGTH - 1)).mean()

    report = compare(lambda attach: train(attach(Mlp(middle)), tokens(1, LENGTH)), tmp_path, tolerance=0)
    assert_refused(report, "indices or lengths")  # The operator's own IndexError would give another reason.


class Neighbours(Mlp):
    def forward(self, hidden, neighbours):
        self.middle(int(neighbours.max()) >= len(hidden))
        return self.down(self.up(hidden).tanh())[neighbours].mean(1)


def test_indices_that_come_with_each_token_fit_the_sample(tmp_path):
    overruns = []

    def program(attach):
        model, hidden = attach(Neighbours(overruns.append)), tokens(LENGTH)
        model(hidden, torch.randint(LENGTH, (LENGTH, 3))).square().mean().backward()
        return [hidden.grad]

    assert not compare(program, tmp_path, tolerance=0).tiled
    assert len(overruns) > 2
    assert not any(overruns)


def test_integers_that_describe_features_or_weights_stop_no_tiles(tmp_path):
    def program(attach):
        model = Mlp(lambda mlp, hidden: hidden[..., mlp.order] * (mlp.packed & 15)[0] * mlp.steps)
        model.register_buffer("order", torch.randperm(4 * WIDTH))
        model.register_buffer("packed", torch.randint(2**31, (4, 4 * WIDTH), dtype=torch.int32))
        model.register_buffer("steps", torch.tensor(50))
        return train(attach(model), tokens(1, LENGTH))

    assert "Mlp" in compare(program, tmp_path).tiled


class Autotuned(torch.autograd.Function):
    """Like Triton's autotuner, it allocates a large buffer at its first launch with each key."""

    launches = None

    @staticmethod
    def forward(ctx, hidden):
        if Autotuned.launches("forward", hidden):
            torch.empty(1 << 22)
        return hidden * 2

    @staticmethod
    def backward(ctx, gradient):
        Autotuned.launches("backward", gradient)
        return gradient * 2


@pytest.mark.parametrize("tile", [True, 128])
@pytest.mark.parametrize("key_has_length", [False, True])
def test_autotuning_hides_no_temporaries_and_happens_on_a_long_sample(tmp_path, tile, key_has_length):
    lengths = {}

    def is_first_launch(kernel, tensor):
        length = tensor.shape[:-1].numel()
        key = kernel, key_has_length and length
        return key not in lengths and lengths.setdefault(key, length)

    # The probe leaves what Triton's own code keeps alone.
    Autotuned.launches = types.FunctionType(
        is_first_launch.__code__, {"__name__": "triton"}, closure=is_first_launch.__closure__
    )
    model = Mlp(lambda _, hidden: Autotuned.apply(hidden))
    handle = attach(model, tmp_path, tile=tile)
    train(model, tokens(2, 4500))
    assert "Mlp" in handle.report.tiled
    for kernel in ("forward", "backward"):
        assert next(length for key, length in lengths.items() if key[0] == kernel) >= 128


def test_a_gpu_measures_on_about_a_tile():
    assert [tokens_to_measure(each, torch.device("cuda")) for each in (300, 4096, 500_000)] == [
        128,
        512,
        1024,
    ]


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_cross_attention_is_tiled_whatever_its_kernel_pads(tmp_path, plain_cuda, kernel):
    def attend(_, hidden):
        return functional.scaled_dot_product_attention(hidden[:, None], text, text)[:, 0]

    def program(attach):
        hidden = tokens(1, 40).to(text).detach().requires_grad_()
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            return train(attach(Mlp(attend).to(text)), hidden)

    text = torch.randn(1, 1, 8, 4 * WIDTH).to(plain_cuda, torch.bfloat16)
    assert "Mlp" in compare(program, tmp_path, tolerance=0.03).tiled


def test_a_kernel_that_needs_a_multiple_of_16_tokens_is_tiled(tmp_path):
    def like_float8(_, hidden):
        if hidden.shape[:-1].numel() % 16:
            raise RuntimeError("Expected trailing dimension of mat1 to be divisible by 16")
        return hidden

    report = compare(lambda attach: train(attach(Mlp(like_float8)), tokens(2, 128)), tmp_path, tile=64)
    assert "Mlp" in report.tiled


def test_a_gpu_that_repeats_its_bits_is_checked_exactly(tmp_path, plain_cuda):
    model = Mlp().to(plain_cuda)
    attach(model, tmp_path)
    loss = model(tokens().to(plain_cuda)).sum()
    model.down.bias.data[0] += 1e-5
    with pytest.raises(offload.OffloadError, match="Mlp ran differently"):
        loss.backward()
