"""Every level of `recompute` gives plain training's bits, and recomputes what it says."""

import copy
import io
import random
import types
import weakref

import pytest
import torch
from torch import nn

import offload
from offload._torch.interception import is_intercepted
from tests.harness.architectures import QUICK_INDUCTOR, TRANSFORMERS, build_transformer
from tests.harness.backend_tools import require
from tests.harness.leaks import nothing_left_behind
from tests.harness.parity import assert_same_bits
from tests.harness.training import (
    LEVELS,
    Block,
    Log,
    OperatorCounter,
    assert_trains_alike,
    attach_flushing,
    loss_on,
    tower,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*deprecated")
each_level = pytest.mark.parametrize("level", LEVELS)
LOSS = loss_on(2, 24, 32)
FLASH = "_scaled_dot_product_flash_attention_for_cpu"


@pytest.mark.parametrize("level", [*LEVELS, "auto"])
@pytest.mark.parametrize("style", ["", "lora autocast"])
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformer(tmp_path, name, style, level):
    model, batch = build_transformer(name, style)
    model.config.use_cache = True
    extras = {"output_router_logits": True} if name == "mixtral" else {}
    settings = {"autocast": bool(style), "micro_batches": 1 + bool(style)}
    handle = assert_trains_alike(
        model, lambda model: model(**batch, **extras).loss, tmp_path, {"recompute": level}, **settings
    )
    assert not handle.report.notes
    assert bool(handle.report.recomputed) == (level != "auto")


@each_level
def test_a_cnn_with_batch_norm(tmp_path, level):
    resnet = pytest.importorskip("torchvision.models.resnet")
    model = resnet.ResNet(resnet.BasicBlock, [2, 2, 1, 1], num_classes=4)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 4)
    assert assert_trains_alike(model, loss_on(2, 3, 16, 16), tmp_path, {"recompute": level}).report.recomputed


@each_level
@pytest.mark.parametrize(
    "options", [{}, {"host": "1MiB"}, {"backend": "kvikio"}, {"backend": "dali"}], ids=str
)
@pytest.mark.usefixtures("deterministic")
def test_on_cuda(tmp_path, plain_cuda, level, options):
    require(options.get("backend"))
    model = tower(Noisy, depth=2).to(plain_cuda)
    loss = loss_on(2, 8, 32, device=plain_cuda)
    assert assert_trains_alike(model, loss, tmp_path, {"recompute": level, **options}).report.recomputed


class Unfused(Block):
    def attend(self, query, key, value):
        return (query @ key.mT).softmax(-1) @ value


def operators_in_backward(block, path, level):
    model = tower(block)
    handle = attach_flushing(model, path, recompute=level)
    LOSS(model).backward()
    loss = LOSS(model)
    with OperatorCounter() as counter:
        loss.backward()
    return counter.calls, handle.stats.bytes_written // 2


@pytest.mark.parametrize(
    ("level", "products", "attentions", "hidden_states"),
    [("cheap", 0, 0, 1 + 3 + 1 + 1 + 4), ("all_but_attention", 3, 0, 1 + 1), ("all", 3, 1, 1)],
)
def test_each_level_recomputes_what_it_says_and_no_more(tmp_path, level, products, attentions, hidden_states):
    calls, written = operators_in_backward(Block, tmp_path, level)
    assert [calls[name] for name in ("addmm", FLASH, "gelu")] == [3 * products, 3 * attentions, 3]
    log_sums = 0 if attentions else 2 * 24 * 4
    assert written == 3 * (hidden_states * 2 * 24 * 32 * 4 + log_sums)


@pytest.mark.parametrize(("level", "hidden_states"), [("cheap", 10), ("all_but_attention", 2)])
def test_the_scores_of_an_unfused_attention_are_not_stored(tmp_path, level, hidden_states):
    calls, written = operators_in_backward(Unfused, tmp_path, level)
    assert calls["bmm"] - operators_in_backward(Unfused, tmp_path, "none")[0]["bmm"] == 3
    assert written == 3 * hidden_states * 2 * 24 * 32 * 4


class Spied(Block):
    """Notes whether a dispatch mode is on, which costs time for every operator."""

    modes_seen = None
    attention = Block.attend

    def attend(self, query, key, value):
        self.modes_seen.append(is_intercepted())
        return self.attention(query, key, value)


def test_a_fused_attention_is_stored_with_no_dispatch_mode(tmp_path, device, monkeypatch):
    monkeypatch.setattr(Spied, "modes_seen", Log())
    model, loss = tower(Spied).to(device), loss_on(2, 24, 32, device=device)
    expected = train(copy.deepcopy(model), loss)
    handle = attach_flushing(model, tmp_path, recompute="all_but_attention")
    actual = train(model, loss)
    assert_same_bits(actual, expected)
    assert "attention stored in 3" in handle.report.coverage
    assert Spied.modes_seen.items[-6:] == [False] * 6


def test_attention_is_found_again_when_its_kernel_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(Spied, "modes_seen", Log())
    model = tower(Spied)
    handle = attach_flushing(model, tmp_path, recompute="all_but_attention")
    train(model, LOSS)
    monkeypatch.setattr(Spied, "attention", Unfused.attend)
    model.zero_grad()
    twin = tower(Spied)
    twin.load_state_dict(model.state_dict())
    assert_same_bits(train(model, LOSS), train(twin, LOSS))
    assert "attention stored in 3" in handle.report.coverage


class ReturnsScores(Block):
    scale = types.SimpleNamespace(value=1.0)
    after_mlp = staticmethod(lambda layer, hidden, wide: None)

    def forward(self, hidden):
        query, key, value = self.qkv(self.norm(hidden)).chunk(3, -1)
        scores = (query @ key.mT).softmax(-1)
        wide = self.mlp[0](hidden + self.out(scores @ value)) * ReturnsScores.scale.value
        output, wide = self.mlp[2](wide.tanh() * wide), weakref.ref(wide.untyped_storage())
        self.after_mlp(self, hidden, wide)
        return output, scores


class KeepsScores(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layers = nn.Linear(32, 32), nn.ModuleList(ReturnsScores(32) for _ in range(3))

    def forward(self, hidden):
        outputs = [self.first(hidden)]
        for layer in self.layers:
            outputs = layer(outputs[0])
        return outputs[0]


LONG_LOSS = loss_on(2, 48, 32)


def test_a_layer_holds_no_activations_beside_the_previous_layers_scores(tmp_path, monkeypatch):
    model, held = KeepsScores(), []
    assert_trains_alike(model, LONG_LOSS, tmp_path, {"recompute": "all_but_attention"})
    note = staticmethod(lambda layer, hidden, wide: held.append(wide() is not None))
    monkeypatch.setattr(ReturnsScores, "after_mlp", note)
    LONG_LOSS(model)
    assert held == [True, False, False]


def test_activations_that_are_not_held_are_still_checked(tmp_path, monkeypatch):
    model = KeepsScores()
    attach_flushing(model, tmp_path, recompute="all")
    train(model, LONG_LOSS, steps=3)
    loss = LONG_LOSS(model)
    monkeypatch.setattr(ReturnsScores.scale, "value", 2.0)
    with pytest.raises(offload.OffloadError, match=r"'layers\.2' ran differently"):
        torch.autograd.grad(loss, list(model.layers[2].parameters()))


def test_a_layer_that_turns_unsafe_after_letting_go_says_so(tmp_path):
    model = KeepsScores()
    model.layers[1].after_mlp = lambda layer, hidden, wide: hidden.data.mul_(2)
    attach_flushing(model, tmp_path, recompute="all")
    with pytest.raises(
        offload.OffloadError, match=r"'layers\.1' can't be recomputed, because it changes its input"
    ):
        LONG_LOSS(model)


@torch.library.custom_op("kernels_9f3a1c::_flash_attn_forward", mutates_args=())
def custom_attention(value: torch.Tensor) -> torch.Tensor:
    return value.cumsum(-2)


custom_attention.register_autograd(lambda ctx, grad: grad.flip(-2).cumsum(-2).flip(-2))


def test_flash_attns_operator_is_known_under_any_namespace(tmp_path):
    class Custom(Block):
        def attend(self, query, key, value):
            return custom_attention(value)

    calls = [operators_in_backward(Custom, tmp_path, level)[0] for level in ("all", "all_but_attention")]
    assert [each["_flash_attn_forward"] for each in calls] == [3, 0]


class Noisy(Block):
    """Has every side effect that can be undone."""

    def __init__(self, width):
        super().__init__(width)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(width, width))
        self.register_buffer("mean", torch.zeros(width))
        self.calls, self.history = 0, []

    def forward(self, hidden):
        self.calls += 1
        self.history.append(self.calls)
        self.mean = 0.5 * self.mean + hidden.detach().mean((0, 1))
        mixed = self.spectral(hidden * self.mean * self.calls * random.random())
        mixed += 1
        return super().forward(nn.functional.dropout(mixed, 0.2))


@each_level
def test_a_second_run_leaves_no_trace(tmp_path, level):
    model = tower(Noisy)
    assert assert_trains_alike(model, LOSS, tmp_path, {"recompute": level}).report.recomputed
    assert (model[1].calls, model[1].history) == (2, [1, 2])


class ChangesInput(Block):
    def forward(self, hidden):
        return super().forward(hidden.mul_(0.5))


class ChangesWeight(Block):
    def __init__(self, width):
        super().__init__(width)
        self.table = nn.Parameter(torch.randn(10_000, width))  # Too large to copy at every call.

    def forward(self, hidden):
        self.table.data.mul_(0.9)
        return super().forward(hidden + self.table[0])


@pytest.mark.parametrize(
    ("block", "cause"), [(ChangesInput, "its input in place"), (ChangesWeight, "a weight")]
)
def test_a_layer_that_is_unsafe_is_not_recomputed(tmp_path, block, cause):
    with pytest.warns(
        offload.OffloadWarning, match=f"{block.__name__} is not recomputed, because it changes {cause}"
    ):
        report = assert_trains_alike(tower(block), LOSS, tmp_path, {"recompute": "cheap"}).report
    assert not report.recomputed
    assert cause in str(report)


@each_level
def test_retained_graphs_and_double_backward(tmp_path, level):
    def gradients(model):
        weights, loss = list(model.parameters()), LOSS(model)
        first = torch.autograd.grad(loss, weights, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), weights, retain_graph=True)
        return [*first, *second, *torch.autograd.grad(loss, weights)]

    model, expected = tower(Unfused), gradients(tower(Unfused))
    handle = attach_flushing(model, tmp_path, recompute=level)
    assert_same_bits(gradients(model), expected)
    assert handle.stats.bytes_read > 0


@each_level
def test_graphs_are_freed_without_the_garbage_collector(tmp_path, level):
    model = tower()
    handle = attach_flushing(model, tmp_path, recompute=level)
    LOSS(model).backward()
    with nothing_left_behind():
        LOSS(model).backward()
        LOSS(model)
    assert handle.stats.bytes_read > 0


def test_keyword_and_nested_inputs_leave_memory(tmp_path):
    class Layer(nn.Linear):
        def forward(self, *, state):
            return super().forward(state["hidden"][0]).sin()

    class Model(nn.ModuleList):
        def forward(self, hidden):
            for layer in self:
                hidden = layer(state={"hidden": [hidden + 1]})
            return hidden

    model = Model(Layer(32, 32) for _ in range(3))
    handle = assert_trains_alike(model, LOSS, tmp_path, {"recompute": "all", "layers": Layer})
    assert handle.stats.bytes_read == 2 * 3 * 2 * 24 * 32 * 4


@pytest.mark.parametrize("reentrant", ["reentrant", "non-reentrant"])
def test_it_takes_over_from_transformers_own_checkpointing(tmp_path, reentrant):
    (model, batch), runs = build_transformer("llama", reentrant), Log()
    model.model.layers[0].mlp.gate_proj.register_forward_hook(lambda *_: runs.append(1))
    handle = attach_flushing(model, tmp_path, recompute="cheap")
    model(**batch).loss.backward()
    assert list(handle.report.recomputed) == ["LlamaDecoderLayer (cheap)"]
    assert len(runs.items) == 3  # The first run, its rehearsal and the second run.
    handle.remove()
    assert model.model.layers[0].gradient_checkpointing
    assert not any("forward" in vars(module) for module in model.modules())


def cache_of(output):
    return next(value for value in output.values() if hasattr(value, "get_seq_length"))


def test_a_cache_is_filled_once_if_asked_for_and_else_refuses_use(tmp_path):
    model, batch = build_transformer("llama")
    model.config.use_cache = True
    attach_flushing(model, tmp_path, recompute="all")
    output = model(**batch, use_cache=True)
    output.loss.backward()
    assert cache_of(output).get_seq_length(1) == 13
    with pytest.raises(offload.OffloadError, match="use_cache=True"):
        cache_of(model(**batch)).update(*torch.zeros(2, 2, 2, 1, 8), 0)
    with torch.no_grad():
        assert cache_of(model(**batch)).get_seq_length(1) == 13


def test_copies_are_recomputed_and_pickles_are_plain(tmp_path):
    model, file = tower(), io.BytesIO()
    handle = offload.attach(model, tmp_path, recompute="all", min_bytes=0)
    torch.save(model, file)
    assert b"offload" not in file.getvalue()
    assert_same_bits(train(copy.deepcopy(model), LOSS), train(tower(), LOSS))
    assert handle.report.recomputed
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    ("backend", "level"),
    [
        *(("aot_eager", level) for level in LEVELS),
        pytest.param("inductor", "all_but_attention", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("how", ["method", "function"])
def test_layers_that_were_compiled_before(tmp_path, how, backend, level):
    def compiled():
        model = tower()
        settings = {
            "backend": backend,
            "fullgraph": True,
            "options": QUICK_INDUCTOR if backend == "inductor" else None,
        }
        for index in range(1, len(model)):
            if how == "method":
                model[index].compile(**settings)
            else:
                model[index] = torch.compile(model[index], **settings)
        return model

    torch.compiler.reset()
    model = compiled()
    handle = attach_flushing(model, tmp_path, recompute=level)
    assert_same_bits(train(model, LOSS), train(compiled(), LOSS))
    assert handle.report.recomputed
    assert handle.stats.bytes_read > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recompute": "attention"}, "recompute='attention': expected one of none, cheap, all_but_attention"),
        ({"recompute": True}, "expected one of"),
        ({"recompute": "all"}, r"Linear has no list of repeated layers.*layers=\["),
        ({"recompute": "all", "layers": [Block]}, "no such module as 'Block'"),
        ({"recompute": "all", "layers": []}, r"layers=\[\]: it is empty"),
        ({"layers": [nn.Linear]}, "no effect without recompute or tile"),
        ({"memory": "1GiB", "keep": 0}, "memory sets keep"),
        ({"recompute": "auto", "keep": "1GiB"}, "give memory instead"),
        ({"memory": 20}, "with a unit"),
        ({"memory": 0.9}, "a share such as '90%'"),
        ({"memory": "150%"}, "from 1% to 100%"),
        ({"tile": -4}, "tokens in a tile"),
    ],
)
def test_bad_input(tmp_path, options, message):
    model = nn.Linear(2, 2)
    with pytest.raises(offload.OffloadError, match=message):
        offload.attach(model, tmp_path, **options)
    assert "forward" not in vars(model)


@pytest.mark.parametrize("name", ["recompute", "tile"])
def test_to_ssd_points_to_attach(tmp_path, name, monkeypatch):
    with pytest.raises(offload.OffloadError, match=f"{name} needs the model: use offload.attach"):
        offload.to_ssd(tmp_path, **{name: "all"})
    monkeypatch.setenv(f"OFFLOAD_{name.upper()}", "all")
    with pytest.warns(offload.OffloadWarning, match="use attach"):
        offload.to_ssd(tmp_path)


@pytest.mark.usefixtures("search_only_tests")
def test_the_environment_and_verify_take_the_options(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_RECOMPUTE", " All-but-attention ")
    monkeypatch.setenv("OFFLOAD_LAYERS", "Block")
    model = tower()
    result = offload.verify(lambda: LOSS(model), tmp_path)
    assert result
    assert (
        result.stats.bytes_read
        < offload.verify(lambda: LOSS(model), tmp_path, recompute="cheap").stats.bytes_read / 3
    )
    assert "forward" not in vars(model[1])
