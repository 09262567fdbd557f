"""The ways that bytes travel, and the choice among them."""

from typing import Any

import torch

from offload.backends.host import HostBackend
from offload.backends.protocol import Backend, Transfer
from offload.backends.staged import StagedBackend
from offload.config import Config
from offload.errors import Notices, OffloadError
from offload.scratch import Scratch

__all__ = ["Backend", "Transfer", "check_backend", "open_backend"]


def check_backend(config: Config) -> str:
    """Raises if the backend that was asked for by name can't run. Returns its name until a device is known."""
    if config.backend not in ("auto", "native"):
        raise OffloadError(f"backend={config.backend!r} is not available")
    return "native"


def open_backend(config: Config, device: torch.device, scratch: Scratch, notices: Notices) -> Backend[Any]:
    checksum = config.checksum is not False
    if device.type == "cpu":
        return HostBackend(scratch, checksum)
    return StagedBackend(device, scratch, checksum, notices)
