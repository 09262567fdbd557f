"""How much memory a device has, and how much of it this process can still take."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from offload import _native

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_STATUS_BYTES = 1 << 16
_RESIDENT, _RESIDENT_PEAK = re.compile(rb"VmRSS:\s*(\d+)"), re.compile(rb"VmHWM:\s*(\d+)")


class Memory(NamedTuple):
    free: int
    total: int


class Usage(NamedTuple):
    """What counts against a memory target: now, and the most since someone last reset that figure."""

    now: int
    peak: int


def host_usage() -> Usage:
    """The process's resident size."""
    with open("/proc/self/status", "rb", buffering=0) as file:  # Hooks call this, and pathlib is slow.
        status = file.read(_STATUS_BYTES)
    now, peak = _RESIDENT.search(status), _RESIDENT_PEAK.search(status)
    return Usage(int(now[1]) << 10 if now else 0, int(peak[1]) << 10 if peak else 0)


def cuda_usage(device: torch.device) -> Usage:
    allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return Usage(allocated["current"], allocated["peak"])


def allocated_bytes() -> int:
    """What this process has allocated, on the host and on its current GPU together."""
    on_gpu = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
    return _native.allocated_bytes() + on_gpu


def cuda_memory(device: torch.device) -> Memory:
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    # What the caching allocator holds unused is free too.
    reachable = min(allowed, free + torch.cuda.memory_reserved(device))
    return Memory(reachable - torch.cuda.memory_allocated(device), allowed)


def host_memory() -> Memory:
    """The tightest of the machine's memory and the limits of the process's cgroup and its parents."""
    machine = _read_table(_PROC / "meminfo")
    bounds = [Memory(machine["MemAvailable:"] << 10, machine["MemTotal:"] << 10), *_cgroup_bounds()]
    return Memory(min(bound.free for bound in bounds), min(bound.total for bound in bounds))


def _cgroup_bounds() -> Iterator[Memory]:
    try:
        memberships = (_PROC / "self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers == "":
            root, names = _CGROUPS, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            root = _CGROUPS / "memory"
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        # In a container the path may be the host's, with the container's own group mounted at the root.
        group = Path(path.lstrip("/"))
        for directory in (group, *group.parents):
            if bound := _read_cgroup(root / directory, *names):
                yield bound


def _read_cgroup(group: Path, limit_file: str, usage_file: str, cache_key: str) -> Memory | None:
    try:
        limit = int((group / limit_file).read_text())
        usage = int((group / usage_file).read_text())
        droppable = _read_table(group / "memory.stat").get(cache_key, 0)
    except (OSError, ValueError):  # No such group, or its limit is "max".
        return None
    return Memory(limit - usage + droppable, limit)


def _read_table(path: Path) -> dict[str, int]:
    return {row[0]: int(row[1]) for row in map(str.split, path.read_text().splitlines())}
