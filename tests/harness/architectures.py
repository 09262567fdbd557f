"""Tiny models of real architectures, and settings that compile a model quickly."""

import pytest
import torch

# Probing for vector instructions and precompiling their headers would take most of a minute.
QUICK_INDUCTOR = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}

TEXT = {"vocab_size": 64, "use_cache": False, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**TEXT, **LAYERS, "num_key_value_heads": 2, "attention_dropout": 0.1}

# The class, its configuration, and the modules that LoRA adapts.
TRANSFORMERS = {
    "llama": ("LlamaForCausalLM", DECODER, ["q_proj", "v_proj"]),
    "gpt2": ("GPT2LMHeadModel", {**TEXT, "n_embd": 32, "n_layer": 2, "n_head": 4}, ["c_attn"]),
    "t5": (
        "T5ForConditionalGeneration",
        {
            **TEXT,
            "d_model": 32,
            "d_kv": 8,
            "d_ff": 48,
            "num_layers": 2,
            "num_heads": 4,
            "decoder_start_token_id": 0,
        },
        ["q", "v"],
    ),
    "mixtral": ("MixtralForCausalLM", {**DECODER, "num_local_experts": 4}, ["q_proj", "v_proj"]),
    "vit": ("ViTForImageClassification", {**LAYERS, "image_size": 16, "patch_size": 4}, "all-linear"),
}


def add_lora(model, targets):
    peft = pytest.importorskip("peft")
    # LoRA usually starts with one factor at zero, which would zero the other's gradient.
    config = peft.LoraConfig(r=4, target_modules=targets, lora_dropout=0.1, init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model)


def build_transformer(name, style="", device="cpu"):
    """The model, and a batch for it."""
    transformers = pytest.importorskip("transformers")
    class_name, configuration, lora_targets = TRANSFORMERS[name]
    architecture = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = architecture(architecture.config_class(**configuration))
    if "lora" in style:
        add_lora(model, lora_targets)
    if "reentrant" in style:
        model.gradient_checkpointing_enable({"use_reentrant": style == "reentrant"})

    if name == "vit":
        batch = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}
    else:
        tokens = torch.randint(3, 64, (2, 13))
        padding = torch.arange(13) < torch.tensor([[13], [9]])
        batch = {"input_ids": tokens, "attention_mask": padding.long(), "labels": tokens}
    return model.to(device).train(), {key: tensor.to(device) for key, tensor in batch.items()}
