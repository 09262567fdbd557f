"""On a GPU, the tensors that a layer lets go of together move while the next layer computes."""

import pytest
import torch

import offload
from offload.engine.devices import CudaDevice
from offload.engine.entries import Entry
from offload.engine.policy import Policy
from offload.planning.bandwidth import Bandwidth
from offload.planning.replay import Destinations, Replay
from offload.planning.trace import Allocate, Compute, Drop, Pack, Release, Trace, Unpack
from tests.harness import standin
from tests.harness.parity import MIB, assert_same_bits, gradients, leaf

WINDOW = 64
LAYERS = 32
LAYER = [WINDOW, 1, WINDOW]  # Attention's output, its logsumexp and the layer's input.


def push_out(policy, sizes, first_order=0):
    """Saves blocks of these sizes, lets go of them all at once, and returns their entries."""
    for order, nbytes in enumerate(sizes, first_order):
        policy.held(Entry(nbytes, order))
    policy.poll(lambda entry: True, everything=True)
    return list(policy.push_out_for_new_block())


def writes_left_after_waiting(policy):
    while policy.must_wait(just_started=0):
        policy.written(policy.oldest_write())
    return [entry.nbytes for entry in policy.writes]


@pytest.mark.parametrize(
    ("bursts", "in_flight"),
    [
        ([LAYER], LAYER),
        ([[8 * WINDOW] * 5], [8 * WINDOW] * 5),
        ([[8 * WINDOW], [1], [1], [1]], [8 * WINDOW, 1, 1, 1]),
        ([LAYER, LAYER], LAYER),
        ([[WINDOW] * 20], [WINDOW] * 2),
    ],
    ids=["a layer", "five large", "small after large", "only the newest layer", "a backlog drains"],
)
def test_a_hook_does_not_wait_for_the_latest_burst(bursts, in_flight):
    policy = Policy(0, WINDOW, allows_bursts=True)
    for index, sizes in enumerate(bursts):
        push_out(policy, sizes, first_order=100 * index)
    assert writes_left_after_waiting(policy) == in_flight


@pytest.mark.parametrize(("allows_bursts", "prefetched"), [(True, LAYER), (False, [WINDOW])])
def test_a_burst_is_prefetched_as_a_whole_only_where_that_is_allowed(allows_bursts, prefetched):
    policy = Policy(0, WINDOW, allows_bursts)
    for layer in range(3):
        for entry in push_out(policy, LAYER, first_order=3 * layer):
            policy.written(entry)
    assert [entry.nbytes for entry in policy.prefetch(cursor=9)] == prefetched


def test_a_memory_target_comes_before_a_burst():
    policy = Policy(0, WINDOW, allows_bursts=True)
    policy.strict = True
    push_out(policy, LAYER)
    assert writes_left_after_waiting(policy) == [WINDOW]


def llama_trace(hidden_bytes, attention_seconds, device):
    """A forward pass of one second for each layer, with the packs of `recompute="all_but_attention"`."""
    forward, backward = [], []
    for layer in range(LAYERS):
        saved = output, logsumexp, layer_input = range(3 * layer, 3 * layer + 3)
        forward += [*map(Allocate, saved), Compute(attention_seconds)]
        forward += [Pack(output, output), Pack(logsumexp, logsumexp), Compute(1 - attention_seconds)]
        forward += [Pack(layer_input, layer_input), *map(Release, saved)]
        backward[:0] = [*map(Unpack, saved[::-1]), Compute(2.0), *map(Drop, saved), *map(Release, saved)]
    sizes = [hidden_bytes, hidden_bytes // 64, hidden_bytes] * LAYERS
    return Trace(forward, backward, sizes, device, False, 0, 0)


def second_step(trace, keep, memory=0):
    """With a drive that is 1.25 times as fast as forward needs."""
    speed = 1.25 * sum(trace.sizes) / LAYERS
    replay = Replay(trace, Destinations(Bandwidth(speed, speed)), keep, memory)
    replay.step(trace)
    return replay.step(trace)


@pytest.mark.parametrize("has_target", [False, True])
@pytest.mark.parametrize(("hidden_bytes", "attention_seconds"), [(128 * MIB, 0.33), (1024 * MIB, 0.75)])
def test_the_drive_hides_behind_llamas_layers(hidden_bytes, attention_seconds, has_target):
    trace = llama_trace(hidden_bytes, attention_seconds, torch.device("cuda", 0))
    step = second_step(trace, None, 9 * hidden_bytes) if has_target else second_step(trace, keep=0)
    assert step.seconds <= 1.01 * 3 * LAYERS
    assert step.bytes_written >= 0.85 * sum(trace.sizes)
    assert step.peak_bytes <= (9 if has_target else 6.1) * hidden_bytes


def test_the_cpu_holds_no_more_than_two_storages_in_flight():
    hidden_bytes = 128 * MIB
    step = second_step(llama_trace(hidden_bytes, 0.33, torch.device("cpu")), keep=0)
    assert step.peak_bytes <= 5.1 * hidden_bytes


class SavesThree(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos(), x[: len(x) // 4] + 1, x + 1)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        cosine, small, large = ctx.saved_tensors
        return gradient * cosine * (large + small[0])


@pytest.mark.standin
def test_a_layer_is_queued_before_any_write_of_the_last_one_ends(tmp_path, plain_cuda, monkeypatch):
    monkeypatch.setattr(CudaDevice, "window", MIB)
    x, ssd = leaf(MIB, plain_cuda), offload.to_ssd(tmp_path)

    def forward():
        with monkeypatch.context() as patch, standin.hold_side_streams():
            patch.setattr(CudaDevice, "stall_on", lambda *_: pytest.fail("a hook waited for a write"))
            hidden = SavesThree.apply(x)  # Named, since dropping it on a failure would wait for its writes.
            return SavesThree.apply(hidden).sum()

    assert_same_bits(gradients(forward, [x], ssd), gradients(forward, [x]))
    assert ssd.stats.reads == 6
