"""Directories as people type them in flags, YAML and the environment."""

import os
import re
from pathlib import Path

import pytest

from offload import OffloadError
from offload.paths import resolve_directories


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.endswith("RANK") or name.startswith("SLURM_"):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    "typed",
    [
        ["/a", "/b"],
        ["/a,", "/b"],
        ["/a,/b", "/a/"],
        "/a,/b",
        "/a, /b,",
        "/a:/b",
        "/a; /b",
        " /a /b\n",
        "[/a, /b]",
        """["/a",'/b']""",
    ],
)
def test_lists(typed, monkeypatch):
    assert resolve_directories(typed) == ("/a", "/b")
    if isinstance(typed, str):
        monkeypatch.setenv("OFFLOAD_DIR", typed)
        assert resolve_directories(None) == ("/a", "/b")


@pytest.mark.parametrize("name", ["/runs/lr=1,seed=2/scratch", "/My Drive/12:30", "/a[0]", Path("/a,/b")])
def test_a_separator_inside_a_name_stays(name):
    assert resolve_directories(name) == (str(name),)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "/nvme0/0"),
        ({"RANK": "9", "LOCAL_RANK": "1", "SLURM_PROCID": "4", "SLURM_LOCALID": "0"}, "/nvme1/9"),
        ({"SLURM_PROCID": "4", "SLURM_LOCALID": "2"}, "/nvme2/4"),
    ],
)
def test_ranks(monkeypatch, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert resolve_directories("/nvme{local_rank}/{rank}") == (expected,)


def test_variables_and_literal_braces(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/fast")
    assert resolve_directories("$SCRATCH/a,${SCRATCH}2/{{b}}") == ("/fast/a", "/fast2/{b}")


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("/nvme{localrank}", "unknown placeholder {localrank}; there are {rank} and {local_rank}"),
        ("/nvme{rank/x", "unknown placeholder {rank;"),
        ("/nvme{0,1}", "unknown placeholder {0,1}"),
        ("$NO_SUCH_VARIABLE/x", "NO_SUCH_VARIABLE is not set"),
        ("a,b", "one directory or several"),
        ("s3://bucket/x", "not a URL"),
        ("None", "write ./None if that is its name"),
        ("[]", "not the name of"),
    ],
)
def test_what_is_unclear_is_named(typed, message):
    with pytest.raises(OffloadError, match=f"{re.escape(repr(typed))}.*{re.escape(message)}"):
        resolve_directories(typed)
