"""A side effect lands once, in whichever call it begins and wherever the layer keeps it."""

import contextlib
import functools
import itertools
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.immutable_collections import immutable_list
from torch.nn import functional

import offload
from tests.harness.parity import assert_same_bits
from tests.harness.training import (
    LEVELS,
    Block,
    assert_trains_alike,
    attach_flushing,
    garbage,
    loss_on,
    tower,
)

APPENDED, COUNT, TOTAL, LOAD = [], 0, torch.zeros(()), np.zeros(4)
GENERATOR = torch.Generator()
tracker = types.ModuleType("tracker")


class Slotted:
    __slots__ = ("count", "history")

    def __init__(self):
        self.count, self.history = 0, []


class Collector:
    def __init__(self):
        self.seen = []

    def collect(self, *_):
        self.seen.append(1)


def make_counter():
    count = 0

    def counter(more):
        nonlocal count
        count += more
        return count

    return counter


def count_in_global(*_):
    global COUNT
    COUNT += 1


def count_in_slots(layer, *_):
    layer.slotted.count += 1
    layer.slotted.history.append(1)


def count_in_argument(layer, hidden, argument):
    argument.count += 1


def count_in_class(layer, *_):
    type(layer).calls += 1


def count_in_module(*_):
    tracker.count += 1


def assign_data(layer, hidden, _):
    layer.mean.data = layer.mean.data + hidden.detach().mean()


EFFECTS = {
    "global list": lambda layer, hidden, _: APPENDED.append(hidden.mean()),
    "global number": count_in_global,
    "global tensor": lambda layer, hidden, _: TOTAL.add_(1),
    "global array": lambda layer, hidden, _: np.add(LOAD, 1, out=LOAD),
    "global generator": lambda layer, hidden, _: torch.rand(1, generator=GENERATOR),
    "variable of a module": count_in_module,
    "attribute of a class": count_in_class,
    "closure": lambda layer, hidden, _: layer.counter(1),
    "array": lambda layer, hidden, _: np.add(layer.load, 1, out=layer.load),
    "slots": count_in_slots,
    "slots of an argument": count_in_argument,
    "method of another object": lambda layer, hidden, _: layer.callback(),
    "frozen weight through .data": lambda layer, hidden, _: layer.mean.data.add_(1),
    "trained weight through .data": lambda layer, hidden, _: layer.norm.bias.data.add_(0.1),
    "new .data": assign_data,
    "torch's generator": lambda layer, hidden, _: torch.rand(1),
    "Python's generator": lambda layer, hidden, _: random.random(),
    "NumPy's generator": lambda layer, hidden, _: np.random.rand(),
}


class Model(nn.Sequential):
    def forward(self, hidden):
        hidden = self[0](hidden)
        for layer in list(self)[1:]:
            hidden = layer(hidden, self.is_on, self.argument)
        return hidden


def traces_of(effect, first_step, attach=None, device="cpu"):
    """Trains for four steps. Returns the gradients and everything that an effect may have changed."""

    class Layer(Block):
        calls = 0

        def __init__(self, width):
            super().__init__(width)
            self.mean = nn.Parameter(torch.zeros(width), requires_grad=False)
            self.load, self.slotted, self.counter = np.zeros(4), Slotted(), make_counter()
            self.callback = collector.collect

        def forward(self, hidden, is_on, argument):
            if is_on:
                effect(self, hidden, argument)
            return super().forward(hidden)

    global COUNT
    COUNT = tracker.count = LOAD[:] = 0
    APPENDED.clear(), TOTAL.zero_(), GENERATOR.manual_seed(0), random.seed(0), np.random.seed(0)
    collector = Collector()
    model, loss_of = Model(*tower(Layer, depth=2)).to(device), loss_on(2, 24, 32, device=device)
    model.argument, handle = Slotted(), attach and attach(model)
    for step in range(4):
        model.is_on = step >= first_step
        loss_of(model).backward()
    layer = model[1]
    numbers = [len(APPENDED), COUNT, tracker.count, Layer.calls, model.argument.count, len(collector.seen)]
    numbers += [*LOAD, *layer.load, layer.slotted.count, len(layer.slotted.history), layer.counter(0)]
    numbers += [random.random(), np.random.rand(), float(torch.rand(1, generator=GENERATOR)), float(TOTAL)]
    gradients = [weight.grad for weight in model.parameters() if weight.requires_grad]
    return handle, [
        torch.tensor(numbers, dtype=torch.float64),
        torch.rand(1),
        *model.parameters(),
        *gradients,
    ]


@contextlib.contextmanager
def idle_thread():
    """As tqdm's monitor or wandb has."""
    stopped = threading.Event()
    thread = threading.Thread(target=stopped.wait)
    thread.start()
    yield
    stopped.set()
    thread.join()


@pytest.mark.parametrize("first_step", [0, 2])
@pytest.mark.parametrize("name", EFFECTS)
def test_it_lands_once_and_the_layer_stays_recomputed(tmp_path, name, first_step):
    level = LEVELS[(list(EFFECTS).index(name) + first_step) % 3]
    attach = functools.partial(attach_flushing, path=tmp_path, recompute=level)
    with idle_thread():
        handle, actual = traces_of(EFFECTS[name], first_step, attach)
    assert_same_bits(actual, traces_of(EFFECTS[name], first_step)[1])
    assert not handle.report.notes
    profiles = handle._patch.recomputer._profiles.values()
    assert all(by_mode[True].calls >= 3 for by_mode in profiles)


def test_dropout_that_starts_late_beside_another_thread(tmp_path):
    class Layer(Block):
        def forward(self, hidden, is_on, _):
            return super().forward(functional.dropout(hidden, 0.1 * is_on))

    def gradients(model):
        model.argument = None
        for model.is_on in (False, False, True, True):
            loss_on(2, 24, 32)(model).backward()
        return [*(weight.grad for weight in model.parameters()), torch.rand(1)]

    expected, model = gradients(Model(*tower(Layer))), Model(*tower(Layer))
    handle = attach_flushing(model, tmp_path, recompute="all")
    with idle_thread():
        assert_same_bits(gradients(model), expected)
    assert handle.report.recomputed


def test_a_hook_that_is_added_late_collects_once_for_each_call(tmp_path):
    model, seen = tower(), []
    handle = attach_flushing(model, tmp_path, recompute="all")
    for step in range(4):
        if step == 2:
            model[1].norm.register_forward_hook(lambda _, __, output: seen.append(output))
        loss_on(2, 24, 32)(model).backward()
    assert handle.report.recomputed
    assert len(seen) == 2


UNSAFE = {
    "iterator": lambda layer: next(layer.schedule),
    "a large buffer": lambda layer: np.add(layer.table, 1, out=layer.table),
    "a weight": lambda layer: layer.codebook.data.add_(1),
}


@pytest.mark.parametrize("cause", UNSAFE)
def test_what_cannot_be_put_back_is_not_run_again(tmp_path, cause):
    class Layer(Block):
        def __init__(self, width):
            super().__init__(width)
            self.codebook = nn.Parameter(torch.zeros(10_000, width), requires_grad=False)
            self.schedule, self.table = itertools.count(), np.zeros(200_000)

        def forward(self, hidden, is_on, _):
            if is_on:
                effect(self)
            return super().forward(hidden)

    effect, model = UNSAFE[cause], Model(*tower(Layer, depth=2))
    model.argument = None
    attach_flushing(model, tmp_path, recompute="all")
    with pytest.warns(offload.OffloadWarning, match=f"is not recomputed, because .*{cause}"):  # noqa: PT031
        for model.is_on in (False, False, True, True):
            loss_on(2, 24, 32)(model).backward()
    assert next(model[1].schedule) + model[1].table.max() + model[1].codebook.max() == 2


def test_a_late_write_through_data_on_a_gpu_is_loud(tmp_path, plain_cuda):
    attach = functools.partial(attach_flushing, path=tmp_path, recompute="all")
    with pytest.raises(offload.OffloadError, match=r"has written to one of its weights through \.data"):
        traces_of(EFFECTS["frozen weight through .data"], 2, attach, plain_cuda)


@pytest.mark.parametrize("length", [3, 40])
def test_a_gpus_lengths_are_the_same_object_in_the_second_run(tmp_path, plain_cuda, length):
    """flash-linear-attention caches by identity, and waits for the GPU when it misses."""

    class Layer(nn.Linear):
        def __init__(self, width):
            super().__init__(width, width)

        def forward(self, hidden, _, lengths):
            assert lengths is model.argument
            return super().forward(hidden).sin()

    model = Model(*tower(Layer)).to(plain_cuda)
    model.is_on, model.argument = True, torch.arange(length, device=plain_cuda)
    handle = attach_flushing(model, tmp_path, recompute="all", layers=list(model)[1:])
    loss_on(2, 24, 32, device=plain_cuda)(model).backward()
    assert handle.report.recomputed


def test_an_iterator_inside_a_list_is_advanced_once(tmp_path):
    class Layer(Block):
        def forward(self, hidden):
            return super().forward(hidden * next(self.schedules[0]))

    model = tower(Layer, depth=2)
    for layer in model[1:]:
        layer.schedules = [itertools.count(1)]
    attach_flushing(model, tmp_path, recompute="all")
    with pytest.warns(offload.OffloadWarning, match="iterator"):
        loss_on(2, 24, 32)(model).backward()
    assert next(model[1].schedules[0]) == 2


def test_a_failed_rehearsal_advances_a_counter_argument_once(tmp_path):
    class Layer(Block):
        def forward(self, hidden, _, counter):
            counter += 1
            return super().forward(hidden * (1 + garbage()))

    model = Model(*tower(Layer, depth=2))
    model.is_on, model.argument = True, torch.zeros(())
    attach_flushing(model, tmp_path, recompute="all")
    with pytest.warns(offload.OffloadWarning, match="didn't repeat itself"):
        loss_on(2, 24, 32)(model).backward()
    assert model.argument == 2


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


@pytest.mark.parametrize("container", [Pair, lambda *items: immutable_list(items)], ids=["tuple", "list"])
def test_arguments_in_a_container_with_rules_of_its_own(tmp_path, container):
    class Layer(Block):
        def forward(self, hidden, _, pair):
            return super().forward(hidden * pair[0] + pair[1])

    model = Model(*tower(Layer, depth=2))
    model.is_on, pair = True, container(torch.randn(24, 32), 3.0)
    model.register_forward_pre_hook(lambda module, _: setattr(module, "argument", pair))
    assert assert_trains_alike(model, loss_on(2, 24, 32), tmp_path, {"recompute": "all"}).report.recomputed


def test_the_members_of_an_extensions_object_are_left_alone(tmp_path):
    """Each read of a pattern's `flags` gives a new integer, and it can't be assigned."""
    regex = pytest.importorskip("regex")
    model = tower()
    for layer in model[1:]:
        layer.pattern = regex.compile("a")
    assert_trains_alike(model, loss_on(4, 128, 32), tmp_path, {"recompute": "all"})
