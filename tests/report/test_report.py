"""The report, on steps whose make-up is known."""

import gc
import json

import pytest
import torch
from torch import nn

import offload
from tests.harness.parity import MIB
from tests.harness.training import attach_flushing, tower

WIDTH, DEPTH = 512, 6
WEIGHT_BYTES = DEPTH * WIDTH * WIDTH * 4


class Sine(nn.Module):
    """It saves two tensors of its input's size."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, hidden):
        return self.linear(hidden).sin()


def train(model, batch, optimizer=torch.optim.Adam, loss_of=torch.mean):
    optimizer = optimizer(model.parameters(), lr=1e-4)
    for _ in range(3):
        if batch.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        loss_of(model(batch * 1)).backward()
        optimizer.step()
        optimizer.zero_grad()


def sines(device="cpu"):
    gc.collect()
    return nn.Sequential(*(Sine() for _ in range(DEPTH))).to(device)


def test_a_peak_of_activations(tmp_path, plain_cuda):
    model, batch = sines(plain_cuda), torch.randn(2048, WIDTH, device=plain_cuda)
    handle = offload.attach(model, tmp_path, keep="1GiB")
    assert handle.report is None
    train(model, batch)

    report, parts = handle.report, handle.report.peak_parts
    assert report.peak_bytes == torch.cuda.max_memory_allocated() == sum(parts.values())
    assert (report.device, report.peak_phase) == ("cuda:0", "backward")
    assert (parts["weights"], parts["optimizer_state"]) == (WEIGHT_BYTES, 2 * WEIGHT_BYTES)
    assert parts["activations"] == pytest.approx(2 * DEPTH * batch.nbytes, abs=batch.nbytes)
    assert not report.stored
    assert "isn't needed" in report.advice


def test_a_peak_in_the_optimizer(tmp_path, plain_cuda):
    model = sines(plain_cuda)
    handle = offload.attach(model, tmp_path, min_bytes=0, memory="1GiB")
    train(model, torch.randn(4, WIDTH, device=plain_cuda))

    report, parts = handle.report, handle.report.peak_parts
    assert report.peak_phase == "optimizer"
    assert [parts[name] for name in ("weights", "gradients", "optimizer_state", "activations")] == [
        WEIGHT_BYTES,
        WEIGHT_BYTES,
        2 * WEIGHT_BYTES,
        0,
    ]
    assert "Activations don't make the peak" in report.advice


def test_what_was_stored_and_what_others_held(tmp_path):
    model, batch, held = sines(), torch.randn(512, WIDTH), []
    model[2].linear.register_forward_hook(lambda module, inputs, output: held.append(output.detach()))
    handle = attach_flushing(model, tmp_path)
    train(model, batch)

    report = handle.report
    # The first layer's input is an argument of the call, and so still held when the flush comes.
    assert report.held_by_others["Sine"] >= MIB
    assert report.stored["Sine"] >= (2 * DEPTH - 2) * MIB
    assert report.stored["Sine"] + report.held_by_others["Sine"] <= 2 * DEPTH * MIB
    assert report.bytes_written == report.stored["Sine"]
    assert report.terabytes_per_day == pytest.approx(
        report.bytes_written / report.step_seconds * 86400 / 1e12
    )
    assert json.loads(json.dumps(report.as_dict()))["stored"] == report.stored
    assert len(str(report).splitlines()) == 9


def test_what_was_recomputed_and_tiled(tmp_path):
    model, batch = tower(), torch.randn(4, 256, 32)
    handle = attach_flushing(model, tmp_path, recompute="all", tile=64)
    train(model, batch)
    assert list(handle.report.recomputed) == ["Block (all)"]
    # An MLP saves two tensors that are four times as wide as its input.
    assert handle.report.tiled["Sequential"] == pytest.approx(3 * 8 * batch.nbytes, rel=0.15)


def test_fresh_blocks_share_one_report_and_then_stop_measuring(tmp_path, monkeypatch):
    model, batch = sines(), torch.randn(512, WIDTH)

    def step():
        with offload.to_ssd(tmp_path) as ssd:
            loss = model(batch).mean()
        ssd.flush()
        loss.backward()
        return ssd.report

    for _ in range(3):
        report = step()
    assert report.peak_parts["weights"] == WEIGHT_BYTES
    assert report.stored["Sine"] > 0
    monkeypatch.setattr(
        "offload.run.sampler.MemorySampler.sample", lambda _: pytest.fail("it still measures")
    )
    assert step().step_seconds == report.step_seconds


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_loss_head_is_named_and_tiles_are_suggested(tmp_path, plain_cuda):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    tokens = torch.randint(8000, (2, 256), device=plain_cuda)

    def report_with(**options):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8000, **sizes)).to(
            plain_cuda
        )
        model.gradient_checkpointing_enable()
        handle = offload.attach(model, tmp_path, min_bytes=0, **options)
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        return handle.report

    report = report_with()
    assert report.peak_phase == "loss"
    assert "in the loss head" in str(report)
    assert "tile=True" in report.advice
    assert report_with(tile=True).peak_bytes < 0.6 * report.peak_bytes


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_tiles_are_not_suggested_for_a_loss_that_they_cant_reach(tmp_path, plain_cuda, where):
    model, head = sines(plain_cuda), torch.randn(WIDTH, 8192, device=plain_cuda)

    def loss_of(hidden):
        return (hidden @ head).log_softmax(-1).mean()

    if where == "inside":
        model.forward = lambda batch: loss_of(nn.Sequential.forward(model, batch))
    handle = offload.attach(model, tmp_path, min_bytes=0, memory="1GiB")
    train(
        model,
        torch.randn(512, WIDTH, device=plain_cuda),
        loss_of=torch.mean if where == "inside" else loss_of,
    )
    assert handle.report.peak_phase == "loss"
    assert "tile=True" not in handle.report.advice


def test_tiles_are_not_suggested_for_convolutions(tmp_path):
    model = nn.Sequential(*(nn.Sequential(nn.Conv1d(8, 8, 3), nn.Tanh()) for _ in range(3)))
    handle = offload.attach(model, tmp_path, memory="8GiB")
    train(model, torch.randn(4, 8, 64))
    assert "tile" not in handle.report.advice


def test_every_optimizer_of_the_model_counts(tmp_path):
    model, stranger = sines(), torch.optim.Adam(sines().parameters())
    weights = list(model.parameters())
    optimizers = [torch.optim.SGD(weights[:2], momentum=0.9), torch.optim.AdamW(weights[2:])]
    for weight in stranger.param_groups[0]["params"]:
        weight.grad = torch.zeros_like(weight)
    handle = offload.attach(model, tmp_path)
    for _ in range(3):
        model(torch.randn(4, WIDTH)).mean().backward()
        for optimizer in (*optimizers, stranger):
            optimizer.step()

    inventory = handle._offloader._run.inventory
    assert set(inventory.optimizers) == set(optimizers)
    assert handle.report.peak_parts["weights"] == WEIGHT_BYTES


def test_a_peak_in_the_second_optimizer(tmp_path, plain_cuda):
    model = sines(plain_cuda)
    first, *others = model.parameters()
    optimizers = [torch.optim.SGD([first], momentum=0.9), torch.optim.AdamW(others)]
    handle = offload.attach(model, tmp_path)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        model(torch.randn(4, WIDTH, device=plain_cuda)).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()

    report = handle.report
    assert (report.peak_phase, report.peak_bytes) == ("optimizer", torch.cuda.max_memory_allocated())
    assert report.peak_parts["optimizer_state"] == first.nbytes + 2 * sum(each.nbytes for each in others)


def llama_with_a_large_vocabulary(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    gc.collect()
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8000, **sizes)).to(device)


def test_a_tiled_head_gets_no_advice_to_tile_it(tmp_path, plain_cuda):
    model, tokens = llama_with_a_large_vocabulary(plain_cuda), torch.randint(512, (1, 512), device=plain_cuda)
    handle = offload.attach(model, tmp_path, recompute="all", tile=256, min_bytes=0)
    torch.cuda.reset_peak_memory_stats()
    model(tokens, labels=tokens).loss.backward()
    assert (handle.report.peak_phase, "the head" in handle.report.coverage) == ("loss", True)
    assert "although the head is tiled" in handle.report.advice


@pytest.mark.parametrize("recompute", ["none", "all"])
def test_sixteen_tokens_get_no_advice_to_tile(tmp_path, recompute):
    """On a CPU the libraries take hundreds of MiB, which are no layer's."""
    model, tokens = llama_with_a_large_vocabulary("cpu"), torch.randint(512, (1, 16))
    handle = offload.attach(model, tmp_path, recompute=recompute, memory="auto")
    model(tokens, labels=tokens).loss.backward()
    assert handle.report.advice.startswith("Activations don't make the peak. Python, libraries and your")
