"""Builds a small model of each family, with random weights and LoRA, for scripts/supported_models.py."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import peft
import timm
import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TOKENS, LAYERS = 96, 4
_MOST_WEIGHTS = 20_000_000

# Each size goes by several names. A configuration gets those that it has.
_SIZES = {
    256: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions max_seq_len",
    128: "intermediate_size ffn_dim ffn_hidden_size n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim "
    "dense_intermediate_size intermediate_size_mlp mamba_d_ssm",
    64: "hidden_size d_model n_embd embed_dim emb_dim word_embed_proj_dim embedding_size lru_width "
    "attention_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank "
    "chunk_size mamba_chunk_size",
    16: "head_dim global_head_dim v_head_dim kv_channels linear_key_head_dim linear_value_head_dim "
    "hidden_size_per_layer_input mamba_d_head mamba_head_dim qk_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size mamba_n_heads "
    "mamba_num_heads laurel_rank",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts",
    0: "pad_token_id bos_token_id eos_token_id num_kv_shared_layers",
}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"
# What the names above don't reach, or what makes four layers include every kind.
_FURTHER_SIZES: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "deepseek_v4": {"o_groups": 1, "o_lora_rank": 32, "index_n_heads": 4, "index_head_dim": 16},
    "gemma3n_text": {"intermediate_size": [128] * LAYERS},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "kolibri1_1": {
        "index_num_heads": 1,
        "index_layers": [1],
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "kv_source_layers": [0, 1, 2, 1],
    },
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 32,
        "indexer_compress_ratio": 4,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128},
    "zamba2": {"attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1, "num_key_value_heads": 2},
}


class SmallModel(NamedTuple):
    model: nn.Module
    loss_of: Callable[[nn.Module], Tensor]
    turn_on_checkpointing: Callable[[Any], object] | None


def language_model(kind: str) -> SmallModel:
    config = _small_config(type(transformers.AutoConfig.for_model(kind)), _FURTHER_SIZES.get(kind, {}))
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if weights > _MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    tokens = torch.randint(3, 256, (2, TOKENS))
    turn_on = (
        (lambda each: each.activation_checkpointing_enable())
        if model.supports_gradient_checkpointing
        else None
    )
    return SmallModel(_with_lora(model), lambda each: each(input_ids=tokens, labels=tokens).loss, turn_on)


def _small_config(kind: Any, further: dict[str, Any]) -> Any:
    usual = kind().to_dict()
    sizes: dict[str, Any] = {
        name: size
        for size, names in [*_SIZES.items(), (LAYERS, _DEPTHS)]
        for name in names.split()
        if name in usual
    }
    if "qk_rope_head_dim" in sizes and "head_dim" in sizes:
        sizes["head_dim"] = sizes["qk_rope_head_dim"]
    depth = next((usual[name] for name in _DEPTHS.split() if name in usual), None)
    for name, value in usual.items():
        if isinstance(value, list) and len(value) == depth and name not in sizes:
            kinds = list(dict.fromkeys(value)) if isinstance(value[0], str) else value
            sizes[name] = (kinds * LAYERS)[:LAYERS]
    for name in kind.sub_configs:
        if part := getattr(kind(), name, None):
            with contextlib.suppress(Exception):
                sizes[name] = _small_config(type(part), {}).to_dict()
    return kind(**sizes | further | ({"is_decoder": True} if "is_decoder" in usual else {}))


def _with_lora(model: nn.Module) -> nn.Module:
    """On every linear layer but the head and a router, and on fused experts. PEFT refuses some of Mamba's."""
    settings = {"r": 2, "init_lora_weights": False, "exclude_modules": ["router"]}
    try:
        return peft.inject_adapter_in_model(
            peft.LoraConfig(target_modules="all-linear", **settings), model
        ).train()
    except ValueError:
        return peft.inject_adapter_in_model(
            peft.LoraConfig(target_modules=".*in_proj", **settings), model
        ).train()


def _diffusion(kind: str, inputs: Callable[[], dict[str, Any]], **config: Any) -> Callable[[], SmallModel]:
    def build() -> SmallModel:
        model, batch = _with_lora(getattr(diffusers, kind)(**config)), inputs()
        return SmallModel(
            model,
            lambda each: each(**batch).sample.square().mean(),
            lambda each: each.enable_gradient_checkpointing(),
        )

    return build


def _denoising(*latents: int, **more: Callable[[], Any]) -> Callable[[], dict[str, Any]]:
    return lambda: {
        "hidden_states": torch.randn(1, *latents),
        "timestep": torch.ones(1),
        "encoder_hidden_states": torch.randn(1, 8, 16),
        **{name: make() for name, make in more.items()},
    }


def _vision(name: str, **config: Any) -> Callable[[], SmallModel]:
    def build() -> SmallModel:
        model, images = timm.create_model(name, num_classes=4, **config), torch.randn(2, 3, 64, 64)
        has_linears = sum(isinstance(part, nn.Linear) for part in model.modules()) > 1
        return SmallModel(
            _with_lora(model) if has_linears else model.train(),
            lambda each: each(images).square().mean(),
            lambda each: each.set_grad_checkpointing(),
        )

    return build


_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4, "num_layers": LAYERS}
_POOLED = {"pooled_projections": lambda: torch.randn(1, 16)}

DIFFUSERS = {
    "Stable Diffusion XL": _diffusion(
        "UNet2DConditionModel",
        lambda: {
            "sample": torch.randn(2, 4, 16, 16),
            "timestep": 5,
            "encoder_hidden_states": torch.randn(2, 4, 16),
        },
        block_out_channels=(16, 32),
        norm_num_groups=4,
        transformer_layers_per_block=(1, 3),
        attention_head_dim=2,
        cross_attention_dim=16,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        use_linear_projection=True,
    ),
    "Stable Diffusion 3": _diffusion(
        "SD3Transformer2DModel",
        _denoising(4, 24, 24, **_POOLED),
        **_HEADS,
        out_channels=4,
        joint_attention_dim=16,
        caption_projection_dim=32,
        pooled_projection_dim=16,
    ),
    "Flux": _diffusion(
        "FluxTransformer2DModel",
        _denoising(144, 4, **_POOLED, img_ids=lambda: torch.rand(144, 3), txt_ids=lambda: torch.zeros(8, 3)),
        **_HEADS,
        num_single_layers=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 6, 6),
    ),
    "Wan": _diffusion(
        "WanTransformer3DModel",
        _denoising(4, 3, 16, 16),
        **_HEADS,
        out_channels=4,
        text_dim=16,
        freq_dim=16,
        ffn_dim=128,
        rope_max_seq_len=32,
    ),
    "CogVideoX": _diffusion(
        "CogVideoXTransformer3DModel",
        _denoising(3, 4, 16, 16),
        **_HEADS,
        out_channels=4,
        text_embed_dim=16,
        time_embed_dim=16,
        sample_width=16,
        sample_height=16,
        sample_frames=9,
        max_text_seq_length=8,
    ),
    "LTX-Video": _diffusion(
        "LTXVideoTransformer3DModel",
        _denoising(
            256,
            4,
            encoder_attention_mask=lambda: torch.ones(1, 8),
            num_frames=lambda: 4,
            height=lambda: 8,
            width=lambda: 8,
        ),
        **_HEADS,
        out_channels=4,
        cross_attention_dim=32,
        caption_channels=16,
    ),
}

TIMM = {
    "ViT": _vision("vit_tiny_patch16_224", img_size=64, patch_size=8, depth=LAYERS, embed_dim=48),
    "Swin": _vision(
        "swin_tiny_patch4_window7_224", img_size=64, window_size=2, embed_dim=24, depths=(2, 2, 2, 2)
    ),
    "ConvNeXt": _vision("convnext_tiny", dims=(16, 16, 32, 32), depths=(2, 2, 3, 2)),
    "ResNet": _vision("resnet18"),
    "EfficientNet": _vision("efficientnet_b0"),
}

FAMILIES: dict[str, dict[str, Callable[[], SmallModel]]] = {
    "transformers": {
        kind: lambda kind=kind: language_model(kind) for kind in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    },
    "diffusers": DIFFUSERS,
    "timm": TIMM,
}
