"""The CUDA stand-in and the schedules catch the mistakes that they are there to catch.

The tests of the harness's other parts lie beside those parts, in `tests/harness`.
"""

import ctypes
import errno
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_void_p

import pytest
import torch

from tests.harness import machine, standin
from tests.harness.scripts import run_script
from tests.harness.streams import SLOW_COMPUTE, SLOW_SIDE, delay

SUCCESS, OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_HANDLE = 0, 2, 201, 400


@pytest.fixture
def driver(plain_cuda):
    return ctypes.CDLL("libcuda.so.1")


def on_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def push_primary_context(driver, device):
    context = c_void_p()
    assert driver.cuDevicePrimaryCtxRetain(byref(context), device) == SUCCESS
    assert driver.cuCtxPushCurrent_v2(context) == SUCCESS


def test_cpu_tests_run_with_nothing_preloaded():
    assert not standin.is_loaded()
    assert not machine.Preloads(faults=True).are_loaded()


def test_driver_calls_need_a_current_context(driver):
    def create_event():
        return driver.cuEventCreate(byref(c_void_p()), 0)

    def before_during_and_after():
        before = create_event()
        push_primary_context(driver, 0)
        during = create_event()
        driver.cuCtxPopCurrent_v2(byref(c_void_p()))
        return before, during, create_event()

    assert on_new_thread(before_during_and_after) == (INVALID_CONTEXT, SUCCESS, INVALID_CONTEXT)


def test_runtime_calls_bind_the_primary_context(driver):
    def create_event_after_a_runtime_call():
        torch.cuda.current_stream().query()
        return driver.cuEventCreate(byref(c_void_p()), 0)

    assert on_new_thread(create_event_after_a_runtime_call) == SUCCESS


def test_an_event_is_recorded_only_in_its_own_context(driver, second_cuda):
    def record_on_each_default_stream():
        event = c_void_p()
        push_primary_context(driver, 0)
        driver.cuEventCreate(byref(event), 0)
        in_own_context = driver.cuEventRecord(event, None)
        push_primary_context(driver, 1)
        return in_own_context, driver.cuEventRecord(event, None)

    assert on_new_thread(record_on_each_default_stream) == (SUCCESS, INVALID_HANDLE)


@pytest.mark.standin
def test_each_device_has_its_own_default_stream(plain_cuda, second_cuda):
    with standin.hold(torch.cuda.default_stream(plain_cuda)):
        first = torch.ones(4, device=plain_cuda)
        second = torch.ones(4, device=second_cuda)
        assert second.sum().item() == 4
        assert not torch.cuda.default_stream(plain_cuda).query()
    assert torch.equal(first.to(second_cuda), second)
    with pytest.raises(RuntimeError, match="same device"):
        first + second


@pytest.mark.standin
def test_the_host_cannot_do_io_on_device_memory(plain_cuda, tmp_path):
    tensor = torch.zeros(4096, dtype=torch.uint8, device=plain_cuda)
    memory = (ctypes.c_char * 4096).from_address(tensor.data_ptr())
    (tmp_path / "file").write_bytes(bytes(4096))
    with (tmp_path / "file").open("r+b") as file:
        for transfer in (os.pwritev, os.preadv):
            with pytest.raises(OSError, match=os.strerror(errno.EFAULT)):
                transfer(file.fileno(), [memory], 0)


@pytest.mark.standin
def test_fresh_device_memory_is_poisoned(plain_cuda):
    assert torch.empty(8 << 20, device=plain_cuda)[-4:].isnan().all()


@pytest.mark.standin
def test_only_copies_with_unpinned_memory_block(driver, plain_cuda):
    source = torch.ones(4, device=plain_cuda)
    stream = torch.cuda.current_stream()

    def download(host):
        driver.cuMemcpyDtoHAsync_v2(
            c_void_p(host.data_ptr()), c_void_p(source.data_ptr()), c_size_t(16), None
        )

    pinned, unpinned = torch.zeros(4).pin_memory(), torch.zeros(4)
    with standin.hold(stream):
        download(pinned)
        assert pinned.sum() == 0
    delay(stream, 0.05)
    download(unpinned)
    assert pinned.sum() == unpinned.sum() == 4


@pytest.mark.standin
def test_registration_is_counted_and_can_fail(driver):
    memory = mmap.mmap(-1, 8192)
    start = c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
    before = standin.registered_bytes()

    assert driver.cuMemHostRegister_v2(start, c_size_t(8192), 0) == SUCCESS
    assert standin.registered_bytes() == before + 8192
    assert driver.cuMemHostUnregister(start) == SUCCESS
    standin.fail_host_registration()
    assert driver.cuMemHostRegister_v2(start, c_size_t(8192), 0) == OUT_OF_MEMORY
    assert standin.registered_bytes() == before


@pytest.mark.standin
def test_device_wide_synchronizations_are_counted(driver):
    torch.cuda.current_stream().synchronize()
    assert standin.device_synchronizations() == 0
    torch.cuda.synchronize()
    driver.cuCtxSynchronize()
    assert standin.device_synchronizations() == 2


@pytest.mark.standin
def test_device_memory_can_run_out(plain_cuda):
    standin.limit_device_memory(torch.cuda.memory_reserved() + (32 << 20))
    torch.empty(16 << 20, dtype=torch.uint8, device=plain_cuda)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(64 << 20, dtype=torch.uint8, device=plain_cuda)


@pytest.mark.standin
def test_side_streams_can_be_held_before_they_exist(plain_cuda):
    with standin.hold_side_streams():
        passed = torch.cuda.Stream().record_event()
        assert torch.ones(4, device=plain_cuda).sum().item() == 4
        assert not passed.query()
    passed.synchronize()


def test_delay_occupies_the_stream_and_not_the_host(plain_cuda):
    stream = torch.cuda.Stream()
    # A busy machine can hold the host up for longer than a short delay. It can't make a delay shorter.
    for seconds in (0.2, 2, 20):
        start = time.monotonic()
        delay(stream, seconds)
        is_occupied = not stream.query()
        stream.synchronize()
        assert time.monotonic() - start > 0.75 * seconds
        if is_occupied:
            break
    assert is_occupied


def hand_over(producer, consumer, *, wait):
    """Whether a copy on `consumer` sees the last of the values that `producer` writes."""
    value, seen = torch.zeros(2, 4, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(producer):
        for _ in range(50):
            value.add_(1)
    if wait:
        consumer.wait_stream(producer)
    with torch.cuda.stream(consumer):
        seen.copy_(value)
    torch.cuda.synchronize()
    return seen.tolist() == [50] * 4


@pytest.mark.standin
@pytest.mark.parametrize(
    ("cuda", "side_produces"), [(SLOW_COMPUTE, False), (SLOW_SIDE, True)], indirect=["cuda"]
)
def test_a_missing_wait_shows_when_the_producer_is_the_slow_stream(cuda, side_produces):
    compute, side = torch.cuda.current_stream(), torch.cuda.Stream()
    producer, consumer = (side, compute) if side_produces else (compute, side)
    assert hand_over(producer, consumer, wait=True)
    assert not hand_over(producer, consumer, wait=False)


@pytest.mark.slow
@pytest.mark.cuda
def test_a_script_can_have_cuda_and_faults(tmp_path):
    source = """
        import sys, torch
        from tests.harness.faults import Faults

        print(torch.ones(3, device="cuda").sum().item(), Faults().watch(sys.argv[1]).bytes_written)
    """
    assert run_script(source, tmp_path, cuda=True, faults=True).stdout == "3.0 0\n"


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_cuda_tests_that_cannot_run_are_skipped_except_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setattr(machine, "has_gpu", lambda: False)
    monkeypatch.setattr(machine, "uses_standin", lambda: False)
    monkeypatch.setattr(torch, "__version__", "2.0.0+cpu")
    monkeypatch.setenv("CI", ci)
    with pytest.raises(outcome, match=r"not 2\.0\.0\+cpu"):
        machine.require_cuda()
