"""Small models with frozen weights, and training them beside a plain twin."""

import contextlib
import copy
import weakref
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn

import offload
from offload.weights.evicted import is_evicted
from offload.weights.stored import StreamedStorage
from tests.harness.parity import assert_same_bits
from tests.harness.training import Block, tower, train

DEPTH = 6


class Light(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = nn.Linear(width, width)

    def forward(self, hidden):
        return self.inner(hidden).sin()


def frozen_tower(block=Block, depth=DEPTH, width=32):
    """Only the first projection and the biases train."""
    model = tower(block, depth, width)
    for name, weight in model[1:].named_parameters():
        weight.requires_grad_(name.endswith("bias"))
    return model


def stream(model, path, **options):
    return offload.attach(model, path, **{"stream_weights": True, "min_bytes": 0, **options})


def frozen_bytes(model):
    return sum(weight.nbytes for weight in model.parameters() if not weight.requires_grad)


def bytes_in_memory(handle):
    return handle._patch.streamer.pool.bytes_in_memory(None)


@contextlib.contextmanager
def watching_weights():
    """Counts the weights' writes, and the most bytes of them that are alive at once, whoever holds them."""
    seen, alive = SimpleNamespace(peak=0, written=0), weakref.WeakSet()
    take, write = StreamedStorage._take, StreamedStorage.start_write
    seen.now = lambda: sum(each.nbytes() for each in alive)

    def counted_take(stored, storage, stream):
        alive.add(storage)
        seen.peak = max(seen.peak, seen.now())
        take(stored, storage, stream)

    def counted_write(stored):
        seen.written += stored.nbytes
        write(stored)

    with mock.patch.multiple(StreamedStorage, _take=counted_take, start_write=counted_write):
        yield seen


def layer_bytes(model):
    return sum(weight.nbytes for name, weight in model.named_parameters() if ".layers." in name)


def assert_streams_alike(model, loss_of, path, twin=None, reads=2, **options):
    """Two steps give plain PyTorch's bits, read the weights at most twice each, and write none."""
    twin = twin or copy.deepcopy(model)
    if options.get("tile"):
        offload.attach(twin, path, keep="1GiB", tile=options["tile"])
    handle = stream(model, path, **options)
    written, peaks = handle.stats.weight_bytes_written, []

    def watched_loss(model):
        loss = loss_of(model)
        peaks.append(bytes_in_memory(handle))
        return loss

    assert_same_bits(train(model, watched_loss), train(twin, loss_of))
    assert handle.stats.weight_bytes_written == written
    assert written < handle.stats.weight_bytes_read <= 2 * reads * written
    assert max(peaks) <= 0.7 * written
    return handle


def assert_same_weights(model, twin):
    with torch.no_grad():
        assert_same_bits([each.clone() for each in model.parameters()], list(twin.parameters()))


def evicted_count(model):
    return sum(map(is_evicted, model.parameters()))
