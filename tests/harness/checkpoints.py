"""Tiny language models to save, load and stream."""

import torch

import offload

TOKENS = torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(0))
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 6,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
ARCHITECTURES = {
    "llama": {},
    "mixtral": {"num_local_experts": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 3, "block_auto_adjust_ff_dim": False},
}


def language_model(kind="llama", **settings):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | ARCHITECTURES[kind] | settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def with_lora(model, targets=("q_proj", "v_proj"), **settings):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config).train()


def language_loss(model):
    tokens = TOKENS.to(model.device)
    return model(input_ids=tokens, labels=tokens).loss


def on_disk(rest):
    parts = ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head")
    return {"model.layers": "disk"} | dict.fromkeys(parts, rest)


def load(folder, drive=None, **settings):
    """Loads plainly, or to the `drive`."""
    import transformers

    with offload.load_to_ssd(drive or folder, min_bytes=0, enabled=drive is not None):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **settings)
