"""Whether GPUDirect Storage carries the bytes, and if not, why not.

No flag says so, as kvikio and cuFile each fall back in silence. So prerequisites are checked first, which is
cheap and loads nothing, and then a round trip is made with both fallbacks forbidden. That happens in a
child process, because cuFile's settings are process-wide and final once it has started.
"""

import functools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from offload.errors import OffloadError
from offload.storage.extras import KVIKIO
from offload.storage.kvikio import cufile_needs
from offload.storage.kvikio.cufile_needs import Obstacle
from offload.storage.kvikio.file import requested_mode
from offload.storage.scratch.mounts import Mount, mount_of

_LOCAL_FILE_SYSTEMS = ("ext4", "xfs")
_NETWORK_FILE_SYSTEMS = ("lustre", "wekafs", "gpfs", "beegfs", "nfs", "nfs4", "scatefs")
_TRUE = ("true", "on", "yes", "1")
_TRIAL_SECONDS = 120
_LOG_LINES = 5


def obstacles(device: torch.device | None, directory: str) -> list[Obstacle]:
    """Empty only once a round trip has proved that GPUDirect and its stream-ordered calls work."""
    missing = [
        *_missing_on_machine(device),
        *_missing_for_mount(mount_of(directory)),
        *cufile_needs.obstacles_to_registering(directory),
    ]
    if missing or device is None:
        return missing
    try:
        if requested_mode() == "ON":
            return [Obstacle("kvikio's compat_mode is ON", "Unset KVIKIO_COMPAT_MODE.")]
    except OffloadError as error:
        return [Obstacle(f"kvikio does not load ({error.__cause__})", KVIKIO.how_to_install())]
    failure = try_round_trip(device, directory)
    return [failure] if failure else []


@functools.cache
def try_round_trip(device: torch.device, directory: str) -> Obstacle | None:
    strict = {"KVIKIO_COMPAT_MODE": "OFF", "CUFILE_ALLOW_COMPAT_MODE": "false"}
    command = [sys.executable, "-P", "-m", "offload.storage.kvikio.gpudirect_trial", str(device), directory]
    with tempfile.TemporaryDirectory() as logs:
        log = Path(logs, "cufile.log")
        environment = {**os.environ, **strict, "CUFILE_LOGFILE_PATH": str(log)}
        try:
            trial = subprocess.run(
                command, env=environment, capture_output=True, errors="replace", timeout=_TRIAL_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            cause = str(error)
        else:
            if trial.returncode == 0:
                return None
            cause = trial.stderr.strip().rpartition("\n")[2] or f"exit status {trial.returncode}"
        cause += _last_errors_in(log)
    return Obstacle(
        f"a round trip with fallbacks forbidden failed: {cause}",
        "Run `gdscheck -p` from the gds-tools package, which checks the driver, IOMMU and PCIe topology.",
    )


def _missing_on_machine(device: torch.device | None) -> Iterator[Obstacle]:
    if device is None:
        yield Obstacle("torch sees no GPU", "Use an NVIDIA GPU with its driver and a CUDA build of torch.")
    if not KVIKIO.is_installed():
        yield Obstacle("kvikio is not installed", KVIKIO.how_to_install())
    yield from cufile_needs.obstacles_to_starting()
    if not os.path.exists("/proc/driver/nvidia-fs") and not _uses_p2pdma():
        yield Obstacle(
            "the nvidia-fs kernel module is not loaded, and PCI P2PDMA is off",
            "Install nvidia-gds and run `modprobe nvidia_fs`; or, with CUDA 12.8 and Linux 6.2 or later, "
            "set use_pci_p2pdma in cufile.json.",
        )
    if _is_set("CUFILE_FORCE_COMPAT_MODE"):
        yield Obstacle("CUFILE_FORCE_COMPAT_MODE is set", "Unset it.")


def _missing_for_mount(mount: Mount | None) -> Iterator[Obstacle]:
    if mount is None or mount.file_system in _NETWORK_FILE_SYSTEMS:
        return
    if mount.file_system not in _LOCAL_FILE_SYSTEMS:
        yield Obstacle(f"cuFile does not support {mount.file_system}", "Use ext4 or XFS on an NVMe drive.")
    elif mount.file_system == "ext4" and "data=ordered" not in mount.options:
        yield Obstacle(f"{mount.point} is not mounted with data=ordered", "Mount it with `-o data=ordered`.")


def _uses_p2pdma() -> bool:
    if "CUFILE_USE_PCIP2PDMA" in os.environ:
        return _is_set("CUFILE_USE_PCIP2PDMA")
    return cufile_needs.setting("properties", "use_pci_p2pdma") is True


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in _TRUE


def _last_errors_in(log: Path) -> str:
    """The first ones are mostly about optional libraries."""
    errors = re.findall(r"ERROR\s+\S+ (.+)", log.read_text(errors="replace")) if log.exists() else []
    return f" (cuFile's log: {'; '.join(map(str.strip, errors[-_LOG_LINES:]))})" if errors else ""
