"""The work on a GPU that a transfer must follow. Workers wait for it; the training thread never does."""

import errno
from collections.abc import Sequence

import torch

from offload._native import Barrier

# How far other streams may lag behind those that computed a tensor, before it is left in memory instead.
_PATIENCE_SECONDS = 10.0


def before_download(device: torch.device, streams: Sequence[int]) -> Barrier:
    """All that is queued on the device, on `streams` or any other. Raises OSError during a graph capture.

    A program may fill a saved tensor on a side stream, drop it, and wait for that stream only in backward.
    Plain PyTorch gets that right, and nothing tells us which stream it was.
    """
    if torch.cuda.is_current_stream_capturing():  # Marking all streams would ruin the capture.
        raise OSError(errno.EBUSY, "a CUDA graph is being captured")
    return Barrier(device.index, streams, _PATIENCE_SECONDS)


def before_upload(device: torch.device, streams: Sequence[int]) -> Barrier:
    """What is queued on `streams`, which may still use the memory that was just allocated there."""
    return Barrier(device.index, streams, None)
