"""One test for each ordering between streams, slots and memory.

`scripts/check_orderings.py` removes each ordering from the engine in turn, and sees its test fail.
"""

import pytest
import torch

import offload
from offload._native import CHUNK_BYTES, WORKERS_PER_DRIVE
from tests.harness import standin
from tests.harness.backend_tools import eventually
from tests.harness.parity import MIB, assert_parity, assert_same_bits, chain, leaf
from tests.harness.streams import delay

LONG = 0.2


@pytest.fixture
def x(plain_cuda):
    return leaf(MIB, plain_cuda)


@pytest.fixture
def ssd(tmp_path):
    return offload.to_ssd(tmp_path)


def assert_saved(output, expected, ssd):
    """`output` came from `sin`, whose input must have been to the disk and back."""
    assert_same_bits([output.grad_fn._saved_self], [expected])
    assert ssd.stats.bytes_read >= expected.nbytes


def test_a_download_follows_the_producer(x, ssd):
    # The first write sets up the backend, which could outlast the delay.
    with ssd:
        _first = (x + 2).sin()
    ssd.flush()
    delay(torch.cuda.current_stream(), 3 * LONG)  # Entering the block takes time too.
    with ssd:
        y = (x + 1).sin()
    ssd.flush()
    assert_saved(y, x + 1, ssd)


def test_a_late_download_follows_the_stream_that_saved(x, ssd):
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), ssd:
        delay(torch.cuda.current_stream(), LONG)
        y = (x + 1).sin()
    ssd.flush()
    assert_saved(y, x + 1, ssd)


def test_a_late_download_follows_the_stream_that_let_go(x, ssd):
    with ssd:
        hidden = x + 1
        y = hidden.sin()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay(torch.cuda.current_stream(), LONG)
        hidden.data.fill_(7)
        del hidden
        ssd.flush()
    assert_saved(y, torch.full_like(x, 7), ssd)


def test_the_source_lives_until_its_download_ends(x, cuda, ssd):
    with ssd:
        y = (x + 1).sin()
        (x + 2).sin()  # Starts the write.
    reusers = [torch.zeros_like(x) for _ in range(4)]
    ssd.flush()
    assert_saved(y, x + 1, ssd)
    assert not any(tensor.any() for tensor in reusers)


def test_a_slot_goes_to_disk_only_after_its_download(x, cuda, tmp_path):
    assert_parity(lambda: chain(x, 4), [x], tmp_path)


def test_a_slot_is_refilled_only_after_its_upload(cuda, tmp_path):
    x = leaf(2 * WORKERS_PER_DRIVE * CHUNK_BYTES, cuda)
    assert_parity(lambda: chain(x, 1), [x], tmp_path)


def test_backward_waits_for_the_upload(x, cuda, ssd):
    with ssd:
        loss = chain(x, 1)
    ssd.flush()
    wipers = [torch.zeros_like(x) for _ in range(4)]  # Or the freed memory would still hold the right bytes.
    del wipers
    assert_same_bits(torch.autograd.grad(loss, x), torch.autograd.grad(chain(x, 1), x))
    assert ssd.stats.bytes_read == MIB


@pytest.mark.parametrize("seconds", [LONG, 10 * LONG])  # A busy drive or machine can outlast the first.
def test_an_upload_follows_the_last_user_of_its_memory(x, ssd, seconds):
    with ssd:
        y = (x + 1).sin()
    ssd.flush()
    expected = x + 1  # Made later, it would take the memory that is meant for the upload.
    delay(torch.cuda.current_stream(), seconds)
    reused = torch.zeros_like(x).data_ptr()  # Freed at once, and filled much later.
    assert_saved(y, expected, ssd)
    assert y.grad_fn._saved_self.data_ptr() == reused


@pytest.mark.standin
def test_an_unused_prefetch_ends_before_its_memory_is_freed(x, ssd):
    with ssd:
        dropped = (x + 1).sin()
        hidden = x + 2
        used = hidden.sin()
    ssd.flush()
    torch.cuda.synchronize()

    standin.slow_down_side_streams(LONG)
    copies = standin.driver_copies()
    used.grad_fn._saved_self  # noqa: B018 - prefetches the block before it
    eventually(lambda: standin.driver_copies() > copies)  # The upload is queued, and lands much later.
    del dropped
    reusers = [torch.zeros_like(x) for _ in range(4)]
    torch.cuda.synchronize()
    assert ssd.stats.bytes_written == MIB
    assert not any(tensor.any() for tensor in reusers)


def test_memory_prefetched_on_one_stream_lives_while_another_reads_it(x, ssd):
    with ssd:
        early = (x + 1).sin()
        hidden = x + 2
        late = hidden.sin()
    ssd.flush()
    late.grad_fn._saved_self  # noqa: B018 - prefetches the block before it, on this stream
    with torch.cuda.stream(torch.cuda.Stream()):
        saved = early.grad_fn._saved_self.detach()
        delay(torch.cuda.current_stream(), LONG)
        copied = saved.clone()
    del saved, early
    reusers = [torch.zeros_like(x) for _ in range(4)]
    torch.cuda.synchronize()
    assert_same_bits([copied], [x + 1])
    assert not any(tensor.any() for tensor in reusers)
    assert ssd.stats.bytes_read == MIB


def test_a_download_follows_a_stream_that_nobody_named(x, ssd):
    side = torch.cuda.Stream()
    with ssd:
        hidden = x + 1
        y = hidden.sin()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        delay(side, LONG)
        hidden.data.fill_(7)
    del hidden
    ssd.flush()
    assert_saved(y, torch.full_like(x, 7), ssd)
