"""Tiles give untiled training's results up to rounding, and never wrong logits."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import offload
from tests.harness.architectures import add_lora
from tests.harness.leaks import nothing_left_behind
from tests.harness.tiling import assert_within_rounding
from tests.harness.training import (
    LEVELS,
    Block,
    OperatorCounter,
    assert_trains_alike,
    attach_flushing,
    loss_on,
    tower,
)

transformers = pytest.importorskip("transformers")

VOCABULARY, LENGTH, TILE = 211, 45, 16
SIZES = {"hidden_size": 32, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "soft-capped": ("gemma2", {"final_logit_softcapping": 0.2, "head_dim": 8}),
    "divided": ("granite", {"logits_scaling": 0.1}),
    "multiplied": ("cohere", {"logit_scale": 9.0}),
    "experts": ("mixtral", {"num_local_experts": 4, "output_router_logits": True}),
}


def language_model(name="llama", **sizes):
    kind, settings = MODELS[name]
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, num_key_value_heads=2, **tokens | SIZES | settings | sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config).train()


def batch(length=LENGTH, device="cpu"):
    """With padding, and a prompt whose labels are ignored."""
    tokens = torch.randint(3, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(length) < torch.tensor([[length], [length - 9]])
    labels = tokens.masked_fill(~mask | (torch.arange(length) < 20), -100)
    parts = {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}
    return {name: part.to(device) for name, part in parts.items()}


def results(model, loss_of=lambda model: model(**batch()).loss, micro_batches=1):
    for _ in range(micro_batches):
        loss = loss_of(model)
        loss.backward()
    return [loss.detach(), *(weight.grad for weight in model.parameters() if weight.requires_grad)]


def distances(actual, expected):
    return [
        float((a.double() - b.double()).norm() / b.double().norm())
        for a, b in zip(actual, expected, strict=True)
    ]


class Largest(OperatorCounter):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        if type(result) is torch.Tensor and result.shape[-1:] == (VOCABULARY,):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", MODELS)
def test_float32_is_within_rounding_and_logits_are_never_whole(tmp_path, name, lora):
    model = language_model(name)
    if lora:
        add_lora(model, ["q_proj", "o_proj"] if name == "experts" else ["q_proj", "up_proj", "down_proj"])
        model.eval()  # Tiles draw other dropout masks.
    expected = results(copy.deepcopy(model), micro_batches=2)
    handle = attach_flushing(model, tmp_path, tile=TILE, recompute="all_but_attention")
    with Largest() as largest:
        assert max(distances(results(model, micro_batches=2), expected)) < 1e-5
    assert largest.elements <= 32 * VOCABULARY  # The size of the weight, and a third of the logits.
    assert handle.stats.bytes_read > 0
    assert "Linear" in handle.report.tiled
    assert any(name.endswith("Norm") for name in handle.report.tiled)
    assert any(name.endswith("MLP") for name in handle.report.tiled) == (name != "experts")
    assert ("MixtralExperts" in handle.report.tiled) == (name == "experts")
    assert any("Router is not tiled" in note for note in handle.report.notes) == (name == "experts")


def test_a_peft_model_and_num_items_in_batch(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(language_model(), config)
    loss_of = lambda model: model(**batch(), num_items_in_batch=torch.tensor(77)).loss  # noqa: E731
    expected = results(copy.deepcopy(model), loss_of)
    handle = attach_flushing(model, tmp_path, tile=TILE)
    assert max(distances(results(model, loss_of), expected)) < 1e-5
    assert {"Linear", "LlamaMLP"} < set(handle.report.tiled)


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
def test_bfloat16_with_a_hundred_tiles_is_as_close_to_float32_as_untiled(tmp_path, autocast):
    def loss_of(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast and model is not exact):
            return model(**batch(400)).loss

    exact = language_model().bfloat16().float()
    untiled, tiled = (
        copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16) for _ in range(2)
    )
    handle = attach_flushing(tiled, tmp_path, tile=8)
    expected = results(exact, loss_of)
    errors = [distances(results(model, loss_of), expected)[1:] for model in (tiled, untiled)]
    assert all(ours < 1.3 * theirs for ours, theirs in zip(*errors, strict=True))
    assert "LlamaMLP" in handle.report.tiled


@pytest.mark.parametrize("level", LEVELS)
def test_with_the_same_tiles_recomputation_changes_no_bit(tmp_path, level):
    model = add_lora(language_model(), "all-linear")
    options = {"tile": TILE, "recompute": level}
    handle = assert_trains_alike(
        model, lambda model: model(**batch()).loss, tmp_path, options, {"tile": TILE}
    )
    assert "LlamaMLP" in handle.report.tiled


@pytest.mark.usefixtures("deterministic")
def test_on_cuda(tmp_path, plain_cuda):
    model = language_model(num_hidden_layers=1).to(plain_cuda)
    loss_of = lambda model: model(**batch(24, plain_cuda)).loss  # noqa: E731
    expected = results(copy.deepcopy(model), loss_of)
    handle = attach_flushing(model, tmp_path, tile=32, recompute="all_but_attention")
    assert max(distances(results(model, loss_of), expected)) < 1e-5
    assert {"Linear", "LlamaMLP"} < set(handle.report.tiled)
    assert handle.stats.bytes_read > 0


class MlpFirst(Block):
    def __init__(self, width):
        super().__init__(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)  # The operator that gradients use too.

    def forward(self, hidden):
        return super().forward(hidden + self.mlp(hidden))


@pytest.mark.usefixtures("deterministic")
def test_the_probes_gradients_are_not_taken_for_the_layers_products(tmp_path, plain_cuda):
    model, loss_of = tower(MlpFirst, depth=2).to(plain_cuda), loss_on(2, 20, 32, device=plain_cuda)
    assert_trains_alike(model, loss_of, tmp_path, {"tile": TILE, "recompute": "cheap"}, {"tile": TILE})


class Activations(OperatorCounter):
    """The tokens in each call of an MLP's activation."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.silu.default:
            self.rows.append(args[0].shape[:-1].numel())
        return super().__torch_dispatch__(operator, types, args, kwargs)


@pytest.mark.parametrize("level", ["none", *LEVELS])
def test_each_mlp_runs_twice_and_each_gradient_arrives_once(tmp_path, level):
    model, arrivals = language_model(num_hidden_layers=1), []
    attach_flushing(model, tmp_path, tile=TILE, recompute=level)
    results(model)  # A first step has a rehearsal too.
    model.model.layers[0].mlp.up_proj.weight.register_hook(arrivals.append)
    with nothing_left_behind(), Activations() as seen:
        results(model)
    assert (sum(seen.rows), max(seen.rows), len(arrivals)) == (2 * 2 * LENGTH, TILE, 1)


def test_dropout_in_a_tile_has_the_same_mask_in_backward(tmp_path):
    model = nn.Sequential(*(nn.Sequential(nn.Dropout(0.5), nn.ReLU(), nn.Dropout(0.5)) for _ in range(2)))
    handle = attach_flushing(model, tmp_path, tile=4, recompute="all")
    x = torch.ones(2, 21, 64, requires_grad=True)
    output = model(x + 0)
    output.sum().backward()
    assert torch.equal(x.grad, output)
    assert 0 < output.count_nonzero() < x.numel() / 8
    assert handle.report.tiled


READERS = {
    "argmax": lambda logits: logits[..., :-1, :].contiguous().argmax(-1),
    "numpy": lambda logits: torch.from_numpy(logits.detach().float().numpy()),
    "scaled": lambda logits: (logits / 2).log_softmax(-1),
    "saved": lambda logits: copy.deepcopy(logits.detach()),
    "indexed": lambda logits: logits[0, :, :5] + torch.tensor(logits[1, 2].tolist()).sum(),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("when", ["at once", "after the optimizer"])
def test_whoever_reads_the_logits_gets_the_right_ones(tmp_path, read, when):
    model = language_model("soft-capped")
    expected = read(model(**batch()).logits)
    offload.attach(model, tmp_path, tile=TILE)
    output = model(**batch())
    assert type(output.logits) is not torch.Tensor
    if when != "at once":
        output.loss.backward()
        torch.optim.SGD(model.parameters(), lr=10).step()
    torch.testing.assert_close(read(output.logits), expected)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    "use", [lambda logits: logits.logsumexp(1), Square.apply], ids=["operator", "function"]
)
def test_gradients_flow_through_logits_that_are_read(tmp_path, use):
    def loss_of(model):
        output = model(**batch())
        return output.loss + use(output.logits).mean()

    model = language_model()
    expected = results(copy.deepcopy(model), loss_of)
    handle = attach_flushing(model, tmp_path, tile=TILE)
    assert max(distances(results(model, loss_of), expected)) < 1e-5
    assert "reads its whole logits" in str(handle.report)


@pytest.mark.parametrize("through_data", [False, True])
def test_logits_whose_weights_were_changed_by_hand_raise(tmp_path, through_data):
    model = language_model(num_hidden_layers=1)
    offload.attach(model, tmp_path, tile=TILE)
    output = model(**batch())
    with torch.no_grad():
        (model.lm_head.weight.data if through_data else model.lm_head.weight)[7].mul_(2)
    with pytest.raises(offload.OffloadError, match="the output layer has changed"):
        output.logits.sum()


def edit_through_a_view(model):
    logits = model(**batch()).logits
    earlier, copied = logits.view(-1, VOCABULARY), logits[:, 1:].contiguous()
    logits[:, :-1].div_(2)
    targets = batch()["input_ids"].flatten()
    return nn.functional.cross_entropy(earlier, targets) + copied.square().mean() + logits.square().mean()


def read_with_the_adapter_off(model):
    output = model(**batch())
    with model.disable_adapter():
        again = nn.functional.cross_entropy(
            output.logits.view(-1, VOCABULARY), batch()["input_ids"].flatten()
        )
        return output.loss + again + output.logits.square().mean()


@pytest.mark.parametrize("loss_of", [edit_through_a_view, read_with_the_adapter_off])
def test_lazy_logits_behave_as_the_real_ones(tmp_path, loss_of):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(language_model(num_hidden_layers=1), config)
    expected = results(copy.deepcopy(model), loss_of)
    handle = attach_flushing(model, tmp_path, tile=TILE)
    assert max(distances(results(model, loss_of), expected)) < 1e-5
    assert "Linear" in handle.report.tiled


def test_asking_for_the_gradient_of_logits_that_the_loss_skipped_raises(tmp_path):
    model = language_model(num_hidden_layers=1)
    offload.attach(model, tmp_path, tile=TILE)
    output = model(**batch())
    for ask in (
        lambda logits: logits.register_hook(print),
        lambda logits: logits.retain_grad(),
        lambda logits: torch.autograd.grad(output.loss, logits),
        lambda logits: output.loss.backward(inputs=[logits]),
    ):
        with pytest.raises(offload.OffloadError, match="no gradient"):
            ask(output.logits)
    output.logits.mul_(2)
    with pytest.raises(offload.OffloadError, match="changed in place"):
        Square.apply(output.logits)


def test_the_graph_does_not_hold_the_input_of_the_head(tmp_path):
    model, storages = language_model(num_hidden_layers=1), []
    model.model.norm.register_forward_hook(
        lambda *call: storages.append(StorageWeakRef(call[2].untyped_storage()))
    )
    handle = offload.attach(model, tmp_path, tile=TILE, min_bytes=0)
    loss = model(**batch()).loss
    handle._offloader.flush()
    assert storages[0].expired()
    loss.backward()


FAMILIES = {
    "bloom": ({}, {"BloomMLP", "LayerNorm"}, None),
    "mpt": ({}, {"MptMLP", "LayerNorm"}, None),
    "opt": (
        {"ffn_dim": 80, "word_embed_proj_dim": 32},
        {"LayerNorm"},
        "The MLP of OPTDecoderLayer is not tiled",
    ),
    "mixtral": (
        {"num_local_experts": 4, "num_key_value_heads": 2, "intermediate_size": 16},
        {"MixtralExperts"},
        "MixtralSparseMoeBlock is not tiled, because it routes tokens",
    ),
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_other_families_with_adapters_are_tiled_or_say_why_not(tmp_path, kind):
    peft, (settings, tiled, note) = pytest.importorskip("peft"), FAMILIES[kind]
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes | settings)
    )
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    expected = results(copy.deepcopy(model))
    handle = attach_flushing(model, tmp_path, tile=LENGTH, recompute="all")
    assert max(distances(results(model), expected)) < 1e-5
    assert tiled <= set(handle.report.tiled)
    assert note is None or any(note in each for each in handle.report.notes)


def test_a_video_model_has_its_cross_attention_tiled_too(tmp_path):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 64, "text_dim": 8, "freq_dim": 8}
    torch.manual_seed(0)
    model = pytest.importorskip("diffusers").WanTransformer3DModel(in_channels=2, num_layers=2, **sizes)
    inputs = torch.randn(1, 2, 3, 8, 8), torch.tensor([3]), torch.randn(1, 5, 8)
    loss_of = lambda model: model(*inputs).sample.square().mean()  # noqa: E731
    expected = results(copy.deepcopy(model), loss_of)
    handle = attach_flushing(model, tmp_path, tile=TILE, recompute="all_but_attention")
    assert_within_rounding(results(model, loss_of), expected)
    assert re.search(r"tiled 2 MLPs, \d+ norms and 2 cross-attentions", str(handle.report))


@pytest.mark.usefixtures("search_only_tests")
def test_verify_compares_with_the_same_tiles(tmp_path):
    model = language_model()
    result = offload.verify(lambda: model(**batch()).loss, tmp_path, tile=TILE, recompute="all")
    assert result
    assert 0 < result.distance_from_untiled < 1e-5
    assert "Tiles move them by at most" in str(result)


@pytest.mark.usefixtures("only_these_drives")
def test_a_run_that_cannot_fit_on_the_drive_says_so_early(tmp_path):
    model, layers_run = tower(depth=20), []
    offload.attach(model, tmp_path, recompute="all", min_bytes=0, disk="90KiB")
    for layer in model[1:]:
        layer.register_forward_hook(lambda *_: layers_run.append(1))
    with pytest.raises(
        offload.OffloadWarning, match=r"needs about 120.0 KiB of scratch space.* room for 90.0 KiB"
    ):
        loss_on(2, 24, 32)(model)
    assert len(layers_run) == 2


@pytest.mark.parametrize("holder", [lambda hidden: hidden, torch.Tensor.detach, torch.Tensor.untyped_storage])
def test_an_input_that_someone_holds_is_not_overwritten_by_its_gradient(tmp_path, holder):
    model, held = tower(), []
    model[1].mlp.register_forward_pre_hook(
        lambda _, inputs: held.append((holder(inputs[0]), inputs[0].clone()))
    )
    handle = offload.attach(model, tmp_path, tile=8, recompute="all", min_bytes=0)
    loss_on(2, 24, 32)(model).backward()
    assert handle.report.tiled
    for kept, copy_of_it in held:
        assert torch.equal(
            torch.empty(0).set_(kept.detach() if torch.is_tensor(kept) else kept).flatten(),
            copy_of_it.flatten(),
        )
