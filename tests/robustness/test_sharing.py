"""Threads, nested blocks and forked children each get their own results."""

import gc
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import offload
from offload.engine.devices import Device
from tests.harness.backend_tools import require
from tests.harness.leaks import nothing_left_behind, scratch_files
from tests.harness.parity import assert_same_bits, chain, leaf
from tests.harness.steps import SAVED, SIZE, Step

THREADS = 3

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("sharing", ["offloader", "settings", "directory"])
def test_threads_train_side_by_side(tmp_path, device, sharing, monkeypatch):
    monkeypatch.setattr(Device, "window", SIZE)
    rounds = 20 if device.type == "cpu" else 10
    shared, start = offload.to_ssd(tmp_path, min_bytes=0), threading.Barrier(THREADS)

    def train(index):
        step = Step(device)
        ssd = (
            shared
            if sharing == "offloader"
            else offload.to_ssd(tmp_path, min_bytes=index * (sharing == "directory"))
        )
        start.wait()
        for round_ in range(rounds):
            step.backward(step.forward(ssd, flush=round_ % 2))
        return step, ssd

    def check(pool):
        steps, ssds = zip(*pool.map(train, range(THREADS)), strict=True)
        before = [ssd.stats.bytes_read for ssd in ssds]
        assert min(before) >= rounds // 2 * SIZE
        # One thread's backward may take back what another is flushing, so now all forwards come first.
        losses = list(pool.map(Step.forward, steps, ssds))
        list(pool.map(Step.backward, steps, losses))
        for ssd, earlier in zip(ssds, before, strict=True):
            assert ssd.stats.bytes_read >= earlier + SAVED

    with nothing_left_behind(), ThreadPoolExecutor(THREADS) as pool:
        check(pool)


def test_writes_may_end_on_one_thread_while_another_looks_through_them(tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "window", SIZE)
    step, ssd = Step(), offload.to_ssd(tmp_path, min_bytes=0, max_write_rate="1MiB/s")
    flusher = threading.Thread(target=ssd.flush)

    def after_a_flush(entry):
        if flusher.ident is None:
            flusher.start()
            flusher.join(timeout=1)  # It may have to wait for this thread.
        return entry.burst_bytes

    monkeypatch.setattr("offload.engine.policy.attrgetter", lambda name: after_a_flush)
    with ssd:
        loss = chain(step.x, 16)
    flusher.join()
    assert_same_bits(torch.autograd.grad(loss, step.x), torch.autograd.grad(chain(step.x, 16), step.x))
    assert ssd.stats.bytes_read > 0


@pytest.mark.usefixtures("frequent_switches")
def test_threads_run_backward_through_one_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "window", 0)
    step, ssd = Step(), offload.to_ssd(tmp_path, min_bytes=0)
    loss = step.forward(ssd)

    def backward(_):
        step.backward(loss, retain_graph=True)
        ssd.flush()

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(backward, range(60)))
    assert ssd.stats.bytes_read > SAVED


def test_a_block_offloads_only_its_own_thread(tmp_path):
    x = leaf(SIZE)
    with offload.to_ssd(tmp_path, min_bytes=0) as ssd, ThreadPoolExecutor(1) as pool:
        loss = pool.submit(chain, x, 2).result()
        ssd.flush()
    loss.backward()
    assert (ssd.stats.bytes_written, ssd.stats.bytes_kept) == (0, {})


@pytest.mark.parametrize("directory", ["", "inner"], ids=["same-directory", "other-directory"])
def test_the_innermost_block_takes_the_tensors(tmp_path, device, directory):
    x = leaf(SIZE, device)
    outer, inner = offload.to_ssd(tmp_path, min_bytes=0), offload.to_ssd(tmp_path / directory, min_bytes=0)
    with nothing_left_behind():
        with outer:
            hidden = (x + 1).sin()
            with inner:
                hidden = hidden.sin()
                with outer:
                    hidden = hidden.sin()
                hidden = hidden.sin()
            hidden = hidden.sin()
        outer.flush()
        inner.flush()
        assert_same_bits(torch.autograd.grad(hidden.sum(), x), torch.autograd.grad(chain(x, 5), x))
    assert (outer.stats.bytes_read, inner.stats.bytes_read) == (3 * SIZE, 2 * SIZE)


def in_a_forked_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(240)
    child.kill()
    assert child.exitcode == 0


def test_a_child_that_drops_the_graphs_leaves_the_parent_its_own(tmp_path, device, faults):
    step, ssd, drive = Step(device), offload.to_ssd(tmp_path, min_bytes=0), faults.watch(tmp_path)
    losses = [step.forward(ssd)]

    def child():
        losses.clear()
        gc.collect()
        ssd.flush()
        assert scratch_files(tmp_path) == []

    with drive.writes.hold():
        losses.append(step.forward(ssd, flush=False))
        drive.writes.wait_until_held()
        in_a_forked_child(child)
    ssd.flush()
    for loss in losses:
        step.backward(loss)
    assert ssd.stats.bytes_read == 2 * SAVED


def test_a_child_trains_with_the_offloader_that_it_inherited(tmp_path):
    step, ssd = Step(), offload.to_ssd(tmp_path, min_bytes=0)
    loss = step.forward(ssd)

    def child():
        assert Step().run(ssd) == SAVED

    with ssd:
        in_a_forked_child(child)
    step.backward(loss)
    assert ssd.stats.bytes_read == SAVED


def test_a_child_cannot_read_what_its_parent_offloaded(tmp_path):
    step, ssd = Step(), offload.to_ssd(tmp_path, min_bytes=0)
    with ssd:
        output = (step.x + 1).sin()
    ssd.flush()

    def child():
        with pytest.raises(offload.OffloadError, match="forked"):
            output.grad_fn._saved_self  # noqa: B018

    in_a_forked_child(child)
    assert torch.equal(output.grad_fn._saved_self, step.x + 1)


def test_a_child_never_frees_dalis_pinned_memory(tmp_path, plain_cuda):
    require("dali")
    offloaders = [offload.to_ssd(tmp_path, min_bytes=0, backend="dali")]
    assert Step(plain_cuda).run(offloaders[0]) == SAVED

    def child():
        offloaders.clear()
        gc.collect()

    in_a_forked_child(child)
