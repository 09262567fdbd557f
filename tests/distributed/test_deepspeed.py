"""Streamed weights under DeepSpeed's ZeRO, on one gloo rank. It is not among the test dependencies."""

import copy

import pytest
import torch

import offload
from tests.harness.parity import assert_same_bits
from tests.harness.streaming import frozen_tower, stream
from tests.harness.training import loss_on

deepspeed = pytest.importorskip("deepspeed")

LOSS = loss_on(2, 16, 32)


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("LOCAL_RANK", "0")
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        yield
        torch.distributed.destroy_process_group()


def under_zero(model, stage):
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage}}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def losses_of(engine):
    losses = []
    for _ in range(3):
        losses.append(LOSS(engine))
        engine.backward(losses[-1])
        engine.step()
    return [each.detach() for each in losses]


def test_zero_2_trains_alike(tmp_path):
    model = frozen_tower()
    twin = copy.deepcopy(model)
    handle = stream(model, tmp_path)
    assert_same_bits(losses_of(under_zero(model, 2)), losses_of(under_zero(twin, 2)))
    assert handle.stats.weight_bytes_read > 3 * handle.stats.weight_bytes_written > 0


def test_zero_3_is_refused_in_either_order(tmp_path):
    with pytest.raises(offload.ConfigError, match="ZeRO-3, which already shards"):
        stream(under_zero(frozen_tower(), 3), tmp_path)
    model = frozen_tower()
    stream(model, tmp_path)
    with pytest.raises(offload.ConfigError, match="ZeRO-3, which already shards"):
        LOSS(under_zero(model, 3))
