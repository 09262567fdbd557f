"""The checksum of a tensor on the CPU, which the extension reads in place."""

import hypothesis
import pytest
import torch
from hypothesis import strategies

from offload._native import add_checksums, crc32c, have_same_bytes


def tensor_checksum(tensor, in_full):
    crcs = {}
    add_checksums(crcs, [("key", tensor)], in_full)
    return crcs.get("key")


def crc_of(tensor):
    return crc32c(tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes())


@hypothesis.given(
    dimensions=strategies.lists(
        strategies.tuples(strategies.integers(2, 7), strategies.integers(0, 1), strategies.integers(1, 3)),
        max_size=4,
    ),
    dtype=strategies.sampled_from([torch.bool, torch.bfloat16, torch.float32, torch.int64]),
    data=strategies.data(),
)
@hypothesis.settings(deadline=None, database=None)
def test_any_view_gives_the_crc_of_its_values_in_memory_order(dimensions, dtype, data):
    whole = torch.randn([length for length, _, _ in dimensions]).mul(3).relu().to(dtype)
    sliced = whole[tuple(slice(start, None, step) for _, start, step in dimensions)]
    permuted = sliced.permute(data.draw(strategies.permutations(range(sliced.dim()))))
    for view in (sliced, permuted, permuted.expand(3, *permuted.shape)):
        assert tensor_checksum(view, True) == crc_of(sliced.clone(memory_format=torch.contiguous_format))


@pytest.mark.parametrize("columns", [slice(None), slice(100, 400, 2)])
def test_a_large_tensors_sample_shows_a_wide_change_and_nothing_outside_it(columns):
    whole = torch.zeros(512, 512)
    view = whole[1:, columns]
    sample, in_full = tensor_checksum(view, False), tensor_checksum(view, True)
    whole.fill_(1)
    view.zero_()
    assert (tensor_checksum(view, False), tensor_checksum(view, True)) == (sample, in_full)
    view[0, 1] = 1
    assert tensor_checksum(view, False) == sample
    assert tensor_checksum(view, True) != in_full
    for part in (*view.chunk(4, 0), *view.chunk(4, 1)):
        view.zero_()
        part.fill_(1)
        assert tensor_checksum(view, False) != sample


def freed(start):
    view = torch.ones(64)[start:]
    view.untyped_storage().resize_(0)
    return view


UNREADABLE = {
    "empty": lambda: torch.ones(4, 4)[:, :0],
    "meta": lambda: torch.ones(4, device="meta")[1:],
    "sparse": lambda: torch.eye(4).to_sparse(),
    "mkldnn": lambda: torch.eye(4).to_mkldnn(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "freed": lambda: freed(0),
    "view of a freed storage": lambda: freed(8),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("kind", UNREADABLE)
def test_what_has_no_strided_values_has_none(kind):
    checksum = tensor_checksum(UNREADABLE[kind](), True)
    assert checksum is None


def test_a_gpus_memory_is_not_read(plain_cuda):
    assert tensor_checksum(torch.ones(4, device=plain_cuda), True) is None


def test_bytes_and_unreadable_tensors_are_handed_back_and_the_rest_stored():
    tensors = {
        "floats": torch.arange(5.0),
        "workspace": torch.ones(5, dtype=torch.uint8),
        "mask": torch.ones(5, dtype=torch.bool),
        "sparse": torch.eye(4).to_sparse(),
    }
    crcs = {"earlier": 1}
    left_out = add_checksums(crcs, list(tensors.items()), True)
    assert [key for key, _ in left_out] == ["workspace", "sparse"]
    assert crcs == {"earlier": 1, "floats": crc_of(tensors["floats"]), "mask": crc_of(tensors["mask"])}


def test_a_generators_states_have_the_same_bytes_until_it_draws():
    generator = torch.Generator().manual_seed(0)
    before = generator.get_state()
    assert have_same_bytes(before, generator.get_state())
    torch.rand(1, generator=generator)
    assert not have_same_bytes(before, generator.get_state())
    assert not have_same_bytes(before, before[:-1])
    with pytest.raises(ValueError, match="on the CPU"):
        have_same_bytes(before, before.to("meta"))
