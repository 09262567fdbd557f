"""Learns which other CUDA streams use a storage, so that its download can wait for them.

A program that uses a tensor on a side stream tells torch's allocator with `record_stream`, and may then drop
the tensor while that stream is still writing to it. The allocator doesn't share what it was told.
"""

import functools

import torch

from offload._torch import observe_record_stream

_ATTRIBUTE = "_offload_streams"


@functools.cache
def watch_record_stream() -> None:
    """For the rest of the process's life."""
    observe_record_stream(_note_stream)


def recorded_streams(storage: torch.UntypedStorage) -> tuple[int, ...]:
    """The handles of the streams that `record_stream` has named for this storage."""
    return getattr(storage, _ATTRIBUTE, ())


def _note_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    if not tensor.is_cuda or tensor.layout is not torch.strided or stream.device != tensor.device:
        return
    identity = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
    handle = torch.cuda.Stream(**identity).cuda_stream
    storage = tensor.untyped_storage()
    if handle not in recorded_streams(storage):
        setattr(storage, _ATTRIBUTE, (*recorded_streams(storage), handle))
