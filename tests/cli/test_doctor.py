"""`offload doctor`."""

import errno
import json
import os
import sys
import tempfile

import pytest

from offload.cli import main
from offload.diagnosis import rates
from tests.harness.backend_tools import require
from tests.harness.parity import MIB


@pytest.fixture
def doctor(capsys, monkeypatch):
    """Returns the exit status, and each directory's and the machine's findings by check."""
    monkeypatch.setattr(rates, "_SIZES", (MIB, 2 * MIB))

    def run(*directories):
        status = main(["doctor", "--json", *map(str, directories)])
        report = json.loads(capsys.readouterr().out)
        assert (report["schema"], report["ready"]) == (1, status == 0)
        groups = [*report["directories"].values(), report["machine"]]
        for finding in (finding for group in groups for finding in group):
            assert (finding["status"] == "ok") == (finding["remedy"] is None), finding
        return status, *({finding["check"]: finding for finding in group} for group in groups)

    return run


def test_a_ready_machine(doctor, tmp_path, monkeypatch):
    require("dali")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OFFLOAD_DIR", str(tmp_path))
    status, directory, machine = doctor()
    assert status == 0
    assert " ".join(directory) == "device file_system free_space direct_io write_rate read_rate gpudirect"
    assert " ".join(machine) == "torch gpu locked_memory allocator kvikio dali"
    assert min(directory[check]["value"] for check in ("free_space", "write_rate", "read_rate")) > 0
    assert "round trip" in machine["dali"]["detail"]
    assert not os.listdir(tmp_path)


@pytest.mark.standin
def test_a_gpu_without_gpudirect(doctor, tmp_path, plain_cuda, monkeypatch):
    require("kvikio")
    monkeypatch.setenv("CUFILE_FORCE_COMPAT_MODE", "true")
    status, directory, machine = doctor(tmp_path)
    assert (status, machine["gpu"]["status"], machine["kvikio"]["status"]) == (0, "ok", "ok")
    assert directory["gpudirect"]["status"] == "absent"
    assert "CUFILE_FORCE_COMPAT_MODE" in directory["gpudirect"]["detail"]


def test_missing_libraries_are_no_error(doctor, tmp_path, monkeypatch):
    for module in ("kvikio", "nvidia.dali"):
        monkeypatch.setitem(sys.modules, module, None)
    status, _, machine = doctor(tmp_path)
    assert status == 0
    assert "kvikio-cu1" in machine["kvikio"]["remedy"]
    assert "nvidia-dali-cuda1" in machine["dali"]["remedy"]


def test_a_slow_drive_without_direct_io_gets_warnings(doctor, tmp_path, faults):
    faults.watch(tmp_path).refuse_direct()
    faults.watch(tmp_path).limit_rate(50 * MIB)
    status, directory, _ = doctor(tmp_path)
    assert status == 0
    assert {directory[check]["status"] for check in ("direct_io", "write_rate", "read_rate")} == {"warning"}


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")
def test_a_directory_in_ram_gets_a_warning(doctor):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        status, directory, _ = doctor(path)
    assert (status, directory["file_system"]["status"]) == (0, "warning")
    assert "RAM" in directory["file_system"]["detail"]


def test_drives_that_cannot_work_are_errors(doctor, tmp_path, faults):
    (tmp_path / "file").touch()
    faults.watch(tmp_path / "full").writes.fail(errno.ENOSPC)
    faults.watch(tmp_path / "corrupt").corrupt_reads()
    status, file, full, corrupt, _ = doctor(*(tmp_path / name for name in ("file", "full", "corrupt")))
    assert status == 1
    assert "found a file" in file["access"]["detail"]
    assert "No space" in full["round_trip"]["detail"]
    assert "checksum" in corrupt["round_trip"]["detail"]


def test_the_report_for_people(tmp_path, capsys):
    (tmp_path / "[file]").touch()
    assert main(["doctor", str(tmp_path / "[file]")]) == 1
    report = capsys.readouterr().out
    assert f"{tmp_path}/[file]\n  error    access" in report
    assert "-> Choose a directory" in report
    assert report.endswith("Not ready: see the errors above.\n")
