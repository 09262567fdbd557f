"""Facts about this machine, for the planner and the benchmarks."""

import os
import platform
import shutil
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import torch

from offload.errors import OffloadError
from offload.sizes import format_size
from offload.storage.scratch import Scratch


def best_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} ({len(os.sched_getaffinity(0))} cores)"


def describe_machine(devices: Sequence[torch.device]) -> dict[str, object]:
    return {
        "offload": version("offload"),
        "torch": str(torch.__version__),
        "devices": {str(device): describe_device(device) for device in devices},
    }


def require_space(directories: Sequence[str], nbytes: int) -> None:
    """Creates the directories. Raises unless each of them can be written, and has room for `nbytes`."""
    Scratch(directories)
    for directory in directories:
        usage = shutil.disk_usage(directory)
        if usage.total and usage.free < nbytes:  # Some network file systems report no size at all.
            raise OffloadError(
                f"{directory} has {format_size(usage.free)} free, and this run needs {format_size(nbytes)}"
            )


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
