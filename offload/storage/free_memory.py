"""How much memory a device has, and how much of it this process can still take."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from offload import _native

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_NODES = Path("/sys/devices/system/node")
# Of memory that the GPU shares with the host. Running out of that gets a process killed, with no exception.
_SYSTEM_SHARE = 0.05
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


def has_allocator_statistics() -> bool:
    """A pluggable allocator, such as RMM's, has none."""
    return torch.cuda.get_allocator_backend() in ("native", "cudaMallocAsync")


def shares_host_memory(device: torch.device) -> bool:
    """Whether the GPU has no memory of its own, as on DGX Spark and Jetson."""
    return bool(torch.cuda.get_device_properties(device).is_integrated)


def cuda_usage(device: torch.device) -> Usage:
    """Torch's allocated memory. Without statistics, all that is taken on the GPU, by anyone."""
    if not has_allocator_statistics():
        free, total = _driver_memory(device)
        return Usage(total - free, total - free)
    allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return Usage(allocated["current"], allocated["peak"])


def cuda_bytes_ever_allocated(device: torch.device) -> int:
    """0 if the allocator doesn't count them."""
    if not has_allocator_statistics():
        return 0
    return int(torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["allocated"])


def cuda_fragmented_bytes(device: torch.device) -> int:
    """Free pieces of segments that are partly in use. They can't be joined for a larger tensor."""
    return int(torch.cuda.memory_stats_as_nested_dict(device)["inactive_split_bytes"]["all"]["current"])


def allocated_bytes() -> int:
    """What this process is known to have allocated, on the host and on its current GPU together."""
    is_known = torch.cuda.is_initialized() and has_allocator_statistics()
    return _native.allocated_bytes() + (torch.cuda.memory_allocated() if is_known else 0)


def cuda_memory(device: torch.device) -> Memory:
    free, total = _driver_memory(device)
    if not has_allocator_statistics():
        return Memory(free, total)
    # Under cudaMallocAsync, a fraction that nobody has set is in the billions.
    allowed = int(total * min(1.0, torch.cuda.get_per_process_memory_fraction(device)))
    # What the caching allocator holds unused is free too.
    reachable = min(allowed, free + torch.cuda.memory_reserved(device))
    return Memory(reachable - torch.cuda.memory_allocated(device), allowed)


def host_memory() -> Memory:
    """The tightest of the machine's memory and the limits of the process's cgroup and its parents."""
    bounds = [_machine_memory(), *_cgroup_bounds()]
    return Memory(min(bound.free for bound in bounds), min(bound.total for bound in bounds))


def _driver_memory(device: torch.device) -> Memory:
    free, total = torch.cuda.mem_get_info(device)
    if not shares_host_memory(device):
        return Memory(free, total)
    # There the driver counts the page cache as taken, and knows nothing of cgroups.
    host = host_memory()
    return Memory(max(0, host.free - int(host.total * _SYSTEM_SHARE)), min(total, host.total))


def _machine_memory() -> Memory:
    """Without NUMA nodes that have no processor, which is how GH200 shows its GPU's memory to the system."""
    machine = _read_table(_PROC / "meminfo")
    free, total = machine["MemAvailable:"], machine["MemTotal:"]
    for node in _NODES.glob("node[0-9]*"):
        with contextlib.suppress(OSError):
            if not (node / "cpulist").read_text().strip():
                on_node = _read_table(node / "meminfo", skipped_columns=2)
                free, total = free - on_node["MemFree:"], total - on_node["MemTotal:"]
    return Memory(max(0, free) << 10, total << 10)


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


def _read_table(path: Path, skipped_columns: int = 0) -> dict[str, int]:
    rows = (line.split()[skipped_columns:] for line in path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows if row}
