"""What the backends' tests share."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import pytest
import torch

from offload.engine.devices import open_device, wait_for
from offload.errors import PendingWarnings
from offload.options import Config
from offload.storage import open_backend
from offload.storage.extras import DALI, KVIKIO
from offload.storage.kvikio import cufile_needs
from offload.storage.kvikio.backend import Mode
from offload.storage.native import as_bytes
from offload.storage.scratch import Scratch
from tests.harness import standin


def require(backend):
    """Skips the test if the backend's library is missing. In CI that would hide too much, so it fails."""
    extra = {"kvikio": KVIKIO, "cufile": KVIKIO, "dali": DALI}.get(backend)
    if extra and not extra.is_installed():
        reason = f"needs {extra.module}. {extra.how_to_install()}"
        (pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip)(reason)


@contextlib.contextmanager
def selecting(name):
    """Gives the `backend` for a name. "cufile" is kvikio, kept from its own compatibility mode."""
    require(name)
    if name != "cufile":
        yield name
        return
    obstacles = [*cufile_needs.obstacles_to_starting(), *cufile_needs.obstacles_to_registering(os.curdir)]
    if obstacles and not standin.is_loaded():
        pytest.skip(obstacles[0].cause)
    with KVIKIO.load("defaults").set("compat_mode", KVIKIO.load().CompatMode.OFF):
        yield "kvikio"


class Rig:
    """One backend on one device, driven through the protocol alone."""

    def __init__(self, name, device, directories, cap=None):
        self.name, self.device = name, torch.device(device)
        with selecting(name) as backend:
            config = Config(tuple(map(str, directories)), backend=backend)
            self.scratch = Scratch(config.directories, cap)
            self.backend = open_backend(config, self.device, self.scratch, PendingWarnings())
        assert name != "cufile" or self.backend.name != Mode.COMPATIBILITY

    def after(self):
        return [open_device(self.device).current_stream()]

    def prepare(self, data):
        return self.backend.write(data.to(self.device, copy=True).untyped_storage(), self.after())

    def store(self, data, max_rate=0):
        transfer, record = self.prepare(data)
        finish(transfer, max_rate)
        return record

    def load(self, record):
        transfer, storage = self.backend.read(record, self.after())
        finish(transfer)
        assert storage.device == self.device
        assert storage.data_ptr() % 64 == 0
        return as_bytes(storage).cpu()


def finish(transfer, max_rate=0):
    transfer.start(max_rate)
    wait_for(transfer)
    transfer.check()


def noise(nbytes):
    return torch.frombuffer(bytearray(os.urandom(nbytes)), dtype=torch.uint8)


def open_files(directory):
    """This process's descriptors under `directory`, as paths that reach even unlinked files."""
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith(f"{directory}/"):
                found.append(link)
    return found


def scratch_files(directory):
    """One path for each file that holds bytes, named or not."""
    paths = [*open_files(directory), *Path(directory).rglob("*")]
    return list(
        {path.stat().st_ino: path for path in paths if path.is_file() and path.stat().st_size}.values()
    )


def cached_bytes(directory):
    paths = [
        os.fspath(path).replace("/proc/self/", f"/proc/{os.getpid()}/") for path in scratch_files(directory)
    ]
    assert paths
    report = subprocess.check_output(
        ["fincore", "--bytes", "--noheadings", "--output=RES", *paths], text=True
    )
    return sum(map(int, report.split()))


def eventually(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)
