"""What `offload plan` prints runs, and trains what the plan counted. Each variant, on a small model."""

import pytest
import torch

from offload.planning.advice import Question
from offload.planning.models import load_config
from offload.planning.snippet import python_for
from tests.harness.extras import require
from tests.harness.planning import config_of, projection_of, transformers
from tests.harness.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings(
    "ignore::offload.OffloadWarning"
)  # These models are too small to gain.


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Saves a model. Returns the program for one row of its plan, and the plan's trace."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)

    def plan(model, row, **options):
        folder = tmp_path / "a {model} {0}"
        model.save_pretrained(folder)
        projection = projection_of(load_config(str(folder)), 64, folder, tmp_path / "drive", **options)
        estimate = projection.estimate(row, 64)
        code = python_for(projection.job, projection.tracer, estimate, projection.hardware, Question())
        return code, projection.trace("plain", 64)

    return plan


def language_model(kind):
    loader = (
        transformers.AutoModelForImageTextToText if kind == "gemma3" else transformers.AutoModelForCausalLM
    )
    return loader.from_config(config_of(kind))


def run_and_compare(code, trace):
    """Returns the program's variables."""
    variables = {}
    exec(code, variables)
    assert variables["loss"].isfinite()
    assert sum(weight.nbytes for weight in variables["weights"]) == trace.trained_bytes
    adapters = [weight for name, weight in variables["model"].named_parameters() if "lora_B" in name]
    assert any(getattr(weight, "to_local", weight.detach)().any() for weight in adapters)
    return variables


@pytest.mark.parametrize(
    ("kind", "row", "options"),
    [
        ("qwen3_moe", "checkpoint", {}),
        ("gpt_oss", "checkpoint+offload", {"float32_adapters": True}),
        ("qwen3_next", "recompute=all_but_attention", {}),
        ("bamba", "offload", {"full_logits": True}),
        ("gemma3", "recompute=all", {}),
        ("llama", "recompute=all", {"stream_weights": True}),
        pytest.param("llama", "recompute=all", {"tile": 16, "tile_layers": True}, marks=pytest.mark.slow),
        ("llama", "checkpoint", {"lora_targets": ("q_proj", "self_attn.v_proj")}),
    ],
)
def test_a_language_model(planned, tmp_path, kind, row, options):
    run_and_compare(*planned(language_model(kind), row, lora_rank=4, **options))
    assert (tmp_path / "drive").exists() == (row != "checkpoint")


@pytest.mark.parametrize(
    ("kind", "how", "optimizer"), [("llama", "int8", "adamw"), ("qwen3_moe", "nf4", "adamw-8bit")]
)
def test_quantized_weights_take_what_bitsandbytes_gives_them(planned, kind, how, optimizer):
    require("bitsandbytes")
    code, trace = planned(language_model(kind), "checkpoint", lora_rank=4, quantize=how, optimizer=optimizer)
    state = run_and_compare(code, trace)["model"].state_dict()
    # Each layer also has a kilobyte of tables, which shows only in a model this small.
    real = sum(tensor.nbytes for name, tensor in state.items() if not name.endswith(("_map", f"__{how}")))
    assert real == pytest.approx(trace.weight_bytes, rel=0.005)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (
            "FluxTransformer2DModel",
            {"num_single_layers": 2, "joint_attention_dim": 16, "axes_dims_rope": (4, 4, 8)},
        ),
        ("WanTransformer3DModel", {"text_dim": 16, "ffn_dim": 32, "freq_dim": 16}),
    ],
    ids=["image", "video"],
)
def test_a_diffusers_transformer(planned, kind, settings):
    require("diffusers")
    import diffusers

    model = getattr(diffusers, kind)(num_layers=2, num_attention_heads=2, attention_head_dim=16, **settings)
    run_and_compare(*planned(model, "checkpoint", lora_rank=4))


@pytest.mark.slow
def test_fsdp(planned, tmp_path):
    code, trace = planned(language_model("llama"), "recompute=all", lora_rank=4, gpus=2, master_weights=True)
    checks = f"""
assert loss.isfinite()
assert all(isinstance(layer, torch.distributed.fsdp.FSDPModule) for layer in model.model.layers)
assert sum(weight.to_local().nbytes for weight in weights) == {trace.trained_bytes}
assert any(weight.to_local().any() for name, weight in model.named_parameters() if "lora_B" in name)
"""
    (tmp_path / "program.py").write_text(code + checks)
    run_ranks(tmp_path / "program.py")
    assert (tmp_path / "drive").exists()
