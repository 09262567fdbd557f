"""Checks torch, the GPU, the memory allocator and the optional I/O libraries."""

import platform

import torch

from offload import _native
from offload._torch.checks import self_check
from offload.diagnosis.finding import Finding, Status
from offload.engine.drive_speed import BackendTimer
from offload.errors import OffloadError
from offload.options import Config
from offload.storage.extras import DALI, KVIKIO, Extra

_CPU = torch.device("cpu")


def current_gpu() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def check_machine(gpu: torch.device | None, directory: str | None) -> list[Finding]:
    """Runs the checks. Each installed backend also writes and reads back a page in `directory`, if given."""
    return [
        _torch(),
        _gpu(gpu, directory),
        _locked_memory(),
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


def _locked_memory() -> Finding:
    # `ulimit -l` doesn't matter: the driver pins memory without checking it.
    if "microsoft" in platform.release().lower():
        detail = "WSL2 can pin only 1 to 2 GB"
        return Finding("locked_memory", Status.WARNING, detail, "Keep `host` below that, or leave it out.")
    return Finding("locked_memory", Status.OK, "limited only by free RAM")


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
        return Finding(extra.backend, Status.ABSENT, f"{version}, not tried", "See GPU, above.")
    if directory is None:
        return Finding(extra.backend, Status.OK, f"{version}, not tried")
    if failure := _try_backend(extra.backend, device, directory):
        return Finding(extra.backend, Status.WARNING, f"{version}: {failure}", "Use backend='auto'.")
    return Finding(extra.backend, Status.OK, f"{version}, round trip from {device} passed")


def _try_backend(name: str, device: torch.device, directory: str) -> str | None:
    """Writes and reads back one page. Returns the error's message, or `None` if that worked."""
    try:
        timer = BackendTimer(Config((directory,), backend=name), device)
        timer.round_trip([torch.arange(_native.PAGE, device="cpu").to(device).untyped_storage()], verify=True)
    except RuntimeError as error:
        return str(error)
    timer.release_buffers()  # This closes its files at once.
    return None
