"""Real architectures in whole-layer tiles give untiled training's results up to rounding, or are refused."""

import collections
import copy
import functools
import itertools

import pytest
import torch

import offload
from tests.harness.float64 import gradients_in_float64
from tests.harness.leaks import nothing_left_behind
from tests.harness.tiling import assert_within_rounding
from tests.harness.training import OperatorCounter, attach_flushing

transformers = pytest.importorskip("transformers")

VOCABULARY, LENGTH, TILE = 97, 70, 16
SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 4}
OPTIONS = {"tile_layers": True, "tile": TILE, "recompute": "all_but_attention"}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "num_hidden_layers": 2,
    "head_dim": 8,
    **{f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads")},
    **{f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 21},
    "gpt2": {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0},
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "bamba": MAMBA | {"attn_layer_indices": [1], "num_hidden_layers": 2},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "head_dim": 8},
}


def language_model(kind="llama", **settings):
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings = (
        tokens
        | SIZES
        | {"num_key_value_heads": 2, "initializer_range": 0.1}
        | MODELS.get(kind, {})
        | settings
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for name, weight in model.named_parameters():
        if name.endswith(
            "A_log"
        ):  # A recurrent state must last for several tiles, or losing it wouldn't show.
            weight.data.fill_(-3)
    return model.train()


def batch(kind="plain", rows=1, length=LENGTH, device="cpu"):
    tokens = torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(0))
    parts, positions = {"input_ids": tokens, "labels": tokens}, torch.arange(length)
    if kind == "padded":  # On the left in one row, and on the right in another.
        mask = torch.stack([positions >= 19, positions < length - 23])
        parts = batch(rows=2, length=length) | {"attention_mask": mask.long()}
        parts["labels"] = parts["labels"].masked_fill(~(mask & (positions > 19)), -100)
    elif kind != "plain":
        collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=kind == "lengths")
        parts = collate([{"input_ids": each.tolist()} for each in tokens[0].split([9, 40, length - 49])])
        parts["use_cache"] = False
    return {name: each.to(device) if torch.is_tensor(each) else each for name, each in parts.items()}


def results(model, loss_of):
    model.zero_grad()
    loss = loss_of(model)
    loss.backward()
    return [loss.detach(), *(weight.grad for weight in model.parameters() if weight.requires_grad)]


def assert_tiled_alike(model, inputs, path, layers=None, tolerance=3e-5, **options):
    loss_of = inputs if callable(inputs) else lambda model: model(**inputs).loss
    expected = results(copy.deepcopy(model), loss_of)
    handle = attach_flushing(model, path, **OPTIONS | options)
    assert_within_rounding(results(model, loss_of), expected, tolerance)
    assert f"tiled {layers or model.config.num_hidden_layers} whole layer" in handle.report.coverage
    assert handle.stats.bytes_read > 0
    return handle


@pytest.mark.parametrize(
    ("kind", "inputs"), [*((kind, "padded") for kind in MODELS), ("llama", "plain"), ("falcon_h1", "plain")]
)
def test_language_models(tmp_path, kind, inputs):
    handle = assert_tiled_alike(language_model(kind), batch(inputs), tmp_path)
    assert not any("whole rows" in note for note in handle.report.notes)


@pytest.mark.parametrize(("kind", "level"), [("llama", "all_but_attention"), ("qwen3_5_text", "all")])
def test_packed_sequences_with_lora_and_the_models_own_checkpointing(tmp_path, kind, level):
    peft = pytest.importorskip("peft")
    model = language_model(kind)
    model.activation_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    inputs = batch("lengths" if kind == "llama" else "positions") | {
        "num_items_in_batch": torch.tensor(LENGTH)
    }
    assert_tiled_alike(model, inputs, tmp_path, recompute=level)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_short_rows_are_tiled_several_at_a_time(tmp_path, kind):
    handle = assert_tiled_alike(language_model(kind), batch(rows=7, length=12), tmp_path, tile=24)
    assert "attention stored in 1" in handle.report.coverage
    assert any("whole rows" in note for note in handle.report.notes) == (kind == "lfm2")


def flash_kernel(query, key, value, causal, softmax_scale, window_size=(LENGTH, LENGTH), softcap=None):
    """Computes what flash-attn's does, for (rows, tokens, heads, width)."""
    key, value = (each.repeat_interleave(query.shape[2] // key.shape[2], 2) for each in (key, value))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * softmax_scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    back = torch.arange(query.shape[1])[:, None] - torch.arange(key.shape[1])
    is_hidden = (back > window_size[0]) | (-back > (0 if causal else window_size[1]))
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(is_hidden, -torch.inf).softmax(-1), value)


def flash_varlen_kernel(query, key, value, cu_seqlens_q, cu_seqlens_k, **options):
    bounds = itertools.pairwise(cu_seqlens_q.tolist())
    return torch.cat(
        [flash_kernel(*(each[None, a:b] for each in (query, key, value)), **options)[0] for a, b in bounds]
    )


@pytest.fixture
def with_flash_attention(monkeypatch):
    """Transformers' own code for flash attention runs, over kernels that need no GPU."""
    from transformers import modeling_flash_attention_utils as flash

    supported = collections.defaultdict(bool, window_size=True, softcap=True)
    process = functools.partial(flash._process_flash_attention_kwargs, supports_mapping=supported)
    kernels = flash_kernel, flash_varlen_kernel, None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_, **__: (kernels, (process, None)))

    def switch(model):
        model.config._attn_implementation = "flash_attention_2"
        return model

    return switch


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("inputs", ["plain", "padded", "positions", "lengths"])
def test_transformers_flash_interface(tmp_path, with_flash_attention, kind, inputs):
    assert_tiled_alike(with_flash_attention(language_model(kind)), batch(inputs), tmp_path)


def test_a_recurrent_kernel_never_gets_packed_lengths_with_a_tile(tmp_path, monkeypatch):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    def delta_rule(query, key, value, cu_seqlens, **_):
        if cu_seqlens.tolist()[-1] != query.shape[1]:
            pytest.exit("The kernel would write out of bounds.")
        return value * 1, value.sum(1)

    monkeypatch.setattr(qwen, "torch_chunk_gated_delta_rule", delta_rule)
    monkeypatch.setattr(qwen, "causal_conv1d_fn", lambda hidden, *_, **__: hidden * 1)
    model = language_model("qwen3_5_text")
    handle = offload.attach(model, tmp_path, **OPTIONS)
    with pytest.warns(offload.OffloadWarning, match="not tiled as a whole, because it reads .*packed"):
        model(**batch("lengths")).loss.backward()
    assert "tiled 1 whole layer" in handle.report.coverage


def test_a_scan_that_ignores_its_cached_state_is_refused_though_the_state_fades(tmp_path, monkeypatch):
    """Mamba 1 starts its scan from zero whenever it gets more than one token."""
    monkeypatch.setattr("offload.layer_tiling.runner.longest_measured", lambda _: 1024)  # As on a GPU.
    model = language_model("mamba", state_size=4).bfloat16()
    model.backbone.layers[0].mixer.A_log.data.fill_(-1)
    model.backbone.layers[0].mixer.dt_proj.bias.data.zero_()
    offload.attach(model, tmp_path, **OPTIONS | {"tile": 384})
    with pytest.warns(offload.OffloadWarning, match="not tiled as a whole"):
        model(**batch(length=400))


def test_a_scan_that_ignores_its_cached_state_is_refused_though_the_state_is_weak(tmp_path):
    model = language_model("mamba", state_size=4)
    model.backbone.layers[0].mixer.x_proj.weight.data.mul_(1e-3)
    offload.attach(model, tmp_path, **OPTIONS)
    with pytest.warns(offload.OffloadWarning, match="not tiled as a whole, because it ignores its cached"):
        model(**batch())


REFUSED = {
    "a soft cap": ("gemma2", {"head_dim": 8}, {}),
    "its attention has dropout": ("llama", {"attention_dropout": 1e-12}, {}),
    "key-value cache": ("llama", {}, {"use_cache": True}),
    "depends on other tokens": ("llama", {"attn_implementation": "eager"}, {}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_layer_that_is_refused_gets_module_tiles_and_says_why(tmp_path, with_flash_attention, reason):
    kind, settings, keywords = REFUSED[reason]
    model = language_model(kind, **settings)
    model = with_flash_attention(model) if kind == "gemma2" else model
    loss_of = lambda model: model(**batch(), **keywords).loss  # noqa: E731
    expected = results(copy.deepcopy(model), loss_of)
    handle = attach_flushing(model, tmp_path, **OPTIONS)
    with pytest.warns(
        offload.OffloadWarning, match=f"DecoderLayer is not tiled as a whole, because .*{reason}"
    ):
        assert_within_rounding(results(model, loss_of), expected)
    assert "recomputed 1 of 1 layers" in handle.report.coverage
    assert "tiled 1 MLP" in handle.report.coverage


@pytest.mark.parametrize(("kind", "autocast"), [("llama", True), ("mixtral", False), ("qwen3_5_text", False)])
def test_bfloat16_is_as_close_to_float32_as_untiled(tmp_path, kind, autocast):
    def loss_of(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast and model is not exact):
            return model(**batch(length=200)).loss

    exact = language_model(kind, initializer_range=0.05).bfloat16().float()
    untiled, tiled = (
        copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16) for _ in range(2)
    )
    handle = attach_flushing(tiled, tmp_path, **OPTIONS)
    expected, ours, theirs = (
        torch.cat([each.flatten().float() for each in results(model, loss_of)[1:]])
        for model in (exact, tiled, untiled)
    )
    assert (ours - expected).norm() < 1.1 * (theirs - expected).norm()
    assert "whole layer" in handle.report.coverage


def test_a_fast_decays_gradients_are_as_close_to_float64_as_untiled(tmp_path):
    """With transformers' own initial decay, untiled training's rounding alone exceeds our usual tolerance."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(language_model("qwen3_5_text").config).train()
    loss_of = lambda model: model(**batch()).loss  # noqa: E731
    exact, untiled = gradients_in_float64(model, loss_of), results(copy.deepcopy(model), loss_of)[1:]
    handle = attach_flushing(model, tmp_path, **OPTIONS)
    ours, theirs = (
        max((got - wanted).norm() / wanted.norm() for got, wanted in zip(gradients, exact, strict=True))
        for gradients in (results(model, loss_of)[1:], untiled)
    )
    assert theirs > 3e-5
    assert ours < 2 * theirs
    assert "tiled 2 whole layers" in handle.report.coverage


def wan(diffusers):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 64, "text_dim": 8, "freq_dim": 8}
    inputs = torch.randn(2, 2, 4, 8, 8), torch.tensor([3, 500]), torch.randn(2, TILE, 8)
    return diffusers.WanTransformer3DModel(in_channels=2, num_layers=2, **sizes), inputs


def ltx(diffusers):
    sizes = {
        "num_attention_heads": 2,
        "attention_head_dim": 12,
        "cross_attention_dim": 24,
        "caption_channels": 8,
    }
    inputs = (
        torch.randn(1, 64, 4),
        torch.randn(1, 7, 8),
        torch.tensor([3]),
        torch.arange(7)[None] < 5,
        4,
        4,
        4,
    )
    return diffusers.LTXVideoTransformer3DModel(in_channels=4, num_layers=2, **sizes), inputs


def flux(diffusers):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "axes_dims_rope": (4, 4, 4)}
    sizes |= {"joint_attention_dim": 8, "pooled_projection_dim": 8, "num_layers": 1, "num_single_layers": 1}
    streams = torch.randn(1, 64, 4), torch.randn(1, 19, 8), torch.randn(1, 8), torch.tensor([0.3])
    positions = torch.rand(64, 3) * 9, torch.zeros(19, 3)
    return diffusers.FluxTransformer2DModel(in_channels=4, **sizes), (*streams, *positions)


@pytest.mark.parametrize(
    ("build", "level"), [(wan, "all_but_attention"), (ltx, "all"), (flux, "all_but_attention")]
)
def test_attention_both_ways_and_joint_attention(tmp_path, build, level):
    torch.manual_seed(0)
    model, inputs = build(pytest.importorskip("diffusers"))
    model.enable_gradient_checkpointing()
    loss_of = lambda model: model(*inputs).sample.square().mean()  # noqa: E731
    handle = assert_tiled_alike(model, loss_of, tmp_path, layers=2, recompute=level)
    assert not any("whole rows" in note for note in handle.report.notes)


class Work(OperatorCounter):
    """Counts the pairs of a query and a key in attention's forward, and the MLP's tokens."""

    pairs = most_pairs = tokens = most_tokens = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.pairs += args[0].shape[2] * args[1].shape[2]
            self.most_pairs = max(self.most_pairs, args[0].shape[2] * args[1].shape[2])
        if operator is torch.ops.aten.silu.default:
            self.tokens += args[0].shape[1]
            self.most_tokens = max(self.most_tokens, args[0].shape[1])
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(("kind", "blocks"), [("llama", 8 * 9 // 2), ("mistral", 8 + 7 + 6)])
def test_attention_runs_once_on_the_blocks_that_show_and_the_rest_twice(tmp_path, kind, blocks):
    model, arrivals = language_model(kind), []
    attach_flushing(model, tmp_path, **OPTIONS)
    model.model.layers[0].self_attn.k_proj.weight.register_hook(arrivals.append)
    with nothing_left_behind(), Work() as work:
        results(model, lambda model: model(**batch(length=8 * TILE)).loss)
    assert (work.pairs, work.tokens, work.most_tokens) == (blocks * TILE**2, 2 * 8 * TILE, TILE)
    assert len(arrivals) == 1


def test_a_cache_that_nobody_asked_for_raises_when_it_is_read(tmp_path):
    model = language_model()
    offload.attach(model, tmp_path, **OPTIONS)
    (cache,) = (each for each in model(**batch()).values() if isinstance(each, transformers.Cache))
    with pytest.raises(offload.OffloadError, match="has been emptied"):
        cache.layers[0].keys.sum()


def test_streamed_weights_are_read_no_more_often_than_without_tiles(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(language_model(num_hidden_layers=4), config)
    untiled = copy.deepcopy(model)
    with attach_flushing(untiled, tmp_path, recompute="all", stream_weights=True) as handle:
        results(untiled, lambda model: model(**batch()).loss)
        read = handle.stats.weight_bytes_read
    with assert_tiled_alike(model, batch(), tmp_path, stream_weights=True) as handle:
        assert 0 < handle.stats.weight_bytes_read <= 1.5 * read


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_is_tiled_and_generation_is_not(tmp_path, mode):
    model, tokens = language_model("lfm2").eval(), batch()["input_ids"]
    with mode():
        expected = model(**batch("padded")).loss, model.generate(tokens, max_new_tokens=2, do_sample=False)
        offload.attach(model, tmp_path, **OPTIONS)
        with Work() as work:
            torch.testing.assert_close(model(**batch("padded")).loss, expected[0])
        assert 0 < work.most_pairs < LENGTH**2 / 4
        assert torch.equal(model.generate(tokens, max_new_tokens=2, do_sample=False), expected[1])


def test_with_a_memory_target(tmp_path):
    model = language_model()
    expected = model(**batch()).loss.detach()
    handle = offload.attach(model, tmp_path, memory="20GiB", **OPTIONS)
    for _ in range(3):
        torch.testing.assert_close(results(model, lambda model: model(**batch()).loss)[0], expected)
    assert "tiled 1 whole layer" in handle.report.coverage


def test_verify_compares_with_the_same_tiles_despite_dropout(tmp_path):
    model = language_model("gpt2", resid_pdrop=0.3)
    result = offload.verify(lambda: model(**batch()).loss, tmp_path, **OPTIONS)
    assert result
    assert 0 < result.distance_from_untiled < 3e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "got recompute='none'"),
        ({"recompute": "cheap"}, "got recompute='cheap'"),
        (OPTIONS | {"tile": False}, "tile=False"),
    ],
)
def test_other_levels_are_refused(tmp_path, options, message):
    with pytest.raises(offload.ConfigError, match=message):
        offload.attach(language_model(), tmp_path, **{"tile_layers": True} | options)
