"""The replay on traces whose answers can be worked out by hand."""

from dataclasses import replace

import pytest
import torch

from offload.planning.advice import Question, recommend
from offload.planning.bandwidth import Bandwidth, Channel, Clock, SimulatedTransfer
from offload.planning.estimates import Estimator, Traces
from offload.planning.hardware import Drives, Hardware
from offload.planning.replay import Destinations, replay, replay_plain
from offload.planning.trace import Allocate, Compute, Drop, Pack, Release, Trace, Unpack

GIB = 1 << 30
LAYERS = 32
WEIGHTS = 4 * GIB


def chain(nbytes=GIB, backward_seconds=2.0):
    """Each layer saves its input, and takes a second in forward."""
    forward, backward = [], []
    for layer in range(LAYERS):
        forward += [Allocate(layer), Pack(layer, layer), Compute(1.0), Release(layer)]
    for layer in reversed(range(LAYERS)):
        backward += [Unpack(layer), Compute(backward_seconds), Drop(layer), Release(layer)]
    return Trace(forward, backward, [nbytes] * LAYERS, torch.device("cuda", 0), False, WEIGHTS, 0)


def link(speed):
    return Bandwidth(speed, speed)


def advise(memory, ram=0, speed=4 * GIB, **drives):
    """Checkpointing saves an eighth as much, and repeats forward."""
    disk = Drives(directories=["/ssd"], bandwidth=link(speed), **drives)
    hardware = Hardware(memory=memory, drives=disk, bus=link(64 * GIB), ram=ram)
    traces = {"plain": chain(8 * GIB), "checkpoint": chain(backward_seconds=3.0)}
    estimator = Estimator(Traces(traces, traces.get), hardware)
    estimates = [estimator.estimate(name) for name in estimator.rows]
    return {row.name: row for row in estimates}, recommend(estimates, hardware, "checkpoint()", Question())


def test_reads_overtake_writes_and_a_demand_overtakes_reads():
    channel = Channel(Bandwidth(write_speed=1, read_speed=2), Clock())
    write, prefetch, demand = (SimulatedTransfer(channel, n, write=n == 10) for n in (10, 8, 4))
    for transfer in (write, prefetch, demand):
        transfer.start(0)
    demand.hurry()
    ends = []
    for transfer in (demand, prefetch, write):
        transfer.wait(0)
        ends.append(channel.clock.now)
    assert ends == [2, 6, 16]


def test_plain_training_holds_everything():
    outcome = replay_plain(chain())
    assert (outcome.peak_bytes, outcome.seconds, outcome.bytes_written) == (WEIGHTS + LAYERS * GIB, 96, 0)


def test_a_fast_drive_is_hidden():
    outcome = replay(chain(), Destinations(link(2 * GIB)), keep=0)
    assert outcome.seconds == 96
    assert outcome.bytes_written == outcome.peak_scratch_bytes == (LAYERS - 1) * GIB
    assert outcome.peak_bytes <= WEIGHTS + 3 * GIB


def test_a_slow_drive_sets_the_pace_and_the_bound_holds():
    outcome = replay(chain(), Destinations(link(GIB / 10)), keep=0)
    assert outcome.bytes_written >= (LAYERS - 3) * GIB
    assert outcome.seconds == pytest.approx(2 * outcome.bytes_written / GIB * 10, rel=0.02)
    assert outcome.peak_bytes <= WEIGHTS + 4 * GIB


def test_on_the_cpu_read_buffers_stay_resident_between_reads():
    """A large block is read and let go, long before the temporary that makes the peak."""
    large, small, layers = 24 << 20, 1 << 20, 64
    sizes = [small] * layers + [large, small, small, small, 4 * large]
    saved = range(len(sizes) - 1)
    forward = [event for n in saved for event in (Allocate(n), Pack(n, n), Compute(1.0), Release(n))]
    backward = []
    for n in reversed(saved):
        backward += [Unpack(n), Compute(1.0), Drop(n), Release(n)]
        if n == layers // 2:
            backward += [Allocate(len(saved)), Release(len(saved))]
    traces = (Trace(forward, backward, sizes, torch.device(kind, 0), False, 0, 0) for kind in ("cpu", "cuda"))
    on_cpu, on_gpu = (replay(trace, Destinations(link(GIB)), keep=0).peak_bytes for trace in traces)
    assert on_gpu < 5 * large <= on_cpu


def test_the_overhead_is_paid_both_ways():
    outcome = replay(chain(), Destinations(Bandwidth(8 * GIB, 8 * GIB, overhead_per_byte=0.25 / GIB)), keep=0)
    assert outcome.seconds == pytest.approx(96 + 2 * 0.25 * (LAYERS - 1))


def test_the_second_step_writes_early_so_a_slower_drive_will_do():
    outcome = replay(chain(), Destinations(link(GIB / 3)), keep=24 * GIB)
    assert outcome.bytes_written == 7 * GIB
    assert outcome.seconds == 96


@pytest.mark.parametrize(
    ("memory", "ram", "name", "code"),
    [
        (400, 0, "plain", "loss = model(batch)"),
        (50, 0, "checkpoint", "checkpoint()"),
        (20, 64, "checkpoint+ram", 'to_ssd("/ssd", keep="11.75GiB", host="20GiB")'),
        (20, 8, "checkpoint+offload", 'checkpoint()\nwith offload.to_ssd("/ssd", keep="11.75GiB")'),
    ],
)
def test_the_disk_is_recommended_only_when_nothing_simpler_fits(memory, ram, name, code):
    estimates, advice = advise(memory * GIB, ram * GIB)
    assert advice.name == name
    assert estimates[name].fits
    assert code in advice.code
    assert ("You need no drive" in advice.reason) == (name != "checkpoint+offload")


@pytest.mark.parametrize(("gain", "name"), [(0.02, "recompute=all"), (0.06, "recompute=auto")])
@pytest.mark.parametrize("written", [0, GIB])
def test_writing_more_has_to_gain_five_percent(gain, name, written):
    estimates, _ = advise(20 * GIB)
    row = estimates["checkpoint+offload"]
    sparing = replace(row, name="recompute=all", recompute="all", bytes_written=written)
    faster = replace(row, name="recompute=auto", recompute="auto", slowdown=row.slowdown * (1 - gain))
    hardware = Hardware(memory=20 * GIB, drives=Drives(directories=["/ssd"], bandwidth=link(GIB)))
    assert recommend([estimates["plain"], sparing, faster], hardware, None, Question()).name == name


@pytest.mark.parametrize(("tiled", "name"), [(False, "recompute=auto"), (True, "checkpoint+offload")])
def test_auto_is_recommended_unless_it_tiles_where_an_exact_row_fits(tiled, name):
    estimates, _ = advise(20 * GIB)
    row = estimates["checkpoint+offload"]
    auto = replace(
        row, name="recompute=auto", recompute="auto", tile=tiled, bytes_written=row.bytes_written + 1
    )
    hardware = Hardware(memory=20 * GIB, drives=Drives(directories=["/ssd"], bandwidth=link(GIB)))
    question = Question({"auto": True}, leaves_tiles_open=True)
    advice = recommend([estimates["plain"], row, auto], hardware, None, question)
    assert advice.name == name
    assert (advice.code == 'offload.attach(model, "/ssd", auto=True)') is not tiled


def test_a_small_overflow_is_cheaper_to_offload_than_to_recompute():
    estimates, advice = advise(270 * GIB)
    assert advice.name == "offload"
    assert estimates["offload"].slowdown < estimates["checkpoint"].slowdown
    assert 0 < estimates["offload"].bytes_written < LAYERS * 8 * GIB / 4


@pytest.mark.parametrize(
    ("memory", "room", "cause"), [(5, 1000, "Even with offload"), (20, 1, "scratch space")]
)
def test_nothing_fits(memory, room, cause):
    _, advice = advise(memory * GIB, room=room * GIB)
    assert (advice.name, advice.code) == (None, None)
    assert advice.reason.startswith("No, ")
    assert cause in advice.reason


def test_wear_and_a_slow_drive_are_mentioned():
    estimates, advice = advise(20 * GIB, speed=GIB / 8, tbw=600)
    row = estimates["checkpoint+offload"]
    assert row.bytes_written > 0
    assert row.terabytes_per_day == pytest.approx(row.bytes_written * (86400 / row.step_seconds) / 1e12)
    assert row.drive_life_days == pytest.approx(600 / row.terabytes_per_day)
    assert "faster drives" in advice.reason
    assert f"{row.drive_life_days:.0f} days" in advice.reason


def test_the_ram_tier_spares_the_disk_what_fits_in_it():
    outcome = replay(chain(), Destinations(link(GIB), bus=link(64 * GIB), host=20 * GIB), keep=0)
    assert (outcome.peak_host_bytes, outcome.bytes_written) == (20 * GIB, 11 * GIB)
    assert outcome.seconds < replay(chain(), Destinations(link(GIB / 2)), keep=0).seconds


def test_auto_keep_follows_the_simulated_memory():
    tight, ample = (replay(chain(), Destinations(link(4 * GIB)), "auto", memory * GIB) for memory in (25, 50))
    assert ample.bytes_written == 0
    assert 12 * GIB < tight.bytes_written < 20 * GIB
    assert 18 * GIB < tight.peak_bytes <= 25 * GIB
