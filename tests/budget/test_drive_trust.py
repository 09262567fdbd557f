"""What `recompute="auto"` learns of the drives, from stalls and from their absence."""

import itertools

import pytest

import offload
from offload.budget.drive_trust import DriveTrust
from tests.harness.training import loss_on, tower


def train(trust, true_speed, steps, measured_speed=100):
    """Returns the steps that stalled, which are those that counted on more than the drive gives."""
    stalled = []
    for step in range(steps):
        if trust.speed > true_speed:
            stalled.append(step)
            trust.step_stalled()
        else:
            trust.step_was_calm(measured_speed)
    return stalled


def test_trust_returns_when_a_slow_spell_ends():
    trust = DriveTrust(100)
    train(trust, 20, steps=8)
    assert trust.speed <= 20
    assert not train(trust, 100, steps=25)
    assert trust.speed == 100


def test_a_drive_that_stays_slow_is_tried_ever_more_rarely():
    stalled = train(DriveTrust(100), 60, steps=300)[1:]
    gaps = [later - earlier for earlier, later in itertools.pairwise(stalled)]
    assert gaps == [5, 9, 17, 33, 65, 129]


def test_a_drive_that_was_measured_in_a_slow_moment():
    trust = DriveTrust(10)
    train(trust, 100, steps=5)
    assert trust.speed == 100


@pytest.mark.parametrize("for_weights", [False, True])
def test_only_waits_for_activations_count_against_the_drive(tmp_path, monkeypatch, for_weights):
    blamed = []
    monkeypatch.setattr(DriveTrust, "step_stalled", lambda _: blamed.append(True))
    model, loss_of = tower(), loss_on(4, 64, 32)
    counters = offload.attach(model, tmp_path, recompute="auto", min_bytes=0)._offloader._counters
    for _ in range(3):
        loss_of(model).backward()
        counters.stalled(0.2)
        counters.weight_stall_seconds += 0.2 * for_weights
    assert bool(blamed) is not for_weights
