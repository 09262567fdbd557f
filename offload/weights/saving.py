"""Lets other libraries save a streamed model one weight at a time.

safetensors wants the addresses of all of a file's tensors at once, and Lightning builds a whole checkpoint in
memory. Once a model is streamed, their functions are wrapped. The wrappers write the same files, and pass on
every call that has nothing to do with streamed weights. `evicted.py` takes care of `torch.save`.
"""

import contextlib
import functools
import json
import os
import sys
import uuid
import zipfile
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from offload.model.contents import leaves_of
from offload.weights.evicted import is_evicted, location_of, read_only_values
from offload.weights.pool import all_pools

_wrappers: set[object] = set()


def patch_savers() -> None:
    """Wraps the savers for the rest of the process's life. That needs Lightning to be imported already."""
    original = find_spec("safetensors") and import_module("safetensors.torch").save_file
    if original and original not in _wrappers:
        wrapper = _wrap(original, _save_safetensors)
        # transformers, accelerate and users' scripts have imported the function by name.
        for module in list(sys.modules.values()):
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if value is original:
                    setattr(module, name, wrapper)
    for package in ("lightning.fabric", "lightning_fabric"):
        plugin = getattr(sys.modules.get(f"{package}.plugins.io.torch_io"), "TorchCheckpointIO", None)
        if plugin and plugin.save_checkpoint not in _wrappers:
            plugin.save_checkpoint = _wrap(plugin.save_checkpoint, _save_for_lightning)
            plugin.load_checkpoint = _wrap(plugin.load_checkpoint, _load_for_lightning)


def _wrap(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    _wrappers.add(wrapper)
    return wrapper


def _save_safetensors(
    original: Callable[..., None], tensors: dict[str, Tensor], filename: Any, metadata: Any = None
) -> None:
    """The file is the length of a JSON header, the header, and then each tensor's bytes."""
    if not any(map(is_evicted, leaves_of(tensors))):
        return original(tensors, filename, metadata)
    from safetensors.torch import save

    # A file with one element of each tensor shows the order and the dtypes' names that the library uses.
    sample = save(
        {name: torch.empty(1, dtype=each.dtype, device="cpu") for name, each in tensors.items()}, metadata
    )
    header, end = json.loads(sample[8 : 8 + int.from_bytes(sample[:8], "little")]), 0
    names = sorted(tensors, key=lambda name: header[name]["data_offsets"])
    for name in names:
        shape, start, end = list(tensors[name].shape), end, end + tensors[name].nbytes
        shape[-1:] = [
            size * header[name]["shape"][0] for size in shape[-1:]
        ]  # An element of fp4 counts as two.
        header[name].update(shape=shape, data_offsets=[start, end])
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    with _replacing(filename) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        # A storage may have many views, such as one for each expert, and is read once for all of them.
        for name in sorted(names, key=lambda name: _storage_key(tensors[name])):
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write(read_only_values(tensors[name]).cpu().reshape(-1).view(torch.uint8).numpy().data)


def _storage_key(tensor: Tensor) -> int:
    return id(location_of(tensor).stored) if is_evicted(tensor) else 0


def _save_for_lightning(
    original: Callable[..., None], plugin: Any, checkpoint: Any, path: Any, storage_options: Any = None
) -> None:
    if "://" in str(path) or storage_options or not _is_any_model_streamed():
        return original(plugin, checkpoint, path, storage_options)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with _replacing(path) as file:
        torch.save(checkpoint, file)


def _load_for_lightning(
    original: Callable[..., Any], plugin: Any, path: Any, *args: Any, **kwargs: Any
) -> Any:
    """Maps the file, so that each weight is read only while it is copied into the model."""
    if (
        args
        or kwargs.keys() - {"weights_only"}
        or not (zipfile.is_zipfile(path) and _is_any_model_streamed())
    ):
        return original(plugin, path, *args, **kwargs)
    return torch.load(path, map_location="cpu", mmap=True, **kwargs)


def _is_any_model_streamed() -> bool:
    return any(pool.weights for pool in all_pools())


@contextlib.contextmanager
def _replacing(path: Any) -> Iterator[IO[bytes]]:
    """Yields a new file that replaces `path` once it is complete. The old one may still be mapped."""
    temporary = Path(f"{os.fspath(path)}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
