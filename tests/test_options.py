"""Paths and options, good and bad."""

import copy
import dataclasses
import errno
import json
import os
import pickle
from pathlib import Path

import pytest

import offload
from offload.options import Config
from offload.sizes import format_size, parse_size
from tests.harness.parity import KIB, assert_parity, chain, gradients, leaf


def offloads_to(path, **options):
    x = leaf(8 * KIB)
    return assert_parity(lambda: chain(x, 2), [x], path, **options)


@pytest.mark.parametrize(
    ("written", "nbytes"),
    [
        (0, 0),
        (4096, 4096),
        (8e9, 8 * 10**9),
        ("0", 0),
        ("8GiB", 8 << 30),
        ("8Gi", 8 << 30),
        ("8 gb", 8 * 10**9),
        ("1.5G", 3 << 29),
        ("8e9", 8 * 10**9),
        ("1_000 bytes", 1000),
        (" 64\N{NO-BREAK SPACE}KiB\n", 64 << 10),
        (".5tb", 5 * 10**11),
        ("1.1GB", 1_100_000_000),
    ],
)
def test_sizes(written, nbytes):
    assert parse_size(written) == nbytes


def test_sizes_are_printed_in_binary_units():
    printed = [format_size(nbytes) for nbytes in (0, 1536, 8 << 30, 3 << 40)]
    assert printed == ["0 B", "1.5 KiB", "8.0 GiB", "3.0 TiB"]


@pytest.mark.parametrize("option", ["min_bytes", "keep", "disk", "max_write_rate"])
@pytest.mark.parametrize("value", ["lots", "", "8 gigs", "1,5 GB", "-1G", -1, 0.5, True, float("nan"), [1]])
def test_a_bad_size_names_the_option_and_the_value(tmp_path, option, value):
    with pytest.raises(offload.OffloadError) as raised:
        offload.to_ssd(tmp_path, **{option: value})
    assert f"{option}={value!r}" in str(raised.value)
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tape"}, "backend='tape': expected one of auto, native"),
        ({"checksum": "maybe"}, "checksum='maybe': expected true or false"),
        ({"max_write_rate": 0}, "max_write_rate=0: a rate must be above zero"),
        ({"min_byte": 1}, r"unknown option min_byte=1: did you mean min_bytes\?"),
        ({"colour": 1}, "the options are min_bytes, keep"),
    ],
)
def test_other_bad_options(tmp_path, options, message):
    with pytest.raises(offload.OffloadError, match=message):
        offload.to_ssd(tmp_path, **options)


@pytest.mark.parametrize("inside", ["", "below"])
def test_a_file_is_not_a_directory(tmp_path, inside):
    file = tmp_path / "notes.txt"
    file.write_text("precious")
    with pytest.raises(offload.OffloadError, match=r"path=.*notes\.txt.*found a file"):
        offload.to_ssd(file / inside)
    assert file.read_text() == "precious"


def test_a_directory_that_is_not_writable(tmp_path, faults):
    # Permission bits don't stop root.
    faults.watch(tmp_path).opens.fail(errno.EACCES)
    with pytest.raises(offload.OffloadError, match=f"path='{tmp_path}'.*Permission denied"):
        offload.to_ssd(tmp_path)


@pytest.mark.parametrize("path", ["", " ", [], 3, [None], "a\0b", "~no-such-user/x", "/proc/offload"])
def test_other_bad_paths(path):
    with pytest.raises(offload.OffloadError, match="path="):
        offload.to_ssd(path)


@pytest.mark.parametrize("name", ["two words", "диск/数据/قرص", "a:b", os.fsdecode(b"latin-\xe9")])
def test_any_name_works_and_nothing_is_left_there(tmp_path, name):
    offloads_to(tmp_path / name)
    assert list((tmp_path / name).iterdir()) == []


def test_home_and_relative_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    offloads_to("~/scratch")
    offloads_to(Path("./relative"))
    assert (tmp_path / "home/scratch").is_dir()
    assert (tmp_path / "relative").is_dir()


def test_the_default_path(tmp_path, monkeypatch):
    monkeypatch.delenv("OFFLOAD_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    offloads_to(None)
    assert (tmp_path / "offload").is_dir()
    monkeypatch.setenv("OFFLOAD_DIR", f"{tmp_path}/a:{tmp_path}/b")
    assert Config.parse(None, {}).directories == (f"{tmp_path}/a", f"{tmp_path}/b")


def test_the_environment_supplies_options_that_are_not_given(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_KEEP", "8 gb")
    monkeypatch.setenv("OFFLOAD_MAX_WRITE_RATE", "500MB/s")
    assert Config.parse(tmp_path, {}).keep == 8 * 10**9
    assert Config.parse(tmp_path, {}).max_write_rate == 500 * 10**6
    assert Config.parse(tmp_path, {"keep": 0}).keep == 0
    monkeypatch.setenv("OFFLOAD_KEEP", "1,5 GB")
    with pytest.raises(offload.OffloadError, match="OFFLOAD_KEEP='1,5 GB': a comma is ambiguous"):
        offload.to_ssd(tmp_path)


def test_a_misspelt_variable_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFLOAD_KEPP", "8G")
    monkeypatch.setenv("OFFLOAD_REPORT", "someone else's")
    with pytest.warns(offload.OffloadWarning, match="OFFLOAD_KEPP .* did you mean OFFLOAD_KEEP") as caught:
        offload.to_ssd(tmp_path)
    assert len(caught) == 1


@pytest.mark.parametrize("options", [{"backend": "native"}, {"backend": "auto"}, {"checksum": False}])
def test_backend_and_checksum(tmp_path, options):
    assert offloads_to(tmp_path, **options).backend == "native"


def test_disabled_touches_nothing(tmp_path):
    ssd = offload.to_ssd(tmp_path / "unused", enabled=False, min_bytes=0)
    x = leaf(8 * KIB)
    gradients(lambda: chain(x, 2), [x], ssd)
    assert (ssd.stats.bytes_written, ssd.stats.bytes_kept, ssd.stats.backend) == (0, {}, "disabled")
    assert not (tmp_path / "unused").exists()


def test_stats_are_frozen_and_can_be_stored(tmp_path):
    stats = offloads_to(tmp_path)
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.bytes_written = 0
    with pytest.raises(TypeError):
        stats.bytes_kept["small"] = 0
    assert pickle.loads(pickle.dumps(stats)) == stats
    assert json.loads(json.dumps(dataclasses.asdict(stats)))["bytes_read"] == 16 * KIB
    assert "written        16.0 KiB" in str(stats)


def test_a_copy_has_the_settings_and_fresh_counters(tmp_path):
    ssd = offload.to_ssd(tmp_path, min_bytes=0)
    x = leaf(8 * KIB)
    gradients(lambda: chain(x, 2), [x], ssd)
    twin = copy.deepcopy(ssd)
    gradients(lambda: chain(x, 1), [x], twin)
    assert (ssd.stats.bytes_written, twin.stats.bytes_written) == (16 * KIB, 8 * KIB)


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("max_write_rate", 500, "with a unit"),
        ("max_write_rate", "3000/s", "with a unit"),
        ("keep", 10**400, "largest size is 1024 PiB"),
        ("disk", "1e99", "largest size is 1024 PiB"),
        ("trace", True, "name of a file"),
        ("trace", "on", "name of a file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_values_that_cannot_be_meant(tmp_path, option, value, cause):
    with pytest.raises(offload.OffloadError, match=f"{option}=.*{cause}"):
        offload.to_ssd(tmp_path, **{option: value})


@pytest.mark.parametrize("value", [False, "false", "Off", "0", "None"])
def test_a_trace_can_be_switched_off(tmp_path, monkeypatch, value):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OFFLOAD_TRACE", "from-environment.json")
    offload.to_ssd(tmp_path, trace=value)
    assert not list(tmp_path.iterdir())
