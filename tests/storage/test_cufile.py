"""kvikio through NVIDIA's libcufile. `test_contract.py` checks it too, under the name "cufile"."""

import errno
import os
import signal
import stat
import subprocess

import pytest
import torch

import offload
from offload.diagnosis.directory import check_directory
from offload.storage.kvikio import cufile_needs
from offload.storage.native import as_bytes
from offload.storage.scratch import Scratch
from offload.storage.scratch.file import open_named_scratch_file
from tests.harness.backend_tools import Rig, cached_bytes, finish, noise, open_files, selecting
from tests.harness.parity import KIB, MIB, assert_parity, chain, leaf
from tests.harness.scripts import run_script
from tests.harness.steps import SAVED, Step, warns_once


@pytest.fixture
def cufile(plain_cuda):
    with selecting("cufile"):
        yield plain_cuda


@pytest.mark.standin
def test_a_graph_on_gpu_and_cpu_over_two_drives(tmp_path, cuda, cufile, faults):
    directories, x = [tmp_path / "a", tmp_path / "b"], leaf(MIB, cuda)
    drives = list(map(faults.watch, directories))
    stats = assert_parity(
        lambda: chain(x, 3) + chain(x.cpu(), 2).to(cuda), [x], directories, backend="kvikio"
    )
    assert (stats.backend, stats.bytes_read) == ("kvikio (cuFile, may copy through the host)", 5 * MIB)
    assert min(drive.bytes_read for drive in drives) > 0


def test_what_was_written_before_cufile_started_comes_back(tmp_path, cufile):
    x, ssd = leaf(MIB, cufile), offload.to_ssd(tmp_path, backend="kvikio")

    def forward():
        on_cpu = chain(x.cpu(), 2)
        ssd.flush()  # Into a file that has no name, and that cuFile could never register.
        return on_cpu.to(cufile) + chain(x, 2)

    assert assert_parity(forward, [x], tmp_path, backend="kvikio").bytes_read == 4 * MIB


def test_two_gpus_share_one_file(tmp_path, cufile, second_cuda):
    x = leaf(MIB, cufile)
    stats = assert_parity(
        lambda: chain(x.to(second_cuda), 2).to(cufile) + chain(x, 2), [x], tmp_path, backend="kvikio"
    )
    assert stats.bytes_read == 4 * MIB
    assert len({path.stat().st_ino for path in open_files(tmp_path)}) == 1


def test_scratch_is_private_nameless_and_not_inherited(tmp_path, cufile, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Where cuFile would put its log.
    rig, data = Rig("cufile", cufile, [tmp_path]), noise(MIB)
    assert torch.equal(rig.load(rig.store(data)), data)
    assert not os.listdir(tmp_path)
    assert {stat.S_IMODE(path.stat().st_mode) for path in open_files(tmp_path)} == {0o600}
    assert str(tmp_path) not in subprocess.check_output(
        ["ls", "-l", "/proc/self/fd"], close_fds=False, text=True
    )


def test_memory_that_starts_inside_a_page_leaves_no_page_cache(tmp_path, cufile):
    rig, data = Rig("cufile", cufile, [tmp_path]), noise(64 * KIB + 512)
    whole = data.to(cufile).untyped_storage()
    transfer, record = rig.backend.write(whole[512 : len(whole)], rig.after())
    finish(transfer)
    assert torch.equal(rig.load(record), as_bytes(whole)[512:].cpu())
    assert cached_bytes(tmp_path) == 0


def test_the_next_run_removes_the_name_that_a_kill_leaves_but_not_a_live_one(tmp_path):
    script = """
        import os, signal, sys
        from offload.storage.scratch import Drive
        Drive(sys.argv[1], register=lambda descriptor: os.kill(os.getpid(), signal.SIGKILL))
    """
    assert run_script(script, tmp_path, check=False).returncode == -signal.SIGKILL
    (left,) = tmp_path.iterdir()
    assert (left.stat().st_size, stat.S_IMODE(left.stat().st_mode)) == (0, 0o600)
    with open_named_scratch_file(str(tmp_path)) as live:
        Scratch([str(tmp_path)])
        assert list(map(str, tmp_path.iterdir())) == [live.name]
    assert not os.listdir(tmp_path)


@pytest.mark.standin
def test_a_failed_write_keeps_its_tensor_and_a_failed_read_raises(tmp_path, cufile, faults):
    step, ssd = Step(cufile), offload.to_ssd(tmp_path, backend="kvikio", min_bytes=0)
    assert step.run(ssd) == SAVED
    drive = faults.watch(tmp_path)
    drive.writes.fail(errno.EIO)
    with warns_once(tmp_path, "cuFile reports an I/O error"):
        assert step.run(ssd) == 0
    drive.heal()
    loss = step.forward(ssd)
    drive.reads.fail(errno.EIO)
    with pytest.raises(offload.OffloadError, match=f"Can't read .* from {tmp_path}"):
        step.backward(loss)
    drive.heal()
    assert step.run(ssd) == SAVED


@pytest.mark.standin
def test_a_disk_that_is_full_from_the_start_is_no_refusal(tmp_path, cufile, faults):
    faults.watch(tmp_path).limit_capacity(0)
    step, ssd = Step(cufile), offload.to_ssd(tmp_path, backend="kvikio", min_bytes=0)
    with warns_once(tmp_path, "No space"):
        assert step.run(ssd) == 0
    faults.watch(tmp_path).heal()
    assert step.run(ssd) == SAVED


def assert_refused_with_cause_and_cure(directory, device, cause, cure):
    with pytest.raises(offload.OffloadError, match=f"backend='kvikio' can't run: .*{cause}.*{cure}"):
        Rig("cufile", device, [directory])
    (finding,) = [row for row in check_directory(str(directory), device) if row.check == "gpudirect"]
    pairs = zip(finding.detail.splitlines(), finding.remedy.splitlines(), strict=True)
    assert any(cause in detail and cure in remedy for detail, remedy in pairs)
    assert not os.listdir(directory)


@pytest.mark.standin
@pytest.mark.parametrize(
    ("config", "cause", "cure"),
    [
        ('{"properties": {}}', "no threads", "max_io_threads"),
        ('{"execution": {\n// "max_io_threads": 4\n}}', "no threads", "max_io_threads"),
        ('{"execution": {"max_io_threads": 4, "parallel_io": true}}', "crashes", "max_request_parallelism"),
        ('{"execution": ', "JSON", "Correct it"),
    ],
)
def test_a_bad_cufile_json_is_named(tmp_path, cufile, monkeypatch, config, cause, cure):
    (path := tmp_path / "cufile.json").write_text(config)
    monkeypatch.setenv("CUFILE_ENV_PATH_JSON", str(path))
    assert_refused_with_cause_and_cure(tmp_path / "scratch", cufile, cause, cure)


def test_cufile_json_may_have_comments(tmp_path, monkeypatch):
    (path := tmp_path / "cufile.json").write_text('{ // "a"\n "logging": { /* b */ "dir": "/var//log" } }')
    monkeypatch.setenv("CUFILE_ENV_PATH_JSON", str(path))
    assert cufile_needs.setting("logging", "dir") == "/var//log"


@pytest.mark.standin
def test_a_kernel_without_proc_modules_is_named(tmp_path, cufile, monkeypatch):
    monkeypatch.setenv("STANDIN_NO_PROC_MODULES", "1")
    assert_refused_with_cause_and_cure(tmp_path, cufile, "/proc/modules", "CONFIG_MODULES")


@pytest.mark.standin
@pytest.mark.slow
def test_a_container_without_udev_is_named_and_a_start_that_spins_is_left_behind(tmp_path, cufile):
    """In new processes, since cuFile reads these files only once."""
    script = """
        import os, sys, offload
        from offload.storage.kvikio import cufile_needs, opening
        from tests.harness.parity import chain, leaf
        if "STANDIN_NO_PROC_MODULES" in os.environ:
            cufile_needs.obstacles_to_starting, opening._OPENING_SECONDS = list, 0.5
        for _ in range(2):
            try:
                with offload.to_ssd(sys.argv[1], backend="kvikio"):
                    chain(leaf(1 << 20, "cuda"), 2)
            except offload.OffloadError as error:
                print(error)
    """
    for missing, phrase in [("UDEV", "-v /run/udev:/run/udev:ro"), ("PROC_MODULES", "has not answered")]:
        environment = {"KVIKIO_COMPAT_MODE": "OFF", f"STANDIN_NO_{missing}": "1"}
        errors = run_script(script, tmp_path, cuda=True, env=environment).stdout.splitlines()
        assert [phrase in error for error in errors] == [True, True]
