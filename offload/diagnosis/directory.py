"""Checks one scratch directory: its drive, file system, free space and speed."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from offload.diagnosis.finding import Finding, Status
from offload.diagnosis.rates import measure_rates
from offload.errors import ConfigError, OffloadError
from offload.sizes import format_size
from offload.storage.kvikio import gpudirect
from offload.storage.scratch import Drive, Scratch
from offload.storage.scratch.file import is_direct
from offload.storage.scratch.mounts import mount_of

_LITTLE_SPACE = 8 << 30
_SLOW_RATE = 500e6
_USE_NVME = "Choose a directory on a local NVMe drive."


def check_directory(directory: str, gpu: torch.device | None) -> Iterator[Finding]:
    try:
        scratch = Scratch([directory])
    except ConfigError as error:
        yield Finding("access", Status.ERROR, str(error), "Choose a directory that you can write to.")
        return
    (drive,) = scratch.drives
    yield _device(directory)
    yield _file_system(directory)
    yield _free_space(drive)
    yield _direct_io(drive)
    yield from _rates(directory)
    yield _gpudirect(directory, gpu)


def _device(directory: str) -> Finding:
    number = os.stat(directory).st_dev
    block = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    if not block.exists():
        mount = mount_of(directory)
        return Finding("device", Status.OK, f"no block device of its own ({mount.source if mount else '?'})")
    disk = block.parent if (block / "partition").exists() else block
    model = _read(disk / "device/model")
    name = f"{block.name} ({model})" if model else block.name
    if disk.name.startswith(("vd", "xvd")):  # These call themselves rotational, whatever is behind them.
        return Finding("device", Status.OK, f"{name}, a virtual disk")
    if _read(disk / "queue/rotational") == "1":
        return Finding(
            "device", Status.WARNING, f"{name}, which reports itself as a spinning disk", _USE_NVME
        )
    return Finding(
        "device", Status.OK, f"{name}, {'NVMe' if disk.name.startswith('nvme') else 'solid state'}"
    )


def _file_system(directory: str) -> Finding:
    mount = mount_of(directory)
    if mount is None:
        return Finding("file_system", Status.OK, "unknown")
    detail = f"{mount.file_system} on {mount.point}"
    if mount.in_ram:
        return Finding("file_system", Status.WARNING, f"{detail} is in RAM, so it saves no RAM", _USE_NVME)
    if mount.on_network:
        return Finding("file_system", Status.WARNING, f"{detail} is reached over the network", _USE_NVME)
    return Finding("file_system", Status.OK, detail)


def _free_space(drive: Drive) -> Finding:
    room = drive.room()
    if math.isinf(room):
        return Finding("free_space", Status.OK, "not reported by the file system")
    detail = f"{format_size(room)} usable"
    if room < _LITTLE_SPACE:
        remedy = "Free some space or add a drive. What doesn't fit stays in memory."
        return Finding("free_space", Status.WARNING, detail, remedy, room)
    return Finding("free_space", Status.OK, detail, value=room)


def _direct_io(drive: Drive) -> Finding:
    if is_direct(drive.descriptor):
        return Finding("direct_io", Status.OK, "supported")
    detail = "refused, so bytes take a slower way through the page cache"
    return Finding("direct_io", Status.WARNING, detail, "Choose a directory on ext4 or XFS.")


def _rates(directory: str) -> Iterator[Finding]:
    try:
        rates = measure_rates(directory)
    except OffloadError as error:
        remedy = "Check the drive's free space, your quota and `dmesg`, or choose another directory."
        yield Finding("round_trip", Status.ERROR, str(error), remedy)
        return
    for check, rate in zip(("write_rate", "read_rate"), rates, strict=True):
        detail = f"{rate / 1e9:.2f} GB/s" if rate >= 1e8 else f"{rate / 1e6:.1f} MB/s"
        if rate < _SLOW_RATE:
            remedy = "Training will wait for this drive. Use NVMe or several drives, or raise `keep`."
            yield Finding(check, Status.WARNING, detail, remedy, round(rate))
        else:
            yield Finding(check, Status.OK, detail, value=round(rate))


def _gpudirect(directory: str, gpu: torch.device | None) -> Finding:
    if gpu is None:  # The machine's finding on the GPU has the remedy.
        return Finding("gpudirect", Status.ABSENT, "not checked", "See GPU, below.")
    obstacles = gpudirect.obstacles(gpu, directory)
    if not obstacles:
        advice = "use backend='kvikio', unless your program forks or you want checksums"
        return Finding("gpudirect", Status.OK, f"proved by a round trip: {advice}")
    causes, remedies = zip(*obstacles, strict=True)
    return Finding("gpudirect", Status.ABSENT, "\n".join(causes), "\n".join(remedies))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
