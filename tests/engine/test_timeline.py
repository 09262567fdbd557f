"""The timeline, and stalls in torch's profiler."""

import itertools
import json

import pytest
import torch

import offload
from tests.harness.parity import MIB, assert_parity, chain, leaf


def read(path):
    """The slices, and the name of each track."""
    document = json.loads(path.read_text())
    assert document["schema"] == 1
    events = document["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    return [event for event in events if event["ph"] == "X"], tracks


def test_writes_reads_and_stalls_have_their_own_tracks(tmp_path, device, faults):
    faults.watch(tmp_path / "scratch").limit_rate(50 * MIB)
    x = leaf(MIB, device)
    trace = tmp_path / "traces/step.json"
    for _ in range(2):
        assert_parity(lambda: chain(x, 4), [x], tmp_path / "scratch", trace=trace)

    slices, tracks = read(trace)
    assert {event["name"] for event in slices} == {"write", "read", "stall"}
    assert all(tracks[event["tid"]].startswith(event["name"]) for event in slices)
    for name in ("write", "read"):
        assert [event["args"]["bytes"] for event in slices if event["name"] == name] == [MIB] * 8
    for track in tracks:
        spans = sorted((event["ts"], event["ts"] + event["dur"]) for event in slices if event["tid"] == track)
        assert all(earlier[1] <= later[0] + 0.01 for earlier, later in itertools.pairwise(spans))
    assert [file.name for file in trace.parent.iterdir()] == ["step.json"]


def test_the_timeline_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("offload.engine.timeline._MAX_EVENTS", 10)
    x = leaf(4096)
    assert_parity(lambda: chain(x, 30), [x], tmp_path, trace=tmp_path / "step.json")
    assert len(read(tmp_path / "step.json")[0]) == 10


@pytest.mark.parametrize("trace", ["/tmp", "/dev/null", "/proc/step.json", 7])
def test_a_bad_trace_file_raises_at_once(tmp_path, trace):
    with pytest.raises(offload.OffloadError, match=f"trace={trace!r}"):
        offload.to_ssd(tmp_path, trace=trace)


def test_stalls_show_in_the_profiler(tmp_path, faults):
    faults.watch(tmp_path).limit_rate(20 * MIB)
    x = leaf(MIB)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_parity(lambda: chain(x, 1), [x], tmp_path)
    assert "offload::stall" in {event.name for event in profile.events()}
