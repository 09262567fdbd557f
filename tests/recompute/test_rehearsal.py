"""A layer's first call finds out by trial whether the layer repeats itself, and how exactly."""

import contextlib
import copy
import itertools
import queue

import pytest
import torch
from torch import nn
from torch.nn import functional

import offload
from offload.budget import tuner
from tests.harness.architectures import build_transformer
from tests.harness.parity import assert_same_bits
from tests.harness.scripts import EXAMPLES, run_python, run_script
from tests.harness.training import (
    LEVELS,
    Block,
    Log,
    OperatorCounter,
    assert_trains_alike,
    attach_flushing,
    garbage,
    loss_on,
    tower,
    train,
)

LOSS = loss_on(2, 24, 32)
ALL_RECOMPUTED = "recomputed 3 of 3 layers"
SCALE = 1.0


def block_with(change):
    """Returns a class of layers whose MLP's input goes through `change(layer, hidden)`."""

    class Layer(Block):
        def forward(self, hidden):
            return hidden + self.mlp(change(self, self.out(hidden)))

    return Layer


def test_a_rehearsal_adds_one_forward_to_the_first_step_and_none_to_later_ones(tmp_path):
    model, runs = tower(), []
    attach_flushing(model, tmp_path, recompute="all")
    for _ in range(3):
        with OperatorCounter() as counter:
            LOSS(model).backward()
        runs.append(counter.calls["gelu"] / 3)
    assert runs == [3, 2, 2]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("shows_in_output", [True, False], ids=["in the output", "behind a weight of zero"])
def test_a_layer_that_does_not_repeat_itself_costs_no_step(tmp_path, level, shows_in_output):
    # No snapshot can put this back. Random scales are now and then close enough to pass for rounding.
    runs = queue.SimpleQueue()

    class Layer(Block):
        def forward(self, hidden):
            self.calls += 1
            runs.put(None)
            self.scale = next(replayed) if replayed else 1 + runs.qsize() / 16
            hidden.register_hook(lambda gradient: gradient / 2)
            noisy = functional.dropout(self.out(hidden), 0.1) * self.scale
            return hidden + self.mlp[0](noisy)[..., :32]

    def build():
        model = tower(Layer)
        for layer in model[1:]:
            layer.calls = 0
            layer.mlp[0].weight.data.mul_(shows_in_output)
        return model

    model, replayed = build(), None
    handle = attach_flushing(model, tmp_path, recompute=level)
    with pytest.warns(
        offload.OffloadWarning, match="Layer is not recomputed, because it didn't repeat itself"
    ):
        actual = train(model, LOSS, steps=1)
    assert [layer.calls for layer in model[1:]] == [1] * 3
    assert handle.stats.bytes_read
    replayed = iter([layer.scale for layer in model[1:]])
    assert_same_bits(actual, train(build(), LOSS, steps=1))


@pytest.mark.filterwarnings("ignore:.*didn't repeat itself")
def test_a_failed_rehearsal_leaves_the_cache_and_the_collected_outputs_as_one_run_would(tmp_path):
    model, batch = build_transformer("mixtral")
    for layer in model.model.layers:
        layer.post_attention_layernorm.register_forward_hook(lambda _, __, output: output * (1 + garbage()))
    handle = attach_flushing(model, tmp_path, recompute="all")
    output = model(**batch, use_cache=True, output_router_logits=True)
    output.loss.backward()
    assert handle.report.coverage.startswith("recomputed 0 of 2")
    cache = next(value for value in output.values() if hasattr(value, "get_seq_length"))
    assert [cache.get_seq_length(index) for index in range(2)] == [13, 13]
    assert len(output.router_logits) == 2


def with_ctc_loss(layer, hidden):
    targets, lengths = torch.tensor([[1, 2, 3], [4, 5, 6]]), torch.tensor([24, 24])
    loss = functional.ctc_loss(hidden.log_softmax(-1).transpose(0, 1), targets, lengths, torch.tensor([3, 3]))
    return hidden * loss / 50


def with_broadcast_product(layer, hidden):
    return (layer.out.weight.detach()[None, :24, :24] @ hidden).sin()


@pytest.mark.parametrize("level", [*LEVELS, "auto"])
@pytest.mark.parametrize("change", [with_ctc_loss, with_broadcast_product])
def test_watching_a_layer_does_not_change_its_result(tmp_path, change, level):
    """Torch picks other operators for these under any dispatch mode."""
    handle = assert_trains_alike(tower(block_with(change)), LOSS, tmp_path, {"recompute": level}, steps=3)
    assert level == "auto" or handle.report.coverage.startswith(ALL_RECOMPUTED)


def with_padded_experts(layer, hidden):
    rows, weights = functional.pad(hidden.flatten(0, 1), (0, 0, 0, 16)), layer.qkv.weight.view(3, 32, 32)
    results = functional.grouped_mm(rows, weights, offs=torch.tensor([16, 32, 48], dtype=torch.int32))
    return functional.silu(results)[:48].view_as(hidden)


def with_unset_rows(layer, hidden):
    rows = torch.cat([hidden.flatten(0, 1) * SCALE, torch.full((16, 32), garbage())])
    return rows.tanh()[:48].sin().view_as(hidden) + 0 * rows.sin()[:48].view_as(hidden)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("change", [with_padded_experts, with_unset_rows])
def test_rows_of_garbage_are_no_alarm(tmp_path, change, level):
    model = tower(block_with(change))
    twin = copy.deepcopy(model)
    handle = attach_flushing(model, tmp_path, recompute=level)
    assert_same_bits(train(model, LOSS, steps=5), train(twin, LOSS, steps=5))
    assert handle.report.coverage.startswith(ALL_RECOMPUTED)


def test_a_layer_with_rows_of_garbage_is_still_checked(tmp_path, monkeypatch):
    model = tower(block_with(with_unset_rows))
    attach_flushing(model, tmp_path, recompute="all")
    train(model, LOSS, steps=3)
    loss = LOSS(model)
    monkeypatch.setitem(globals(), "SCALE", 1.5)
    with pytest.raises(offload.OffloadError, match="computed other values"):
        loss.backward()


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("steps_before", [0, 3])
def test_a_change_of_one_bit_in_one_value_is_caught(tmp_path, unslowed_device, dtype, level, steps_before):
    class Layer(nn.Linear):
        def __init__(self, width):
            super().__init__(width, width)

        def forward(self, hidden):
            return (super().forward(hidden) * table).sin()

    table = torch.full((2, 24, 32), 1.0, dtype=dtype, device=unslowed_device)
    model, batch = tower(Layer, depth=2).to(table), torch.randn(2, 24, 32).to(table)
    attach_flushing(model, tmp_path, recompute=level, layers=list(model[1:]))
    for _ in range(steps_before):
        model(batch).sum().backward()
    loss = model(batch).sum()
    table.data[1, 17, 5] = 1 + torch.finfo(dtype).eps
    with pytest.raises(offload.OffloadError, match="computed other values"):
        loss.backward()


@pytest.mark.parametrize("options", [{"recompute": "all"}, {"tile": 32}], ids=str)
def test_sums_of_bfloat16_in_any_order_are_no_alarm(tmp_path, plain_cuda, options):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Linear(32, 8 * 32, bias=False)

        def forward(self, hidden, choices):
            index = torch.arange(choices.numel(), device=hidden.device) // 8
            return torch.zeros_like(hidden).index_add(0, index, self.up(hidden).tanh().view(-1, 32))

    class Layer(nn.Sequential):
        def forward(self, hidden):
            return self[0](hidden, hidden.topk(8).indices).sin()

    model = nn.Sequential(Layer(Experts()), Layer(Experts())).to(plain_cuda, torch.bfloat16)
    handle = attach_flushing(model, tmp_path, **options)
    for _ in range(3):
        model(torch.randn(128, 32).to(plain_cuda, torch.bfloat16).requires_grad_()).sum().backward()
    assert handle.report.recomputed or handle.report.tiled


def test_a_layer_that_could_round_but_never_has_gets_no_tolerance_for_a_changed_global(tmp_path, monkeypatch):
    def accumulate(_, hidden):
        return torch.zeros_like(hidden).index_put((torch.arange(2),), hidden * SCALE, accumulate=True)

    model = tower(block_with(accumulate))
    assert_trains_alike(model, LOSS, tmp_path, {"recompute": "all"})
    loss = LOSS(model)
    monkeypatch.setitem(globals(), "SCALE", 1.00001)
    with pytest.raises(offload.OffloadError, match="computed other values"):
        loss.backward()


def test_a_global_that_drifts_with_each_call_does_not_pass_for_rounding(tmp_path, monkeypatch):
    def drift(_, hidden):
        global SCALE
        SCALE *= 1.0001
        return hidden * SCALE

    monkeypatch.setitem(globals(), "SCALE", 1.0)
    expected, model = train(tower(block_with(drift)), LOSS), tower(block_with(drift))
    monkeypatch.setitem(globals(), "SCALE", 1.0)
    attach_flushing(model, tmp_path, recompute="all")
    with pytest.warns(offload.OffloadWarning, match="didn't repeat itself"):
        assert_same_bits(train(model, LOSS), expected)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("level", LEVELS)
def test_channels_last_keeps_the_strides_of_a_dimension_of_size_one(tmp_path, batch, level):
    class Residual(nn.Sequential):
        def __init__(self):
            super().__init__(nn.BatchNorm2d(32), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1))

        def forward(self, image):
            return image + super().forward(image)

    model = nn.Sequential(nn.Conv2d(4, 32, 3, padding=1), Residual(), Residual())
    model.to(memory_format=torch.channels_last)
    assert assert_trains_alike(
        model, loss_on(batch, 4, 8, 8), tmp_path, {"recompute": level}
    ).report.recomputed


@pytest.mark.parametrize("first_cached_step", [0, 2])
def test_cached_parametrizations_with_two_forwards(tmp_path, first_cached_step):
    def build():
        model, steps = tower(), itertools.count()
        for layer in model[1:]:
            nn.utils.parametrizations.weight_norm(layer.out)

        def loss_of(model):
            is_cached = next(steps) >= first_cached_step
            with nn.utils.parametrize.cached() if is_cached else contextlib.nullcontext():
                return LOSS(model) - LOSS(lambda batch: model(batch.flip(1)) / 2)

        return model, loss_of

    model, loss_of = build()
    handle = attach_flushing(model, tmp_path, recompute="all")
    assert_same_bits(train(model, loss_of, steps=4), train(*build(), steps=4))
    assert handle.report.coverage.startswith(ALL_RECOMPUTED)


TRANSFORMS = {
    "vmap": lambda model, batch: torch.vmap(model)(batch[:, None]),
    "jvp": lambda model, batch: sum(torch.func.jvp(model, (batch,), (batch.cos(),))),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_function_transforms_get_plain_results(tmp_path, transform):
    def loss_of(model):
        return LOSS(model) + LOSS(lambda batch: TRANSFORMS[transform](model, batch))

    model = tower(block_with(lambda _, hidden: hidden))
    report = assert_trains_alike(model, loss_of, tmp_path, {"recompute": "all"}).report
    assert report.recomputed
    assert any("function transform" in note for note in report.notes)


def test_auto_leaves_out_the_time_that_only_a_first_run_takes(tmp_path, monkeypatch):
    def compile_once(layer, hidden):
        clock.append(1.0 if any(each is layer for each in compiled.items) else 100.0)
        compiled.append(layer)
        return hidden

    clock, compiled, model, chosen_from = Log(), Log(), tower(block_with(compile_once)), []
    monkeypatch.setattr(
        "offload.recompute.measurement.time", type("Clock", (), {"perf_counter": lambda: sum(clock.items)})
    )
    choose_mix = tuner.choose_mix
    monkeypatch.setattr(tuner, "choose_mix", lambda *args: chosen_from.append(args[0]) or choose_mix(*args))
    attach_flushing(model, tmp_path, recompute="auto")
    train(model, LOSS)
    assert [layer.forward_seconds for layer in chosen_from[0]] == [1.0] * 3


@pytest.mark.slow
def test_a_sample_of_torchs_operators_gives_plain_bits_in_a_recomputed_layer(tmp_path):
    arguments = "--recompute cheap --operators 60 --samples 2 --dtypes float32 --dir"
    result = run_python("-m", "scripts.opinfo_parity", *arguments.split(), tmp_path, cwd=EXAMPLES.parent)
    assert "samples match" in result.stdout


FIRST_ATTENTION_OF_A_PROCESS = """
    import sys, torch, offload
    from tests.harness.training import tower

    model = tower(depth=2).to("cuda", torch.bfloat16)
    handle = offload.attach(model, sys.argv[1], recompute="all_but_attention")
    order = torch._C._get_sdp_priority_order()
    model(torch.randn(2, 64, 32).to("cuda", torch.bfloat16)).sum().backward()
    assert torch._C._get_sdp_priority_order() != order or torch.cuda.get_device_capability() < (9, 0)
    assert handle.report.coverage == "recomputed 2 of 2 layers; attention stored in 2", handle.report
"""


def test_the_first_choice_of_an_attention_kernel_reorders_them_and_is_no_alarm(tmp_path):
    run_script(FIRST_ATTENTION_OF_A_PROCESS, tmp_path, cuda=True, cwd=EXAMPLES.parent)
