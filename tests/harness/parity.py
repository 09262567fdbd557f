"""Comparing a run through offload with the same run through plain PyTorch."""

import contextlib

import torch

import offload
from offload.engine.devices import wait_for

KIB = 1 << 10
MIB = 1 << 20

ALSO_UNFLUSHED = False
"""A flush makes the counts exact, but skips the races of a real step. The exactness tests run both ways."""

CACHE_BYPASSES_HOOKS = {"respect_saved_tensors_hooks": False} if torch.__version__ >= (2, 14) else {}
"""For selective checkpointing. It is all that older versions do, and from 2.16 it has to be asked for."""


def bits(tensor):
    """Unlike values, bytes tell -0.0 from 0.0 and make NaN equal to itself."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().flatten().contiguous().view(torch.uint8)


def assert_same_bits(actual, expected):
    assert len(actual) == len(expected) > 0
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert (got.dtype, got.shape, got.device) == (wanted.dtype, wanted.shape, wanted.device), index
        assert torch.equal(bits(got), bits(wanted)), f"tensor {index} differs"


def gradients(forward, leaves, ssd=None, flush=True):
    """The loss of `forward()` and the leaves' gradients, from a fixed seed."""
    for leaf in leaves:
        leaf.grad = None
    torch.manual_seed(1)
    with ssd or contextlib.nullcontext():
        loss = forward()
    if ssd and flush:
        ssd.flush()
    loss.backward()
    return [loss.detach(), *(leaf.grad for leaf in leaves)]


def assert_parity(forward, leaves, path, flush=True, **options):
    """Offloading gives the same bits, and bytes went both ways. Returns the stats.

    The offloaded run goes first, so that memory left over from the other can't hide a missing copy.
    """
    leaves = list(leaves)
    ssd = offload.to_ssd(path, **{"min_bytes": 0, **options})
    offloaded = gradients(forward, leaves, ssd, flush)
    expected = gradients(forward, leaves)
    assert_same_bits(offloaded, expected)
    if flush and ALSO_UNFLUSHED:
        unflushed = offload.to_ssd(path, **{"min_bytes": 0, **options})
        assert_same_bits(gradients(forward, leaves, unflushed, flush=False), expected)
    assert ssd.stats.bytes_written > 0
    assert ssd.stats.bytes_read > 0
    return ssd.stats


def settle(ssd):
    """Waits for the writes in flight. Unlike `flush`, it starts none."""
    for scheduler in list(ssd._run.engine.schedulers.values()):
        while transfer := scheduler._oldest_write():
            wait_for(transfer)
            del transfer  # It holds the memory that the next call releases.


def leaf(nbytes, device="cpu"):
    """Fresh random float32 numbers that require a gradient."""
    values = torch.randn(nbytes // 4, device="cpu", generator=_fresh)
    return values.to(device).requires_grad_()


def chain(x, length):
    """A loss that saves `length` storages of the size of `x`, one after the other, and nothing else."""
    hidden = x + 1
    for _ in range(length):
        hidden = hidden.sin()
    return hidden.sum()


_fresh = torch.Generator().manual_seed(0)
