"""A small configuration of each kind of model, and plans for them that trace no more than they must."""

from tests.harness.extras import require

require("transformers", "peft")

import transformers  # noqa: E402

from offload.planning.bandwidth import Bandwidth  # noqa: E402
from offload.planning.gpus import GPUS  # noqa: E402
from offload.planning.hardware import Drives, Hardware  # noqa: E402
from offload.planning.job import Job  # noqa: E402
from offload.planning.projection import Projection  # noqa: E402

_TEXT = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 256,
    "pad_token_id": 1,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SETTINGS = {
    "llama": _TEXT,
    "qwen3_moe": _TEXT | _EXPERTS,
    "gpt_oss": _TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_next": _TEXT
    | _EXPERTS
    | {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 32}
    | dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 16)
    | dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 4),
    "bamba": _TEXT
    | {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 32},
    "gemma3": {
        "text_config": _TEXT,
        "vision_config": {
            "num_hidden_layers": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 8,
        },
        "mm_tokens_per_image": 4,
    },
}


def config_of(kind, **changes):
    return transformers.AutoConfig.for_model(kind, **_SETTINGS[kind] | changes)


def projection_of(config, seq=256, name="model", drive="/mnt/nvme", **options):
    job = Job(name=str(name), config=config, seq=seq, batch=1, gpu=GPUS["h100"], **options)
    drives = Drives(directories=[str(drive)], bandwidth=Bandwidth(3e9, 3e9))
    return Projection(job, Hardware(memory=job.gpu.memory, drives=drives, bus=job.gpu.bus, ranks=job.gpus))
