"""Tiny models of real architectures, in the ways that people train them."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.harness.architectures import TRANSFORMERS, add_lora, build_transformer
from tests.harness.parity import assert_parity

pytestmark = pytest.mark.filterwarnings(
    "ignore:fan_in_fan_out", "ignore:`gradient_checkpointing_enable` is deprecated"
)

STYLES = ["plain", "autocast", "lora", "reentrant", "non-reentrant", "lora autocast non-reentrant"]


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
