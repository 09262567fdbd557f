"""A module is tiled only while it is proven token-wise, and the proof leaves no trace."""

import collections
import enum
import functools
import gc
import math
import random
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

import offload
from offload.tiling import probe, tiler
from offload.tiling.sizes import tile_by_bytes
from tests.harness.tiling import (
    TILE,
    WIDTH,
    Mlp,
    assert_refused,
    attach,
    came_from_tiles,
    compare,
    tokens,
    train,
)

TRACKER = []
TOTAL = 0
LATE_ZEROS = torch.ones(40, 1).index_fill_(0, torch.tensor(38), 0)
MIB = 1 << 20


def shifted(hidden, distance):
    return functional.pad(hidden, (0, 0, distance, 0))[..., :-distance, :]


def added_further_on(hidden, distance):
    result = hidden.clone()
    result[..., distance:, :] += hidden[..., :-distance, :]
    return result


def quantized(hidden):
    scale = hidden.detach().abs().max() / 127
    return hidden + ((hidden / scale).round() * scale - hidden).detach()


class CenterGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        return hidden * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient - 0.01 * gradient.mean(-2, keepdim=True)


MIXERS = {
    "a norm over the first dimension": lambda h: h / h.square().mean(0, keepdim=True).add(1).sqrt(),
    "a mean, by a millionth": lambda h: h + 1e-6 * h.mean(-2, keepdim=True),
    "behind two weights of zero": lambda h: h + 0 * (0 * h.cumprod(-2)),
    "a shift by more than the sample": lambda h: h + shifted(h, 35),
    "the same with no padding": lambda h: added_further_on(h, 35),
    "a padded convolution": lambda h: functional.conv1d(h.mT, torch.ones(32, 32, 3), None, 1, 35, 35).mT,
    "late positions": lambda h: h * (torch.arange(h.shape[-2]) < 35)[:, None],
    "a table whose start is even": lambda h: h * LATE_ZEROS[: h.shape[-2]],
    "positions": lambda h: h + torch.arange(h.shape[-2])[:, None].sin(),
    "the length": lambda h: h / math.sqrt(h.shape[-2]),
    "a scale for the whole tensor": quantized,
    "only in backward": CenterGradient.apply,
}


@pytest.mark.parametrize("name", MIXERS)
def test_what_mixes_tokens_sees_the_whole_input(tmp_path, name):
    def program(attach):
        return train(attach(Mlp(lambda _, hidden: MIXERS[name](hidden))), tokens(1 + ("first" in name), 40))

    assert_refused(compare(program, tmp_path, tolerance=0), "depends on other tokens")


def test_a_scale_for_the_whole_tensor_under_autocast(tmp_path):
    def program(attach):
        with torch.autocast("cpu", torch.bfloat16):
            output = attach(Mlp(lambda _, hidden: quantized(hidden.square() + hidden)))(tokens())
        output.sum().backward()
        return [output]

    assert_refused(compare(program, tmp_path, tolerance=0), "depends on other tokens")


@pytest.mark.parametrize(
    "middle",
    [
        lambda _, hidden: hidden * hidden.new_empty(len(hidden), 1, 1).bernoulli_(0.9),
        lambda _, hidden: hidden * (random.random() < 2),
    ],
    ids=["drop path", "python"],
)
def test_random_numbers_for_the_whole_batch(tmp_path, middle):
    assert_refused(compare(lambda attach: train(attach(Mlp(middle))), tmp_path), "draws random numbers")


def count_in_buffer(mlp, hidden):
    mlp.count.data += hidden.shape[:-1].numel()


def count_in_new_tensor(mlp, hidden):
    mlp.count = mlp.count + 1


def count_in_attribute(mlp, hidden):
    mlp.kept += 1


def keep_length(mlp, hidden):
    mlp.kept = hidden.shape[-2]


def keep_first_only(mlp, hidden):
    mlp.kept = mlp.kept or hidden.square().mean()


def append_to_global(mlp, hidden):
    TRACKER.append(hidden.square().mean())


def count_in_global(mlp, hidden):
    global TOTAL
    TOTAL += 1


def append_to_class(mlp, hidden):
    Shared.space.losses.append(hidden.detach().sum())


class Shared:
    space = types.SimpleNamespace(losses=TRACKER)


EFFECTS = [count_in_buffer, count_in_new_tensor, count_in_attribute, keep_length, keep_first_only]
EFFECTS += [append_to_global, count_in_global, append_to_class]


@pytest.mark.parametrize("effect", EFFECTS)
@pytest.mark.parametrize("first_step", [0, 1], ids=["at once", "later"])
def test_side_effects_land_once_and_see_the_whole_input(tmp_path, effect, first_step):
    def program(attach):
        global TOTAL
        TOTAL, TRACKER[:] = 0, []
        model = Mlp(apply)
        model.register_buffer("count", torch.zeros(()))
        model.kept = 0
        attach(model)
        for step in range(2):
            model.is_on = step >= first_step
            results = train(model)
        return [*results, model.count, *map(torch.as_tensor, (model.kept, TOTAL)), *TRACKER]

    def apply(mlp, hidden):
        if mlp.is_on:
            effect(mlp, hidden)
        return hidden

    report = compare(program, tmp_path)
    assert any("keeps something" in note or "writes to a buffer" in note for note in report.notes)


def test_a_side_effect_that_no_sample_shows_is_undone(tmp_path):
    def keep_outliers(mlp, hidden):
        if hidden.shape[-2] == 8:  # Only the last tile has this length.
            mlp.outliers.append(1)
        return hidden

    def program(attach):
        model = Mlp(keep_outliers)
        model.outliers = []
        return [*train(attach(model), tokens(1, 3 * TILE + 8)), torch.tensor(len(model.outliers))]

    assert_refused(compare(program, tmp_path), "keeps something")


def test_a_module_that_accumulates_its_own_gradients(tmp_path):
    class OwnBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, bias):
            ctx.bias = bias[0]
            return hidden + bias[0]

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                ctx.bias.expand_as(gradient).backward(gradient)
            return gradient, None

    def program(attach):
        return train(attach(Mlp(lambda mlp, hidden: OwnBackward.apply(hidden, [mlp.up.bias]))))

    assert_refused(compare(program, tmp_path), "backward pass of its own")


def test_a_module_that_sets_itself_up_once_is_tiled(tmp_path):
    def set_up(mlp, hidden):
        mlp.is_ready = True
        return hidden

    assert "Mlp" in compare(lambda attach: train(attach(Mlp(set_up))), tmp_path).tiled


def test_the_proof_follows_the_settings_and_hooks_at_each_call(tmp_path):
    model, seen = Mlp(lambda mlp, hidden: hidden.flip(-2) if mlp.mixes else hidden), []
    attach(model, tmp_path)

    def is_tiled():
        return came_from_tiles(model(tokens()))

    for model.mixes in (False, True, False):
        assert is_tiled() != model.mixes
    with model.up.register_forward_hook(lambda _, __, output: seen.append(output)):
        assert not is_tiled()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not is_tiled()
    assert is_tiled()
    assert [(each.shape[:-1], each.requires_grad) for each in seen] == [((2, 40), True)]


def test_running_out_of_memory_in_the_probe_raises_and_is_forgotten(tmp_path):
    failures = iter([torch.OutOfMemoryError("out of memory")])

    def fail_once(_, hidden):
        for failure in failures:
            raise failure
        return hidden

    model = Mlp(fail_once)
    handle = attach(model, tmp_path)
    with pytest.raises(torch.OutOfMemoryError):
        model(tokens())
    train(model)
    assert "Mlp" in handle.report.tiled


def test_the_probe_leaves_no_trace(tmp_path):
    model = Mlp(lambda _, hidden: functional.dropout(hidden, 0.5))
    attach(model, tmp_path)
    outputs = []
    for _ in range(2):  # Only the first call has a probe, and its NaN must not alarm anyone.
        torch.manual_seed(0)
        with torch.autograd.set_detect_anomaly(True):
            outputs.append(model(tokens()))
    assert came_from_tiles(outputs[0])
    assert torch.equal(*outputs)
    assert all(weight.grad is None for weight in model.parameters())


def test_the_probe_holds_one_set_of_gradients_at_a_time(tmp_path, monkeypatch):
    model, alive, most = Mlp(), [], []
    gradients_of = probe.gradients_of

    def tracked(*arguments, alive=alive, most=most):  # The probe would undo changes to a closure.
        most.append(sum(not reference.expired() for reference in alive))
        gradients = gradients_of(*arguments)
        alive.extend(StorageWeakRef(each.untyped_storage()) for each in gradients.values())
        return gradients

    monkeypatch.setattr(probe, "gradients_of", tracked)
    attach(model, tmp_path)
    model(tokens())
    assert set(most) == {0}


def test_tile_true_sizes_tiles_by_bytes():
    gpu, llama_mlp = torch.device("cuda"), 4 * 14336 * 2
    assert tile_by_bytes(500_000, llama_mlp, 0, gpu) == 2048
    assert tile_by_bytes(500_000, llama_mlp / 2, 0, gpu) == 4096
    assert tile_by_bytes(4096, llama_mlp, 0, gpu) == 512
    assert tile_by_bytes(500_000, 12 * 128_000, 1024 * MIB, gpu) == 1024
    assert tile_by_bytes(4096, 1024, 0, gpu) >= 4096


@pytest.mark.parametrize(
    ("length", "tile", "is_tiled"), [(300, True, False), (300, 16, True), (9000, True, True)]
)
def test_a_short_input_needs_no_tiles_unless_their_size_is_given(tmp_path, length, tile, is_tiled):
    report = compare(lambda attach: train(attach(Mlp()), tokens(1, length)), tmp_path, tile=tile)
    assert ("Mlp" in report.tiled) == is_tiled
    assert any("too few tokens" in note for note in report.notes) != is_tiled


def test_tiling_nothing_warns(tmp_path):
    model = Mlp(lambda _, hidden: hidden.flip(-2))
    attach(model, tmp_path)
    with pytest.warns(offload.OffloadWarning, match="found nothing to tile. Mlp is not tiled"):
        model(tokens())


TOKEN_WISE = [
    lambda h, vector, dim: h * vector,
    lambda h, vector, dim: functional.layer_norm(h, h.shape[-1:], vector),
    lambda h, vector, dim: functional.gelu(h + vector),
    lambda h, vector, dim: h + h.softmax(-1),
    lambda h, vector, dim: h.cumsum(-1) / 4,
    lambda h, vector, dim: h - h.topk(2).values.mean(-1, keepdim=True),
    lambda h, vector, dim: torch.cat([h[..., 3:], -h[..., :3]], -1),
    lambda h, vector, dim: (h.reshape(-1, len(vector)) @ torch.outer(vector, vector).sin()).view(h.shape) / 4,
]
MIXING = [
    lambda h, vector, dim: h - h.mean(dim, keepdim=True),
    lambda h, vector, dim: h + h.softmax(dim),
    lambda h, vector, dim: h + h.roll(1, dim),
    lambda h, vector, dim: h + h.flip(dim) * vector,
    lambda h, vector, dim: h + h.cumsum(dim),
    lambda h, vector, dim: h + shifted(h.movedim(dim, -2), h.shape[dim] - 1).movedim(-2, dim),
    lambda h, vector, dim: h / h.abs().amax(),
    lambda h, vector, dim: h * h.shape[dim],
    lambda h, vector, dim: Penalty.apply(h, 1e-3 * h.square().mean()),
    lambda h, vector, dim: Decay.apply(h, 1e-3),
    lambda h, vector, dim: hooked(h, lambda gradient: gradient / gradient.norm()),
]


class Penalty(torch.autograd.Function):
    """Like Megatron's and DeepSeek's, it gives a loss a gradient of 1 that doesn't come from the output."""

    @staticmethod
    def forward(ctx, hidden, loss):
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones(())


class Decay(torch.autograd.Function):
    """Only its backward reads `rate`, and forward shows nothing of it."""

    @staticmethod
    def forward(ctx, hidden, rate):
        ctx.rate = rate
        return hidden * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient + ctx.rate / gradient.numel(), None


def hooked(hidden, hook):
    hidden.register_hook(hook)
    return hidden


SWITCH = torch.zeros(())
LATE_EFFECTS = {
    "an injected loss": lambda h, switch: Penalty.apply(h, switch * h.square().mean()),
    "a penalty in backward": Decay.apply,
    "a flip": lambda h, switch: torch.where(switch > 0, h.flip(-2), h),
    "a scale for the whole tensor": lambda h, switch: torch.where(switch > 0, quantized(h), h),
    "a hook that clips": lambda h, switch: hooked(h, lambda g: g / (1e4 * switch * g.norm()).clamp(min=1)),
}


def train_with_a_late_effect(model, switch_on, first_step, hidden=tokens):
    for step in range(first_step + 1):
        if step == first_step:
            switch_on()
        model.zero_grad()
        results = train(model, hidden())
    return results


@pytest.mark.parametrize("name", LATE_EFFECTS)
@pytest.mark.parametrize("how", ["at once", "in place", "through data", "replaced", "global"])
def test_what_a_tensor_switches_on_is_never_tiled(tmp_path, name, how):
    def program(attach):
        model = Mlp(lambda mlp, hidden: LATE_EFFECTS[name](hidden, SWITCH if how == "global" else mlp.switch))
        model.register_buffer("switch", SWITCH.zero_().clone())
        switch_on = {
            "through data": lambda: model.switch.data.fill_(1),
            "replaced": lambda: setattr(model, "switch", torch.ones(())),
            "global": lambda: SWITCH.fill_(1),
        }.get(how, lambda: model.switch.fill_(1))
        results = train_with_a_late_effect(attach(model), switch_on, first_step=how != "at once")
        assert not came_from_tiles(results[0])
        return results

    assert any(note.startswith("Mlp is not tiled") for note in compare(program, tmp_path, tolerance=0).notes)


def test_a_switch_is_followed_both_ways(tmp_path, plain_cuda):
    model = Mlp(lambda mlp, hidden: LATE_EFFECTS["a flip"](hidden, mlp.switch))
    model.register_buffer("switch", torch.zeros(()))
    attach(model.to(plain_cuda), tmp_path)
    for value in (0, 1, 0):
        model.switch.fill_(value)
        assert came_from_tiles(model(tokens().to(plain_cuda))) != value


@pytest.mark.parametrize("is_probed", [True, False], ids=["at once", "unseen by the probe"])
def test_a_hook_on_the_input_fires_once(tmp_path, is_probed):
    class Reversing(Mlp):
        def forward(self, hidden):
            if is_probed or hidden.shape[-2] in (8, 56):  # The last tile, and the whole input.
                hidden.register_hook(lambda gradient: -0.5 * gradient)
            return super().forward(hidden)

    report = compare(lambda attach: train(attach(Reversing()), tokens(1, 56)), tmp_path, tolerance=0)
    assert any("puts a hook on a tensor" in note for note in report.notes)


@pytest.mark.parametrize("transform", ["vmap", "jvp", "dual tensors"])
def test_function_transforms_get_plain_results(tmp_path, transform):
    def program(attach):
        model, hidden = attach(Mlp()), tokens(2, 2, 40)
        assert came_from_tiles(train(model)[0]) == ("forward" in vars(model))
        model.zero_grad()
        if transform == "vmap":
            output = torch.vmap(model)(hidden)
        elif transform == "jvp":
            output = torch.func.jvp(model, (hidden,), (hidden.cos(),))[1]
        else:
            with forward_ad.dual_level():
                output = forward_ad.unpack_dual(model(forward_ad.make_dual(hidden, hidden.cos()))).tangent
        output.square().mean().backward()
        return [output, hidden.grad, model.up.weight.grad]

    assert_refused(compare(program, tmp_path, tolerance=0), "under vmap or jvp")


@pytest.mark.parametrize("seed", range(40))
def test_random_modules_are_within_rounding_and_tiled_if_token_wise(tmp_path, seed):
    choose = random.Random(seed)
    rank = choose.randint(1, 4)
    shape = [choose.randint(2, 4) for _ in range(rank)]
    shape[choose.randrange(rank)] = choose.randint(17, 70)
    parts = choose.choices(TOKEN_WISE, k=choose.randint(1, 3)) + choose.choices(MIXING, k=seed % 2)
    choose.shuffle(parts)
    first_step, memory_order = choose.randrange(3), choose.sample(range(rank + 1), rank + 1)
    dim, is_computed, recompute = (
        choose.randrange(rank),
        choose.random() < 0.5,
        choose.choice(["none", "all"]),
    )

    def program(attach):
        source, vectors = torch.randn(4 * WIDTH, requires_grad=True), collections.deque(maxlen=1)

        def middle(mlp, hidden):
            for part in parts:
                if mlp.has_begun or part in TOKEN_WISE:
                    hidden = part(hidden, vectors[-1], dim)
            return hidden

        def new_input():
            vectors.append(source.cos() if is_computed else source)
            values = tokens(*shape).detach()
            return torch.empty_permuted(values.shape, memory_order).copy_(values).requires_grad_()

        model = Mlp(middle)
        model.has_begun = False
        model.register_full_backward_hook(lambda _, inputs, __: (inputs[0] / inputs[0].norm(),))
        model.up.weight.register_hook(lambda gradient: gradient / gradient.norm())
        begin = functools.partial(setattr, attach(model), "has_begun", True)
        return [*train_with_a_late_effect(model, begin, first_step, new_input), source.grad]

    report = compare(program, tmp_path, recompute=recompute)
    assert ("Mlp" in report.tiled) == (seed % 2 == 0)


def test_other_peoples_garbage_is_not_taken_for_an_effect_of_the_module(tmp_path):
    class Litter(list):
        pass

    def count_and_litter_again():
        collected.append(1)
        if len(collected) < 10_000 and is_littering:
            litter = Litter()
            litter.append(litter)
            weakref.finalize(litter, count_and_litter_again)

    collected, is_littering, thresholds = [], True, gc.get_threshold()
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)) for _ in range(2)))
    handle = offload.attach(model, tmp_path, tile=16)
    try:
        gc.set_threshold(20)
        count_and_litter_again()
        model(torch.randn(64, 8)).sum().backward()
    finally:
        is_littering = False
        gc.set_threshold(*thresholds)
    assert len(collected) > 1
    assert handle.report.coverage == "tiled 2 MLPs"


def test_a_closure_over_a_local_variable_is_proven_once(tmp_path, monkeypatch):
    def scaled(module, hidden):
        settings = {"scale": 2.0}  # As PEFT's layers have in a comprehension.
        return (lambda: hidden * settings["scale"])()

    model, probes = Mlp(scaled), []
    attach(model, tmp_path)
    assert came_from_tiles(train(model)[0])
    train(model)
    monkeypatch.setattr(tiler, "probe", lambda *args, **_: probes.append(args))
    assert came_from_tiles(train(model)[0])
    assert not probes


class Mode(enum.Enum):
    ALONE, MIXED = 0, 1


MIXES_NOW = None
SETTINGS = {
    "enum": (Mode, lambda hidden: hidden.roll(1, -2) if MIXES_NOW is Mode.MIXED else hidden),
    "NumPy's number": (np.float64, lambda hidden: hidden.roll(1, -2) if MIXES_NOW else hidden),
    "new tensor": (torch.tensor, lambda hidden: hidden.roll(1, -2).where(MIXES_NOW > 0, hidden)),
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_proof_ends_when_a_global_of_any_kind_switches_mixing_on(tmp_path, kind):
    make, middle = SETTINGS[kind]

    def program(attach):
        global MIXES_NOW
        model = attach(Mlp(lambda _, hidden: middle(hidden)))
        for MIXES_NOW in (make(0), make(1)):  # noqa: B007
            results = train(model)
        return results

    assert any("depends on other tokens" in note for note in compare(program, tmp_path).notes)
