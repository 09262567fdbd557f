"""An index out of range is found late, and kills the device, as on a GPU."""

import pytest
import torch
from torch.nn import functional

from tests.harness import standin
from tests.harness.standin.launch import KernelError

pytestmark = pytest.mark.standin

BAD_USES = {
    "index": lambda table, index: table[index],
    "index on the host": lambda table, index: table[torch.tensor([7])],
    "index_put": lambda table, index: table.index_put_((index,), table[0].clone()),
    "index_select": lambda table, index: table.index_select(0, index),
    "index_add": lambda table, index: table.index_add(0, index, table[:1]),
    "negative index_add": lambda table, index: table.index_add(0, index - 8, table[:1]),
    "gather": lambda table, index: table.gather(0, index[None]),
    "scatter_add": lambda table, index: table.scatter_add(0, index[None], table),
    "embedding": lambda table, index: functional.embedding(index, table),
    "cross_entropy": lambda table, index: functional.cross_entropy(table[:1], index),
    "one_hot": lambda table, index: functional.one_hot(index, 3),
    "_assert_async": lambda table, index: torch._assert_async(index < 3),
}


def raises_device_assert():
    return pytest.raises(torch.AcceleratorError, match="device-side assert triggered")


@pytest.mark.parametrize("use", BAD_USES.values(), ids=BAD_USES)
def test_a_bad_index_raises_at_the_next_wait_and_not_at_the_call(plain_cuda, use):
    table, index = torch.ones(3, 3, device=plain_cuda), torch.tensor([7], device=plain_cuda)
    with standin.hold(torch.cuda.current_stream()):
        use(table, index)
    with raises_device_assert():
        torch.cuda.synchronize()
    with pytest.raises(KernelError):
        standin.reset()


def test_a_bad_index_beside_a_mask_is_an_assert_too(plain_cuda):
    table = torch.ones(3, 3, device=plain_cuda)
    table[table[0] > 0, torch.tensor([7], device=plain_cuda)]
    with pytest.raises(KernelError, match="out of bounds"):
        standin.reset()


def test_catching_the_error_does_not_revive_the_device(plain_cuda, second_cuda):
    values, index = torch.ones(3, device=plain_cuda), torch.tensor([7], device=plain_cuda)
    with standin.hold(torch.cuda.current_stream()):
        values[index]
        values.add_(1)
        event = torch.cuda.current_stream().record_event()
    side = torch.cuda.Stream()
    for call in (event.synchronize, event.query, side.synchronize, side.query, values.cpu, values.sin):
        with raises_device_assert():
            call()
    assert torch.ones(3, device=second_cuda).sum().item() == 3

    with pytest.raises(KernelError, match=r"aten\.index.*out of bounds"):
        standin.reset()
    assert values.tolist() == [1, 1, 1]  # The kernel behind the bad one never ran.


def test_a_bad_argument_still_raises_at_the_call_and_harms_nothing(plain_cuda):
    values = torch.ones(3, device=plain_cuda)
    with pytest.raises(IndexError):
        values.index_select(1, values.long())
    assert values.sum().item() == 3
