"""The extension and Python must agree on a tensor's shape and strides, since either may read either run's."""

import pytest
import torch

from offload._native import packed_geometry
from offload.recompute.saved import Placeholder

VIEWS = {
    "whole": lambda tensor: tensor,
    "scalar": lambda tensor: tensor[0, 0, 0],
    "empty": lambda tensor: tensor[:, :0],
    "permuted slice": lambda tensor: tensor[1:, ::2].permute(2, 0, 1),
    "expanded": lambda tensor: tensor[:, :1].expand(3, 7, 5),
}


@pytest.mark.parametrize("view", VIEWS)
def test_the_packed_form_has_the_shape_and_strides(unslowed_device, view):
    tensor = VIEWS[view](torch.ones(3, 4, 5, device=unslowed_device))
    placeholder = Placeholder(tensor, 0)
    assert placeholder.packed_geometry is not None
    assert (placeholder.geometry.shape, placeholder.geometry.stride) == (tensor.shape, tensor.stride())


@pytest.mark.parametrize("unusual", [torch.nn.Parameter, lambda tensor: tensor.to("meta")])
def test_a_tensor_with_no_packed_form_is_compared_with_one_that_has_it(unusual):
    tensor = torch.ones(4, 4)
    assert packed_geometry(unusual(tensor)) is None
    for first, second in ((tensor, unusual(tensor)), (unusual(tensor), tensor)):
        placeholder = Placeholder(first, 0)
        assert placeholder.difference_from(second) is None
        assert "another order" in placeholder.difference_from(second.T)
        assert "other shapes or types" in placeholder.difference_from(second[1:])
        assert "other shapes or types" in placeholder.difference_from(second.double())
