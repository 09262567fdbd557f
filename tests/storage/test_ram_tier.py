"""`host`: pinned RAM between the GPU and the disk."""

import errno

import pytest
import torch

import offload
from offload._native import CHUNK_BYTES
from tests.harness import standin
from tests.harness.parity import MIB, assert_parity, assert_same_bits, chain, gradients, leaf, settle
from tests.harness.scripts import run_script


def test_what_fits_in_ram_leaves_the_gpu_and_spares_the_disk(tmp_path, cuda, faults):
    x = leaf(MIB, cuda)
    before = torch.cuda.memory_allocated()
    with offload.to_ssd(tmp_path, host="8MiB") as ssd:
        drive = faults.watch(tmp_path)
        loss = chain(x, 8)
    ssd.flush()
    assert torch.cuda.memory_allocated() - before < MIB
    assert_same_bits(torch.autograd.grad(loss, x), torch.autograd.grad(chain(x, 8), x))
    assert (ssd.stats.bytes_kept, ssd.stats.bytes_written, drive.bytes_written) == ({"host": 8 * MIB}, 0, 0)


def test_the_newest_stay_on_the_gpu_the_next_in_ram_and_the_oldest_go_to_disk(tmp_path, cuda, faults):
    x = leaf(MIB, cuda)
    for _ in range(2):
        with offload.to_ssd(tmp_path, keep="2MiB", host="3MiB") as ssd:
            hidden = x + 1
            nodes = []
            for _ in range(10):
                hidden = hidden.sin()
                nodes.append(hidden.grad_fn)
        settle(ssd)
        assert ssd.stats.bytes_kept == {"in_use": MIB, "keep": 2 * MIB, "host": 3 * MIB}
        assert ssd.stats.bytes_written == 4 * MIB

        drive = faults.watch(tmp_path)
        drive.reads.fail(errno.EIO)
        for node in nodes[:3:-1]:
            assert node._saved_self.is_cuda
        with pytest.raises(offload.OffloadError):
            nodes[3]._saved_self  # noqa: B018
        drive.heal()
        assert_same_bits(torch.autograd.grad(hidden.sum(), x), torch.autograd.grad(chain(x, 10), x))
        del nodes, node, hidden


def test_the_second_step_spills_before_ram_is_full(tmp_path, plain_cuda):
    x = leaf(MIB, plain_cuda)
    assert_parity(lambda: chain(x, 12), [x], tmp_path, host="6MiB")
    with offload.to_ssd(tmp_path, host="6MiB", min_bytes=0) as ssd:
        hidden = x + 1
        for _ in range(5):
            hidden = hidden.sin()
            settle(ssd)
    ssd.flush()
    assert ssd.stats.bytes_written >= 3 * MIB


def test_mixed_sizes_and_a_storage_larger_than_the_tier(tmp_path, cuda):
    leaves = [leaf(size, cuda) for size in (MIB + 4, 5 * MIB, MIB // 3, 2 * MIB)]
    for _ in range(2):
        stats = assert_parity(lambda: sum(chain(x, 3) for x in leaves), leaves, tmp_path, host="3MiB")
        assert stats.bytes_written + stats.bytes_kept["host"] == 3 * sum(x.nbytes for x in leaves)
        assert stats.bytes_kept["host"] <= 3 * MIB


def test_a_failed_spill_loses_nothing(tmp_path, cuda, faults):
    x = leaf(MIB, cuda)
    ssd = offload.to_ssd(tmp_path, host="2MiB")
    faults.watch(tmp_path).writes.fail(errno.EIO)
    with pytest.warns(offload.OffloadWarning, match="Input/output error"):
        offloaded = gradients(lambda: chain(x, 6), [x], ssd)
    assert_same_bits(offloaded, gradients(lambda: chain(x, 6), [x]))
    assert ssd.stats.bytes_kept == {"host": 2 * MIB, "write_failed": 4 * MIB}


@pytest.mark.standin
def test_all_settings_share_one_budget_which_is_pinned_at_set_up(tmp_path):
    script = """
        import sys, torch, offload
        from tests.harness import standin
        from tests.harness.parity import MIB, chain, leaf
        x = leaf(MIB, "cuda")
        offloaders = [offload.to_ssd(sys.argv[1], host="9MiB", min_bytes=size) for size in range(4)]
        print(standin.registered_bytes() / MIB)
        losses = []
        for ssd in offloaders:
            with ssd:
                losses.append(chain(x, 4))
            ssd.flush()
        print(sum(ssd.stats.bytes_kept.get("host", 0) for ssd in offloaders) / MIB)
        print(sum(ssd.stats.bytes_written for ssd in offloaders) / MIB)
        (expected,) = torch.autograd.grad(chain(x, 4), x)
        assert all(torch.equal(torch.autograd.grad(loss, x)[0], expected) for loss in losses)
    """
    assert run_script(script, tmp_path, cuda=True).stdout.split() == ["9.0", "9.0", "7.0"]


@pytest.mark.standin
def test_a_block_takes_one_copy_each_way(tmp_path, plain_cuda):
    x, ssd = leaf(3 * CHUNK_BYTES, plain_cuda), offload.to_ssd(tmp_path, host="16MiB")
    before = standin.driver_copies()
    gradients(lambda: chain(x, 1), [x], ssd)
    assert (standin.driver_copies() - before, ssd.stats.bytes_kept) == (2, {"host": x.nbytes})


def test_more_than_the_machine_has_is_refused_at_set_up(tmp_path, plain_cuda):
    with pytest.raises(offload.OffloadError, match=r"host='900.0 TiB': only .* of RAM is free"):
        offload.to_ssd(tmp_path, host="900TiB")


def test_it_needs_the_native_backend(tmp_path):
    with pytest.raises(offload.OffloadError, match="needs the native backend, not backend='dali'"):
        offload.to_ssd(tmp_path, host="1GiB", backend="dali")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_it_says_that_it_does_nothing(tmp_path):
    with pytest.warns(offload.OffloadWarning, match="no effect without a GPU"):
        offload.to_ssd(tmp_path, host="1GiB")
