"""Runs a scenario, which is a function of an offloader, with offloading and without.

A scenario decides for itself what happens inside the `with`, and when to flush.
"""

import pytest
import torch

import offload
from tests.harness.parity import assert_same_bits

ELEMENTS = 4096
NBYTES = 4 * ELEMENTS
"""Of `fresh()`. Several pages, so that some are handed back to the system when it is written."""

IN_PLACE_ERROR = "needed for gradient computation has been modified by an inplace operation"


def fresh(device="cpu"):
    return torch.randn(ELEMENTS).to(device).requires_grad_()


def finish(ssd, output, *leaves, **options):
    """Pushes out all that may go, and returns the leaves' gradients."""
    ssd.flush()
    return list(torch.autograd.grad(output.sum(), leaves, **options))


def assert_same_results(scenario, path, **options):
    """Returns the stats. The offloaded run goes first, so that the other's memory can't hide a lost copy."""
    ssd = offload.to_ssd(path, **{"min_bytes": 0, **options})
    offloaded, unflushed = _run(scenario, ssd), _run(scenario, _never_flushing(path, options))
    expected = _run(scenario, offload.to_ssd(path, enabled=False))
    assert_same_bits(offloaded, expected)
    assert_same_bits(unflushed, expected)
    return ssd.stats


def assert_same_error(scenario, path, message, **options):
    ssd = offload.to_ssd(path, **{"min_bytes": 0, **options})
    for offloader in (ssd, _never_flushing(path, options), offload.to_ssd(path, enabled=False)):
        with pytest.raises(RuntimeError, match=message) as raised:
            _run(scenario, offloader)
        assert raised.type is RuntimeError
    return ssd.stats


def _never_flushing(path, options):
    """Backward then meets writes that are still in flight, as in a real step."""
    ssd = offload.to_ssd(path, **{"min_bytes": 0, **options})
    ssd.flush = lambda: None
    return ssd


def _run(scenario, ssd):
    torch.manual_seed(0)
    return scenario(ssd)
