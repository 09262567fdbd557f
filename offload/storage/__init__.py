"""The ways that bytes travel, and the choice among them. Importing this loads neither kvikio nor DALI."""

from typing import Any

import torch

from offload.errors import ConfigError, PendingWarnings
from offload.options import Config
from offload.storage.cpu import CpuBackend
from offload.storage.cuda import CudaBackend
from offload.storage.dali.backend import DaliBackend
from offload.storage.extras import DALI, KVIKIO
from offload.storage.kvikio import gpudirect
from offload.storage.kvikio.backend import KvikioBackend, Mode
from offload.storage.kvikio.file import requested_mode
from offload.storage.kvikio.opening import refuse_if_stuck
from offload.storage.protocol import Backend, Transfer
from offload.storage.scratch import Scratch

__all__ = ["Backend", "Transfer", "check_backend", "open_backend"]


def check_backend(config: Config) -> str:
    """Raises if a backend that was asked for by name can't run. Returns its name until a device is known."""
    if config.backend == "kvikio":
        if config.checksum:
            raise ConfigError(
                "checksum=True can't be used with backend='kvikio', whose bytes bypass the host. "
                "Leave checksum out, or use backend='native'."
            )
        KVIKIO.load()
        if not torch.cuda.is_available():
            raise KVIKIO.refusal(
                "kvikio needs a GPU with its CUDA driver, and torch sees none",
                f"Use backend='auto' here. On a machine with a GPU: {KVIKIO.how_to_install()}",
            )
    elif config.backend == "dali":
        DALI.load()
    return "native" if config.backend == "auto" else config.backend


def open_backend(
    config: Config, device: torch.device, scratch: Scratch, warnings: PendingWarnings
) -> Backend[Any]:
    checksum = config.checksum is not False
    if config.backend == "dali":
        return DaliBackend(device, scratch, checksum)
    if device.type == "cpu":
        return CpuBackend(scratch, checksum)
    # Never by default: cuFile doesn't support programs that fork, as DataLoader does, and has no checksums.
    if config.backend == "kvikio":
        return KvikioBackend(device, scratch, _kvikio_mode(device, scratch))
    return CudaBackend(device, scratch, checksum, warnings)


def _kvikio_mode(device: torch.device, scratch: Scratch) -> Mode:
    refuse_if_stuck()
    if not any(gpudirect.obstacles(device, drive.directory) for drive in scratch.drives):
        return Mode.GPUDIRECT
    return Mode.CUFILE if requested_mode() == "OFF" else Mode.COMPATIBILITY
