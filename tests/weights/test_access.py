"""A model whose weights are streamed is still a model."""

import copy
import io

import pytest
import torch
from torch import nn

import offload
from offload.engine.devices import Device
from offload.storage.free_memory import Memory
from offload.weights.evicted import is_evicted
from tests.harness.parity import assert_same_bits
from tests.harness.streaming import (
    assert_same_weights,
    bytes_in_memory,
    evicted_count,
    frozen_bytes,
    frozen_tower,
    stream,
)
from tests.harness.training import loss_on, train

LOSS = loss_on(2, 16, 32)


@pytest.fixture
def streamed(tmp_path):
    """A streamed model, its plain twin, and the handle."""
    model = frozen_tower()
    twin = copy.deepcopy(model)
    return model, twin, stream(model, tmp_path)


@pytest.fixture
def no_free_memory(monkeypatch):
    return lambda: monkeypatch.setattr(Device, "memory", lambda _: Memory(0, 1 << 30))


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assigned(weight):
    other = torch.empty(0)
    other.data = weight.detach()
    return other


READS = {
    "arithmetic": lambda weight: weight * 2,
    "view": lambda weight: weight.T[3:],
    "data": lambda weight: weight.data,
    "detach": lambda weight: weight.detach(),
    "list": lambda weight: torch.tensor(weight.tolist()),
    "numpy": lambda weight: torch.from_numpy(weight.detach().numpy()),
    "cat": lambda weight: torch.cat([weight, weight.detach()]),
    "cast": lambda weight: weight.to(torch.float64),
    "constructor": lambda weight: torch.as_tensor(weight, dtype=torch.float16),
    "copy": copy.deepcopy,
    "pickle": reloaded,
    "pickled alias": lambda weight: reloaded(weight.detach()),
    "storage": lambda weight: torch.empty(0).set_(weight.untyped_storage()),
    "assigned": assigned,
    "parameter": nn.Parameter,
    "parameter of an alias": lambda weight: nn.Parameter(weight.detach()),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reading_a_weight_gives_values_that_last(streamed, read):
    model, twin, handle = streamed
    assert is_evicted(model[4].out.weight)
    values = read(model[4].out.weight)
    assert_same_bits(train(model, LOSS), train(twin, LOSS))
    assert_same_bits([values], [read(twin[4].out.weight)])
    assert handle.stats.weight_bytes_written == frozen_bytes(model)


WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "data": lambda weight: weight.data.mul_(2),
    "data of a view": lambda weight: weight[2].data.zero_(),
    "alias": lambda weight: weight.detach().add_(1),
    "numpy": lambda weight: weight.detach().numpy().fill(0.25),
    "out": lambda weight: torch.ones(weight.shape, out=weight),
    "foreach": lambda weight: torch._foreach_mul_([weight], 3),
    "new data": lambda weight: setattr(weight, "data", weight.data * 3),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writing_to_a_weight_lasts(streamed, write):
    model, twin, _ = streamed
    for each in (model, twin):
        train(each, LOSS, steps=1)
        for layer in (1, 5):  # One has been read ahead, and one is only on the drive.
            write(each[layer].out.weight)
    assert_same_bits(train(model, LOSS), train(twin, LOSS))
    assert is_evicted(model[5].out.weight)


def test_a_state_dicts_tensors_can_be_changed_like_any_other(streamed):
    results = []
    for model in streamed[:2]:
        state = model.state_dict()
        state["2.out.weight"].t_()
        state["3.out.weight"].data = torch.ones(3)
        state["4.out.weight"].requires_grad_().square().sum().backward()
        results.append([*state.values(), state["4.out.weight"].grad, LOSS(model)])
    assert_same_bits(*results)


def test_weights_that_are_swapped_out_for_one_call_go_on_streaming(streamed):
    model, twin, handle = streamed
    batch = torch.ones(1, 4, 32)
    for weights in (model.state_dict(), twin.state_dict()):
        frozen = {name: each for name, each in weights.items() if name.endswith("out.weight")}
        assert torch.equal(torch.func.functional_call(model, frozen, batch), twin(batch))
    assert_same_bits(train(model, LOSS), train(twin, LOSS))
    assert handle.report.streamed == {"drive": frozen_bytes(model)}
    assert handle.stats.weight_bytes_written == frozen_bytes(model)


def test_a_weight_in_shared_memory_stays_there(streamed):
    model = streamed[0]
    model[3].out.weight.share_memory_()
    with pytest.warns(offload.OffloadWarning, match="in shared memory"):
        LOSS(model)
    assert model[3].out.weight.is_shared()


def test_it_warns_when_something_else_holds_the_weights(tmp_path):
    model = frozen_tower()
    state = model.state_dict()
    stream(model, tmp_path)
    with pytest.warns(offload.OffloadWarning, match="something else holds them"):
        LOSS(model)
    del state


def test_an_alias_from_before_attach_stays_an_alias(tmp_path):
    model = frozen_tower()
    twin, alias = copy.deepcopy(model), model[4].out.weight.data
    handle = stream(model, tmp_path)
    train(model, LOSS), train(twin, LOSS)
    assert handle.report.streamed["held_by_others"] == alias.nbytes
    alias.mul_(2), twin[4].out.weight.mul_(2)
    del alias
    assert_same_bits(train(model, LOSS), train(twin, LOSS))


def test_looking_at_the_model_reads_nothing(streamed):
    model, twin, handle = streamed
    state = model.to("cpu").float().state_dict()
    assert [(each.shape, each.dtype) for each in state.values()] == [
        (each.shape, each.dtype) for each in twin.state_dict().values()
    ]
    assert all(isinstance(each, nn.Parameter) for each in model.parameters())
    assert handle.stats.weight_bytes_read == 0
    assert_same_bits(list(reloaded(state).values()), list(twin.state_dict().values()))


def test_loading_casting_and_summing_go_one_weight_at_a_time(streamed):
    model, twin, handle = streamed
    for weight in twin.parameters():
        weight.data.mul_(1.5)
    model.load_state_dict(twin.state_dict())
    model.double(), twin.double()
    assert [each.sum() for each in model.parameters()] == [each.sum() for each in twin.parameters()]
    assert bytes_in_memory(handle) < frozen_bytes(model) / 10
    batch = torch.randn(1, 4, 32, dtype=torch.float64)
    assert_same_bits(*(train(each, lambda model: model(batch).sum()) for each in (model, twin)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_between_steps(streamed, mode):
    model, twin, handle = streamed
    with mode():
        assert_same_bits([LOSS(model), LOSS(model)], [LOSS(twin), LOSS(twin)])
    assert bytes_in_memory(handle) == frozen_bytes(model) / 2
    assert_same_bits(train(model, LOSS), train(twin, LOSS))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_has_weights_of_its_own(streamed, duplicate):
    model, twin, _ = streamed
    other = duplicate(model)
    assert {type(each) for each in other.parameters()} == {nn.Parameter}
    assert not any(vars(each) for each in other.parameters())
    assert_same_bits(train(other, LOSS), train(twin, LOSS))


def test_an_unfrozen_weight_trains_and_can_be_frozen_again(streamed):
    model, twin, _ = streamed
    for flag in (True, False):
        for each in (model, twin):
            each[3].out.weight.requires_grad = flag
        assert_same_bits(train(model, LOSS), train(twin, LOSS))
        assert is_evicted(model[3].out.weight) != flag


def test_remove_brings_the_weights_back_even_before_backward(streamed):
    model, twin, handle = streamed
    weights, loss = list(model.parameters()), LOSS(model)
    handle.remove()
    loss.backward(), LOSS(twin).backward()
    assert all(type(each) is nn.Parameter and not vars(each) for each in weights)
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    assert_same_bits([model[0].weight.grad], [twin[0].weight.grad])
    assert_same_weights(model, twin)


def test_what_does_not_fit_is_refused_and_nothing_is_lost(streamed, no_free_memory):
    model, twin, handle = streamed
    no_free_memory()
    for action in (handle.remove, lambda: reloaded(model.state_dict()), model.requires_grad_):
        with pytest.raises(offload.OffloadError, match=r"don't fit.*No weight is lost"):
            action()
    assert_same_bits(train(model, LOSS), train(twin, LOSS))


def test_attaching_again_never_has_all_weights_in_memory(streamed, tmp_path, monkeypatch):
    model, twin, _ = streamed
    monkeypatch.setattr(Device, "memory", lambda _: Memory(frozen_bytes(model) // 6, 0))
    count = evicted_count(model)
    handle = stream(model, tmp_path / "other", recompute="all")
    assert evicted_count(model) == count
    assert_same_bits(train(model, LOSS), train(twin, LOSS))
    assert handle.stats.weight_bytes_written == frozen_bytes(model)
