"""A variant is one way to train: where saved activations go, and what is recomputed. Each has a name."""

import contextlib
import os
import re
import resource
import tempfile
import weakref
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

from offload.api.attachment import Attachment, attach
from offload.api.offloader import Offloader, shared_offloader
from offload.benchmark.workloads import checkpoint_layers, enable_checkpointing
from offload.errors import ConfigError
from offload.model.layers import find_layers
from offload.options import OPTIONS, Config, ModelConfig, parse_with_model
from offload.parsers import parse_named
from offload.sizes import parse_large_size
from offload.stats import Reason

ForwardContext = contextlib.AbstractContextManager[object]
"""A context manager that is entered around each forward pass."""


class _SavedFile:
    """A temporary file, which is closed when autograd drops this object."""

    def __init__(self, directory: str) -> None:
        self.file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class TorchSave(saved_tensors_hooks):
    """The usual do-it-yourself offloader: `torch.save` at pack, `torch.load` at unpack.

    It spares weights and small tensors as `to_ssd` does, and like it leaves nothing in the page cache, where
    activations would take RAM that no process is charged for.
    """

    def __init__(self, config: Config, model: nn.Module) -> None:
        super().__init__(self._pack, self._unpack)
        self._config = config
        self._weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
        self.bytes_written = self.bytes_read = 0
        # Each tensor is an open file with no name, so that a kill leaves nothing behind.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def _pack(self, tensor: Tensor) -> Tensor | _SavedFile:
        storage = tensor.untyped_storage()
        if storage.data_ptr() in self._weights or storage.nbytes() < self._config.min_bytes:
            return tensor.detach()
        saved = _SavedFile(self._config.directories[0])
        file = saved.file
        torch.save(tensor.detach(), file)
        file.flush()
        os.fdatasync(file.fileno())
        _drop_pages(file)
        self.bytes_written += storage.nbytes()
        return saved

    def _unpack(self, saved: Tensor | _SavedFile) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        saved.file.seek(0)
        tensor: Tensor = torch.load(saved.file)
        _drop_pages(saved.file)
        self.bytes_read += tensor.untyped_storage().nbytes()
        return tensor


def _drop_pages(file: IO[bytes]) -> None:
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _in_memory(config: Config, model: nn.Module) -> ForwardContext:
    return contextlib.nullcontext()


def _on_cpu(config: Config, model: nn.Module) -> ForwardContext:
    return save_on_cpu(pin_memory=True)


def _to_ssd(config: Config, model: nn.Module) -> ForwardContext:
    return shared_offloader(config)


class Variant(NamedTuple):
    forward_context: Callable[[Config, nn.Module], ForwardContext]
    checkpointed: bool = False
    options: Mapping[str, str] | None = None
    """If given, `attach` is called with these options, and does the offloading."""
    checkpointed_layers: int = 0
    """If given, only this many layers are checkpointed, from the first on."""
    transformers_offload: bool = False
    """Whether transformers' checkpointing gets `offload=True`, which copies the layers' inputs to RAM."""

    @property
    def needs_gpu(self) -> bool:
        return self.forward_context is _on_cpu or self.transformers_offload

    @property
    def uses_offload(self) -> bool:
        return self.forward_context is _to_ssd or self.options is not None

    @property
    def uses_disk(self) -> bool:
        return self.uses_offload or self.forward_context is TorchSave

    @property
    def has_memory_target(self) -> bool:
        """Such a variant writes only what doesn't fit, which may be nothing."""
        return self.options is not None and not {"memory", "auto"}.isdisjoint(
            [*self.options, *self.options.values()]
        )

    def model_options(self, config: Config) -> ModelConfig:
        """Returns what `attach` will do to the model. Raises ConfigError if an option is wrong."""
        if self.options is None:
            return ModelConfig()
        return parse_with_model(config.directories, self._all_options(config))[1]

    def attach_to(self, model: nn.Module, config: Config, in_use: int = 0) -> Attachment | None:
        """A `memory` with a plus sign, such as "+2GiB", is that much more than the bytes `in_use`."""
        if self.options is None:
            return None
        return attach(model, config.directories, **self._all_options(config, in_use))

    def apply_checkpointing(self, model: nn.Module) -> None:
        if self.checkpointed:
            enable_checkpointing(model, **({"offload": True} if self.transformers_offload else {}))
        layers = find_layers(model) if self.checkpointed_layers else []
        if self.checkpointed_layers > len(layers):
            raise ConfigError(f"checkpoint={self.checkpointed_layers}: the model has {len(layers)} layers")
        checkpoint_layers(layers[: self.checkpointed_layers])

    def _all_options(self, config: Config, in_use: int = 0) -> dict[str, Any]:
        defaults = Config(config.directories)
        shared = {
            name: value for name in OPTIONS if (value := getattr(config, name)) != getattr(defaults, name)
        }
        # Only the variant's name decides what is done to the model, and no OFFLOAD_* variable does.
        options: dict[str, Any] = dict(self.options or {})
        if options.get("memory", "").startswith("+"):
            options["memory"] = in_use + (parse_named("memory", options["memory"][1:], parse_large_size) or 0)
        has_tiles = options.get("tile_layers", False)
        off = {"recompute": "none", "tile": has_tiles, "tile_layers": False, "stream_weights": False}
        return {"auto": False} | ({} if "auto" in options else off) | shared | options


VARIANTS = {
    "plain": Variant(_in_memory),
    "checkpoint": Variant(_in_memory, checkpointed=True),
    "torch-save": Variant(TorchSave),
    "save-on-cpu": Variant(_on_cpu),
    "checkpoint+save-on-cpu": Variant(_on_cpu, checkpointed=True),
    "checkpoint+transformers-offload": Variant(_in_memory, checkpointed=True, transformers_offload=True),
    "offload": Variant(_to_ssd),
    "checkpoint+offload": Variant(_to_ssd, checkpointed=True),
}


def variant_named(name: str) -> Variant:
    """`name` is in `VARIANTS`, or "checkpoint=N", or options of `attach`: "recompute=auto,memory=2GiB"."""
    if name in VARIANTS:
        return VARIANTS[name]
    if some := re.fullmatch(r"checkpoint=([1-9][0-9]{0,5})", name):
        return Variant(_in_memory, checkpointed_layers=int(some[1]))
    pairs = [part.partition("=") for part in name.split(",")]
    if name.startswith("checkpoint=") or not all(key.strip() and value.strip() for key, _, value in pairs):
        raise ConfigError(
            f"--variant {name!r}: expected one of {', '.join(VARIANTS)}, checkpoint=N for N layers, or "
            "options of attach, such as recompute=auto,memory=2GiB"
        )
    return Variant(_in_memory, options={key.strip(): value.strip() for key, _, value in pairs})


class Traffic(NamedTuple):
    """The bytes that a variant has moved, by its own count, and how long computation has waited for them."""

    bytes_written: int = 0
    bytes_read: int = 0
    stall_seconds: float | None = None
    """Only offload measures this."""
    bytes_to_ram: int = 0
    """Activations that offload moved from a GPU to `host`."""

    def since(self, before: "Traffic") -> "Traffic":
        return Traffic._make(
            now if now is None else now - (then or 0) for now, then in zip(self, before, strict=True)
        )


def traffic_of(offloader: ForwardContext | Attachment | None) -> Traffic:
    if isinstance(offloader, Offloader | Attachment):
        stats = offloader.stats
        bytes_read, to_ram = stats.bytes_read + stats.weight_bytes_read, stats.bytes_kept.get(Reason.HOST, 0)
        return Traffic(stats.bytes_written, bytes_read, stats.stall_seconds, to_ram)
    if isinstance(offloader, TorchSave):
        return Traffic(offloader.bytes_written, offloader.bytes_read)
    return Traffic()
