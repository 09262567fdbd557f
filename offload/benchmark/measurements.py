"""Reads this process's disk traffic and gradients, and resets its peak memory."""

import contextlib
import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray


class DiskTraffic(NamedTuple):
    """The bytes that Linux has sent to storage and fetched from it. Reads from the page cache don't count."""

    written: int
    read: int


def disk_traffic() -> DiskTraffic:
    """Returns this process's totals, or zeros if the kernel doesn't count them."""
    try:
        fields = dict(line.split(":") for line in Path("/proc/self/io").read_text().splitlines())
        return DiskTraffic(int(fields["write_bytes"]), int(fields["read_bytes"]))
    except (OSError, KeyError):
        return DiskTraffic(0, 0)


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with contextlib.suppress(OSError):  # Some sandboxes refuse. The peak then includes start-up.
            Path("/proc/self/clear_refs").write_text("5")


def gradient_digest(model: torch.nn.Module) -> str:
    """Returns a hash that is equal for two models only if every bit of every gradient is."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            digest.update(name.encode())
            digest.update(parameter.grad.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def gradient_values(model: torch.nn.Module) -> list[NDArray[np.float32]]:
    """Returns the gradients as arrays, which a pipe carries without shared memory."""
    return [weight.grad.float().cpu().numpy() for weight in model.parameters() if weight.grad is not None]
