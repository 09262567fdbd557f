"""Real architectures keep their logits lazy through the usual losses, in training and in evaluation."""

import contextlib
import copy
import inspect

import pytest
import torch
from torch.nn import functional

import offload
from tests.harness.tiling import assert_within_rounding
from tests.harness.training import OperatorCounter

transformers = pytest.importorskip("transformers")

VOCABULARY, LENGTH, TILE = 211, 40, 16
SIZES = {"hidden_size": 32, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 0.2, "head_dim": 8},
    "mixtral": {"num_local_experts": 4},
    "bamba": {
        "z_loss_coefficient": 0.1,
        "attn_layer_indices": [1],
        **{"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8},
    },
}
TOKENS = torch.randint(3, VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0))


def language_model(kind="llama", seed=0, **sizes):
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        kind, num_key_value_heads=2, **tokens | SIZES | MODELS[kind] | sizes
    )
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def with_tiles(model, path, **options):
    """Returns an attached copy, and its handle."""
    model = copy.deepcopy(model)
    return model, offload.attach(model, path, **{"tile": TILE, "recompute": "all", **options})


def step(model, loss_of):
    model.zero_grad()
    loss = loss_of(model)
    loss.backward()
    return [loss.detach(), *(weight.grad for weight in model.parameters() if weight.requires_grad)]


def log_probabilities(logits, tokens=TOKENS):
    return logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None]).sum((1, 2))


class MostTokens(OperatorCounter):
    """Finds the most tokens that an MLP's activation gets at once."""

    tokens = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (torch.ops.aten.silu, torch.ops.aten.gelu) and args[0].shape[-1] == 80:
            self.tokens = max(self.tokens, args[0].shape[:-1].numel())
        return super().__torch_dispatch__(operator, types, args, kwargs)


@pytest.mark.parametrize("kind", MODELS)
def test_its_own_loss_with_smoothing_and_accuracy_on_top(tmp_path, made_whole, kind):
    def loss_of(model):
        output = model(TOKENS, labels=TOKENS)
        accuracy = (output.logits.argmax(-1) == TOKENS).float().mean()
        smoother = transformers.trainer_pt_utils.LabelSmoother(epsilon=0.1)
        return output.loss + smoother(output, TOKENS, shift_labels=True) + accuracy

    plain = language_model(kind)
    model, handle = with_tiles(plain, tmp_path)
    assert_within_rounding(step(model, loss_of), step(plain, loss_of))
    assert "the head" in handle.report.coverage
    assert not made_whole


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", MODELS)
def test_evaluation_runs_in_tiles_and_keeps_no_cache(tmp_path, made_whole, kind, mode):
    plain = language_model(kind).eval()
    model, _ = with_tiles(plain, tmp_path, recompute=None)
    with mode():
        expected = plain(TOKENS, labels=TOKENS)
        with MostTokens() as most:
            output = model(TOKENS, labels=TOKENS)
        torch.testing.assert_close(output.loss, expected.loss)
        torch.testing.assert_close(log_probabilities(output.logits), log_probabilities(expected.logits))
    assert 0 < most.tokens <= 2 * TILE  # Each token goes to two experts.
    assert not made_whole
    assert not output.logits.requires_grad
    torch.testing.assert_close(output.logits, expected.logits)
    with pytest.raises(offload.OffloadError, match="use_cache=True"):
        output.cache.layers[1].keys.sum()


@pytest.mark.parametrize(
    "options", [{}, {"labels": TOKENS[:, :-1], "use_cache": True}], ids=["bare", "asked"]
)
def test_a_prefill_keeps_its_cache(tmp_path, made_whole, options):
    @torch.no_grad()
    def next_scores(model):
        output = model(TOKENS[:, :-1], **options)
        return output.logits[:, -1].argmax(-1), model(TOKENS[:, -1:], cache=output.cache).logits

    plain = language_model().eval()
    torch.testing.assert_close(next_scores(with_tiles(plain, tmp_path)[0]), next_scores(plain))
    assert not made_whole


@pytest.mark.parametrize("use_cache", [True, False])
def test_generation_runs_the_same_operators(tmp_path, use_cache):
    def generate(model):
        options = {"output_logits": True, "return_dict_in_generate": True, "use_cache": use_cache}
        with MostTokens() as most:
            output = model.generate(TOKENS, max_new_tokens=3, do_sample=False, **options)
        return most.tokens, output.sequences, *output.logits

    plain = language_model().eval()
    torch.testing.assert_close(generate(with_tiles(plain, tmp_path)[0]), generate(plain), rtol=0, atol=0)


def test_dpo_against_the_same_model_with_its_adapter_off(tmp_path, made_whole):
    def loss_of(model):
        logits = model(TOKENS).logits
        with torch.no_grad(), model.disable_adapter():
            reference = model(TOKENS).logits
        chosen, rejected = log_probabilities(logits) - log_probabilities(reference)
        return -functional.logsigmoid(0.1 * (chosen - rejected))

    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj", "lm_head"], init_lora_weights=False)
    plain = peft.get_peft_model(language_model(tie_word_embeddings=False), config)
    assert_within_rounding(step(with_tiles(plain, tmp_path)[0], loss_of), step(plain, loss_of))
    assert not made_whole


def distillation_from(teacher, tokens=TOKENS, forward=contextlib.nullcontext):
    def loss_of(model):
        with forward():
            with torch.no_grad():
                wanted = teacher(tokens).logits
            logits = model(tokens).logits
        scores = (logits.float() / 0.05).log_softmax(-1)
        return functional.kl_div(scores, (wanted.float() / 0.05).softmax(-1), reduction="batchmean")

    return loss_of


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("teacher_has_tiles", [True, False])
def test_distillation_from_a_wider_model(tmp_path, made_whole, precision, teacher_has_tiles):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    plain, teacher = language_model().to(dtype), language_model("gemma2", 1, hidden_size=48).to(dtype).eval()
    autocast = lambda: torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast")  # noqa: E731
    expected = step(plain, distillation_from(teacher, forward=autocast))
    if teacher_has_tiles:
        teacher, _ = with_tiles(teacher, tmp_path)
    actual = step(with_tiles(plain, tmp_path)[0], distillation_from(teacher, forward=autocast))
    assert_within_rounding(actual, expected, 1e-4 if precision == "float32" else 0.03)
    assert not made_whole
    assert all(weight.grad is None for weight in teacher.parameters())


@pytest.mark.usefixtures("deterministic")
def test_distillation_on_cuda(tmp_path, plain_cuda, made_whole):
    plain, teacher = (language_model(seed=seed, num_hidden_layers=1).to(plain_cuda) for seed in (0, 1))
    tokens = TOKENS[:, :24].to(plain_cuda)
    expected = step(plain, distillation_from(teacher, tokens))
    (model, handle), (teacher, _) = (with_tiles(each, tmp_path, tile=32) for each in (plain, teacher))
    assert_within_rounding(step(model, distillation_from(teacher, tokens)), expected)
    assert "the head" in handle.report.coverage
    assert not made_whole


def test_the_report_names_the_users_line_behind_a_librarys(tmp_path):
    model, handle = with_tiles(language_model(), tmp_path)
    output = model(TOKENS, labels=TOKENS)
    transformers.trainer_pt_utils.nested_numpify(output.logits.detach())
    line = inspect.currentframe().f_lineno - 1
    output.loss.backward()
    (note,) = (each for each in handle.report.notes if "whole logits" in each)
    assert "trainer_pt_utils.py:" in note
    assert f"called from {__file__}:{line}, reads its whole logits" in note
