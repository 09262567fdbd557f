"""Tiny models of real architectures, in the ways that people train them."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.harness.parity import assert_parity

pytestmark = pytest.mark.filterwarnings(
    "ignore:fan_in_fan_out", "ignore:`gradient_checkpointing_enable` is deprecated"
)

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

STYLES = ["plain", "autocast", "lora", "reentrant", "non-reentrant", "lora autocast non-reentrant"]


def add_lora(model, targets):
    peft = pytest.importorskip("peft")
    # LoRA usually starts with one factor at zero, which would zero the other's gradient.
    config = peft.LoraConfig(r=4, target_modules=targets, lora_dropout=0.1, init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model)


def check(model, forward, style, path):
    def loss():
        with torch.autocast(
            next(model.parameters()).device.type, torch.bfloat16, enabled="autocast" in style
        ):
            return forward()

    trainable = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    stats = assert_parity(loss, trainable, path)
    assert all(parameter.grad.isfinite().all() for parameter in trainable)
    assert not {"unsupported", "foreign"} & set(stats.bytes_kept)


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


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformer(tmp_path, name, style):
    model, batch = build_transformer(name, style)
    check(model, lambda: model(**batch).loss, style, tmp_path)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(("name", "style"), [("llama", STYLES[-1]), ("t5", "reentrant"), ("vit", "plain")])
def test_a_transformer_on_cuda(tmp_path, plain_cuda, name, style):
    model, batch = build_transformer(name, style, plain_cuda)
    check(model, lambda: model(**batch).loss, style, tmp_path)


@pytest.mark.parametrize("style", STYLES)
def test_resnet(tmp_path, style):
    resnet = pytest.importorskip("torchvision.models.resnet")
    torch.manual_seed(0)
    model = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], num_classes=4)
    model.layer3, model.layer4, model.fc = torch.nn.Identity(), torch.nn.Identity(), torch.nn.Linear(128, 4)
    if "lora" in style:
        add_lora(model, ["conv1", "conv2"])
    if "reentrant" in style:
        for stage in (model.layer1, model.layer2):
            stage.forward = functools.partial(checkpoint, stage.forward, use_reentrant=style == "reentrant")
    images = torch.randn(2, 3, 16, 16).contiguous(memory_format=torch.channels_last)
    check(model, lambda: model(images).logsumexp(1).sum(), style, tmp_path)
