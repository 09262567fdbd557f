"""What the user's checkpointing would have recomputed is recomputed, and attention is stored."""

import copy
import functools

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import offload
from offload.model.layers import find_layers
from tests.harness.architectures import QUICK_INDUCTOR
from tests.harness.parity import assert_same_bits
from tests.harness.training import (
    Block,
    Log,
    OperatorCounter,
    assert_trains_alike,
    attach_flushing,
    loss_on,
    tower,
    train,
)

LOSS = loss_on(2, 24, 32)
FLASH = "_scaled_dot_product_flash_attention_for_cpu"
plain_checkpoint = functools.partial(checkpoint, use_reentrant=False)


def runs_in_a_late_step(model, path, level="all_but_attention"):
    """Of attention and of the MLP, for each layer. The results must be those with no offloading."""
    handle = assert_trains_alike(model, LOSS, path, {"recompute": level})
    with OperatorCounter() as counter:
        LOSS(model).backward()
    return counter.calls[FLASH] / 3, counter.calls["gelu"] / 3, handle.report


class Calls(nn.Sequential):
    def forward(self, hidden):
        return self.how(list(self)[1:], self[0](hidden))


def each(call):
    return lambda layers, hidden: functools.reduce(lambda h, layer: call(layer, h), layers, hidden)


AROUND = {
    "each": each(plain_checkpoint),
    "closure": each(lambda layer, h: plain_checkpoint(lambda hidden: layer(hidden) + 1, hidden=h)),
    "all, nested": lambda layers, h: plain_checkpoint(functools.partial(each(plain_checkpoint), layers), h),
}


@pytest.mark.parametrize("how", AROUND)
def test_a_checkpoint_around_the_layers(tmp_path, how):
    model, torchs_own = Calls(*tower()), dict(vars(torch.utils.checkpoint))
    model.how = AROUND[how]
    attentions, mlps, report = runs_in_a_late_step(model, tmp_path)
    assert (attentions, mlps) == (1, 2)
    assert report.coverage == "recomputed 3 of 3 layers; attention stored in 3"
    assert vars(torch.utils.checkpoint) == torchs_own


@pytest.mark.parametrize(
    "call",
    [
        functools.partial(checkpoint, use_reentrant=True),
        lambda layer, h: plain_checkpoint(lambda hidden: layer(hidden).tanh(), h),
    ],
    ids=["reentrant", "with other work"],
)
def test_one_that_cant_be_taken_over_stays_on(tmp_path, call):
    model = Calls(*tower())
    model.how = each(call)
    with pytest.warns(offload.OffloadWarning, match="checkpoints it already"):
        assert runs_in_a_late_step(model, tmp_path)[:2] == (2, 2)


def test_a_checkpoint_inside_the_layer(tmp_path):
    class Layer(Block):
        def forward(self, hidden):
            return plain_checkpoint(super().forward, hidden)

    assert runs_in_a_late_step(tower(Layer), tmp_path)[:2] == (1, 2)


def test_several_inside_stay_since_they_lower_the_layers_own_peak(tmp_path):
    class Layer(Block):
        def forward(self, hidden):
            return torch.cat([plain_checkpoint(self.mlp, half) for half in self.norm(hidden).chunk(2)])

    hooks_in_force = []
    model = tower(Layer)
    assert assert_trains_alike(model, LOSS, tmp_path, {"recompute": "all"}).report.recomputed
    model[1].mlp[1].register_forward_hook(
        lambda *_: hooks_in_force.append(
            torch._C._autograd._top_saved_tensors_default_hooks(False)[0].__module__
        )
    )
    LOSS(model)
    assert hooks_in_force == ["torch.utils.checkpoint"] * 2


class HiddenAttention(torch.autograd.Function):
    """Like a Triton kernel, it calls no operator that is known as attention."""

    calls = Log()

    @staticmethod
    def forward(ctx, query, key, value):
        HiddenAttention.calls.append(1)
        output = (query * key + value).exp()
        ctx.save_for_backward(query, key, output, output.sum(-1))
        return output

    @staticmethod
    def backward(ctx, gradient):
        query, key, output, _ = ctx.saved_tensors
        return gradient * output * key, gradient * output * query, gradient * output


def test_an_attention_that_no_operator_shows_is_stored(tmp_path):
    class Layer(Block):
        def attend(self, *parts):
            return HiddenAttention.apply(*parts)

    model, forward = tower(Layer), HiddenAttention.forward
    handle = assert_trains_alike(model, LOSS, tmp_path, {"recompute": "all_but_attention"}, steps=3)
    HiddenAttention.calls = Log()
    LOSS(model).backward()
    assert len(HiddenAttention.calls.items) == 3
    assert handle.report.coverage.endswith("attention stored in 3")
    assert HiddenAttention.forward is forward


def test_attention_is_stored_again_after_its_function_has_changed(tmp_path):
    """transformers calls one flash function for a padded batch and another for a full one."""

    class Layer(Block):
        def attend(self, *parts):
            return self.function.apply(*parts)

    members = {name: vars(HiddenAttention)[name] for name in ("forward", "backward")}
    model, runs = tower(Layer), []
    attach_flushing(model, tmp_path, recompute="all_but_attention")
    for step in range(9):
        if step in (4, 7):  # A recompiled kernel is a new class, too.
            Layer.function = type("OtherAttention", (torch.autograd.Function,), members)
        Layer.function = Layer.function if step >= 4 else HiddenAttention
        HiddenAttention.calls = Log()
        LOSS(model).backward()
        runs.append(len(HiddenAttention.calls.items) / 3)
    assert runs[1:] == [1, 1, 1, 2, 1, 1, 2, 1]


def test_compiled_flex_attention_is_known_by_its_caller(tmp_path):
    """The real one has no backward on a CPU."""
    torch.compiler.reset()
    compiled = torch.compile(nn.functional.scaled_dot_product_attention, backend="aot_eager")

    class Layer(Block):
        def attend(self, *parts):
            return flex_attention_forward(*parts)

    def flex_attention_forward(*parts):
        return compiled(*parts)

    model = tower(Layer)
    handle = assert_trains_alike(model, LOSS, tmp_path, {"recompute": "all_but_attention"}, steps=3)
    assert handle.report.coverage.endswith("attention stored in 3")
    assert all(each[True].attention_functions for each in handle._patch.recomputer._profiles.values())


def test_an_attention_that_is_not_stored_gets_a_note(tmp_path):
    class LinearAttention(nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden).cumsum(1).tanh()

    model = nn.Sequential(*(nn.Sequential(LinearAttention(32, 32)) for _ in range(2)))
    report = assert_trains_alike(model, LOSS, tmp_path, {"recompute": "all_but_attention"}).report
    assert report.coverage == "recomputed 2 of 2 layers; attention stored in 0"
    assert "attention is recomputed" in report.notes[0]


def test_cross_attention_over_a_short_text_is_not_stored(tmp_path):
    class Layer(Block):
        def attend(self, query, key, value):
            return nn.functional.scaled_dot_product_attention(query, key[:, :, :3], value[:, :, :3])

    assert runs_in_a_late_step(tower(Layer), tmp_path)[0] == 2


def test_cheap_stores_inductors_products(tmp_path):
    torch.compiler.reset()
    model = tower(depth=2)
    for layer in model[1:]:
        layer.compile(options=QUICK_INDUCTOR)
    twin = tower(depth=2)
    for layer in twin[1:]:
        layer.compile(options=QUICK_INDUCTOR)
    handle = attach_flushing(model, tmp_path, recompute="cheap")
    assert_same_bits(train(model, LOSS), train(twin, LOSS))
    assert handle.report.bytes_written > 2 * 8 * 2 * 24 * 32 * 4


def test_auto_counts_the_time_of_a_kernel_that_no_operator_shows(tmp_path, monkeypatch):
    class Layer(Block):
        def attend(self, query, key, value):
            clock.append(1.0)
            return query * key + value

    clock, model = Log(), tower(Layer)
    monkeypatch.setattr(
        "offload.recompute.measurement.time", type("Clock", (), {"perf_counter": lambda: sum(clock.items)})
    )
    handle = attach_flushing(model, tmp_path, recompute="auto")
    train(model, LOSS)
    assert [costs.levels["all"].seconds for costs in handle._offloader._run._tuner._costs] == [1.0] * 3


def kinds_of_layers(model):
    return {type(layer).__name__ for layer in find_layers(model)}


def test_the_layers_of_a_u_net_are_its_blocks_and_its_flag_is_taken_over(tmp_path):
    diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        norm_num_groups=4,
        layers_per_block=1,
        cross_attention_dim=8,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    model.add_adapter(
        peft.LoraConfig(r=2, target_modules=["to_q", "to_out.0", "conv1"], init_lora_weights=False)
    )
    assert kinds_of_layers(model) == {"ResnetBlock2D", "BasicTransformerBlock"}
    # Its checkpointing would lose the scale, which is only there during forward.
    twin, inputs = copy.deepcopy(model), (torch.randn(2, 4, 8, 8), 5, torch.randn(2, 6, 8))
    model.enable_gradient_checkpointing()
    handle = attach_flushing(model, tmp_path, recompute="all_but_attention")

    def loss_of(model):
        return model(*inputs, cross_attention_kwargs={"scale": 0.5}).sample.square().mean()

    assert_same_bits(train(model, loss_of), train(twin, loss_of))
    assert handle.report.coverage == "recomputed 12 of 12 layers; attention stored in 4"


def test_the_layers_of_other_families():
    timm, torchvision = pytest.importorskip("timm"), pytest.importorskip("torchvision")
    with torch.device("meta"):
        assert kinds_of_layers(timm.create_model("convnext_atto")) == {"ConvNeXtBlock"}
        assert kinds_of_layers(torchvision.models.resnet18()) == {"BasicBlock"}
        assert "InvertedResidual" in kinds_of_layers(torchvision.models.mobilenet_v2())

    class WithExperts(Block):
        def __init__(self, width):
            super().__init__(width)
            self.mlp = nn.ModuleList(copy.deepcopy(self.mlp) for _ in range(4))
            self.router = nn.Linear(width, 4)

    assert kinds_of_layers(tower(WithExperts)) == {"WithExperts"}


HYBRID = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "head_dim": 8}


@pytest.mark.parametrize(("kind", "sizes"), [("qwen3_5_text", HYBRID), ("mixtral", {"num_local_experts": 4})])
def test_hybrids_and_experts_with_adapters_in_bfloat16(tmp_path, kind, sizes):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    } | sizes
    config = transformers.AutoConfig.for_model(kind, vocab_size=64, num_hidden_layers=4, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    )
    tokens = torch.randint(64, (2, 24))
    handle = assert_trains_alike(
        model.train(),
        lambda model: model(tokens, labels=tokens).loss,
        tmp_path,
        {"recompute": "all"},
        steps=3,
    )
    assert handle.report.coverage.startswith("recomputed 4 of 4 layers")


def test_a_branch_that_the_layer_drops_is_freed_in_both_runs(tmp_path):
    """As are the scores from which sparse attention's indexer only picks tokens."""

    class Layer(Block):
        def forward(self, hidden):
            scores = (hidden @ hidden.mT).exp()
            storage, best = StorageWeakRef(scores.untyped_storage()), scores.square().argmax(-1, keepdim=True)
            del scores
            were_freed.append(storage.expired())
            return super().forward(hidden + best)

    were_freed = Log()
    assert_trains_alike(tower(Layer), LOSS, tmp_path, {"recompute": "all"}, steps=3)
    # Each layer has our two runs and the plain one in each step, and one rehearsal.
    assert were_freed.items == [True] * 3 * (3 * 3 + 1)
