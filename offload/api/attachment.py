"""`attach`: offloading for a loop that someone else wrote, and all the options that need the model."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import nn

from offload._torch.modules import OUTSIDE_HOOKS
from offload.api.bypass import BypassAlarm
from offload.api.offloader import Offloader, open_offloader
from offload.api.patch import ModelPatch
from offload.auto.weights import crowds_memory
from offload.errors import ConfigError
from offload.model.hugging_face import entry_points
from offload.model.layers import choose_layers, find_layers
from offload.model.wrapping import Forward, Wrapping, unwrap_copy
from offload.options import (
    File,
    Layers,
    ModelConfig,
    Size,
    Switch,
    explains_unknown_keywords,
    given_options,
    is_given,
    parse_with_model,
)
from offload.paths import Directories
from offload.report.report import Report
from offload.stats import Stats
from offload.weights.candidates import all_tensors_in
from offload.weights.evicted import is_evicted
from offload.weights.pool import all_pools, bring_back_tensors, weight_in_any_pool


class _Nesting(threading.local):
    def __init__(self) -> None:
        self.inside = False  # Torch 2.11's Dynamo would read a default on the class in place of this.


class Attachment:
    """The handle that `attach` returns. As a context manager, it calls `remove()` at the end of its block."""

    def __init__(
        self, module: nn.Module, offloader: Offloader, for_model: ModelConfig, entries: Sequence[nn.Module]
    ) -> None:
        """Calls of the `entries` run inside the offloader. With none, the caller enters it."""
        run = offloader._run
        # First, so that a model with no layers keeps its earlier attachment.
        patches = run is not None and for_model.changes_model
        layers = choose_layers(module, for_model.layers, for_model.needs_layers) if patches else []
        # Before an earlier attachment is removed, which would bring all of its weights back at once.
        streamer, counters, is_optional = None, offloader._counters, for_model.stream_weights == "auto"
        if run and layers and for_model.stream_weights:
            if not is_optional or _is_streamed(module) or crowds_memory(module, layers, run.engine.config):
                streamer = run.stream_weights(module, layers, counters, is_optional)
        elif run:
            bring_back_tensors(all_tensors_in(module) if all_pools() else ())
        _detach_all_from(module)
        self._outlives_trainer = False
        self._module = weakref.ref(module)
        self._offloader = offloader
        self._nesting = _Nesting()
        self._patch = ModelPatch(module, layers, for_model, run, streamer, counters) if patches else None
        self._wrappings = [Wrapping(entry, self._around_forward, is_idle=self._is_idle) for entry in entries]
        self._bypass_alarm = BypassAlarm(module, run) if run and entries else None
        self._first_call: Wrapping | None = (
            Wrapping(module, self._around_first_call, OUTSIDE_HOOKS, is_idle=lambda: True)
            if run and entries
            else None
        )
        if run:
            run.inventory.add_model(module, layers)
        _attachments.add(self)

    @property
    def stats(self) -> Stats:
        """A frozen snapshot of the counters, over every forward so far."""
        return self._offloader.stats

    @property
    def report(self) -> Report | None:
        """What the peak of the first steps was made of, and what would help. `None` before a backward."""
        return self._offloader.report

    def remove(self) -> None:
        """Leaves the module as it was. Backward still works on the graphs that exist.

        `stats` and `report` stay readable, and a second call does nothing.

        Raises:
            OffloadError: Streamed weights don't fit in memory. The module then stays attached, and works.
        """
        for other in list(_attachments):
            trained = other._module() if other._outlives_trainer else None
            if trained is not None and self._module() in set(trained.modules()):
                other._remove()
        self._remove()

    def _remove(self) -> None:
        if self._patch and self._patch.streamer:
            self._patch.streamer.bring_back()
        self._disarm_alarm()
        while self._wrappings:
            self._wrappings.pop().remove()
        if self._patch:
            self._patch.remove()
        self._patch = None
        _attachments.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _end_training(self) -> None:
        """Removes a trainer's attachment, unless its streamed weights or an evaluation may not fit without.

        That one stays until `remove` is called on it, or on any other handle for the module or a part of it.
        """
        if self._patch and (self._patch.streamer or self._patch.has_tiles):
            self._outlives_trainer, self._patch.handle = True, self
        else:
            self._remove()

    def _release(self, modules: set[nn.Module]) -> None:
        """Leaves these modules to a newer attachment."""
        if self._module() in modules:
            self._remove()
        if self._patch and self._patch.layers and modules.issuperset(self._patch.layers):
            self._patch.remove()
        for wrapping in reversed([*(self._patch.wrappings if self._patch else ()), *self._wrappings]):
            if wrapping.module in modules:
                wrapping.remove()

    def _disarm_alarm(self) -> None:
        if self._bypass_alarm:
            self._bypass_alarm.disarm()
        # It holds the module, which a handle that is kept must not.
        first_call, self._first_call = self._first_call, None
        if first_call:
            first_call.remove()

    def _around_first_call(self, module: nn.Module, call: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        """A trainer may assign new `forward`s between `attach` and its first step, as it does for Liger."""
        for wrapping in (*(self._patch.wrappings if self._patch else ()), *self._wrappings):
            wrapping.reinstall_if_replaced()
        if self._patch:
            self._patch.follow_compiled_parts()
        return call(*args, **kwargs)

    def _is_idle(self) -> bool:
        return self._nesting.inside or not torch.is_grad_enabled()

    def _around_forward(self, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_idle():
            return forward(*args, **kwargs)
        self._disarm_alarm()
        self._nesting.inside = True
        try:
            with self._offloader:
                return forward(*args, **kwargs)
        finally:
            self._nesting.inside = False


_attachments: weakref.WeakSet[Attachment] = weakref.WeakSet()


def _detach_all_from(model: nn.Module) -> None:
    modules = set(model.modules())
    for attachment in list(_attachments):
        attachment._release(modules)
    for module in modules:
        unwrap_copy(module)


def still_streaming(module: nn.Module, options: Mapping[str, object], for_model: ModelConfig) -> ModelConfig:
    """Turns `stream_weights` on for a model that is streamed already, unless the user has turned it off."""
    is_open = not (for_model.stream_weights or is_given("stream_weights", options))
    if is_open and _is_streamed(module) and (for_model.layers or find_layers(module)):
        return replace(for_model, stream_weights=True)
    return for_model


def _is_streamed(module: nn.Module) -> bool:
    tensors = all_tensors_in(module) if all_pools() else ()
    return any(is_evicted(each) or weight_in_any_pool(each) for each in tensors)


@explains_unknown_keywords
def attach(
    module: nn.Module,
    path: Directories = None,
    *,
    auto: Switch = None,
    memory: Size = None,
    recompute: str | None = None,
    tile: Switch | int = None,
    tile_layers: Switch = None,
    layers: Layers = None,
    stream_weights: Switch = None,
    keep: Size = None,
    host: Size = None,
    disk: Size = None,
    min_bytes: Size = None,
    backend: str | None = None,
    checksum: Switch = None,
    max_write_rate: Size = None,
    trace: File = None,
    enabled: Switch = None,
) -> Attachment:
    """Runs each forward of `module` inside `to_ssd`, until `remove()` is called.

        handle = offload.attach(model, "/mnt/nvme", auto=True)
        train(model)
        print(handle.report)

    It replaces any earlier `attach` of the module or its parts. A deep copy of the module is offloaded too,
    under the same handle. A pickled one loads as a plain module.

    A size is a number of bytes, or text such as "8GiB". An option left at `None` comes from
    `$OFFLOAD_<NAME>`, else from its default.

    Args:
        module: The model.
        path: A directory, or a sequence with one per drive, created if missing. `None` means `$OFFLOAD_DIR`,
            else a folder in the user's cache.
        auto: Choose whatever makes the step fit. It means "auto" for each of `memory`, `recompute`, `tile`,
            `tile_layers`, `stream_weights` and `host` that isn't given. No bit of the result changes, unless
            the step wouldn't fit without tiles. A warning then says so.
        memory: Target for the step's peak: a size, a share such as "90%", or "auto". It sets `keep`.
        recompute: What the repeated layers compute again in backward: "none" (the default), "cheap",
            "all_but_attention", "all", or "auto" for the fastest mix within `memory`.
        tile: Run MLPs, norms and the loss head a tile of tokens at a time: `True`, the tokens in a tile,
            "head" for the head alone, or "auto" for only where the step wouldn't fit. Results are then equal
            up to rounding.
        tile_layers: Run whole layers in tiles, attention included, for the lowest peak: `True` or "auto". It
            turns `tile` on, and needs `recompute` to be "all_but_attention", "all" or "auto".
        layers: The repeated layers, as modules, classes or the names of classes. By default they are found.
        stream_weights: Keep the layers' frozen weights on the drives, and read them ahead of their use:
            `True`, or "auto" for only if they crowd the step out. It is on by default for a model that is
            streamed already, as after `load_to_ssd`. It also takes over a `device_map` with "disk". `memory`
            and `host` hold the layers that fit.
        keep: Saved activations that may stay on each device: a size, or "auto". By default none.
        host: Pinned RAM for the newest activations that leave a GPU: a size, or "auto" to pin up to half of
            the free RAM as it is needed. By default none.
        disk: Cap on the process's scratch space. What doesn't fit stays in memory.
        min_bytes: Smaller storages stay in memory. By default 256 KiB.
        backend: What carries the bytes: "auto" (the default), "native", "kvikio" or "dali".
        checksum: Verify what comes back from the drive. By default, wherever it passes through the host.
        max_write_rate: Cap on the process's writes, such as "500MB/s".
        trace: File for a timeline that Perfetto opens.
        enabled: `False` turns offloading off.

    Returns:
        A handle with `stats`, `report` and `remove()`. It is also a context manager.

    Raises:
        ConfigError: An option is wrong, a directory can't be used, or the model has no repeated layers.
        OffloadError: The backend can't run here. Backward raises it too, where it can't be exact.
    """
    options = given_options(locals())
    if not isinstance(module, nn.Module):
        raise ConfigError(f"attach needs a torch.nn.Module first, and got {type(module).__name__}")
    if getattr(module.forward, "__func__", None) is nn.Module.forward:
        raise ConfigError(f"{type(module).__name__} has no forward; attach the module that calls its parts")
    if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
        raise ConfigError("DataParallel computes on threads of its own; use DistributedDataParallel")
    config, for_model = parse_with_model(path, options)
    for_model = still_streaming(module, options, for_model)
    entries = entry_points(module) if for_model.changes_model else [module]
    return Attachment(module, open_offloader(config, for_model), for_model, entries)
