"""What `auto=True` stands for, and `host="auto"`."""

import pytest
import torch

import offload
from offload.options import parse_with_model
from offload.storage import pinned_ram
from offload.storage.free_memory import Memory
from tests.harness.parity import MIB
from tests.harness.training import assert_trains_alike, loss_on, tower

COVERED = ("memory", "host", "recompute", "tile", "tile_layers", "stream_weights")


def settings(path, **options):
    config, for_model = parse_with_model(path, options)
    return {name: getattr(config if hasattr(config, name) else for_model, name) for name in COVERED}


@pytest.mark.parametrize(
    ("given", "ruled_out"),
    [
        ({}, {}),
        ({"memory": 1 << 30, "host": 0, "stream_weights": False}, {}),
        ({"tile": False}, {"tile_layers": False}),
        ({"recompute": "cheap"}, {"tile_layers": False}),
    ],
)
def test_it_covers_what_is_not_given(tmp_path, given, ruled_out):
    assert settings(tmp_path, auto=True, **given) == dict.fromkeys(COVERED, "auto") | given | ruled_out


def test_a_variable_counts_as_given(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_AUTO", "True")
    monkeypatch.setenv("OFFLOAD_STREAM_WEIGHTS", "0")
    assert settings(tmp_path) == dict.fromkeys(COVERED, "auto") | {"stream_weights": False}


@pytest.mark.parametrize("name", ["tile", "stream_weights"])
def test_one_auto_option_brings_a_target_and_nothing_else(tmp_path, name):
    assert settings(tmp_path, **{name: " Auto"}) == settings(tmp_path) | {name: "auto", "memory": "auto"}


def test_keep_is_refused_with_its_cause(tmp_path):
    with pytest.raises(offload.ConfigError, match="sets keep; give memory instead"):
        settings(tmp_path, auto=True, keep="1GiB")


@pytest.mark.parametrize(("free", "uses_ram"), [(0.9, True), (0.1, False)])
def test_host_grows_only_while_the_machine_can_spare_it(tmp_path, plain_cuda, monkeypatch, free, uses_ram):
    total = 4096 * MIB
    monkeypatch.setattr(pinned_ram, "host_memory", lambda: Memory(int(free * total), total))
    monkeypatch.setattr(pinned_ram, "_by_process", {})
    model, loss_of = tower().to(plain_cuda), loss_on(4, 128, 32, device=plain_cuda)
    with offload.attach(model, tmp_path, host="auto", min_bytes=0) as handle:
        assert pinned_ram.shared_ram().pool.capacity == 0
        loss = loss_of(model)
        torch.cuda.synchronize()
        loss.backward()
    in_ram, on_drive = handle.stats.bytes_kept.get("host", 0), handle.stats.bytes_written
    assert in_ram > MIB > on_drive if uses_ram else on_drive > MIB > in_ram
    assert pinned_ram.shared_ram().pool.capacity <= 256 * MIB * uses_ram


def test_host_has_nothing_to_do_on_a_cpu(tmp_path):
    assert_trains_alike(tower(), loss_on(4, 128, 32), tmp_path, {"host": "auto", "recompute": "all"})
