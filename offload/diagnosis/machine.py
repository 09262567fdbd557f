"""The checks on the machine and its libraries."""

import resource
from typing import Any

import torch

from offload import _native
from offload._torch import self_check
from offload.config import Config
from offload.diagnosis.finding import Finding, Status
from offload.engine.devices import open_device, wait_for
from offload.errors import OffloadError, PendingWarnings
from offload.sizes import format_size
from offload.storage import Backend, check_backend, open_backend
from offload.storage.extras import DALI, KVIKIO, Extra
from offload.storage.scratch import Scratch

_CPU = torch.device("cpu")
_STAGING_BYTES = _native.WORKERS_PER_DRIVE * _native.CHUNK_BYTES


def current_gpu() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def check_machine(gpu: torch.device | None, directory: str | None) -> list[Finding]:
    """Each backend that is there makes a round trip through `directory`, if there is a usable one."""
    return [
        _torch(),
        _gpu(gpu, directory),
        _locked_memory(gpu),
        _allocator(gpu),
        _library(KVIKIO, gpu, directory),
        _library(DALI, gpu or _CPU, directory),
    ]


def _torch() -> Finding:
    try:
        self_check()
    except OffloadError as error:
        return Finding("torch", Status.ERROR, str(error), "Install a torch that `pip check` accepts.")
    return Finding("torch", Status.OK, str(torch.__version__))


def _gpu(gpu: torch.device | None, directory: str | None) -> Finding:
    if gpu is None:
        fix = (
            "check `nvidia-smi` and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "install torch for CUDA"
        )
        return Finding("gpu", Status.ABSENT, "none; CPU tensors are offloaded", f"To use a GPU, {fix}.")
    detail = (
        f"{torch.cuda.get_device_name(gpu)} ({torch.cuda.device_count()} seen), CUDA {torch.version.cuda}"
    )
    if directory and (failure := _try_backend("native", gpu, directory)):
        return Finding("gpu", Status.WARNING, f"{detail}: {failure}", "Check the driver with `nvidia-smi`.")
    return Finding("gpu", Status.OK, detail)


def _locked_memory(gpu: torch.device | None) -> Finding:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return Finding("locked_memory", Status.OK, "unlimited")
    if gpu is None or limit >= _STAGING_BYTES:
        return Finding("locked_memory", Status.OK, f"limit {format_size(limit)}", value=limit)
    detail = f"limit {format_size(limit)}, and staging pins {format_size(_STAGING_BYTES)} for each drive"
    remedy = "If pinning fails, run `ulimit -l unlimited`, or start Docker with `--ulimit memlock=-1`."
    return Finding("locked_memory", Status.WARNING, detail, remedy, limit)


def _allocator(gpu: torch.device | None) -> Finding:
    if not _native.heap_hoards_freed_memory():
        return Finding("allocator", Status.OK, "not glibc's")
    if gpu is not None:
        return Finding("allocator", Status.OK, "glibc, which matters only to CPU tensors")
    detail = "glibc, where handing freed pages back slows CPU training"
    return Finding(
        "allocator", Status.WARNING, detail, "Preload tcmalloc: LD_PRELOAD=libtcmalloc_minimal.so.4"
    )


def _library(extra: Extra, device: torch.device | None, directory: str | None) -> Finding:
    if not extra.is_installed():
        return Finding(extra.backend, Status.ABSENT, "not installed", extra.how_to_install())
    try:
        version = extra.load().__version__
    except OffloadError as error:
        return Finding(
            extra.backend, Status.WARNING, f"does not load: {error.__cause__}", extra.how_to_install()
        )
    if device is None:
        return Finding(extra.backend, Status.ABSENT, f"{version}, but it needs a GPU", "Use backend='auto'.")
    if directory is None:
        return Finding(extra.backend, Status.OK, f"{version}, not tried")
    if failure := _try_backend(extra.backend, device, directory):
        return Finding(extra.backend, Status.WARNING, f"{version}: {failure}", "Use backend='auto'.")
    return Finding(extra.backend, Status.OK, f"{version}, round trip from {device} passed")


def _try_backend(name: str, device: torch.device, directory: str) -> str | None:
    """Returns what went wrong."""
    config = Config((directory,), backend=name)
    try:
        check_backend(config)
        backend = open_backend(config, device, Scratch([directory]), PendingWarnings())
        intact = _survives_round_trip(backend, device)
    except (OSError, RuntimeError) as error:
        return str(error)
    backend.rest()  # Its files go now, instead of soon.
    return None if intact else "other bytes came back than were written"


def _survives_round_trip(backend: Backend[Any], device: torch.device) -> bool:
    expected = torch.arange(_native.PAGE, dtype=torch.int32, device="cpu")
    after = [open_device(device).current_stream()]
    write, record = backend.write(expected.to(device, copy=True).untyped_storage(), after)
    read, storage = backend.read(record, after)
    for transfer in (write, read):
        transfer.start(0)
        wait_for(transfer)
        transfer.check()
    return torch.equal(torch.empty(0, dtype=expected.dtype, device=device).set_(storage).cpu(), expected)
