"""Trying checkpointing on a step that was written without it."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.checkpoint import checkpoint


@contextlib.contextmanager
def noting_calls() -> Iterator[dict[nn.Module, None]]:
    """Collects the modules that are called inside, outermost first."""
    called: dict[nn.Module, None] = {}
    with register_module_forward_pre_hook(lambda module, _: called.setdefault(module)):
        yield called


def find_layers(called: Iterable[nn.Module]) -> list[nn.Module]:
    """The repeated blocks: members of a list that share a class and have parts. None is inside another."""
    called = dict.fromkeys(called)
    layers: list[nn.Module] = []
    covered: set[nn.Module] = set()
    for container in dict.fromkeys(part for module in called for part in module.modules()):
        if container in covered or not isinstance(container, nn.ModuleList | nn.Sequential):
            continue
        blocks = [
            child for child in container.children() if child in called and any(True for _ in child.children())
        ]
        kinds = [type(block) for block in blocks]
        for block in blocks:
            if kinds.count(type(block)) > 1 and block not in covered:
                layers.append(block)
                covered.update(block.modules())
    return layers


@contextlib.contextmanager
def checkpointing(layers: Iterable[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for layer in layers:
            attributes = vars(layer)
            if "forward" in attributes:  # Another library has wrapped it.
                undo.callback(attributes.update, forward=layer.forward)
            else:
                undo.callback(attributes.pop, "forward")
            attributes["forward"] = functools.partial(_run_checkpointed, layer.forward)
        yield


def _run_checkpointed(forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
