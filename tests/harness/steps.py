"""The small training step that the fault tests disturb."""

import contextlib

import pytest
import torch

import offload
from tests.harness.parity import KIB, assert_same_bits, chain, leaf

SIZE = 64 * KIB
LENGTH = 4
SAVED = LENGTH * SIZE


class Step:
    """Saves `LENGTH` storages of `SIZE` bytes, and knows the gradient that PyTorch gives."""

    def __init__(self, device="cpu"):
        self.x = leaf(SIZE, device)
        self._expected = torch.autograd.grad(chain(self.x, LENGTH), self.x)

    def forward(self, ssd, flush=True):
        with ssd:
            loss = chain(self.x, LENGTH)
        if flush:
            ssd.flush()
        return loss

    def backward(self, loss, **options):
        assert_same_bits(torch.autograd.grad(loss, self.x, **options), self._expected)

    def run(self, ssd):
        """Returns how many bytes came back from the disk."""
        before = ssd.stats.bytes_read
        self.backward(self.forward(ssd))
        return ssd.stats.bytes_read - before


@contextlib.contextmanager
def warns_once(*phrases):
    with pytest.warns(offload.OffloadWarning) as caught:
        yield
    (message,) = [str(warning.message) for warning in caught if warning.category is offload.OffloadWarning]
    assert all(str(phrase) in message for phrase in phrases), message
