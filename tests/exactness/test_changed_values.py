"""Saved tensors that change after they are saved, or that someone else can still reach."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import offload
from tests.harness.scenarios import (
    ELEMENTS,
    IN_PLACE_ERROR,
    NBYTES,
    assert_same_error,
    assert_same_results,
    finish,
    fresh,
)
from tests.harness.streams import delay

CHANGES = {
    "itself": lambda t: t.add_(1),
    "through-a-view": lambda t: t[5:9].zero_(),
    "through-detach": lambda t: t.detach().mul_(2),
    "its-shape": lambda t: t.unsqueeze_(0),
    "its-storage": lambda t: t.detach().set_(torch.zeros(ELEMENTS)),
}


@pytest.mark.parametrize("operation", ["sin", "exp"], ids=["input", "output"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_in_place_raises(tmp_path, operation, change):
    def scenario(ssd):
        x = fresh()
        with ssd:
            hidden = x + 1
            y = getattr(hidden, operation)()
            loss = y.sum()
        change(hidden if operation == "sin" else y)
        del hidden, y
        return finish(ssd, loss, x)

    assert assert_same_error(scenario, tmp_path, IN_PLACE_ERROR).bytes_written == NBYTES


def test_an_optimizer_step_before_backward_raises(tmp_path):
    def scenario(ssd):
        x, layer = fresh(), nn.Linear(ELEMENTS, 2)
        with ssd:
            y = layer(x + 1)
        with torch.no_grad():
            layer.weight.sub_(1)
        return finish(ssd, y, x)

    stats = assert_same_error(scenario, tmp_path, IN_PLACE_ERROR)
    assert (stats.bytes_written, stats.bytes_kept) == (NBYTES, {"parameter": 2 * NBYTES})


class SquareInPlace(torch.autograd.Function):
    """Overwrites its saved tensor in backward, as fused kernels do."""

    @staticmethod
    def forward(ctx, x, bump_version):
        ctx.bump_version = bump_version
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * (x if ctx.bump_version else x.data).mul_(2), None


def backward_twice(bump_version, device):
    def scenario(ssd):
        x = fresh(device)
        with ssd:
            y = SquareInPlace.apply(x + 1, bump_version)
        return finish(ssd, y, x, retain_graph=True) + finish(ssd, y, x)

    return scenario


def test_a_change_made_by_backward_raises_in_the_next(tmp_path):
    assert (
        assert_same_error(backward_twice(True, "cpu"), tmp_path, IN_PLACE_ERROR).bytes_written == 2 * NBYTES
    )


def test_a_silent_change_made_by_backward_reaches_the_next(tmp_path, device):
    assert assert_same_results(backward_twice(False, device), tmp_path).bytes_read == 2 * NBYTES


def test_a_tensor_that_is_saved_before_it_is_filled(tmp_path):
    def scenario(ssd):
        x = fresh()
        with ssd:
            y = functional.rrelu(x + 1, training=True)
        return finish(ssd, y, x)

    assert assert_same_results(scenario, tmp_path).bytes_read == 2 * NBYTES


def test_batch_norm_statistics_that_change_with_no_version_bump(tmp_path):
    def scenario(ssd):
        x, norm = fresh(), nn.BatchNorm1d(64)
        with ssd:
            y = norm.eval()(x.view(-1, 64) + 1)
        ssd.flush()
        norm.train()(torch.randn(8, 64))
        return finish(ssd, y, x, norm.weight)

    stats = assert_same_results(scenario, tmp_path)
    assert (stats.bytes_read, stats.bytes_kept["in_use"]) == (NBYTES, 2 * 64 * 4)


def on_storage(storage):
    return torch.empty(0).set_(storage)


# How to get hold of a tensor's memory, and how to write through that hold.
HOLDS = {
    "data": (lambda t: t.data, lambda held: held.mul_(2)),
    "numpy": (lambda t: t.detach().numpy(), lambda held: torch.from_numpy(held).mul_(2)),
    "dlpack": (lambda t: torch.to_dlpack(t.detach()), lambda held: torch.from_dlpack(held).mul_(2)),
    "storage": (lambda t: t.untyped_storage(), lambda held: on_storage(held).mul_(2)),
    "storage-slice": (lambda t: t.untyped_storage()[64:], lambda held: on_storage(held).mul_(2)),
    "graph-without-hooks": (lambda t: t.cos().grad_fn, lambda held: held._saved_self.data.mul_(2)),
}


@pytest.mark.parametrize(("hold", "write"), HOLDS.values(), ids=HOLDS)
def test_a_second_holder_keeps_its_bytes_and_can_change_them(tmp_path, hold, write):
    def scenario(ssd):
        x = fresh()
        with ssd:
            hidden = x + 1
            y = hidden.sin()
        held = hold(hidden)
        del hidden
        ssd.flush()
        assert ssd.stats.bytes_written == 0
        seen = write(held).clone()
        del held
        return [seen, *finish(ssd, y, x)]

    stats = assert_same_results(scenario, tmp_path)
    # NumPy leaves a storage unresizable, like one that torch doesn't own.
    through_numpy = hold is HOLDS["numpy"][0]
    assert (stats.bytes_read, stats.bytes_kept) == (
        (0, {"foreign": NBYTES}) if through_numpy else (NBYTES, {})
    )


def test_a_copy_on_write_clone_keeps_its_bytes(tmp_path):
    def scenario(ssd):
        x = fresh()
        with ssd:
            hidden = x + 1
            y = hidden.sin()
        clone = torch._lazy_clone(hidden.detach())
        del hidden
        return [*finish(ssd, y, x), clone]

    assert assert_same_results(scenario, tmp_path).bytes_read == NBYTES


@pytest.mark.parametrize("owner", ["numpy", "buffer", "file", "shared"])
def test_memory_that_torch_does_not_own_stays(tmp_path, owner):
    def scenario(ssd):
        array = np.memmap(tmp_path / "mapped", np.float32, "w+", shape=ELEMENTS)
        array[:] = 2
        make = {
            "numpy": lambda: torch.from_numpy(array),
            "buffer": lambda: torch.frombuffer(array.data, dtype=torch.float32),
            "file": lambda: torch.from_file(str(tmp_path / "mapped"), shared=True, size=ELEMENTS),
            "shared": lambda: torch.ones(ELEMENTS).share_memory_(),
        }[owner]
        x = fresh()
        with ssd:
            y = x * make()
        ssd.flush()
        array += 1
        return finish(ssd, y, x)

    stats = assert_same_results(scenario, tmp_path)
    assert (stats.bytes_written, stats.bytes_kept) == (0, {"foreign": NBYTES})


@pytest.mark.parametrize("elsewhere", [False, True], ids=["same-settings", "other-settings"])
def test_two_offloaders_save_one_storage(tmp_path, device, elsewhere):
    def scenario(ssd):
        x = fresh(device)
        other = offload.to_ssd(
            tmp_path / ("other" * elsewhere), min_bytes=0, enabled=ssd.stats.backend != "disabled"
        )
        with ssd:
            hidden = x.exp()
        with other:
            y = hidden.sin()
        del hidden
        other.flush()
        return finish(ssd, y, x)

    stats = assert_same_results(scenario, tmp_path)
    assert stats.bytes_written == stats.bytes_read == NBYTES


def test_a_pinned_tensor_whose_copy_is_still_on_its_way(tmp_path, plain_cuda):
    def scenario(ssd):
        x, source = fresh(), torch.randn(ELEMENTS).to(plain_cuda)
        delay(torch.cuda.current_stream(), 0.05)
        with ssd:
            y = x * source.to("cpu", non_blocking=True)
        ssd.flush()
        torch.cuda.synchronize()
        return finish(ssd, y, x)

    stats = assert_same_results(scenario, tmp_path)
    assert (stats.bytes_written, stats.bytes_kept) == (0, {"pinned": NBYTES})


@pytest.mark.parametrize("trainable", [True, False], ids=["trainable", "frozen"])
@pytest.mark.parametrize("as_parameter", [True, False], ids=["parameter", "alias"])
def test_a_weight_whose_storage_is_freed_and_refilled_as_in_fsdp(tmp_path, trainable, as_parameter):
    def scenario(ssd):
        x, weight = fresh(), nn.Parameter(torch.randn(8, ELEMENTS), trainable)
        with ssd:
            y = functional.linear((x + 1).sin()[None], weight if as_parameter else weight.detach())
        values = weight.detach().clone()
        weight.untyped_storage().resize_(0)
        ssd.flush()
        weight.untyped_storage().resize_(values.nbytes)
        weight.data.copy_(values)
        return finish(ssd, y, x)

    assert assert_same_results(scenario, tmp_path).bytes_read >= NBYTES


@pytest.mark.parametrize("trainable", [True, False], ids=["trainable", "frozen"])
def test_a_weight_whose_data_is_swapped_as_in_zero_3(tmp_path, trainable):
    def scenario(ssd):
        x, weight = fresh(), nn.Parameter(torch.randn(ELEMENTS), trainable)
        with ssd:
            y = (x + 1).sin() * weight
        weight.data = torch.empty(0)
        ssd.flush()
        weight.data = torch.randn(ELEMENTS)
        return finish(ssd, y, x)

    stats = assert_same_results(scenario, tmp_path)
    assert (stats.bytes_read, stats.bytes_kept) == ((1 + trainable) * NBYTES, {"parameter": NBYTES})


def test_an_output_whose_data_is_dropped_as_in_pipeline_stages(tmp_path):
    def scenario(ssd):
        x = fresh()
        with ssd:
            output = x.exp()
            loss = output.sum()
        output.data = torch.empty(1)
        return finish(ssd, loss, x)

    assert assert_same_results(scenario, tmp_path).bytes_read == NBYTES
