"""Subclasses are offloaded, and come back with their type and attributes."""

import pytest
import torch
from torch import distributed, nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import offload
from tests.harness.functions import nested, save_and_load
from tests.harness.leaks import nothing_left_behind
from tests.harness.parity import assert_parity, chain
from tests.harness.scenarios import (
    ELEMENTS,
    IN_PLACE_ERROR,
    NBYTES,
    assert_same_error,
    assert_same_results,
    finish,
    fresh,
)


class Scan(torch.Tensor):
    pass


KINDS = {
    "attribute": (lambda t: t, 1),
    "metadata": (lambda t: t.as_subclass(Scan), 1),
    "wrapper": (lambda t: TwoTensor(t, t + 1), 2),
    "wrapper-in-wrapper": (lambda t: TwoTensor(TwoTensor(t, t + 1), TwoTensor(t + 2, t + 3)), 4),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(("wrap", "storages"), KINDS.values(), ids=KINDS)
def test_type_attributes_and_values_come_back(tmp_path, wrap, storages, requires_grad):
    values, ssd = torch.randn(ELEMENTS), offload.to_ssd(tmp_path, min_bytes=0)

    def make():
        tensor = wrap(values.clone()).requires_grad_(requires_grad) + 1
        tensor.spacing = (1.0, 2.5)
        return tensor

    with nothing_left_behind():
        loaded = save_and_load(ssd, make)
        assert (type(loaded), loaded.spacing, loaded.requires_grad) == (
            type(make()),
            (1.0, 2.5),
            requires_grad,
        )
        assert repr(loaded.detach()) == repr(make().detach())
        del loaded
    assert ssd.stats.bytes_read == storages * NBYTES


@pytest.mark.parametrize("wrap", [KINDS["metadata"][0], KINDS["wrapper"][0]], ids=["metadata", "wrapper"])
def test_a_change_in_place_raises(tmp_path, wrap):
    def scenario(ssd):
        x = wrap(torch.randn(ELEMENTS)).requires_grad_()
        with ssd:
            hidden = x + 1
            y = hidden.sin()
        hidden.add_(1)
        del hidden
        return finish(ssd, y, x)

    assert assert_same_error(scenario, tmp_path, IN_PLACE_ERROR).bytes_written >= NBYTES


def test_a_checkpointed_function_gets_its_subclass_again(tmp_path):
    x, kinds = fresh(), set()

    def layer(hidden):
        kinds.add(type(hidden))
        return hidden.sin()

    forward = lambda: checkpoint(layer, (x + 1).as_subclass(Scan), use_reentrant=False).sum()  # noqa: E731
    assert assert_parity(forward, [x], tmp_path).bytes_read == NBYTES
    assert kinds == {Scan}


class AccumulatesItself(torch.autograd.Function):
    """As fused weight gradients do: it adds to `main_grad`, and says so on the weight."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        weight.main_grad += grad * x
        weight.grad_added = isinstance(weight, nn.Parameter)
        return grad * weight, None


@pytest.mark.parametrize("trainable", [True, False], ids=["trainable", "frozen"])
def test_attributes_of_a_weight_reach_backward_and_back(tmp_path, trainable):
    def scenario(ssd):
        x, weight = fresh(), nn.Parameter(torch.randn(ELEMENTS), trainable)
        weight.main_grad = torch.zeros(ELEMENTS)
        with ssd:
            y = AccumulatesItself.apply(x + 1, weight)
        return [*finish(ssd, y, x), weight.main_grad, torch.tensor(weight.grad_added)]

    assert assert_same_results(scenario, tmp_path).bytes_read == NBYTES


def test_a_wrapper_that_is_a_weight_stays(tmp_path):
    weight = nn.Parameter(TwoTensor(torch.ones(ELEMENTS), torch.ones(ELEMENTS)), requires_grad=False)
    ssd = offload.to_ssd(tmp_path, min_bytes=0)
    assert type(save_and_load(ssd, lambda: weight)) is TwoTensor
    assert (ssd.stats.bytes_written, ssd.stats.bytes_kept) == (0, {"parameter": NBYTES})


def test_a_jagged_tensor(tmp_path):
    x = fresh()

    def forward():
        jagged = nested(x.view(64, 64) + 1, torch.jagged)
        return chain((jagged.sin() * jagged.relu()).values(), 1)

    stats = assert_parity(forward, [x], tmp_path)
    assert stats.bytes_read >= 4 * NBYTES
    assert "unsupported" not in stats.bytes_kept


@pytest.fixture
def process_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield distributed.group.WORLD
    distributed.destroy_process_group()


def test_a_dtensor(tmp_path, process_group):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    mesh, x = init_device_mesh("cpu", (1,)), fresh()
    stats = assert_parity(
        lambda: DTensor.from_local(x + 1, mesh, [Shard(0)]).sin().to_local().sin().sum(), [x], tmp_path
    )
    assert (stats.bytes_read, stats.bytes_kept) == (2 * NBYTES, {})
