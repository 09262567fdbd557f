"""The limits that docs/guarantees.md states. If one of these fails, that page is out of date."""

import ctypes

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import offload
from tests.harness.functions import save_and_load
from tests.harness.scenarios import ELEMENTS, NBYTES, finish, fresh


@pytest.fixture
def ssd(tmp_path):
    return offload.to_ssd(tmp_path, min_bytes=0)


def test_a_weak_reference_does_not_hold_a_storage(ssd):
    with ssd:
        hidden = fresh() + 1
        y = hidden.sin()
    weak, address = StorageWeakRef(hidden.untyped_storage()), hidden.data_ptr()
    assert ctypes.c_float.from_address(address).value == hidden[0].item()
    del hidden
    ssd.flush()
    assert weak.expired()
    assert ssd.stats.bytes_written == y.nbytes


def test_a_cpu_storage_that_was_read_back_cannot_be_resized(ssd):
    loaded = save_and_load(ssd, lambda: torch.randn(ELEMENTS))
    with pytest.raises(RuntimeError, match="not resizable"):
        loaded.untyped_storage().resize_(0)


def test_a_cuda_storage_that_was_read_back_can(ssd, plain_cuda):
    loaded = save_and_load(ssd, lambda: torch.randn(ELEMENTS).to(plain_cuda))
    assert loaded.untyped_storage().resize_(0).nbytes() == 0
    assert ssd.stats.bytes_read == NBYTES


def test_a_storage_that_was_freed_raises_where_pytorch_reads_freed_memory(ssd):
    x = fresh()
    with ssd:
        hidden = x + 1
        y = hidden.sin()
    hidden.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="resized to 0 bytes"):
        finish(ssd, y, x)


def test_torch_func_grad_refuses_hooks(ssd):
    with ssd, pytest.raises(RuntimeError, match="saved tensor hooks"):
        torch.func.grad(lambda x: x.sin().sum())(torch.ones(4))


def test_an_inner_hook_takes_the_tensors_away(ssd):
    x = fresh()
    with ssd, torch.autograd.graph.save_on_cpu():
        y = (x + 1).sin()
    assert torch.equal(*finish(ssd, y, x), (x + 1).cos())
    assert (ssd.stats.bytes_written, ssd.stats.bytes_kept) == (0, {})
