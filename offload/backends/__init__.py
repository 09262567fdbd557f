"""The ways that bytes travel, and the choice among them."""

from typing import Any

import torch

from offload.backends.host import HostBackend
from offload.backends.protocol import Backend, Transfer
from offload.backends.staged import StagedBackend
from offload.config import Config
from offload.errors import Notices
from offload.scratch import Scratch

__all__ = ["Backend", "Transfer", "open_backend"]


def open_backend(config: Config, device: torch.device, scratch: Scratch, notices: Notices) -> Backend[Any]:
    checksum = config.checksum is not False
    if device.type == "cpu":
        return HostBackend(scratch, checksum)
    return StagedBackend(device, scratch, checksum, notices)
