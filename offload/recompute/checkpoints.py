"""Takes over from a model's own calls of `torch.utils.checkpoint`, which every library's flag leads to.

Otherwise a layer would run three times, and its attention could not be stored. A checkpoint around a layer
is kept from seeing what the layer saves, so it has no reason to run again. A checkpoint inside a layer is
*dissolved*: its function is simply called. A reentrant or selective checkpoint is left as it is.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch.utils.checkpoint
from torch import nn
from torch.utils.checkpoint import noop_context_fn

from offload._torch.autograd import (
    CHECKPOINT_GENERATOR,
    Hook,
    innermost_hooks,
    is_recomputing,
    pop_hooks,
    push_hooks,
)
from offload.model.layer_call import current
from offload.model.patching import patched

_Steps = Generator[None, None, None]
_Region = set[nn.Module]
"""Stands for one call of `checkpoint`, and has the layers inside it that we have taken over."""


class InnerCheckpoints:
    """Counts the checkpoints that one run of a layer calls."""

    def __init__(self, dissolves_first: bool) -> None:
        self.dissolves_first = dissolves_first
        self.count = 0


class _Thread(threading.local):
    is_watching = False
    inner: InnerCheckpoints | None = None
    rerunning: _Region | None = None

    def __init__(self) -> None:
        self.regions: list[_Region] = []


_thread = _Thread()


@contextlib.contextmanager
def watching_checkpoints(inner: InnerCheckpoints | None = None) -> Iterator[None]:
    """Intercepts `checkpoint` during a call of the model or, with `inner`, during a run of a layer."""
    before = _thread.is_watching, _thread.inner
    with patched(
        torch.utils.checkpoint, CHECKPOINT_GENERATOR, lambda steps: functools.partial(_begin, steps)
    ):
        try:
            _thread.is_watching, _thread.inner = True, inner
            yield
        finally:
            _thread.is_watching, _thread.inner = before


def is_inside_checkpoint() -> bool:
    return is_recomputing() or _belong_to_checkpoint(innermost_hooks())


def is_in_shared_checkpoint_rerun(layer: nn.Module) -> bool:
    """Whether a checkpoint that we took the layer from is running again, for other work that it covers."""
    return _thread.rerunning is not None and layer in _thread.rerunning


@contextlib.contextmanager
def outside_checkpoints(layer: nn.Module) -> Iterator[bool]:
    """Lifts the hooks of the checkpoints around a layer. Yields whether all of them could be lifted."""
    lifted: list[tuple[Hook, Hook]] = []
    try:
        while (
            len(lifted) < len(_thread.regions)
            and (hooks := innermost_hooks())
            and _belong_to_checkpoint(hooks)
        ):
            lifted.append(hooks)
            pop_hooks()
        if is_inside_checkpoint():
            _restore_hooks(lifted)
            yield False
        else:
            for region in _thread.regions:
                region.add(layer)
            yield True
    finally:
        _restore_hooks(lifted)


def _restore_hooks(lifted: list[tuple[Hook, Hook]]) -> None:
    while lifted:
        push_hooks(*lifted.pop())


def _belong_to_checkpoint(hooks: tuple[Hook, Hook] | None) -> bool:
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def _begin(steps: Callable[..., _Steps], function: Callable[..., Any], *args: Any, **kwargs: Any) -> _Steps:
    """Replaces torch's generator, which sets a checkpoint up, lets the function run, and ends it."""
    has_default_context = any(each is noop_context_fn for each in (*args, *kwargs.values()))
    if not (_thread.is_watching and has_default_context) or current.in_tile:
        return steps(function, *args, **kwargs)
    if inner := _thread.inner:
        inner.count += 1
        return _nothing() if inner.dissolves_first and inner.count == 1 else steps(function, *args, **kwargs)
    region: _Region = set()
    return _as_region(region, steps(functools.partial(_rerun, region, function), *args, **kwargs))


def _nothing() -> _Steps:
    yield


def _as_region(region: _Region, steps: _Steps) -> _Steps:
    regions = _thread.regions
    try:
        regions.append(region)
        yield from steps
    finally:
        regions[:] = [each for each in regions if each is not region]


def _rerun(region: _Region, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before, _thread.rerunning = _thread.rerunning, region
    try:
        return function(*args, **kwargs)
    finally:
        _thread.rerunning = before
