"""Small models that are compiled whole, or a layer at a time, before or after `attach`."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import offload
from tests.harness.architectures import QUICK_INDUCTOR
from tests.harness.parity import assert_same_bits
from tests.harness.tiling import assert_within_rounding
from tests.harness.training import Block, attach_flushing, loss_on, tower, train

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*(torch.jit.script|not a leaf Tensor)")
slow = pytest.mark.slow

LOSS = loss_on(2, 64, 32)
MODULE_TILES = {"recompute": "all", "tile": 32}
LAYER_TILES = {"recompute": "all_but_attention", "tile": 32, "tile_layers": True}


def whole(model, **settings):
    return torch.compile(model, **settings)


def whole_in_place(model, **settings):
    model.compile(**settings)
    return model


def layers(model, **settings):
    for index in range(1, len(model)):
        model[index] = torch.compile(model[index], **settings)
    return model


def layers_in_place(model, **settings):
    for layer in model[1:]:
        layer.compile(**settings)
    return model


def attached(model, path, options, how, /, attach_first=True, **settings):
    """Returns the compiled model and the handle."""
    if attach_first:
        handle = attach_flushing(model, path, **options)
        return how(model, **settings), handle
    model = how(model, **settings)
    return model, attach_flushing(model, path, **options)


def in_any_order(*quick):
    """Runs a test for each way to compile, before and after `attach`. All but the `quick` ones are slow."""
    ways = [
        (how, first) for how in (whole, whole_in_place, layers, layers_in_place) for first in (True, False)
    ]
    return pytest.mark.parametrize(
        ("how", "attach_first"), [pytest.param(*way, marks=() if way in quick else slow) for way in ways]
    )


@in_any_order((whole, True))
def test_recomputed_layers_share_one_graph(tmp_path, backend, how, attach_first):
    model, handle = attached(tower(), tmp_path, {"recompute": "all"}, how, attach_first, backend=backend)
    assert_same_bits(train(model, LOSS), train(tower(), LOSS))
    assert backend.graphs_with("scaled_dot_product") == backend.graphs_with("gelu") == 1
    assert backend.runs >= 2 * 3 * 2  # Steps, layers, and runs of each.
    assert list(handle.report.recomputed) == ["Block (all)"]
    assert handle.stats.bytes_read > 0


@in_any_order((layers_in_place, False))
def test_compiled_modules_run_in_tiles(tmp_path, backend, how, attach_first):
    model, handle = attached(tower(), tmp_path, MODULE_TILES, how, attach_first, backend=backend)
    assert_within_rounding(train(model, LOSS), train(tower(), LOSS))
    # A probe that ran compiled would add graphs for its own shapes.
    assert backend.graphs_with("scaled_dot_product") == backend.graphs_with("gelu") == 1
    assert backend.runs >= 2 * 3 * 4 * 2  # Steps, layers, tiles, and runs of each.
    assert "Sequential" in handle.report.tiled


def test_attention_that_cannot_be_tiled_breaks_no_graph(tmp_path, backend):
    class Attention(nn.Module):
        def forward(self, hidden, tables):
            return (hidden * tables[0]).cumsum(1)

    class Layer(Block):
        def __init__(self, width):
            super().__init__(width)
            self.attention = Attention()

        def forward(self, hidden):
            return self.mlp(self.attention(hidden, (hidden.cos(), hidden.sin())).tanh())

    model, handle = attached(tower(Layer), tmp_path, MODULE_TILES, layers_in_place, backend=backend)
    assert_within_rounding(train(model, LOSS), train(tower(Layer), LOSS))
    (graph,) = (each for each in backend.graphs if "cumsum" in each.code)
    assert "tanh" in graph.code
    assert "Sequential" in handle.report.tiled


@in_any_order((whole_in_place, True))
def test_compiled_layers_run_in_tiles_as_a_whole(tmp_path, backend, how, attach_first):
    model, handle = attached(tower(), tmp_path, LAYER_TILES, how, attach_first, backend=backend)
    assert_within_rounding(train(model, LOSS), train(tower(), LOSS))
    assert backend.graphs_with("gelu") == backend.graphs_with("layer_norm") == 1
    assert backend.runs >= 2 * 3 * 4 * 2
    assert "Block" in handle.report.tiled


@in_any_order((layers, False))
def test_idle_wrappers_break_no_graph(tmp_path, backend, how, attach_first):
    loss, settings = loss_on(4, 256, 32), {"backend": backend, "fullgraph": how in (layers, layers_in_place)}
    model, handle = attached(tower(), tmp_path, {"auto": True}, how, attach_first, **settings)
    results = train(model, loss)
    (graph,) = (each for each in backend.graphs if "gelu" in each.code)
    assert "layer_norm" in graph.code
    assert_same_bits(results, train(layers_in_place(tower(), backend="aot_eager"), loss))
    assert not handle.report.tiled


@pytest.mark.parametrize(("how", "options"), [(whole, {"recompute": "all"}), (layers, MODULE_TILES)])
def test_fullgraph_is_refused_where_the_graph_must_break(tmp_path, backend, how, options):
    model, _ = attached(tower(), tmp_path, options, how, backend=backend, fullgraph=True)
    with pytest.raises(offload.OffloadError, match="is compiled with fullgraph=True"):
        LOSS(model)


@slow
@pytest.mark.parametrize("options", [{"recompute": "all"}, MODULE_TILES, LAYER_TILES])
def test_a_second_run_keeps_its_graph_when_another_length_comes_between(tmp_path, backend, options):
    def loss(model):
        return LOSS(model) + loss_on(2, 77, 32)(model) + loss_on(3, 90, 32)(model)

    model, _ = attached(tower(), tmp_path, options, whole, backend=backend)
    assert_within_rounding(train(model, loss), train(tower(), loss))


@slow
def test_the_users_options_apply(tmp_path, backend):
    model, _ = attached(tower(), tmp_path, {"recompute": "all"}, whole, backend=backend, dynamic=True)
    counts = []
    for length in (20, 30, 40):
        loss_on(2, length, 32)(model).backward()
        counts.append(backend.graphs_with("gelu"))
    assert 0 < counts[0] == counts[-1]


@slow
def test_streamed_weights(tmp_path, backend):
    def frozen():
        model = tower()
        for weight in model[1:].parameters():
            weight.requires_grad_(weight.dim() == 1)
        return model

    model, handle = attached(frozen(), tmp_path, {"stream_weights": True}, whole, backend=backend)
    assert_same_bits(train(model, LOSS), train(frozen(), LOSS))
    assert backend.graphs_with("gelu") == 1
    assert handle.stats.weight_bytes_read > 0


@slow
@pytest.mark.parametrize("options", [{"tile": 32}, {"recompute": "all"}])
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:.*checkpoints it already")
def test_layers_in_the_models_own_checkpoints_are_compiled(tmp_path, backend, options, use_reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, hidden):
            for layer in self:
                hidden = checkpoint(layer, hidden, use_reentrant=use_reentrant)
            return hidden

    def loss(model):
        return model(torch.linspace(-1, 1, 4096).view(2, 64, 32).requires_grad_()).square().mean()

    model, _ = attached(Checkpointed(*tower()), tmp_path, options, whole, backend=backend)
    assert_within_rounding(train(model, loss), train(tower(), loss))
    assert backend.graphs_with("gelu")


@slow
def test_a_layer_that_the_user_has_kept_from_the_compiler_stays_so(tmp_path, backend):
    class Disabling(nn.Sequential):
        @torch.compiler.disable
        def forward(self, hidden):
            return super().forward(hidden)

    model, handle = attached(Disabling(*tower()), tmp_path, {"recompute": "all"}, whole, backend=backend)
    LOSS(model).backward()
    assert handle.report.recomputed
    assert not backend.graphs


@slow
def test_layers_that_need_their_own_graphs_pass_the_recompile_limit(tmp_path, backend):
    model = tower(depth=4)
    for number, layer in enumerate(model[1:], 1):
        layer.norm.eps = number * 1e-5
    model, _ = attached(model, tmp_path, {"recompute": "all"}, whole, backend=backend, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        LOSS(model).backward()
        assert torch._dynamo.config.recompile_limit == 2
    assert backend.graphs_with("gelu") == 4


@slow
def test_a_tile_that_uses_a_tensor_from_outside(tmp_path, backend):
    class Scaled(Block):
        def forward(self, hidden):
            scale = self.out.bias.exp()
            self.mlp[1].forward = lambda middle: middle.tanh() * scale.sum()
            return super().forward(hidden)

    model, handle = attached(tower(Scaled), tmp_path, {"tile": 32}, whole, backend=backend)
    assert_within_rounding(train(model, LOSS, steps=1), train(tower(Scaled), LOSS, steps=1))
    assert "Sequential" in handle.report.tiled


@slow
@pytest.mark.parametrize("how", [whole, layers, layers_in_place])
def test_a_copy_and_the_detached_model_train(tmp_path, backend, how):
    model, handle = attached(tower(), tmp_path, MODULE_TILES, how, attach_first=False, backend=backend)
    model._forward_hooks.clear()
    LOSS(model).backward()
    model.zero_grad()
    expected = train(tower(), LOSS)
    assert_within_rounding(train(copy.deepcopy(model), LOSS), expected)
    handle.remove()
    backend.forget_runs()
    assert_same_bits(train(model, LOSS), expected)
    assert 0 < backend.runs <= 2 * 3 * 2  # Dynamo still has each layer in two graphs, but no tiles run.


@pytest.mark.parametrize("settings", [{"mode": "reduce-overhead"}, {"backend": "cudagraphs"}])
@slow
def test_cuda_graphs_are_refused(tmp_path, backend, plain_cuda, settings):
    model, _ = attached(tower().to(plain_cuda), tmp_path, {"recompute": "all"}, layers_in_place, **settings)
    with pytest.raises(offload.OffloadError, match="is compiled with CUDA graphs"):
        loss_on(2, 64, 32, device=plain_cuda)(model)


@slow
@pytest.mark.parametrize("options", [MODULE_TILES, LAYER_TILES])
@pytest.mark.parametrize("dropout", [0, 0.2])
def test_with_inductor(tmp_path, backend, options, dropout):
    def build():
        model = tower(depth=2)
        for layer in model[1:]:
            layer.mlp.append(nn.Dropout(dropout))
        return model

    loss = loss_on(2, 75, 32)  # The last tile is shorter, and gets a graph for any length.
    model, handle = attached(build(), tmp_path, options, whole, options=QUICK_INDUCTOR)
    results = train(model, loss, autocast=bool(dropout))  # Backward checks that the masks repeat.
    if not dropout:
        assert_within_rounding(results, train(build(), loss))
    assert handle.report.tiled
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
