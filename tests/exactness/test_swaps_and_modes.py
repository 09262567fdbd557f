"""`tensor.data = ...` on saved tensors, and hooks that run inside dispatch modes."""

import functools
import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import offload
from tests.harness.leaks import nothing_left_behind
from tests.harness.scenarios import ELEMENTS, IN_PLACE_ERROR, NBYTES, assert_same_results, finish, fresh

sizes = pytest.mark.parametrize("min_bytes", [0, 2 * NBYTES], ids=["offloaded", "small"])


@sizes
@pytest.mark.parametrize("lives_on", [True, False], ids=["lives-on", "dropped"])
@pytest.mark.parametrize("make", [lambda x: x + 1, lambda x: x.detach() + 1], ids=["activation", "buffer"])
def test_backward_follows_a_swap_of_an_inputs_data(tmp_path, device, make, lives_on, min_bytes):
    def scenario(ssd):
        x = fresh(device)
        with ssd:
            hidden = make(x)
            y = (x * hidden).repeat(2).sin()
        hidden.data = torch.randn(ELEMENTS).to(device)
        if not lives_on:
            del hidden
        return finish(ssd, y, x)

    with nothing_left_behind():
        assert assert_same_results(scenario, tmp_path, min_bytes=min_bytes).bytes_read == 2 * NBYTES


@sizes
def test_a_swap_inside_inference_mode(tmp_path, unslowed_device, min_bytes):
    def scenario(ssd):
        x, zeros = fresh(unslowed_device), torch.zeros(ELEMENTS, device=unslowed_device)
        with ssd:
            hidden = x + 1
            y = hidden.sin().repeat(2).sin()
        with torch.inference_mode():
            hidden.data = zeros
        return finish(ssd, y, x)

    assert assert_same_results(scenario, tmp_path, min_bytes=min_bytes).bytes_read == 2 * NBYTES


@sizes
def test_one_tensor_saved_as_an_output_and_as_an_input(tmp_path, min_bytes):
    def scenario(ssd):
        x = fresh()
        with ssd:
            hidden = x.exp()
            y = hidden.sin().repeat(2).sin()
        hidden.data = torch.randn(ELEMENTS)
        del hidden
        return finish(ssd, y, x)

    with nothing_left_behind():
        assert assert_same_results(scenario, tmp_path, min_bytes=min_bytes).bytes_read >= 2 * NBYTES


class PacksResults(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.pack, self.unpack = torch._C._autograd._top_saved_tensors_default_hooks(False)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.packed = self.pack(result)
        return result


def test_a_tensor_packed_inside_a_mode_keeps_the_in_place_check(tmp_path):
    with offload.to_ssd(tmp_path, min_bytes=0), PacksResults() as mode:
        result = torch.ones(ELEMENTS) + 1
    assert mode.unpack(mode.packed).sum() == 2 * ELEMENTS
    result.add_(1)
    with pytest.raises(RuntimeError, match=IN_PLACE_ERROR):
        mode.unpack(mode.packed)


@pytest.mark.skipif(
    "respect_saved_tensors_hooks" not in inspect.signature(checkpoint).parameters,
    reason="this torch hides the cache from all hooks",
)
@sizes
def test_a_selective_cache_that_is_changed_in_place_raises(tmp_path, min_bytes):
    x = fresh()
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    with offload.to_ssd(tmp_path, min_bytes=min_bytes):
        y = checkpoint(
            lambda square: (square @ square).add_(1).sin(),
            x.view(64, 64) + 1,
            use_reentrant=False,
            context_fn=contexts,
            respect_saved_tensors_hooks=True,
        )
    with pytest.raises(RuntimeError, match=f"{IN_PLACE_ERROR}|mutated"):
        y.sum().backward()


def test_mutation_stays_allowed_where_outer_hooks_allow_it(tmp_path):
    x = fresh()
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        hidden, ssd = x + 1, offload.to_ssd(tmp_path, min_bytes=0)
        with pytest.warns(offload.OffloadWarning, match="allow_mutation"), ssd:
            loss = hidden.sin().sum()
        hidden.add_(1)
        assert torch.equal(*torch.autograd.grad(loss, x), (x + 1).cos())
