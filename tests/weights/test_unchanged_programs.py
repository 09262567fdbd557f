"""Streaming changes nothing about the program around it, and no tool makes it lose a weight."""

import copy
import gc
import io
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import offload
from offload.weights.evicted import is_evicted
from offload.weights.progress import progress_bar
from tests.harness import standin
from tests.harness.forked import run_forked
from tests.harness.parity import assert_same_bits
from tests.harness.streaming import (
    Light,
    assert_same_weights,
    assert_streams_alike,
    bytes_in_memory,
    frozen_bytes,
    frozen_tower,
    stream,
)
from tests.harness.training import loss_on, train

LOSS = loss_on(2, 16, 32)


@pytest.mark.parametrize("recompute", ["none", "all"])
def test_it_goes_on_streaming_under_the_profiler(tmp_path, recompute):
    model = frozen_tower()
    twin, handle = copy.deepcopy(model), stream(model, tmp_path, recompute=recompute)
    profile = torch.profiler.profile(record_shapes=True, profile_memory=True)
    with profile:
        model.to("cpu").state_dict()
        results = train(model, LOSS)
        assert bytes_in_memory(handle) <= frozen_bytes(model) / 2
        model.state_dict()
    assert_same_bits(results, train(twin, LOSS))
    model.double(), twin.double()
    assert_same_weights(model, twin)
    handle.remove()
    assert_same_weights(model, twin)


def test_weights_that_the_profiler_has_seen_evicted_still_train(tmp_path):
    model = frozen_tower()
    twin, handle = copy.deepcopy(model), stream(model, tmp_path)
    with torch.profiler.profile(record_shapes=True):
        torch.as_tensor(model[2].out.weight, dtype=torch.float64)  # This goes straight to C++.
        assert_same_bits(train(model, LOSS), train(twin, LOSS))
        with pytest.raises(offload.OffloadError, match="profiler or tracer refers to it"):
            handle.remove()
    gc.collect()
    handle.remove()
    assert_same_bits(train(model, LOSS), train(twin, LOSS))


@pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*can't leave memory", "ignore:.*torch.jit"
)
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no torch.jit.trace")
def test_tracing_loses_no_weight(tmp_path):
    model, batch = frozen_tower(Light), torch.randn(2, 32)
    twin, handle = copy.deepcopy(model), stream(model, tmp_path)
    with torch.no_grad():
        assert torch.equal(torch.jit.trace(model, batch, check_trace=False)(2 * batch), twin(2 * batch))
    assert_same_bits(train(model, LOSS), train(twin, LOSS))
    assert handle.stats.weight_bytes_read > 0


class Broadcasts(nn.Module):
    """Under a dispatch mode, torch would choose other kernels for both of its operations."""

    def __init__(self, width):
        super().__init__()
        self.mix, self.norm = nn.Parameter(torch.randn(1, width, width)), nn.LayerNorm(width)

    def forward(self, hidden):
        scores = (self.norm(hidden) @ self.mix).log_softmax(-1)
        lengths = torch.full((scores.shape[1],), len(scores)), torch.full((scores.shape[1],), 2)
        targets = torch.ones(scores.shape[1], 2, dtype=torch.long)
        return hidden + scores / 8 + nn.functional.ctc_loss(scores, targets, *lengths) / 64


def test_torch_chooses_the_same_kernels(tmp_path):
    assert_streams_alike(frozen_tower(Broadcasts, width=8), loss_on(16, 5, 8), tmp_path)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_transformer_encoder_keeps_its_fast_path(tmp_path, is_nested):
    torch.manual_seed(0)
    model = nn.Transformer(32, 4, 4, 2, 64, batch_first=True).requires_grad_(False).eval()
    batch, padding = torch.randn(2, 10, 32), torch.arange(10) >= torch.tensor([[10], [6]])
    arguments = (batch, batch) if is_nested else (batch,)
    model = model if is_nested else model.encoder
    expected = model(*arguments, src_key_padding_mask=padding)
    handle = stream(model, tmp_path)
    assert torch.equal(model(*arguments, src_key_padding_mask=padding), expected)
    assert handle.stats.weight_bytes_read > 0


def vmapped(model, batch):
    return torch.vmap(model)(batch)


def with_jvp(model, batch):
    return sum(torch.func.jvp(model, (batch,), (batch.cos(),)))


def with_dual_numbers(model, batch):
    with torch.autograd.forward_ad.dual_level():
        return sum(
            torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(batch, -batch)))
        )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize("transform", [vmapped, with_jvp, with_dual_numbers])
def test_function_transforms(tmp_path, transform, recompute):
    model, batch = frozen_tower(Light), torch.randn(3, 4, 32)
    twin, handle = copy.deepcopy(model), stream(model, tmp_path, recompute=recompute)
    assert_same_bits(
        *(train(each, lambda it: transform(it, batch).square().mean()) for each in (model, twin))
    )
    assert handle.stats.weight_bytes_read > handle.stats.weight_bytes_written == frozen_bytes(model)
    assert bytes_in_memory(handle) <= frozen_bytes(model) / 2


def test_tensors_from_numpy_go_on_seeing_their_arrays(tmp_path):
    model, outside, inside = frozen_tower(Light), np.ones(32, np.float32), np.ones((32, 32), np.float32)
    model.register_buffer("class_weights", torch.from_numpy(outside))
    model[2].inner.weight = nn.Parameter(torch.from_numpy(inside), requires_grad=False)
    with pytest.warns(offload.OffloadWarning, match="borrowed from NumPy"):
        handle = stream(model, tmp_path)
    train(model, LOSS)
    outside[:] = inside[:] = 2
    assert (model.class_weights == 2).all()
    assert (model[2].inner.weight == 2).all()
    assert handle.report.not_streamed["borrowed from NumPy or another library"] == inside.nbytes


@pytest.mark.parametrize("mmap", [False, True])
def test_weights_from_torch_load_are_streamed(tmp_path, mmap):
    model = frozen_tower()
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=mmap), assign=True)
    assert assert_streams_alike(model, LOSS, tmp_path).stats.weight_bytes_written == frozen_bytes(model)


def test_the_progress_bar_leaves_pythons_generator_alone(monkeypatch, capsys):
    for name in [name for name in sys.modules if name.partition(".")[0] == "rich"]:
        monkeypatch.delitem(sys.modules, name)
    state = random.getstate()
    with progress_bar(2, is_shown=True) as advance:
        advance(2)
    assert random.getstate() == state
    assert "100%" in capsys.readouterr().err


def test_assigning_a_weight_works_before_any_forward(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch\n"
        "from tests.harness.streaming import frozen_tower, stream\n"
        "model, average = frozen_tower(), torch.empty(0)\n"
        f"stream(model, {str(tmp_path)!r})\n"
        "average.data = model.state_dict()['3.out.weight']\n"
        "assert torch.equal(average, frozen_tower()[3].out.weight)\n"
    )
    run_forked(tmp_path / "script.py")


@pytest.mark.parametrize("recompute", ["none", "all"])
def test_a_signal_handler_can_save_at_any_point(tmp_path, recompute):
    """Tracing stands in for the signals, so that the handler runs at the same lines in every run."""
    model = frozen_tower(Light, depth=4)
    twin, handle = copy.deepcopy(model), stream(model, tmp_path, recompute=recompute, keep="1GiB")
    files, lines = [], 0

    def trace(frame, event, _):
        nonlocal lines
        if "offload/weights" not in frame.f_code.co_filename:
            return None
        lines += 1
        if lines % 211 == 0:
            files.append(io.BytesIO())
            torch.save([model.state_dict(), model[2].inner.weight], files[-1])
        return trace

    def traced_loss(model):
        sys.settrace(trace)
        return LOSS(model)

    try:
        results = train(model, traced_loss)
    finally:
        sys.settrace(None)
    assert_same_bits(results, train(twin, LOSS))
    assert len(files) > 20
    for file in files:
        state, weight = torch.load(io.BytesIO(file.getvalue()))
        assert_same_bits([state["4.inner.weight"], weight], [twin[4].inner.weight, twin[2].inner.weight])
    assert handle.stats.weight_bytes_written == frozen_bytes(model)


class Packed(nn.Module):
    """Its weights are buffers, as GPTQ's are."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("codes", torch.randint(-127, 128, (width, width), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(width, 1) / 500)
        self.norm = nn.BatchNorm1d(width, affine=False)

    def forward(self, hidden):
        return self.norm(hidden @ (self.codes * self.scales))


@pytest.mark.parametrize("recompute", ["none", "all"])
def test_weights_in_buffers_are_streamed_and_statistics_are_not(tmp_path, recompute):
    model = frozen_tower(Packed)
    handle = assert_streams_alike(model, loss_on(8, 32), tmp_path, recompute=recompute)
    assert handle.report.streamed == {"drive": 6 * (32 * 32 + 4 * 32)}
    assert handle.report.not_streamed == {"outside the layers": 4 * 33 * 32, "the layers' state": 6 * 264}


def test_buffers_move_to_a_gpu_one_at_a_time(tmp_path, plain_cuda):
    model, loss = frozen_tower(Packed, 8, 256), loss_on(4, 256, device=plain_cuda)
    twin, handle = copy.deepcopy(model).to(plain_cuda), stream(model, tmp_path)
    torch.cuda.reset_peak_memory_stats(plain_cuda)
    before = torch.cuda.memory_allocated(plain_cuda)
    model.to(plain_cuda)
    assert (
        torch.cuda.max_memory_allocated(plain_cuda) - before < (4 + 4) * 256 * 256
    )  # 4 are outside the layers.
    assert_same_bits(train(model, loss, steps=1), train(twin, loss, steps=1))
    assert handle.report.streamed == {"drive": 8 * 256 * 260}


class WritesThroughData(Light):
    def forward(self, hidden):
        self.inner.weight.data[0].mul_(0.5)
        return super().forward(hidden)


def test_on_a_gpu_a_forward_that_writes_through_data_keeps_its_weight(tmp_path, cuda):
    model, loss = frozen_tower(WritesThroughData, depth=4).to(cuda), loss_on(1, 4, 32, device=cuda)
    twin, handle = copy.deepcopy(model), stream(model, tmp_path)
    assert_same_bits(train(model, loss), train(twin, loss))
    assert handle.report.not_streamed["written by forward"] == handle.stats.weight_bytes_written > 0


@pytest.mark.standin
def test_only_a_first_forward_waits_for_the_gpu(tmp_path, plain_cuda):
    model, batch = frozen_tower(Light, depth=2).to(plain_cuda), torch.ones(1, 32, device=plain_cuda)
    stream(model, tmp_path)
    with torch.no_grad():
        model(batch)
        with standin.hold(torch.cuda.current_stream()):
            model(batch)
            assert not torch.cuda.current_stream().query()


def test_a_later_attach_goes_on_streaming_unless_told_not_to(tmp_path):
    model = frozen_tower()
    twin = copy.deepcopy(model)
    stream(model, tmp_path)
    handle = offload.attach(model, tmp_path, recompute="all")
    assert_same_bits(train(model, LOSS), train(twin, LOSS))
    assert handle.report.streamed == {"drive": frozen_bytes(model)}
    assert handle.stats.weight_bytes_written == 0
    offload.attach(model, tmp_path, stream_weights=False)
    assert not any(map(is_evicted, model.parameters()))
