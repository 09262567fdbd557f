"""Errors, lack of memory and Ctrl-C in the middle of a step."""

import contextlib
import errno
import os
import signal
import threading
from unittest import mock

import pytest
import torch

import offload
from offload.engine.devices import CudaDevice, Device
from offload.storage.cpu import CpuBackend
from tests.harness import standin
from tests.harness.leaks import nothing_left_behind, untangle
from tests.harness.parity import MIB, chain, leaf
from tests.harness.steps import LENGTH, SAVED, Step

ERRORS = [ValueError, torch.OutOfMemoryError, KeyboardInterrupt]


@pytest.fixture
def ssd(tmp_path, monkeypatch):
    """With no window, a few small blocks are enough to make a hook wait."""
    monkeypatch.setattr(Device, "window", 0)
    monkeypatch.setattr(CudaDevice, "window", 0)
    return offload.to_ssd(tmp_path, min_bytes=0)


def raise_(error):
    raise error


@pytest.mark.parametrize("error", ERRORS)
def test_an_error_in_forward(device, ssd, error):
    step = Step(device)

    def forward():
        with ssd:
            loss = chain(step.x, LENGTH)
            ssd.flush()
            loss = loss + chain(step.x, LENGTH)
            raise error

    with nothing_left_behind(), pytest.raises(error):
        forward()
    assert ssd.stats.bytes_written >= SAVED
    assert step.run(ssd) == SAVED


@pytest.mark.parametrize("error", ERRORS)
def test_an_error_in_backward(device, ssd, error):
    step = Step(device)

    def forward_and_backward():
        with ssd:
            hidden = (step.x + 1).sin().sin()
            hidden.register_hook(lambda grad: raise_(error))
            loss = chain(hidden, LENGTH)
            del hidden
            ssd.flush()
            loss.backward()

    with nothing_left_behind(), pytest.raises(error):
        forward_and_backward()
    assert ssd.stats.bytes_read >= SAVED
    assert step.run(ssd) == SAVED


@pytest.mark.standin
def test_a_full_gpu_stops_prefetching_and_fails_only_the_read_that_is_needed(tmp_path, plain_cuda):
    x = leaf(12 * MIB, plain_cuda)
    with offload.to_ssd(tmp_path) as ssd:
        output = (x + 1).sin().sin().sin()
    ssd.flush()
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()

    standin.limit_device_memory(reserved)
    with pytest.raises(torch.OutOfMemoryError):
        output.grad_fn._saved_self  # noqa: B018
    standin.limit_device_memory(reserved + x.nbytes)
    last = output.grad_fn._saved_self
    assert ssd.stats.bytes_read == x.nbytes

    standin.reset()
    assert torch.equal(last, (x + 1).sin().sin())
    assert torch.equal(*torch.autograd.grad(output.sum(), x), *torch.autograd.grad(chain(x, 3), x))


def test_no_ram_for_a_read_raises_and_backward_can_be_tried_again(ssd):
    step = Step()
    loss = step.forward(ssd)
    no_memory = OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
    with (
        mock.patch.object(CpuBackend, "read", side_effect=no_memory),
        pytest.raises(offload.OffloadError, match="Cannot allocate memory"),
    ):
        step.backward(loss, retain_graph=True)
    step.backward(loss)
    assert ssd.stats.bytes_read == SAVED


@contextlib.contextmanager
def ctrl_c_while_held(calls, release=False):
    """Holds the system calls, and sends a real SIGINT once one of them waits.

    Unless `release` lets them go right after the signal, the block can only end by leaving its wait.
    """

    def interrupt():
        calls.wait_until_held()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if release:
            calls.release()

    thread = threading.Thread(target=interrupt)
    # A process that is started in the background ignores SIGINT.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with calls.hold():
            thread.start()
            yield
            thread.join()
    except KeyboardInterrupt as error:
        untangle(error)
    else:
        pytest.fail("Ctrl-C was swallowed")
    finally:
        thread.join()
        signal.signal(signal.SIGINT, handler)


def test_ctrl_c_while_forward_waits_for_the_drive(tmp_path, device, faults, ssd):
    step = Step(device)
    with nothing_left_behind(), ctrl_c_while_held(faults.watch(tmp_path).writes), ssd:
        chain(step.x, 100)
    assert ssd.stats.bytes_written < SAVED
    assert step.run(ssd) == SAVED


def test_ctrl_c_while_flush_waits_for_the_drive(tmp_path, device, faults):
    step, ssd = Step(device), offload.to_ssd(tmp_path, min_bytes=0, keep="1GiB")
    loss = step.forward(ssd, flush=False)
    with ctrl_c_while_held(faults.watch(tmp_path).writes):
        ssd.flush()
    step.backward(loss)
    assert step.run(ssd) == SAVED


def test_ctrl_c_while_backward_waits_for_the_drive(tmp_path, device, faults, ssd):
    step = Step(device)
    with nothing_left_behind():
        loss = step.forward(ssd)
        # A GPU's backward runs on another thread, and the main one sees no signal before that has ended.
        with ctrl_c_while_held(faults.watch(tmp_path).reads, release=device.type == "cuda"):
            loss.backward()
        del loss
    assert (step.x.grad is None) == (device.type == "cpu")
    assert step.run(ssd) == SAVED
