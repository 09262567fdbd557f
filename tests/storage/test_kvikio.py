"""What is particular to the kvikio backend, and how it finds out whether GPUDirect works."""

import importlib
import os

import pytest
import torch

import offload
from offload.diagnosis.directory import check_directory
from offload.storage.kvikio import file as kvikio_file
from offload.storage.kvikio import gpudirect
from offload.storage.scratch.mounts import Mount
from offload.storage.side_stream import SideStream
from tests.harness import machine, standin
from tests.harness.backend_tools import Rig, cached_bytes, noise, require, selecting
from tests.harness.parity import KIB, MIB, assert_parity, chain, leaf
from tests.harness.scripts import run_script

SETTINGS = ["compat_mode", "num_threads", "task_size", "auto_direct_io_read", "auto_direct_io_write"]


@pytest.fixture
def defaults():
    require("kvikio")
    return importlib.import_module("kvikio.defaults")


@pytest.mark.standin
def test_a_graph_on_gpu_and_cpu_in_compatibility_mode(tmp_path, cuda, defaults):
    x = leaf(64 * KIB, cuda)
    stats = assert_parity(lambda: chain(x, 3) + chain(x.cpu(), 2).to(cuda), [x], tmp_path, backend="kvikio")
    assert (stats.backend, stats.reads) == ("kvikio (compatibility mode)", 5)


@pytest.mark.standin
@pytest.mark.usefixtures("deterministic")
def test_the_trial_waits_for_the_kernel_that_fills_new_tensors(tmp_path, plain_cuda, defaults, monkeypatch):
    make_current = SideStream.make_current

    def make_current_and_slow(stream):
        make_current(stream)
        standin.slow_down(torch.cuda.current_stream(), 0.1)

    monkeypatch.setattr(SideStream, "make_current", make_current_and_slow)
    rig, data = Rig("kvikio", plain_cuda, [tmp_path]), noise(4 * KIB)
    assert torch.equal(rig.load(rig.store(data)), data)


def test_the_users_settings_survive_and_reads_are_direct_all_the_same(
    tmp_path, plain_cuda, defaults, monkeypatch
):
    monkeypatch.setattr(kvikio_file, "drop_cached_pages", None)  # Buffered I/O would call it.
    with defaults.set({"task_size": MIB, "auto_direct_io_read": False, "auto_direct_io_write": False}):
        before = list(map(defaults.get, SETTINGS))
        rig, data = Rig("kvikio", plain_cuda, [tmp_path]), noise(2 * MIB)
        assert torch.equal(rig.load(rig.store(data)), data)
        assert list(map(defaults.get, SETTINGS)) == before
    assert cached_bytes(tmp_path) == 0


@pytest.mark.standin
def test_the_trial_fails_when_all_looks_ready_but_cufile_falls_back(
    tmp_path, plain_cuda, defaults, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpudirect, "_missing_on_machine", lambda device: [])
    monkeypatch.setattr(gpudirect, "_missing_for_mount", lambda mount: [])
    monkeypatch.setenv("LD_PRELOAD", standin.environment()["LD_PRELOAD"])
    (obstacle,) = gpudirect.obstacles(plain_cuda, str(tmp_path))
    assert "fallbacks forbidden failed" in obstacle.cause
    assert "nvidia-fs" in obstacle.cause.partition("cuFile's log")[2]
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("file_system", "options", "cause"),
    [("xfs", "rw", None), ("ext4", "data=ordered", None), ("ext4", "rw", "data=ordered"), ("zfs", "", "zfs")],
)
def test_file_systems_that_gpudirect_takes(file_system, options, cause):
    found = list(
        gpudirect._missing_for_mount(Mount("/mnt", file_system, "/dev/nvme0n1", frozenset([options])))
    )
    assert [cause in obstacle.cause for obstacle in found] == ([True] if cause else [])


def test_an_explicit_checksum_is_refused(tmp_path):
    with pytest.raises(offload.OffloadError, match="checksum=True can't be used with backend='kvikio'"):
        offload.to_ssd(tmp_path, backend="kvikio", checksum=True)


def test_without_a_gpu_it_raises(tmp_path, defaults):
    if machine.has_gpu() or standin.is_loaded():
        pytest.skip("needs a machine with no GPU")
    with pytest.raises(offload.OffloadError, match=r"needs a GPU.*kvikio-cu1"):
        offload.to_ssd(tmp_path, backend="kvikio")


def test_neither_library_is_loaded_unasked_and_a_missing_one_is_named(tmp_path):
    script = """
        import sys, offload
        from tests.harness.parity import assert_parity, chain, leaf
        x = leaf(1 << 20)
        assert_parity(lambda: chain(x, 2), [x], sys.argv[1])
        assert not {"kvikio", "libkvikio", "nvidia.dali"} & set(sys.modules)
        sys.modules["kvikio"] = sys.modules["nvidia.dali"] = None
        for backend in ("kvikio", "dali"):
            try:
                offload.to_ssd(sys.argv[1], backend=backend)
            except offload.OffloadError as error:
                print(error)
    """
    kvikio, dali = run_script(script, tmp_path).stdout.splitlines()
    assert "importing kvikio failed" in kvikio
    assert "Install kvikio-cu1" in kvikio
    assert "Install nvidia-dali-cuda1" in dali


@pytest.mark.parametrize("name", ["kvikio", "cufile"])
@pytest.mark.cuda
@pytest.mark.slow
def test_fork_and_exit_with_transfers_in_flight(tmp_path, name):
    script = """
        import gc, os, sys, weakref, offload, torch
        from tests.harness.backend_tools import open_files
        from offload.storage.kvikio import file as kvikio_file
        from tests.harness.parity import assert_same_bits, chain, leaf
        x = leaf(1 << 20, "cuda")
        with offload.to_ssd(sys.argv[1], backend="kvikio") as first:
            stored = chain(x, 2)
        first.flush()
        with offload.to_ssd(sys.argv[1], backend="kvikio", max_write_rate="1KiB") as ssd:
            waiting = chain(x, 4)
        assert ssd.stats.bytes_kept["needed_soon"] > 0
        with offload.to_ssd(sys.argv[1], backend="kvikio"):
            moving = chain(x, 8)
        files = [weakref.ref(file) for file in kvikio_file._open_files]
        if os.fork() == 0:
            del stored, waiting, moving, first, ssd
            gc.collect()
            try:
                kvikio_file.BlockingFile(0)
            except offload.OffloadError as error:
                is_untouched = files and all(file() for file in files) and not open_files(sys.argv[1])
                os._exit(not ("fork" in str(error) and is_untouched))
            os._exit(2)
        assert os.wait()[1] == 0
        assert_same_bits(torch.autograd.grad(stored, x), torch.autograd.grad(chain(x, 2), x))
        assert first.stats.bytes_read == 2 << 20
        print(first.stats.backend)
    """
    with selecting(name):
        mode = {"KVIKIO_COMPAT_MODE": "OFF" if name == "cufile" else "ON"}
        result = run_script(script, tmp_path, cuda=True, env=mode)
    assert "Exception" not in result.stderr
    assert ("compatibility" in result.stdout) == (name == "kvikio")


def test_auto_is_native_and_tries_nothing_even_where_gpudirect_works(tmp_path, plain_cuda, monkeypatch):
    asked = []
    monkeypatch.setattr(gpudirect, "obstacles", lambda *arguments: asked.append(arguments) or [])
    x = leaf(MIB, plain_cuda)
    assert assert_parity(lambda: chain(x, 2), [x], tmp_path).backend == "native"
    assert not asked
    (advice,) = [row.detail for row in check_directory(str(tmp_path), plain_cuda) if row.check == "gpudirect"]
    assert "backend='kvikio'" in advice


@pytest.mark.cuda
def test_its_own_buffers_are_not_taken_for_activations(tmp_path, defaults):
    # In a new process, since kvikio keeps the buffers that earlier tests have made it allocate.
    script = """
        import sys, warnings, torch, offload
        warnings.simplefilter("error", offload.OffloadWarning)
        warnings.filterwarnings("ignore", "A step spent most")
        data_set = [torch.ones(2 << 20) for _ in range(12)]
        hidden = torch.ones(1 << 16, device="cuda", requires_grad=True)
        with offload.to_ssd(sys.argv[1], backend="kvikio", min_bytes=0) as ssd:
            for _ in range(24):
                hidden = hidden.sin()
            ssd.flush()
        assert ssd.stats.bytes_written > 0
    """
    run_script(script, tmp_path, cuda=True)
