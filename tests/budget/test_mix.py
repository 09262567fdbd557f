"""The choice of each layer's level, as a pure function."""

from hypothesis import HealthCheck, given, settings, strategies

from offload.budget.headroom import UNLIMITED, Growth, Sample, allowance, tightest
from offload.budget.mix import Transport, choose_mix, growth_of
from offload.options import Level
from offload.recompute.levels import Cost, LayerCosts

LAYERS, INPUT = 8, 100
# Attention is most of the time, and few of the bytes.
LAYER = LayerCosts(
    1.0,
    {
        Level.ALL: Cost(0, 1.0),
        Level.ALL_BUT_ATTENTION: Cost(100, 0.4),
        Level.CHEAP: Cost(900, 0.1),
        Level.NONE: Cost(2000, 0.0),
    },
)
SAMPLES = [Sample(unmovable=50, movable=LAYERS * INPUT, layers=LAYERS)]
NO_DRIVE = Transport(drive_speed=1e-9, seconds_per_byte=0.0)
INPUTS_FIT = 50 + LAYERS * INPUT


def mix_for(room, transport=NO_DRIVE):
    return choose_mix([LAYER] * LAYERS, SAMPLES, room, transport)


def test_with_room_for_everything_nothing_is_recomputed():
    assert mix_for(INPUTS_FIT + LAYERS * 2000) == [Level.NONE] * LAYERS


def test_room_goes_to_attention_first_and_to_the_newest_layers():
    assert mix_for(INPUTS_FIT + 300) == [Level.ALL] * 5 + [Level.ALL_BUT_ATTENTION] * 3
    assert mix_for(INPUTS_FIT + LAYERS * 100 + 800) == [Level.ALL_BUT_ATTENTION] * 7 + [Level.CHEAP]


def test_a_drive_takes_what_it_can_keep_up_with():
    assert mix_for(50 + INPUT, Transport(10, 0.0)) == [Level.ALL] * LAYERS
    assert mix_for(50 + INPUT, Transport(400, 0.0)).count(Level.ALL) == 0
    assert mix_for(INPUTS_FIT + 4000, Transport(1e6, 0.0)) == [Level.NONE] * LAYERS


def test_with_no_room_for_transfers_a_drive_counts_for_less():
    fast = Transport(4000, 0.0)
    assert mix_for(50 + INPUT, fast) == [Level.NONE] * LAYERS
    assert mix_for(50, fast) == [Level.ALL_BUT_ATTENTION] * LAYERS


def test_bytes_are_not_moved_where_that_costs_more_than_recomputing():
    assert mix_for(INPUTS_FIT, Transport(1e6, seconds_per_byte=0.001)) == [Level.ALL_BUT_ATTENTION] * LAYERS


def test_the_drive_is_spared_unless_writing_gains_a_twentieth():
    # A layer takes 3.4 s with nothing written, or 3.1 s and the cost of moving 800 bytes.
    room = INPUTS_FIT + LAYERS * 100
    assert mix_for(room, Transport(1e6, 0.0001)) == [Level.CHEAP] * LAYERS  # It gains 6%.
    assert mix_for(room, Transport(1e6, 0.0002)) == [Level.ALL_BUT_ATTENTION] * LAYERS  # It would gain 4%.


def test_waiting_for_reads_does_not_make_recomputation_look_faster():
    # The weights take 100 s to read, far longer than backward computes at any level.
    bound_by_weights = Transport(1000, 0.0, weight_bytes=80_000)
    assert mix_for(INPUTS_FIT + LAYERS * 2000, bound_by_weights) == [Level.NONE] * LAYERS


def test_ram_stands_in_for_a_slow_drive():
    mix = mix_for(INPUTS_FIT, Transport(1e-9, 0.0, ram_bytes=LAYERS * 100, ram_speed=1e6))
    assert mix == [Level.ALL_BUT_ATTENTION] * LAYERS


@settings(deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
@given(strategies.integers(INPUTS_FIT, 30000))
def test_with_no_drive_the_mix_fits_in_the_room(room):
    assert INPUTS_FIT + growth_of([LAYER] * LAYERS, mix_for(room)).movable[-1] <= room


_numbers = strategies.integers(0, 20)


@settings(deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
@given(strategies.lists(strategies.builds(Sample, _numbers, _numbers, strategies.integers(0, 2))), _numbers)
def test_the_tightest_samples_decide_alone(samples, room):
    extra = Growth([0, 1, 1], [0, 3, 7])
    assert allowance(tightest(samples), room, extra) == allowance(samples, room, extra) <= UNLIMITED
