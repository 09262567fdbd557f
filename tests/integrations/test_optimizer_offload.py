"""When all weights train, another library can keep the optimizer's state in RAM while we move activations."""

import contextlib
import gc
import runpy
from typing import NamedTuple

import pytest

from tests.harness.extras import require

# ruff: noqa: E402
require("transformers", "torchao")

import torch
from torch import distributed

import offload
from offload._torch.tensors import local_part_of
from tests.harness.checkpoints import language_model
from tests.harness.parity import assert_same_bits
from tests.harness.scripts import EXAMPLES

pytestmark = [pytest.mark.usefixtures("deterministic"), pytest.mark.slow]

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 8}
TOKENS = torch.randint(64, (4, 128), generator=torch.Generator().manual_seed(0))


class Training(NamedTuple):
    weights: list[torch.Tensor]
    peak: int
    """The highest usage in any step, above what was in use before the model was made."""
    handle: offload.Attachment | None


def train(library, device, path=None, room=None, **options):
    """With a `path`, it attaches with a target of `room` above what is in use now."""
    gc.collect()
    base, model = torch.cuda.memory_allocated(device), language_model(**SIZES).float().train()
    with contextlib.ExitStack() as stack:
        optimizer = runpy.run_path(str(EXAMPLES / "optimizer_offload.py"))[f"with_{library}"](model)
        if distributed.is_initialized():
            stack.callback(distributed.destroy_process_group)
        handle = path and offload.attach(model, path, memory=base + room, min_bytes="16KiB", **options)
        torch.cuda.reset_peak_memory_stats(device)
        tokens = TOKENS.to(device)
        for _ in range(2):
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        weights = [local_part_of(each).detach().cpu() for each in model.parameters()]
    return Training(weights, torch.cuda.max_memory_allocated(device) - base, handle)


@pytest.mark.parametrize("library", ["torchao", "fsdp2"])
def test_the_target_holds_and_the_weights_are_the_same(tmp_path, plain_cuda, monkeypatch, library):
    """The room is too small to also reserve gradients and moments, which would make `auto=True` tile."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    plain = train(library, plain_cuda)
    room, weight_bytes = plain.peak // 2, sum(each.nbytes for each in plain.weights)
    for options in ({"recompute": "auto"}, {"auto": True}):
        ours = train(library, plain_cuda, tmp_path, room, **options)
        stats, parts = ours.handle.stats, ours.handle.report.peak_parts
        assert ours.peak <= room
        assert_same_bits(ours.weights, plain.weights)
        assert stats.bytes_kept["host"] > room if "auto" in options else stats.bytes_read > 0
        # torchao leaves the state of the norms' small weights on the device.
        assert parts["optimizer_state"] < weight_bytes / 50
        assert parts["gradients"] < weight_bytes / 2
        assert (parts["weights"] >= weight_bytes) == (library == "torchao")
        ours.handle.remove()
        del ours
