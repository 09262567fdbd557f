"""An out-of-memory error keeps its type, and gains a note on where the step was and what would help."""

import gc

import pytest
import torch
from torch import nn

import offload
from tests.harness.architectures import build_transformer
from tests.harness.parity import MIB
from tests.harness.scripts import run_script
from tests.harness.training import loss_on, tower

LOSS = loss_on(4, 128, 32)
PETABYTE = 1 << 50


def allocate_too_much(*_):
    torch.empty(PETABYTE, dtype=torch.uint8)


def note_on(step, error_type=RuntimeError):
    with pytest.raises(error_type, match="allocate") as raised:
        step()
    assert raised.type is error_type
    (note,) = raised.value.__notes__
    return note


@pytest.mark.parametrize("steps_before", [0, 4])
def test_in_a_layer(tmp_path, steps_before):
    model = tower()
    handle = offload.attach(model, tmp_path, min_bytes=0, recompute="all")
    for _ in range(steps_before):
        LOSS(model).backward()
    before = handle.report
    name, module = [each for each in model.named_modules() if type(each[1]) is nn.Linear][-2]
    hook = module.register_forward_pre_hook(allocate_too_much)

    note = note_on(lambda: LOSS(model))
    assert f"ran out of memory in forward, in {name}." in note
    assert "1024.0 TiB on cpu: weights " in note
    assert "tile=True" in note
    assert handle.report == before if steps_before else handle.report.advice in note

    hook.remove()
    LOSS(model).backward()
    assert handle.report.peak_bytes < PETABYTE


@pytest.mark.parametrize("way_in", ["attach", "to_ssd"])
def test_in_the_loss_head(tmp_path, way_in):
    model, batch = build_transformer("llama")
    model.lm_head.register_forward_pre_hook(allocate_too_much)
    if way_in == "attach":
        offload.attach(model, tmp_path)

    def step():
        with offload.to_ssd(tmp_path, enabled=way_in == "to_ssd"):
            model(**batch)

    note = note_on(step)
    assert "in the loss head, in lm_head." in note
    assert "pass tile=True" in note
    assert ("offload.attach" in note) == (way_in == "to_ssd")


@pytest.mark.parametrize(("where", "phase"), [("input", "in backward"), ("output", "in the loss head")])
def test_in_backward(tmp_path, where, phase):
    model = tower()
    offload.attach(model, tmp_path, min_bytes=0)
    hidden = torch.randn(4, 128, 32, requires_grad=True) * 1
    output = model(hidden)
    (hidden if where == "input" else output).register_hook(allocate_too_much)
    assert f"ran out of memory {phase}." in note_on(output.sum().backward)


def test_on_a_gpu_that_kept_activations_fill(tmp_path, plain_cuda):
    model, loss_of = tower(depth=8, width=64).to(plain_cuda), loss_on(32, 128, 64, device=plain_cuda)
    offload.attach(model, tmp_path, keep="1GiB")
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 64 * MIB
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
    try:
        note = note_on(lambda: loss_of(model), torch.OutOfMemoryError)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "in forward" in note
    assert "on cuda:0" in note
    assert "lower `keep`" in note


def test_other_errors_and_other_steps_get_no_note(tmp_path):
    model = tower()
    with offload.attach(model, tmp_path):
        with pytest.raises(RuntimeError) as wrong_shape:
            model(torch.randn(3))
        LOSS(model).backward()
    loss = LOSS(model)
    loss.register_hook(allocate_too_much)
    with pytest.raises(RuntimeError, match="allocate") as unrelated:
        loss.backward()
    assert not any(hasattr(raised.value, "__notes__") for raised in (wrong_shape, unrelated))


def test_an_absurd_size_still_gives_torchs_error(tmp_path):
    def step():
        with offload.to_ssd(tmp_path):
            torch.empty(1 << 62, dtype=torch.uint8)

    assert "in forward." in note_on(step)


def test_uncaught_in_a_loss_outside_the_model(tmp_path):
    source = """
        import sys, torch, offload
        from tests.harness.training import tower

        model = tower()
        offload.attach(model, sys.argv[1])
        hidden = model(torch.randn(4, 128, 32))
        logits = hidden.new_empty(1 << 48)
    """
    printed = run_script(source, tmp_path, check=False).stderr
    assert "RuntimeError" in printed
    assert "ran out of memory in the loss head." in printed
    assert "offload.tiled_loss" in printed
