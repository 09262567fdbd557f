"""`torch.compile` and selective checkpointing. The reference is the same compiled code with no hooks."""

import functools
import inspect

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import offload
from tests.harness import standin
from tests.harness.architectures import QUICK_INDUCTOR
from tests.harness.parity import CACHE_BYPASSES_HOOKS, assert_parity, assert_same_bits, gradients
from tests.harness.scenarios import IN_PLACE_ERROR, NBYTES, assert_same_error, finish, fresh

WIDTH = 32
DEPTH = 3

pytestmark = pytest.mark.filterwarnings(
    "ignore:(?s).*(torch.jit.script|not a leaf Tensor|respect_saved_tensors_hooks)"
)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


@pytest.fixture
def model():
    torch.compiler.reset()
    yield nn.Sequential(*(Layer() for _ in range(DEPTH)))
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("scope", ["whole", "per-block"])
@pytest.mark.slow
def test_a_compiled_model(tmp_path, model, scope, backend):
    options = QUICK_INDUCTOR if backend == "inductor" else None
    for module in [model] if scope == "whole" else model:
        module.compile(backend=backend, fullgraph=True, options=options)
    x = fresh()
    stats = assert_parity(lambda: model(x.view(-1, WIDTH) + 1).sum(), [x, *model.parameters()], tmp_path)
    # Each layer's input and its ReLU's output.
    assert stats.bytes_read >= 2 * DEPTH * NBYTES


def test_the_with_inside_a_compiled_function(tmp_path, model):
    x, leaves = fresh(), list(model.parameters())

    @torch.compile(backend="aot_eager")
    def forward(ssd):
        with ssd:
            loss = model(x.view(-1, WIDTH) + 1).sum()
        ssd.flush()
        return loss

    ssd = offload.to_ssd(tmp_path, min_bytes=0)
    offloaded = gradients(lambda: forward(ssd), leaves)
    assert_same_bits(offloaded, gradients(lambda: forward(offload.to_ssd(enabled=False)), leaves))
    assert ssd.stats.bytes_read >= 2 * DEPTH * NBYTES


def test_a_change_in_place_raises_in_compiled_code_too(tmp_path):
    sine = torch.compile(lambda x: x.sin(), backend="aot_eager")

    def scenario(ssd):
        x = fresh()
        with ssd:
            hidden = x + 1
            y = sine(hidden)
        hidden.add_(1)
        del hidden
        return finish(ssd, y, x)

    assert assert_same_error(scenario, tmp_path, IN_PLACE_ERROR).bytes_written == NBYTES


def checkpointed_selectively(model, x, **options):
    options = CACHE_BYPASSES_HOOKS | options
    products = [torch.ops.aten.addmm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, products)
    hidden = x.view(-1, WIDTH) + 1
    for layer in model:
        hidden = checkpoint(layer, hidden, use_reentrant=False, context_fn=contexts, **options)
    return hidden.sum()


def test_selective_checkpointing_offloads_the_layer_inputs(tmp_path, model):
    x = fresh()
    stats = assert_parity(lambda: checkpointed_selectively(model, x), [x, *model.parameters()], tmp_path)
    assert stats.bytes_read == DEPTH * NBYTES


@pytest.mark.skipif(
    "respect_saved_tensors_hooks" not in inspect.signature(checkpoint).parameters,
    reason="this torch hides the cache from all hooks",
)
def test_selective_checkpointing_offloads_its_cache_too_when_asked(tmp_path, model):
    x = fresh()
    forward = functools.partial(checkpointed_selectively, model, x, respect_saved_tensors_hooks=True)
    stats = assert_parity(forward, [x, *model.parameters()], tmp_path)
    assert stats.bytes_written == 3 * DEPTH * NBYTES
    assert stats.bytes_read >= 2 * DEPTH * NBYTES


def test_selective_checkpointing_inside_a_compiled_graph(tmp_path, model):
    x = fresh()
    forward = torch.compile(checkpointed_selectively, backend="aot_eager")
    stats = assert_parity(lambda: forward(model, x), [x, *model.parameters()], tmp_path)
    assert stats.bytes_read >= DEPTH * NBYTES


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_blocks_compiled_for_cuda(tmp_path, model, plain_cuda, backend):
    if backend == "inductor" and standin.is_loaded():
        pytest.skip("the stand-in can't run Triton kernels")
    for layer in model.to(plain_cuda):
        layer.compile(backend=backend, fullgraph=True)
    x = fresh(plain_cuda)
    stats = assert_parity(lambda: model(x.view(-1, WIDTH) + 1).sum(), [x, *model.parameters()], tmp_path)
    assert stats.bytes_read >= DEPTH * NBYTES
