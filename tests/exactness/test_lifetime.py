"""A block lives as long as autograd holds it, and no longer."""

import itertools
import weakref

import pytest
import torch

import offload
from offload.engine.devices import Device
from tests.harness.leaks import nothing_left_behind
from tests.harness.parity import KIB, assert_parity, assert_same_bits, chain, leaf
from tests.harness.scenarios import NBYTES, assert_same_error, assert_same_results, finish, fresh
from tests.harness.scripts import run_script


def test_double_backward_offloads_both_graphs(tmp_path, device):
    def scenario(ssd):
        x = fresh(device)
        with ssd:
            (first,) = finish(ssd, chain(x, 3), x, create_graph=True)
            penalty = first.square().sum()
        return [first, *finish(ssd, penalty, x)]

    assert assert_same_results(scenario, tmp_path).bytes_read > 6 * NBYTES


def test_a_second_backward_without_retain_graph_raises(tmp_path):
    def scenario(ssd):
        x = fresh()
        with ssd:
            loss = chain(x, 2)
        return finish(ssd, loss, x) + finish(ssd, loss, x)

    assert assert_same_error(scenario, tmp_path, "a second time").bytes_read == 2 * NBYTES


def test_input_and_weight_gradients_in_separate_passes_as_in_zero_bubble_pipelines(tmp_path):
    def scenario(ssd):
        x, weight = fresh(), fresh()
        with ssd:
            y = ((x + 1) * weight).sin()
        return finish(ssd, y, x, retain_graph=True) + finish(ssd, y, weight)

    assert assert_same_results(scenario, tmp_path).bytes_read >= 3 * NBYTES


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_live_graphs_run_backward_in_any_order(tmp_path, order):
    def scenario(ssd):
        x, losses = fresh(), []
        for length in (1, 2, 3):
            with ssd:
                losses.append(chain(x, length))
        return [gradient for index in order for gradient in finish(ssd, losses[index], x)]

    assert assert_same_results(scenario, tmp_path).bytes_read == 6 * NBYTES


def test_memory_stays_bounded_under_retain_graph(tmp_path, monkeypatch):
    size, length = 64 * KIB, 100
    monkeypatch.setattr(Device, "window", 4 * size)
    x, storages, alive = leaf(size), [], []

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            storages.append(weakref.ref(x.untyped_storage()))
            alive.append(len({id(storage()) for storage in storages if storage() is not None}))
            return grad * x.cos()

    with offload.to_ssd(tmp_path, min_bytes=0) as ssd:
        hidden = x + 1
        for _ in range(length):
            hidden = Sine.apply(hidden)
    passes = [torch.autograd.grad(hidden.sum(), x, retain_graph=True)[0] for _ in range(3)]

    assert_same_bits(passes, 3 * list(torch.autograd.grad(chain(x, length), x)))
    # One window each for writes, for prefetches and for what backward has passed, and the blocks in use.
    assert max(alive) * size <= 3 * Device.window + 3 * size
    assert ssd.stats.peak_resident_bytes <= 3 * Device.window + 3 * size
    assert ssd.stats.bytes_read >= 3 * (length - 15) * size


@pytest.mark.parametrize("flush", [False, True], ids=["in-flight", "stored"])
def test_branches_and_graphs_with_no_backward_are_freed(tmp_path, device, flush):
    x = leaf(64 * KIB, device)
    with nothing_left_behind(), offload.to_ssd(tmp_path, min_bytes=0) as ssd:
        trunk = x.exp()
        branch, loss = chain(trunk, 3), chain(trunk, 3)
        ssd.flush()
        dropped = chain(x, 3)
        if flush:
            ssd.flush()
        loss.backward()
        del trunk, branch, loss, dropped
    assert ssd.stats.bytes_written >= (9 if flush else 6) * x.nbytes


@pytest.mark.parametrize("min_bytes", [0, 2 * NBYTES], ids=["offloaded", "kept"])
def test_a_saved_output_forms_no_cycle(tmp_path, min_bytes):
    with nothing_left_behind():
        with offload.to_ssd(tmp_path, min_bytes=min_bytes) as ssd:
            output = fresh().exp()
        storage = weakref.ref(output.untyped_storage())
        del output
        assert storage() is None
    assert list(ssd.stats.bytes_kept) == ["small" if min_bytes else "in_use"]


def test_flush_and_backward_inside_inference_mode(tmp_path, device):
    def scenario(ssd):
        x = fresh(device)
        with ssd:
            loss = chain(x, 2)
        with torch.inference_mode():
            ssd.flush()
            first = torch.autograd.grad(loss, x, retain_graph=True)
        return [*first, *finish(ssd, loss, x, create_graph=True)]

    assert assert_same_results(scenario, tmp_path).bytes_read == 4 * NBYTES


def test_import_and_first_use_inside_inference_mode(tmp_path):
    run_script(
        """
        import sys, torch
        with torch.inference_mode():
            import offload
            with offload.to_ssd(sys.argv[1], min_bytes=0) as ssd:
                torch.ones(8).sin()
            ssd.flush()

        from tests.harness.parity import assert_parity, chain, leaf
        x = leaf(8192)
        assert_parity(lambda: chain(x, 2), [x], sys.argv[1])
        """,
        tmp_path,
    )


def test_a_graph_outlives_its_offloader_and_the_engines_that_follow(tmp_path):
    x = leaf(8 * KIB)
    with offload.to_ssd(tmp_path, min_bytes=0) as ssd:
        loss = chain(x, 3)
    ssd.flush()
    assert ssd.stats.bytes_written == 3 * x.nbytes
    del ssd
    for index in range(6):
        assert_parity(lambda: chain(x, 1), [x], tmp_path, keep=index + 1)
    assert_same_bits(torch.autograd.grad(loss, x), torch.autograd.grad(chain(x, 3), x))
