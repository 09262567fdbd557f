"""`attach` on plain modules."""

import copy
import functools
import inspect
import io

import pytest
import torch
from torch import nn

import offload
from offload import attach
from tests.harness.parity import assert_same_bits
from tests.harness.training import attach_flushing, loss_on, tower


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, hidden, interrupt=False):
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        if interrupt:
            raise KeyboardInterrupt
        return hidden.sum()


BATCH = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
SAVED_BYTES = 4 * BATCH.nbytes


@pytest.fixture(params=["method", "partial"])
def model(request):
    """Libraries such as Accelerate put a partial in place of `forward`."""
    model = Tower()
    if request.param == "partial":
        model.forward = functools.partial(Tower.forward, model)
    return model


def step(model, path):
    """Gradients, after a flush through the engine that equal settings share."""
    model.zero_grad()
    loss = model(BATCH)
    offload.to_ssd(path, min_bytes=0).flush()
    loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def test_it_offloads_until_it_is_removed(tmp_path, model):
    attributes = dict(vars(model))
    expected = step(model, tmp_path)
    handle = attach(model, tmp_path, min_bytes=0)
    assert_same_bits(step(model, tmp_path), expected)
    assert handle.stats.bytes_written == handle.stats.bytes_read == SAVED_BYTES
    handle.remove()
    handle.remove()
    assert_same_bits(step(model, tmp_path), expected)
    assert handle.stats.bytes_written == SAVED_BYTES
    assert vars(model) == attributes


def test_a_newer_attach_replaces_the_older(tmp_path, model):
    attributes = dict(vars(model))
    first, second = (attach(model, tmp_path, min_bytes=0) for _ in range(2))
    first.remove()
    step(model, tmp_path)
    second.remove()
    step(model, tmp_path)
    assert (first.stats.bytes_written, second.stats.bytes_written) == (0, SAVED_BYTES)
    assert vars(model) == attributes


def test_as_a_context_manager(tmp_path, model):
    with attach(model, tmp_path, min_bytes=0) as handle:
        step(model, tmp_path)
    step(model, tmp_path)
    assert handle.stats.bytes_read == SAVED_BYTES


def test_a_deep_copy_uses_its_own_weights_and_the_same_handle(tmp_path, model):
    expected = step(model, tmp_path)
    handle = attach(model, tmp_path, min_bytes=0)
    twin = copy.deepcopy(model)
    nn.init.zeros_(model.layers[0].weight)
    assert_same_bits(step(twin, tmp_path), expected)
    assert handle.stats.bytes_written == SAVED_BYTES


def test_a_saved_module_has_no_trace_of_offload(tmp_path, model):
    expected = step(model, tmp_path)
    attach(model, tmp_path, min_bytes=0)
    file = io.BytesIO()
    torch.save(model, file)
    assert b"offload" not in file.getvalue()
    file.seek(0)
    assert_same_bits(step(torch.load(file, weights_only=False), tmp_path), expected)


def test_the_signature_is_kept(tmp_path, model):
    expected = inspect.signature(model.forward)
    attach(model, tmp_path)
    assert inspect.signature(model.forward) == expected


def test_ctrl_c_leaves_no_hooks_behind(tmp_path, model):
    attach(model, tmp_path)
    with pytest.raises(KeyboardInterrupt):
        model(BATCH, interrupt=True)
    assert torch.func.grad(torch.sin)(torch.zeros(())) == 1  # It refuses to run under any hooks.


@pytest.mark.parametrize("compile_first", [True, False])
def test_with_torch_compile(tmp_path, compile_first):
    torch.compiler.reset()
    model = Tower()
    expected = step(model, tmp_path)
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    handle = attach(compiled if compile_first else model, tmp_path, min_bytes=0)
    assert_same_bits(step(compiled, tmp_path), expected)
    assert handle.stats.bytes_written == SAVED_BYTES
    assert len(graphs) == 1


def test_disabled_touches_nothing(tmp_path, model):
    handle = attach(model, tmp_path / "unused", enabled=False)
    model(BATCH).backward()
    assert handle.stats.bytes_kept == {}
    assert not (tmp_path / "unused").exists()


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        ("/mnt/nvme", {}, "needs a torch.nn.Module first, and got str"),
        (nn.ModuleList(), {}, "ModuleList has no forward"),
        (nn.Tanh(), {"kep": 0}, "did you mean keep"),
    ],
)
def test_bad_arguments(tmp_path, module, options, message):
    with pytest.raises(offload.OffloadError, match=message):
        attach(module, tmp_path, **options)


def test_training_through_another_method_gets_one_warning(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    offload.attach(model, tmp_path)
    with pytest.warns(offload.OffloadWarning, match="Sequential is being trained, but its forward") as caught:
        model[1](model[0](torch.ones(4))).sum().backward()
    assert len(caught) == 1


@pytest.mark.parametrize("options", [{}, {"recompute": "all", "tile": 16}], ids=str)
def test_a_forward_that_is_assigned_after_attach_is_wrapped_again(tmp_path, options):
    """A trainer applies Liger's kernels in this way, when its training begins."""
    model = tower()
    handle = attach_flushing(model, tmp_path, **options)
    for module in model.modules():
        vars(module)["forward"] = type(module).forward.__get__(module)
    loss_on(2, 24, 32)(model).backward()
    assert handle.stats.bytes_read
    assert handle.report.coverage == (
        "recomputed 3 of 3 layers; attention stored in 0; tiled 3 MLPs and 3 norms" if options else ""
    )
