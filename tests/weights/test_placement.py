"""`memory` and `host` hold the layers that fit, and the rest is read ahead."""

import copy
import cProfile
import gc
import re

import pytest
import torch

import offload
from offload.weights.order import LayerOrder, Visit, layers_to_keep
from offload.weights.summary import ForwardTiming
from tests.harness.parity import assert_same_bits
from tests.harness.streaming import Light, frozen_bytes, frozen_tower, stream
from tests.harness.training import loss_on, train

WIDTH, DEPTH = 256, 10
LAYER = 4 * WIDTH * WIDTH


def test_memory_keeps_layers_on_the_gpu_and_host_holds_the_next(tmp_path, plain_cuda):
    model, loss = frozen_tower(Light, DEPTH, WIDTH), loss_on(1, 2, WIDTH, device=plain_cuda)
    expected = [each.cpu() for each in train(copy.deepcopy(model).to(plain_cuda), loss, steps=3)]
    gc.collect()
    # Three layers are in transit, and the first projection and its gradients take up to four more.
    memory = torch.cuda.memory_allocated(plain_cuda) + 10 * LAYER
    handle = stream(model.to(plain_cuda), tmp_path, memory=memory, host=2 * LAYER)
    torch.cuda.reset_peak_memory_stats(plain_cuda)
    reads = []

    def counted_loss(model):
        reads.append(handle.stats.weight_bytes_read)
        return loss(model)

    assert_same_bits([each.cpu() for each in train(model, counted_loss, steps=3)], expected)
    assert torch.cuda.max_memory_allocated(plain_cuda) <= memory
    places = handle.report.streamed
    assert places["device"] >= 2 * LAYER
    assert places["host"] == 2 * LAYER
    assert 0 < handle.stats.weight_bytes_read - reads[-1] <= 2 * places["drive"]
    assert handle.stats.weight_bytes_written == DEPTH * LAYER


def test_with_room_for_all_nothing_is_read_after_the_second_step(tmp_path):
    model, loss = frozen_tower(), loss_on(2, 16, 32)
    twin = copy.deepcopy(model)
    handle = stream(model, tmp_path, memory="64GiB", recompute="auto")
    assert_same_bits(train(model, loss), train(twin, loss))
    read = handle.stats.weight_bytes_read
    assert_same_bits(train(model, loss), train(twin, loss))
    assert handle.stats.weight_bytes_read == read > 0
    assert handle.report.streamed == {"device": frozen_bytes(model)}


def test_a_model_moves_to_the_gpu_one_weight_at_a_time(tmp_path, plain_cuda):
    model, loss = frozen_tower(Light, 8, WIDTH), loss_on(1, 2, WIDTH, device=plain_cuda)
    twin = copy.deepcopy(model).to(plain_cuda)
    stream(model, tmp_path)
    torch.cuda.reset_peak_memory_stats(plain_cuda)
    before = torch.cuda.memory_allocated(plain_cuda)
    model.to(plain_cuda)
    assert torch.cuda.max_memory_allocated(plain_cuda) - before < 4 * LAYER
    assert_same_bits(train(model, loss, steps=1), train(twin, loss, steps=1))


class Experts(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(4, 4, bias=False) for _ in range(count))

    def forward(self, hidden):
        return sum(expert(hidden) for expert in self.experts)


@pytest.mark.filterwarnings("ignore:`host` has no effect")
def test_the_work_for_each_expert_does_not_grow_with_their_number(tmp_path):
    def calls_for_each_expert(count):
        model = torch.nn.Sequential(*(Experts(count) for _ in range(6))).requires_grad_(False)
        handle = stream(model, tmp_path, layers=[Experts], host="1MiB", keep="1GiB")
        with cProfile.Profile() as profile:
            model(torch.ones(1, 4, requires_grad=True)).sum().backward()
        assert handle.stats.weight_bytes_read > frozen_bytes(model)
        ours = (each for each in profile.getstats() if "offload/weights" in str(each.code))
        return sum(each.callcount for each in ours) / count

    assert calls_for_each_expert(32) < 1.1 * calls_for_each_expert(8)


def test_the_kept_layers_are_evenly_spaced():
    assert layers_to_keep([10] * 16, 45) == ({0, 4, 8, 12}, 40)
    assert layers_to_keep([10] * 16, 130) == (set(range(16)), 130)


def test_the_order_of_the_last_step_is_expected():
    order = LayerOrder(6)
    forward = [Visit(layer, "forward") for layer in (3, 4, 0, 1)]
    step = [*forward, *forward, *(Visit(layer, "backward") for layer in (1, 0, 4, 3) * 2)]
    for visit in step:
        order.visit(visit)
    order.visit(step[0])
    for visit in step[1:]:
        assert next(order.upcoming()) == visit
        order.visit(visit)


@pytest.mark.filterwarnings("ignore:A step spent most")
def test_the_report_says_how_many_tokens_would_hide_the_reads(tmp_path, faults):
    model = frozen_tower()
    handle = stream(model, tmp_path, keep="1GiB")
    faults.watch(tmp_path).limit_rate(2e6)
    train(model, loss_on(2, 16, 32), steps=1)
    assert handle.report.tokens_to_hide_reads > 32
    assert "too short to hide the reads" in handle.report.advice
    assert ForwardTiming(1000, 4.0, 3.0).tokens_to_hide_reads() == 4000
    assert ForwardTiming(1000, 4.0, 0.01).tokens_to_hide_reads() is None


@pytest.mark.parametrize("is_frozen", [True, False])
def test_the_report_advises_streaming_when_frozen_weights_make_the_peak(tmp_path, plain_cuda, is_frozen):
    model = frozen_tower(Light, DEPTH, 4 * WIDTH).to(plain_cuda)
    model[4:].requires_grad_(not is_frozen)
    gc.collect()
    handle = offload.attach(model, tmp_path, memory="1GiB")
    loss_on(1, 2, 4 * WIDTH, device=plain_cuda)(model).backward()
    assert ("pass stream_weights=True" in handle.report.advice) == is_frozen


@pytest.mark.parametrize("option", ["memory", "host"])
def test_the_report_says_what_would_end_generations_reads(tmp_path, plain_cuda, option):
    model, loss = frozen_tower(Light, DEPTH, WIDTH).to(plain_cuda), loss_on(1, 2, WIDTH, device=plain_cuda)
    handle = stream(model, tmp_path)
    train(model, loss, steps=1)
    line = re.search(r"generation +each token would read 2.5 MiB from the drives.*", str(handle.report))[0]
    assert handle.report.read_seconds_per_token > 0
    handle = stream(model, tmp_path, **{option: re.search(f"{option}='(.*?)'", line)[1]})
    train(model, loss, steps=3)
    before = handle.stats.weight_bytes_read
    with torch.no_grad():
        loss(model)
    assert handle.stats.weight_bytes_read == before
    assert "generation" not in str(handle.report)
