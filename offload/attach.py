"""`attach`: offloading for a loop that someone else wrote."""

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from offload.errors import ConfigError
from offload.model.bypass import BypassAlarm
from offload.offloader import Offloader, to_ssd
from offload.paths import Directories
from offload.stats import Stats


class Attachment:
    """The handle that `attach` returns.

    It wraps `forward`, because module hooks miss a Ctrl-C, which would leave offloading on for the thread.
    """

    def __init__(self, module: nn.Module, offloader: Offloader) -> None:
        self._module = module
        self._offloader = offloader
        self._active = True
        self._replaced = vars(module).get("forward")
        forward = module.forward
        self._wrapper: Callable[..., Any]
        if isinstance(forward, MethodType) and forward.__self__ is module:
            # A deep copy binds a method to the new module, and pickle stores only its name.
            self._wrapper = MethodType(_Forward(forward.__func__, self), module)
        else:
            self._wrapper = _Forward(forward, self)
        module.forward = self._wrapper
        self._bypass_alarm = BypassAlarm(module, armed=offloader.stats.backend != "disabled")

    @property
    def stats(self) -> Stats:
        """A frozen snapshot of the counters, over every forward so far."""
        return self._offloader.stats

    def remove(self) -> None:
        """Ends offloading for later forwards. Backward still works on the graphs that exist."""
        self._active = False
        self._bypass_alarm.disarm()
        attributes = vars(self._module)
        # If someone has wrapped `forward` again, ours has to stay beneath theirs, and only passes calls on.
        if attributes.get("forward") is self._wrapper:
            del attributes["forward"]
            if self._replaced is not None:
                attributes["forward"] = self._replaced


class _Forward:
    """Stands in for a `forward`, with the same signature, since trainers read it."""

    def __init__(self, forward: Callable[..., Any], attachment: Attachment) -> None:
        functools.update_wrapper(self, forward, updated=())
        self.__name__ = "forward"
        self._forward = forward
        self._attachment = attachment

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._attachment._active and torch.is_grad_enabled()):
            return self._forward(*args, **kwargs)
        self._attachment._bypass_alarm.disarm()
        with self._attachment._offloader:
            return self._forward(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Forward":
        return _Forward(copy.deepcopy(self._forward, memo), self._attachment)

    def __reduce__(self) -> tuple[Any, ...]:
        # A saved model must load on a machine that has neither this package nor the directory.
        return functools.partial, (self._forward,)


def attach(module: nn.Module, path: Directories = None, **options: object) -> Attachment:
    """Runs each forward of `module` inside `to_ssd(path, **options)`, until `remove()` is called.

        handle = offload.attach(model, "/mnt/nvme")
        train(model)
        print(handle.stats)

    A deep copy of the module is offloaded too, under the same handle. A pickled one loads as a plain module.
    """
    if not isinstance(module, nn.Module):
        raise ConfigError(f"attach needs a torch.nn.Module first, and got {type(module).__name__}")
    if getattr(module.forward, "__func__", None) is nn.Module.forward:
        raise ConfigError(f"{type(module).__name__} has no forward; attach the module that calls its parts")
    if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
        raise ConfigError("DataParallel computes on threads of its own; use DistributedDataParallel")
    return Attachment(module, to_ssd(path, **options))
