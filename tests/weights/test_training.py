"""Streamed weights train as resident ones do, with the least traffic."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import offload
from tests.harness import standin
from tests.harness.parity import assert_same_bits
from tests.harness.streaming import (
    DEPTH,
    Light,
    assert_same_weights,
    assert_streams_alike,
    bytes_in_memory,
    evicted_count,
    frozen_bytes,
    frozen_tower,
    stream,
)
from tests.harness.training import LEVELS, Block, Log, loss_on, tower, train

LOSS = loss_on(2, 16, 32)


@pytest.mark.parametrize("tile", [False, 8])
@pytest.mark.parametrize("recompute", ["none", *LEVELS])
def test_each_level_with_and_without_tiles(tmp_path, recompute, tile):
    model = frozen_tower()
    handle = assert_streams_alike(model, LOSS, tmp_path, recompute=recompute, tile=tile)
    assert handle.stats.weight_bytes_written == frozen_bytes(model)


@pytest.mark.parametrize("recompute", ["none", "all"])
def test_three_layers_are_in_memory(tmp_path, recompute):
    model, seen = frozen_tower(), Log()
    handle = stream(model, tmp_path, recompute=recompute)
    assert bytes_in_memory(handle) == 0
    for layer in model[1:]:
        layer.out.register_forward_hook(lambda *_: seen.append(bytes_in_memory(handle)))
        layer.out.bias.register_hook(lambda _: seen.append(bytes_in_memory(handle)))
    train(model, LOSS)
    assert set(seen.items) == {3 * frozen_bytes(model) // DEPTH}


def test_on_a_gpu(tmp_path, cuda):
    loss = loss_on(1, 4, 32, device=cuda)
    assert_streams_alike(frozen_tower(Light).to(cuda), loss, tmp_path)


@pytest.mark.parametrize("backend", ["kvikio", "dali"])
def test_other_backends(tmp_path, plain_cuda, backend):
    pytest.importorskip({"kvikio": "kvikio", "dali": "nvidia.dali"}[backend])
    model, loss = frozen_tower(Light).to(plain_cuda), loss_on(1, 4, 32, device=plain_cuda)
    handle = assert_streams_alike(model, loss, tmp_path, backend=backend, recompute="all")
    assert handle.stats.backend.startswith(backend)


class Checkpointed(nn.Sequential):
    def forward(self, hidden):
        hidden = self[0](hidden)
        for layer in list(self)[1:]:
            hidden = checkpoint(layer, hidden, use_reentrant=self.reentrant)
        return hidden


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_the_models_own_checkpointing(tmp_path, reentrant):
    model = Checkpointed(*frozen_tower())
    model.reentrant = reentrant
    assert_streams_alike(model, LOSS, tmp_path)


class _KeepsAView(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.weight = weight
        return hidden @ weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight.t(), None


class ViewOnContext(Light):
    def forward(self, hidden):
        return _KeepsAView.apply(hidden, self.inner.weight.t()).sin() + self.inner.bias


class SavesAliases(Light):
    def forward(self, hidden):
        return (hidden @ self.inner.weight.data * self.inner.weight[3] @ self.inner.weight).sin()


@pytest.mark.parametrize("block", [ViewOnContext, SavesAliases])
def test_views_of_a_weight_do_not_hold_it(tmp_path, block):
    assert_streams_alike(frozen_tower(block), LOSS, tmp_path)


def test_shared_weights_are_written_once(tmp_path):
    model = frozen_tower(depth=8)
    model[7].qkv.weight = model[2].qkv.weight
    model[4].out.weight.data = model[3].out.weight.data.t()
    expected = frozen_bytes(model) - model[4].out.weight.nbytes
    twin = copy.deepcopy(model)
    twin[4].out.weight.data = twin[3].out.weight.data.t()
    assert assert_streams_alike(model, LOSS, tmp_path, twin).stats.weight_bytes_written == expected


def test_two_forwards_and_a_retained_graph(tmp_path):
    def loss_of(model):
        first, second = LOSS(model), LOSS(model)
        first.backward(retain_graph=True)
        return first + second

    assert_streams_alike(frozen_tower(), loss_of, tmp_path, reads=5, recompute="all")


class WritesLater(Block):
    calls = 0

    def forward(self, hidden):
        self.calls += 1
        if self.calls > 1:
            self.out.weight[1:].data.mul_(0.5)
        return super().forward(hidden)


def test_a_write_in_forward_is_not_lost(tmp_path):
    model = frozen_tower(WritesLater)
    twin = copy.deepcopy(model)
    handle = stream(model, tmp_path)
    assert_same_bits(train(model, LOSS, steps=3), train(twin, LOSS, steps=3))
    assert handle.stats.weight_bytes_written == frozen_bytes(model)
    assert "forward writes to a weight" in str(handle.report)
    assert_same_weights(model, twin)


class WritesUnseen(Block):
    def forward(self, hidden):
        self.qkv.weight.numpy()[0] += 0.01
        output = super().forward(hidden)
        if output.requires_grad:
            output.register_hook(lambda _: self.write_in_backward())
        return output

    def write_in_backward(self):
        self.out.weight.data[0] += 0.01


def test_a_write_through_numpy_or_in_backward_is_not_lost(tmp_path):
    model = frozen_tower(WritesUnseen)
    twin = copy.deepcopy(model)
    handle = stream(model, tmp_path)
    assert_same_bits(train(model, LOSS, steps=3), train(twin, LOSS, steps=3))
    assert handle.stats.weight_bytes_read > 0
    assert_same_weights(model, twin)


def write_in_place(weight):
    weight.neg_()


def write_through_data(weight):
    weight.data.neg_()


def write_through_pointer(weight):
    storage = torch._C._construct_storage_from_data_pointer(weight.data_ptr(), weight.device, weight.nbytes)
    weight.new_empty(0).set_(storage)[5:6].add_(1)


def with_write_in_backward(model, write):
    """The bias gets its gradient while backward is in the layer."""
    linear = model[5].inner
    linear.bias.register_hook(lambda _: write(linear.weight))
    return model


@pytest.mark.parametrize("write", [write_through_data, write_through_pointer])
def test_on_a_gpu_an_unseen_write_raises_before_the_old_values_are_used(tmp_path, cuda, write):
    model, loss = with_write_in_backward(frozen_tower(Light).to(cuda), write), loss_on(1, 4, 32, device=cuda)
    stream(model, tmp_path)
    loss(model).backward()
    with pytest.raises(offload.OffloadError, match=r"weight 5\.inner\.weight was lost"):
        loss(model)


@pytest.mark.parametrize("recompute", ["none", "all"])
def test_on_a_gpu_a_write_in_backward_to_the_parameter_itself_is_kept(tmp_path, plain_cuda, recompute):
    model, twin = (
        with_write_in_backward(frozen_tower(Light).to(plain_cuda), write_in_place) for _ in range(2)
    )
    handle, loss = stream(model, tmp_path, recompute=recompute), loss_on(1, 4, 32, device=plain_cuda)
    assert_same_bits(train(model, loss), train(twin, loss))
    assert handle.stats.weight_bytes_written > frozen_bytes(model)


@pytest.mark.standin
def test_a_weight_leaves_a_gpu_without_waiting_for_it(tmp_path, plain_cuda):
    model = frozen_tower(Light).to(plain_cuda)
    stored = stream(model, tmp_path)._patch.streamer.pool.layers[0][0].stored
    stored.load()
    with standin.hold(torch.cuda.current_stream()):
        assert stored.release(to_ram_tier=False)
        assert not torch.cuda.current_stream().query()


def test_a_weight_changed_before_backward_raises_as_in_pytorch(tmp_path):
    model = frozen_tower()
    stream(model, tmp_path)
    loss = LOSS(model)
    model[1].out.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_weights_can_be_frozen_after_attach(tmp_path):
    model, twin = tower(depth=DEPTH), frozen_tower()
    handle = stream(model, tmp_path)
    with pytest.raises(offload.ConfigError, match="only frozen weights"):
        LOSS(model)
    for weight, like in zip(model.parameters(), twin.parameters(), strict=True):
        if not like.requires_grad:
            weight.requires_grad_(False)
    assert_same_bits(train(model, LOSS), train(twin, LOSS))
    assert evicted_count(model) == sum(not weight.requires_grad for weight in twin.parameters())
    assert handle.stats.weight_bytes_read > 0


def test_it_says_when_all_weights_are_too_small(tmp_path):
    with pytest.warns(offload.OffloadWarning, match="as large as min_bytes"):
        stream(frozen_tower(), tmp_path, min_bytes=None)
