"""`attach` in an Accelerate loop. Under mixed precision, Accelerate wraps `forward` too."""

import pytest

from tests.harness.extras import require

# ruff: noqa: E402
require("accelerate")

import torch
from accelerate import Accelerator
from torch import nn

import offload
from tests.harness.parity import assert_same_bits

LAYERS = 4
BATCHES = torch.randn(4, 64, 32, generator=torch.Generator().manual_seed(0))


def train(attach_first, **options):
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(LAYERS)))
    if attach_first:
        handle = offload.attach(model, "scratch", **options)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    if not attach_first:
        handle = offload.attach(model, "scratch", **options)
    for batch in BATCHES:
        with accelerator.accumulate(model):
            loss = model(batch).mean()
            offload.to_ssd("scratch", **options).flush()
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
    unwrapped = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    handle.remove()
    return [*unwrapped.parameters(), unwrapped(BATCHES[0])], handle.stats


@pytest.mark.parametrize("attach_first", [True, False])
def test_the_same_weights_as_without_offloading(attach_first):
    tensors, stats = train(attach_first, min_bytes=0)
    assert_same_bits(tensors, train(attach_first, enabled=False)[0])
    assert stats.bytes_written == stats.bytes_read >= LAYERS * BATCHES.bfloat16().nbytes
