"""A second run sees what the first saw and leaves no trace, or backward says that it couldn't."""

import contextlib
import contextvars
import copy
import functools
import gc
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import offload
from tests.harness.architectures import build_transformer
from tests.harness.parity import assert_same_bits
from tests.harness.scenarios import IN_PLACE_ERROR
from tests.harness.training import (
    LEVELS,
    Block,
    Log,
    assert_trains_alike,
    attach_flushing,
    garbage,
    loss_on,
    tower,
)

LOSS = loss_on(2, 24, 32)
SHIFT = contextvars.ContextVar("shift", default=0.0)
WORLD = types.SimpleNamespace(scale=1.0, generator=None)


class Sensitive(Block):
    """Reads one of everything. Its attention and its MLP are side by side, so neither feeds the other."""

    def __init__(self, width):
        super().__init__(width)
        self.scale, self.scales, self.settings = 1.0, {"a": [1.0]}, types.SimpleNamespace(scale=1.0)
        self.register_buffer("small", torch.ones(width))
        self.register_buffer("large", torch.ones(10_000, width))
        self.generator, self.numpy = torch.Generator().manual_seed(0), np.random.default_rng(0)

    def forward(self, hidden, options):
        scale = self.scale * self.scales["a"][0] * self.settings.scale * options.scale * options.more["scale"]
        noise = torch.rand(1, generator=self.generator) + self.numpy.random() + torch.ones(1).div(3).item()
        mixed = (
            self.norm(hidden) + self.small + self.large[:24] + options.shift + SHIFT.get() + noise
        ) * scale
        attended = self.attend(*self.qkv(mixed * WORLD.scale)[:, None].chunk(3, -1))[:, 0]
        return hidden + self.out(attended) + self.mlp(nn.functional.dropout(hidden, 0.1, self.training))


class Model(nn.ModuleList):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(Sensitive(32) for _ in range(2))
        self.options = types.SimpleNamespace(scale=1.0, more={"scale": 1.0}, shift=torch.zeros(32))

    def forward(self, hidden):
        for layer in self:
            hidden = layer(hidden, self.options)
        return hidden


class LowPrecision(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.bfloat16().float() if func is nn.functional.linear else result


@contextlib.contextmanager
def during_forward(set_to, value, usual):
    set_to(value)
    yield
    set_to(usual)


@contextlib.contextmanager
def afterwards(change):
    yield
    with torch.no_grad():
        change()


def attribute(owner, name, value):
    return during_forward(functools.partial(setattr, owner, name), value, getattr(owner, name))


# Each surrounds a forward, and gets the model, one of its layers and a number.
PUT_BACK = {
    "attribute": lambda model, layer, x: attribute(layer, "scale", x),
    "list in a dict": lambda model, layer, x: afterwards(lambda: layer.scales["a"].insert(0, x)),
    "object": lambda model, layer, x: attribute(layer.settings, "scale", x),
    "mode": lambda model, layer, x: afterwards(model.eval),
    "part": lambda model, layer, x: afterwards(lambda: layer.mlp.__setitem__(1, nn.Tanh())),
    "weight swapped": lambda model, layer, x: attribute(layer.qkv, "bias", nn.Parameter(torch.full([96], x))),
    "weight frozen": lambda model, layer, x: afterwards(lambda: layer.qkv.bias.requires_grad_(False)),
    "buffer swapped": lambda model, layer, x: attribute(layer, "large", layer.large * x),
    "buffer written": lambda model, layer, x: afterwards(lambda: layer.small.mul_(x)),
    "hook removed": lambda model, layer, x: layer.qkv.register_forward_hook(lambda *call: call[2] * x),
    "hook added": lambda model, layer, x: afterwards(
        lambda: layer.norm.register_forward_hook(lambda *call: call[2] * x)
    ),
    "argument": lambda model, layer, x: attribute(model.options, "scale", x),
    "dict in an argument": lambda model, layer, x: afterwards(lambda: model.options.more.update(scale=x)),
    "generator": lambda model, layer, x: afterwards(lambda: layer.generator.manual_seed(5)),
    "context variable": lambda model, layer, x: during_forward(SHIFT.set, x, 0.0),
    "attention kernel": lambda model, layer, x: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
    "autocast": lambda model, layer, x: torch.autocast("cpu", torch.bfloat16),
    "function mode": lambda model, layer, x: LowPrecision(),
}
CAUGHT = {
    "global": lambda model, layer, x: attribute(WORLD, "scale", x),
    "large buffer written": lambda model, layer, x: afterwards(lambda: layer.large.mul_(x)),
    "bias written": lambda model, layer, x: afterwards(lambda: layer.qkv.bias.data.add_(x)),
    "argument written": lambda model, layer, x: afterwards(lambda: model.options.shift.add_(x)),
}
CHANGES = PUT_BACK | CAUGHT


def results_with(change, attach=None, steps_before=0, index=0, number=0.5):
    model = Model()
    handle = attach and attach(model)
    for _ in range(steps_before):
        LOSS(model).backward()
    with CHANGES[change](model, model[index], number):
        loss = LOSS(model)
    loss.backward()
    assert not handle or (handle.report.recomputed and handle.stats.bytes_read)
    traces = [model[index].generator.get_state(), torch.tensor(model[index].numpy.random()), torch.rand(1)]
    return [loss, *(w.grad for w in model.parameters() if w.grad is not None), *model.buffers(), *traces]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("change", CHANGES)
def test_any_change_before_backward_gives_plain_bits_or_an_error(tmp_path, change, seed):
    rng = random.Random(f"{change} {seed}")
    attach = functools.partial(attach_flushing, path=tmp_path, recompute=LEVELS[seed % 3])
    run = functools.partial(
        results_with,
        change,
        steps_before=rng.choice([0, 1, 3]),
        index=rng.randrange(2),
        number=rng.uniform(0.3, 0.99),
    )
    # "cheap" has stored the product that the bias went into.
    if change in PUT_BACK or (change, LEVELS[seed % 3]) == ("bias written", "cheap"):
        assert_same_bits(run(attach), run())
    else:
        with pytest.raises(
            offload.OffloadError, match=r"Sensitive '\d' (ran differently|can't be recomputed)"
        ):
            run(attach)


@pytest.mark.parametrize("level", LEVELS)
def test_one_changed_value_is_caught_in_a_late_step(tmp_path, level):
    class Shifted(Block):
        def forward(self, hidden):
            return super().forward(hidden + shift)

    model, shift = tower(Shifted), torch.zeros(2, 24, 32)
    attach_flushing(model, tmp_path, recompute=level)
    for _ in range(4):
        LOSS(model).backward()
    loss = LOSS(model)
    shift[1, 17, 5] = 1e-3
    with pytest.raises(offload.OffloadError, match=r"a global.*fused into backward, and other ranks"):
        loss.backward()
    LOSS(model).backward()


def test_a_gpu_is_allowed_rounding_and_waited_for_once(tmp_path, plain_cuda, monkeypatch):
    class Wobbly(nn.Sequential):
        def forward(self, hidden):
            runs.append(self)
            return super().forward(hidden * (1 + wobble * len(runs.items))).sin()

    runs, waits = Log(), []
    model = nn.Sequential(*(Wobbly(nn.Linear(32, 32)) for _ in range(3))).to(plain_cuda)
    handle = attach_flushing(model, tmp_path, recompute="all")
    loss_of, wobble = loss_on(24, 32, device=plain_cuda), 1e-6
    loss_of(model).backward()
    synchronize = torch.cuda.Stream.synchronize
    monkeypatch.setattr(torch.cuda.Stream, "synchronize", lambda stream: waits.append(synchronize(stream)))
    loss_of(model).backward()
    assert handle.report.recomputed
    assert len(waits) == 1
    wobble = 0.01
    with pytest.raises(offload.OffloadError, match="ran differently"):
        loss_of(model).backward()


def test_a_kernel_that_leaves_its_workspace_unset_is_no_alarm(tmp_path):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden):
            ctx.save_for_backward(hidden, hidden.cos(), torch.full([64], garbage()))
            return hidden.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[1] + 0 * ctx.saved_tensors[0]

    class Layer(Block):
        def forward(self, hidden):
            return Fused.apply(super().forward(hidden))

    assert assert_trains_alike(tower(Layer), LOSS, tmp_path, {"recompute": "all"}, steps=4).report.recomputed


class Recursive(Block):
    def forward(self, hidden, depth=1):
        hidden = super().forward(hidden)
        return self(hidden, depth - 1).tanh() if depth else hidden


class HooksItsInput(Block):
    def forward(self, hidden):
        hidden.register_hook(lambda gradient: gradient / 2)
        self.out.weight.register_hook(lambda gradient: gradient / 2)
        return super().forward(hidden)


class KeepsStatistics(Block):
    def __init__(self, width):
        super().__init__(width)
        self.mean = torch.zeros(width)
        self.register_buffer("alias", self.mean[:8])

    def forward(self, hidden):
        self.mean.lerp_(hidden.detach().mean((0, 1)), 0.5)
        self.out.weight.data.mul_(0.9)
        return super().forward(hidden - self.mean)


@staticmethod
def halved(hidden):
    return hidden / 2


class NamesAnUnboundMethod(Block):
    """So does `typing` from Python 3.12 on, which `torch.compile` calls inside a layer."""

    def forward(self, hidden):
        return super().forward(halved(hidden))


class DrawsEverywhere(Block):
    def forward(self, hidden):
        return super().forward(hidden * random.random() * torch.rand(1))


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("block", [Recursive, HooksItsInput, KeepsStatistics, NamesAnUnboundMethod])
def test_layers_with_habits(tmp_path, block, level):
    handle = assert_trains_alike(tower(block), LOSS, tmp_path, {"recompute": level}, steps=3)
    assert handle.report.coverage.startswith("recomputed 3 of 3 layers")


class WritesLater(Block):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("book", torch.zeros(10_000, width))
        self.calls = 0

    def forward(self, hidden):
        self.calls += 1
        if self.calls > 3:
            self.write(hidden)
        return super().forward(hidden + self.book[:24])

    def write(self, hidden):
        self.book[:24] += hidden.detach().mean(0)


class WritesInputLater(WritesLater):
    def write(self, hidden):
        hidden.mul_(0.5)


class RunsBackwardLater(WritesLater):
    def write(self, hidden):
        self.out(hidden.detach()).square().mean().backward()


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        (WritesLater, "a large buffer"),
        (WritesInputLater, "its input"),
        (RunsBackwardLater, "a backward pass"),
    ],
)
def test_a_side_effect_that_first_comes_in_a_late_call_lands_once(tmp_path, block, cause):
    with pytest.warns(offload.OffloadWarning, match=f"is not recomputed, because .*{cause}"):
        assert_trains_alike(tower(block), LOSS, tmp_path, {"recompute": "all"}, steps=5)


class FreesAnActivation(Block):
    """As Megatron does, it gives up the memory of a saved tensor, and fills it again in backward."""

    first_call, start, calls = 0, 0, 0

    def forward(self, hidden):
        whole = self.out(hidden)
        result = whole[..., self.start : self.start + 16].sin()
        if self.calls >= self.first_call:
            storage, values = whole.untyped_storage(), whole.detach().clone().untyped_storage()
            storage.resize_(0)
            result.register_hook(lambda _: storage.resize_(values.nbytes()).copy_(values) and None)
        self.calls += 1
        return super().forward(hidden + result.repeat(1, 1, 2))


@pytest.mark.parametrize("start", [0, 8])
@pytest.mark.parametrize("first_call", [0, 3])
def test_a_layer_that_frees_what_it_saved_is_not_run_again(tmp_path, unslowed_device, first_call, start):
    device = unslowed_device
    model = tower(FreesAnActivation).to(device)
    for layer in model[1:]:
        layer.first_call, layer.start = first_call, start
    with pytest.warns(offload.OffloadWarning, match="is not recomputed, because it frees the memory"):
        assert_trains_alike(model, loss_on(2, 24, 32, device=device), tmp_path, {"recompute": "all"}, steps=5)


def test_a_layer_that_frees_only_in_its_second_run_is_loud(tmp_path, monkeypatch):
    model = tower(FreesAnActivation)
    attach_flushing(model, tmp_path, recompute="all")
    with monkeypatch.context() as patch:
        patch.setattr(FreesAnActivation, "first_call", 1)
        loss = LOSS(model)
    with pytest.raises(offload.OffloadError, match="it freed the memory"):
        loss.backward()


SMALL_VIEWS = {
    "expanded": lambda table: table[0, 0].expand(2, 1, 4),
    "expanded slice": lambda table: table[:2, 3, None, None].expand(2, 1, 4),
    "slice": lambda table: table[:2, None, 1:5],
    "transposed slice": lambda table: table[:4, 1:3].T[:, None],
    "lazily negated": lambda table: torch.complex(table, table)[:2, None, :4].conj().imag,
}


@pytest.mark.parametrize("view", SMALL_VIEWS)
def test_a_small_argument_that_is_a_view_is_no_alarm(tmp_path, unslowed_device, view):
    """Diffusion models pass `timestep.expand(batch)`. The second run gets a copy."""

    class Scaled(Block):
        def forward(self, hidden, scale):
            hidden = (hidden.unflatten(-1, (8, 4)) * scale[:, :, None].expand(2, 24, 8, 4)).flatten(-2)
            return super().forward(torch.cat([hidden[..., :4] * scale, hidden[..., 4:]], -1))

    class Passing(nn.Sequential):
        def forward(self, hidden):
            table = torch.linspace(0.5, 1.5, 64, device=hidden.device).view(8, 8)
            first, *layers = self
            hidden = first(hidden)
            for layer in layers:
                hidden = layer(hidden, SMALL_VIEWS[view](table))
            return hidden

    model, loss_of = Passing(*tower(Scaled)).to(unslowed_device), loss_on(2, 24, 32, device=unslowed_device)
    assert assert_trains_alike(model, loss_of, tmp_path, {"recompute": "all"}, steps=4).report.recomputed


def test_a_lazy_module(tmp_path):
    def lazy():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Sequential(nn.LazyLinear(32), nn.Tanh()) for _ in range(3)))

    def gradients(model):
        for _ in range(2):
            LOSS(model).backward()
        return [weight.grad for weight in model.parameters()]

    expected, model = gradients(lazy()), lazy()
    handle = attach_flushing(model, tmp_path, recompute="all")
    assert_same_bits(gradients(model), expected)
    assert handle.report.recomputed


class HasLocalLoss(Block):
    def __init__(self, width):
        super().__init__(width)
        self.probe = nn.Linear(width, 4)

    def forward(self, hidden):
        self.local_loss = self.probe(hidden.detach()).square().mean()
        return super().forward(hidden)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("local_first", [False, True])
def test_a_local_loss_with_its_own_backward_and_optimizer(tmp_path, level, local_first):
    def gradients(model):
        for _ in range(2):
            losses = [LOSS(model), sum(layer.local_loss for layer in model[1:])]
            for loss in losses[:: -1 if local_first else 1]:
                model.zero_grad()
                loss.backward()
                yield from (weight.grad for weight in model.parameters() if weight.grad is not None)
                torch.optim.SGD(model.parameters(), 0.1).step()

    model = tower(HasLocalLoss)
    handle = attach_flushing(model, tmp_path, recompute=level)
    assert_same_bits(list(gradients(model)), list(gradients(tower(HasLocalLoss))))
    assert handle.report.recomputed


def test_a_result_that_a_layer_keeps_does_not_chain_the_steps(tmp_path):
    model = tower(HasLocalLoss)
    attach_flushing(model, tmp_path, recompute="all")
    LOSS(model).backward()
    first = weakref.ref(model[1].local_loss)
    for _ in range(2):
        LOSS(model).backward()
    gc.collect()
    assert first() is None


@pytest.mark.parametrize("changed", ["weight", "output", "intermediate"])
def test_where_pytorch_refuses_a_change_in_place_so_do_we(tmp_path, changed):
    class Layer(nn.Sequential):
        def forward(self, hidden):
            inner = super().forward(hidden).exp()
            return (inner.add_(1) if changed == "intermediate" else inner).tanh()

    model = nn.Sequential(*(Layer(nn.Linear(32, 32)) for _ in range(2)))
    attach_flushing(model, tmp_path, recompute="all")
    output = model(torch.randn(8, 32, requires_grad=True))
    with torch.no_grad():
        {"weight": model[0][0].weight, "output": output, "intermediate": torch.ones(1)}[changed].add_(1)
    with pytest.raises(RuntimeError, match=IN_PLACE_ERROR):
        output.sum().backward()


@contextlib.contextmanager
def loader_that_draws_in(layer):
    """Another thread draws from all shared generators whenever the layer runs."""
    draws, requests, answers = [], threading.Semaphore(0), threading.Semaphore(0)

    def load():
        while requests.acquire() and not stopped:
            draws.extend([random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()])
            answers.release()

    stopped, thread = False, threading.Thread(target=load)
    thread.start()
    layer.norm.register_forward_hook(lambda *_: (requests.release(), answers.acquire())[0])
    try:
        yield draws
    finally:
        stopped = True
        requests.release()
        thread.join()


@pytest.mark.parametrize("level", LEVELS)
def test_another_threads_random_numbers_are_left_alone(tmp_path, level):
    model = tower()
    handle = attach_flushing(model, tmp_path, recompute=level)
    with loader_that_draws_in(model[1]) as draws:
        for _ in range(3):
            LOSS(model).backward()
    assert len(set(draws)) == len(draws) == 3 * (2 * 3 + 1)  # Two runs in each step, and one rehearsal.
    assert handle.report.recomputed


def test_a_layers_own_draws_are_rewound_beside_an_idle_thread(tmp_path):
    with loader_that_draws_in(Block()):
        assert assert_trains_alike(
            tower(DrawsEverywhere), LOSS, tmp_path, {"recompute": "all"}
        ).report.recomputed


def test_layers_share_a_dict_and_an_object_that_the_model_updates(tmp_path):
    class Layer(Block):
        def forward(self, hidden, shared, state):
            return super().forward(hidden * shared.setdefault("keys", hidden.tanh()) + state.skip)

    class Sharing(nn.Sequential):
        def forward(self, hidden):
            hidden, shared, state = self[0](hidden), {}, types.SimpleNamespace()
            for layer in list(self)[1:]:
                state.skip = hidden.sin()
                hidden = layer(hidden, shared, state)
            return hidden

    handle = assert_trains_alike(Sharing(*tower(Layer)), LOSS, tmp_path, {"recompute": "all"})
    assert handle.report.coverage.startswith("recomputed 3 of 3")


def test_functional_call(tmp_path):
    def loss_of(model):
        weights = {name: weight * 0.9 for name, weight in model.named_parameters()}
        return LOSS(functools.partial(torch.func.functional_call, model, weights))

    assert assert_trains_alike(
        tower(), loss_of, tmp_path, {"recompute": "all_but_attention"}
    ).report.recomputed


def test_two_adapters_and_a_scale_before_one_backward(tmp_path):
    peft = pytest.importorskip("peft")
    model, batch = build_transformer("llama")
    adapter = functools.partial(peft.LoraConfig, r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, adapter(), "first")
    model.add_adapter("second", adapter())

    def loss_of(model):
        losses = []
        for name in ("second", "first"):
            model.set_adapter(name)
            for key, weight in model.named_parameters():
                weight.requires_grad_("lora" in key)
            with peft.helpers.rescale_adapter_scale(model, 0.3):
                losses.append(model(**batch).loss)
        return sum(losses)

    assert assert_trains_alike(model, loss_of, tmp_path, {"recompute": "all_but_attention"}).report.recomputed


def test_backward_after_remove(tmp_path):
    def gradients(removes):
        model = tower()
        handle = attach_flushing(model, tmp_path, recompute="all", tile=16)
        loss = LOSS(model)
        if removes:
            handle.remove()
        loss.backward()
        assert handle.report.tiled
        assert ("forward" in vars(model[1].mlp)) != removes
        return [weight.grad for weight in model.parameters()]

    assert_same_bits(gradients(True), gradients(False))


def test_a_deep_copy_is_freed(tmp_path):
    model = tower()
    handle, twin = attach_flushing(model, tmp_path, recompute="all"), copy.deepcopy(model)
    LOSS(twin).backward()
    layer = weakref.ref(twin[1])
    del twin
    gc.collect()
    assert handle.report.recomputed
    assert layer() is None


def test_arguments_that_cant_be_saved_or_copied(tmp_path):
    class Settings:
        def __init__(self):
            self.values = {"scale": 0.5}

        def __getattr__(self, name):
            return self.values[name]

    class Layer(Block):
        def forward(self, hidden, mask, settings, lock):
            with lock:
                return super().forward((hidden + mask) * settings.scale)

    class Passing(nn.Sequential):
        def forward(self, hidden):
            with torch.inference_mode():
                mask = torch.ones(24, 32)
            for layer in list(self)[1:]:
                hidden = layer(hidden, mask, Settings(), threading.Lock())
            return hidden

    assert assert_trains_alike(Passing(*tower(Layer)), LOSS, tmp_path, {"recompute": "all"}).report.recomputed
