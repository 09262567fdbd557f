"""Lets `torch.save` write a tensor whose bytes are fetched only when their turn comes."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

_placeholders: weakref.WeakValueDictionary[object, torch.UntypedStorage] = weakref.WeakValueDictionary()


def reduce_lazily(tensor: torch.Tensor, nbytes: int, fetch: Callable[[], torch.UntypedStorage]) -> Any:
    """Returns what `__reduce_ex__` would for a plain tensor. Tensors with equal `fetch` share a storage.

    The storage is a placeholder on the meta device. `torch.save` records `_fake_device` as its device, and
    calls its `cpu` just before it writes the bytes.
    """
    storage = _placeholders.setdefault(fetch, torch.UntypedStorage(nbytes, device="meta"))
    vars(storage).update(cpu=lambda: fetch().cpu(), _fake_device=tensor.device)
    view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return torch._utils._rebuild_tensor_v3, (storage, *view, False, OrderedDict(), tensor.dtype)
