"""A full disk, a failed read, Ctrl-C and a kill, while the drive has the only copy."""

import copy
import errno
import gc
import inspect
import sys
import weakref

import pytest
import torch

import offload
from tests.harness.parity import assert_same_bits
from tests.harness.streaming import assert_same_weights, bytes_in_memory, frozen_bytes, frozen_tower, stream
from tests.harness.training import loss_on, train

LOSS = loss_on(2, 16, 32)


def test_a_full_disk_keeps_the_weights_until_there_is_room(tmp_path, faults):
    model, drive = frozen_tower(), faults.watch(tmp_path)
    twin = copy.deepcopy(model)
    drive.writes.fail(errno.ENOSPC, after=10)
    with pytest.warns(offload.OffloadWarning, match="Can't write weights.*No space left"):
        handle = stream(model, tmp_path, keep="1GiB")
    assert 0 < handle.stats.weight_bytes_written == frozen_bytes(model) - bytes_in_memory(handle)
    assert_same_bits(train(model, LOSS), train(twin, LOSS))
    assert handle.report.streamed["write_failed"] > 0
    drive.heal()
    assert_same_bits(train(model, LOSS), train(twin, LOSS))
    assert handle.stats.weight_bytes_written == frozen_bytes(model)


@pytest.mark.parametrize("fault", ["error", "corruption"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_failed_read_raises_and_training_can_go_on(tmp_path, faults, phase, fault):
    model, drive = frozen_tower(), faults.watch(tmp_path)
    twin = copy.deepcopy(model)
    handle = stream(model, tmp_path, keep="1GiB")
    action = LOSS(model).backward if phase == "backward" else lambda: LOSS(model)
    drive.reads.fail(errno.EIO) if fault == "error" else drive.corrupt_reads()
    with pytest.raises(offload.OffloadError, match=r"Can't read .* of streamed weights"):
        action()
    drive.heal()
    model.zero_grad()
    for each in (model, twin):
        each[3].out.weight.data.mul_(2)
    assert_same_bits(train(model, LOSS), train(twin, LOSS))
    handle.remove()
    assert_same_weights(model, twin)


def test_ctrl_c_anywhere_loses_no_weight(tmp_path):
    model = frozen_tower(depth=4)
    twin = copy.deepcopy(model)
    handle = stream(model, tmp_path, keep="1GiB")

    def interrupted_step(after_calls):
        def trace(frame, event, _):
            nonlocal after_calls
            # As a function begins, which is where Python looks for signals.
            if event == "call" and "offload/weights" in frame.f_code.co_filename:
                after_calls -= not frame.f_code.co_flags & inspect.CO_GENERATOR
                if after_calls == 0:
                    after_calls = -1
                    raise KeyboardInterrupt

        sys.settrace(trace)
        try:
            LOSS(model).backward()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    interrupts = 0
    while interrupted_step(1 + 97 * interrupts):
        interrupts += 1
    assert interrupts > 10
    model.zero_grad()
    assert_same_bits(train(model, LOSS), train(twin, LOSS))
    assert bytes_in_memory(handle) < frozen_bytes(model)


def test_a_dropped_model_is_freed(tmp_path):
    model = frozen_tower()
    pool = weakref.ref(stream(model, tmp_path)._patch.streamer.pool)
    train(model, LOSS)
    del model
    gc.collect()
    assert pool() is None


def test_a_kill_would_leave_no_file(tmp_path):
    model = frozen_tower()
    assert stream(model, tmp_path).stats.weight_bytes_written == frozen_bytes(model)
    assert not any(tmp_path.iterdir())


def test_zero_3_is_refused(tmp_path):
    """`tests/distributed/test_deepspeed.py` does this with the real library, where that is installed."""
    model = frozen_tower()
    stream(model, tmp_path)
    model[1].out.weight.ds_id = 0  # By which DeepSpeed knows its own.
    with pytest.raises(offload.ConfigError, match="ZeRO-3, which already shards"), torch.no_grad():
        LOSS(model)
