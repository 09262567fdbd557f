"""`attach`: offloading for a loop that someone else wrote, and all the options that need the model."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from offload.autograd.report import Report
from offload.config import ModelConfig, parse_with_model
from offload.errors import ConfigError
from offload.model.bypass import BypassAlarm
from offload.model.patch import ModelPatch, entry_points
from offload.model.wrapping import Forward, Wrapping
from offload.offloader import Offloader, offloader_for_model
from offload.paths import Directories
from offload.stats import Stats


class _Nesting(threading.local):
    inside = False


class Attachment:
    """The handle that `attach` returns."""

    def __init__(
        self,
        module: nn.Module,
        offloader: Offloader,
        _for_model: ModelConfig | None = None,
        _entries: Sequence[nn.Module] | None = None,
    ) -> None:
        """Calls of the `_entries` run inside the offloader. With none, the caller enters it."""
        self._offloader = offloader
        self._nesting = _Nesting()
        hooks = offloader._current_hooks()
        self._patch = None
        if _for_model and _for_model.changes_model and hooks:
            self._patch = ModelPatch(module, _for_model, offloader._current_hooks)
        if _entries is None:
            _entries = entry_points(module) if self._patch else [module]
        if hooks:
            hooks.recorder.add_model(module)
        self._wrappings = [Wrapping(entry, self._around_forward) for entry in _entries]
        self._bypass_alarm = BypassAlarm(module, armed=bool(hooks and _entries))

    @property
    def stats(self) -> Stats:
        """A frozen snapshot of the counters, over every forward so far."""
        return self._offloader.stats

    @property
    def report(self) -> Report | None:
        """What the peak of the first steps was made of, and what would help. `None` before a backward."""
        return self._offloader.report

    def remove(self) -> None:
        """Leaves the module as it was. Backward still works on the graphs that exist."""
        self._bypass_alarm.disarm()
        while self._wrappings:
            self._wrappings.pop().remove()
        if self._patch:
            self._patch.remove()

    def _around_forward(self, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._nesting.inside or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        self._bypass_alarm.disarm()
        self._nesting.inside = True
        try:
            with self._offloader:
                return forward(*args, **kwargs)
        finally:
            self._nesting.inside = False


def attach(module: nn.Module, path: Directories = None, **options: object) -> Attachment:
    """Runs each forward of `module` inside `to_ssd`, until `remove()` is called.

        handle = offload.attach(model, "/mnt/nvme", memory="20GiB", recompute="auto")
        train(model)
        print(handle.report)

    A deep copy of the module is offloaded too, under the same handle. A pickled one loads as a plain module.

    Args:
        module: The model.
        path: As for `to_ssd`.
        **options: Those of `to_ssd`, and three more. `recompute` is what the repeated layers compute again in
            backward: "none", "cheap", "all_but_attention", "all", or "auto" for the fastest mix within
            `memory`. `tile` runs MLPs, norms and the loss head a tile of tokens at a time: True, or the
            tokens in a tile. `layers` names the repeated layers, as modules or classes.
    """
    if not isinstance(module, nn.Module):
        raise ConfigError(f"attach needs a torch.nn.Module first, and got {type(module).__name__}")
    if getattr(module.forward, "__func__", None) is nn.Module.forward:
        raise ConfigError(f"{type(module).__name__} has no forward; attach the module that calls its parts")
    if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
        raise ConfigError("DataParallel computes on threads of its own; use DistributedDataParallel")
    config, for_model = parse_with_model(path, options)
    return Attachment(module, offloader_for_model(config, for_model), for_model)
