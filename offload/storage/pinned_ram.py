"""The pinned memory behind `host`: one budget for the process, whatever the offloaders and GPUs."""

import os
import weakref

import torch

from offload import _native
from offload.errors import ConfigError, PendingWarnings
from offload.options import Config
from offload.sizes import format_size
from offload.storage.free_memory import host_memory, shares_host_memory
from offload.storage.ram_pool import RamPool, Slab
from offload.storage.ram_tier import SharedRam

# From driver 580, registering 512 GiB or more in one call fails.
_MAX_SLAB_BYTES = 256 << 30
# "auto" takes at most this share of the free RAM, for all of the machine's GPUs together.
_AUTO_SHARE = 0.5
# It stops growing once less than this share of the machine's RAM would be left.
_SPARE_SHARE = 0.15

_by_process: weakref.WeakValueDictionary[int, SharedRam] = weakref.WeakValueDictionary()


def host_bytes(config: Config) -> int:
    """Returns the size that `host` stands for. "auto" is 0 wherever a RAM tier would gain nothing."""
    if config.host != "auto":
        return config.host
    if not (config.can_use_host and torch.cuda.is_available()):
        return 0
    processes = int(os.environ.get("LOCAL_WORLD_SIZE") or torch.cuda.device_count())
    return int(_AUTO_SHARE * host_memory().free / processes)


def shared_ram() -> SharedRam:
    """Returns the process's RAM tier as it is. It lasts while someone refers to it."""
    return _by_process.setdefault(os.getpid(), SharedRam(RamPool()))


def grow(shared: SharedRam, warnings: PendingWarnings, device: torch.device, nbytes: int) -> bool:
    """Pins `nbytes` more for `host="auto"`, and returns whether the machine could spare them."""
    free, total = host_memory()
    if free - nbytes < _SPARE_SHARE * total:
        return False
    try:
        shared.pool.slabs.append(_new_slab(min(nbytes, _MAX_SLAB_BYTES), asked=nbytes))
    except ConfigError:
        return False
    pin(shared, warnings, device)
    return True


def reserve_ram(nbytes: int) -> SharedRam:
    """The process's RAM tier, grown to at least `nbytes`. It lasts while someone refers to it.

    Raises ConfigError if the machine hasn't that much to spare.
    """
    nbytes = max(_native.PAGE, nbytes - nbytes % _native.PAGE)
    shared = shared_ram()
    with shared.lock:
        pool = shared.pool
        if nbytes > pool.capacity:
            # Pinned pages can't be swapped or dropped: asking for too many gets the process killed.
            if nbytes > (available := host_memory().free + pool.capacity):
                raise ConfigError(
                    f"host={format_size(nbytes)!r}: only {format_size(available)} of RAM is free"
                )
            if not pool.used():
                pool.slabs.clear()  # One large slab takes larger storages than two small ones.
            while missing := min(nbytes - pool.capacity, _MAX_SLAB_BYTES):
                pool.slabs.append(_new_slab(missing, asked=nbytes))
    return shared


def pin(shared: SharedRam, warnings: PendingWarnings, device: torch.device | None = None) -> None:
    """Without a `device`, it does nothing until CUDA has started: the process may not have its GPU yet."""
    if device is None and not torch.cuda.is_initialized():
        return
    gpu = torch.cuda.current_device() if device is None else device.index
    if shares_host_memory(torch.device("cuda", gpu)):
        raise ConfigError(
            f"`host` would free nothing, because {torch.cuda.get_device_name(gpu)} shares its memory with "
            "the host. Leave it out, and raise `keep` or `memory` instead."
        )
    with shared.lock:
        for slab in shared.pool.slabs:
            assert isinstance(slab.memory, _native.PinnedMemory)
            warn_if_unpinned("The RAM for `host`", slab.memory.pin(gpu), warnings)


def warn_if_unpinned(what: str, refusal: str, warnings: PendingWarnings) -> None:
    if refusal:
        warnings.add(
            "pinning",
            f"{what} could not be pinned ({refusal}), so copies to and from the GPU will be slower. "
            "Results stay exact. Free some host memory or lower `host`; WSL2 can pin only 1 to 2 GB.",
        )


def _new_slab(nbytes: int, asked: int) -> Slab:
    try:
        return Slab(_native.PinnedMemory(nbytes), nbytes)
    except (OSError, MemoryError) as error:
        raise ConfigError(
            f"host={format_size(asked)!r}: the system refuses that much RAM ({error})"
        ) from error
