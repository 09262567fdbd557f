"""The numbers that stand for a tensor on a GPU."""

import hypothesis
import pytest
import torch
from hypothesis import strategies

import offload
from offload.model.checksums import Checksums, expect_same
from offload.model.fingerprints import fingerprint_of
from tests.harness.training import OperatorCounter


@hypothesis.given(elements=strategies.integers(1, 3000), data=strategies.data())
@hypothesis.settings(deadline=None, database=None)
def test_sums_show_any_one_value_and_nothing_outside_the_tensor(elements, data):
    whole = torch.ones(elements + 1000)
    tensor = whole[500:-500].zero_()
    assert not fingerprint_of(tensor, in_full=True).any()
    tensor[data.draw(strategies.sampled_from([0, -1]) | strategies.integers(0, elements - 1))] = 1
    assert fingerprint_of(tensor, in_full=True).any()


@pytest.mark.parametrize("width", [251, 256, 257, 1280])
def test_sums_show_two_rows_that_change_places(width):
    tensor = torch.randint(1000, (8, width), generator=torch.Generator().manual_seed(0))
    assert not torch.equal(*(fingerprint_of(each, True) for each in (tensor, tensor[[1, 0, *range(2, 8)]])))


def test_sums_take_one_kernel():
    tensor = torch.ones(1000, 64)
    with OperatorCounter() as counter:
        fingerprint_of(tensor, in_full=True)
    assert counter.calls == {"as_strided": 1, "sum": 1}


@pytest.mark.parametrize(
    "shape", [(1500, 1280), (60, 4096), (4096, 768), (2, 900, 8, 64), (120, 32, 16)], ids=str
)
def test_a_sample_shows_a_change_to_any_quarter_along_any_dimension(shape):
    for dim in range(len(shape)):
        tensor = torch.zeros(shape)
        for part in tensor.chunk(4, dim):
            tensor.zero_()
            part.fill_(1)
            assert fingerprint_of(tensor, in_full=False).any()


@pytest.mark.parametrize("masked", [-torch.inf, torch.finfo(torch.float32).min])
def test_masked_values_hide_no_change_to_the_rest_and_none_of_their_own(masked):
    def compare(first, second):
        runs = Checksums(exact=False), Checksums(exact=False)
        for checksums, values in zip(runs, (first, second), strict=True):
            checksums.add([(0, torch.tensor(values))], in_full=False)
        expect_same(*(checksums.finish() for checksums in runs), lambda: offload.OffloadError("differs"))

    compare([masked, 0.0, 1.0], [masked, 0.0, 1.00001])
    for changed in ([masked, 0.0, 1.1], [0.0, masked, 1.0]):
        with pytest.raises(offload.OffloadError):
            compare([masked, 0.0, 1.0], changed)
