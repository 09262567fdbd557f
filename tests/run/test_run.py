"""Each `attach` has a run of its own, which ends with it."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

import offload
from tests.harness.parity import MIB, assert_same_bits
from tests.harness.training import OperatorCounter, attach_flushing, loss_on, tower, train

LOSS = loss_on(2, 24, 32)


@pytest.mark.parametrize("keeps_handle", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"memory": "8GiB"}, {"memory": "8GiB", "recompute": "auto", "tile": 16}], ids=str
)
def test_a_model_is_freed_once_it_is_removed(tmp_path, options, keeps_handle):
    model = tower()
    with offload.attach(model, tmp_path, min_bytes=0, **options) as handle:
        train(model, LOSS, steps=1)
    parts, run = weakref.WeakSet(model.modules()), weakref.ref(handle._offloader._run)
    del model
    if not keeps_handle:
        del handle
    gc.collect()
    assert not parts
    assert handle.report.peak_bytes if keeps_handle else run() is None


def test_a_graph_keeps_its_run_until_backward(tmp_path):
    model, twin = tower(), tower()
    with offload.attach(model, tmp_path, min_bytes=0, memory="8GiB", recompute="auto") as handle:
        loss = LOSS(model)
    run = weakref.ref(handle._offloader._run)
    del handle
    gc.collect()
    assert run().engine.writes_finished
    loss.backward()
    LOSS(twin).backward()
    assert_same_bits([each.grad for each in model.parameters()], [each.grad for each in twin.parameters()])
    del loss
    gc.collect()
    assert run() is None


def test_each_model_of_a_sweep_is_measured_and_warned_about(tmp_path):
    for _ in range(2):
        model = tower()
        handle = offload.attach(model, tmp_path, min_bytes=0, memory=2 * MIB)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            train(model, LOSS)
        assert ["can't be reached" in str(each.message) for each in caught] == [True]

    for _ in range(2):
        model = tower()
        handle = offload.attach(model, tmp_path, min_bytes=0, memory="8GiB")
        train(model, LOSS, steps=2)
        assert handle.stats.bytes_read > 0, "the first step must keep nothing"
        assert not handle.report.stored


def test_a_full_disk_is_news_to_each_run(tmp_path):
    handles = []
    for _ in range(2):
        model = tower()
        handles.append(attach_flushing(model, tmp_path, disk=1))
        with pytest.warns(offload.OffloadWarning, match="Can't write") as caught:
            train(model, LOSS)
        assert len(caught) == 1


def test_warnings_point_at_the_users_code(tmp_path, unslowed_device):
    model = tower().to(unslowed_device)
    offload.attach(model, tmp_path, min_bytes=0, memory=100_000, recompute="all")
    with pytest.warns(offload.OffloadWarning, match="can't be reached") as caught:
        model(torch.randn(4, 64, 32, device=unslowed_device)).sum().backward()
    assert [each.filename for each in caught] == [__file__]


def gelus_in_a_step(model):
    LOSS(model).backward()  # A first step has a rehearsal too.
    with OperatorCounter() as counter:
        LOSS(model).backward()
    return counter.calls["gelu"]


@pytest.mark.parametrize("older", [{"recompute": "all"}, {"recompute": "cheap", "tile": 8}], ids=str)
@pytest.mark.parametrize("newer", ["same", "around", "inside"])
def test_the_newer_attach_has_the_layers(tmp_path, older, newer):
    inner = tower()
    outer = nn.Sequential(inner)
    first, second = {"same": (outer, outer), "around": (inner, outer), "inside": (outer, inner)}[newer]
    handles = [offload.attach(first, tmp_path, **older), attach_flushing(second, tmp_path, recompute="all")]
    assert_same_bits(train(outer, LOSS), train(tower(), LOSS))
    assert handles[0].stats.bytes_read == 0 < handles[1].stats.bytes_read
    assert gelus_in_a_step(outer) == 2 * 3
    offload.attach(second, tmp_path, enabled=False)
    assert gelus_in_a_step(outer) == 3


def test_attaching_a_copy_leaves_the_original_attached(tmp_path):
    model = tower()
    offload.attach(model, tmp_path, recompute="all")
    twin = copy.deepcopy(model)
    offload.attach(twin, tmp_path)
    assert (gelus_in_a_step(model), gelus_in_a_step(twin)) == (6, 3)


def test_a_refused_attach_leaves_the_older_in_place(tmp_path):
    model = tower()
    offload.attach(model, tmp_path, recompute="all")
    with pytest.raises(offload.ConfigError):
        offload.attach(model, tmp_path, recompute="all", layers="Missing")
    assert gelus_in_a_step(model) == 6


def test_one_block_around_several_steps_reports_on_each(tmp_path):
    model = tower()
    with offload.to_ssd(tmp_path, min_bytes=0) as ssd:
        for rows in (2, 2, 8):
            loss = loss_on(rows, 24, 32)(model)
            ssd.flush()
            written = ssd.stats.bytes_written
            loss.backward()
    assert ssd.report.bytes_written == pytest.approx(written * 8 / 12, rel=0.01)
