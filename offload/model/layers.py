"""Finds a model's repeated layers: the unit of recomputation."""

from collections.abc import Iterator, Sequence

from torch import nn

from offload.errors import ConfigError

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_layers(model: nn.Module) -> list[nn.Module]:
    """The members of a list that share a class and have parts. None is inside another."""
    return list(dict.fromkeys(_repeated_in(model)))


def choose_layers(model: nn.Module, wanted: Sequence[object] | None) -> list[nn.Module]:
    """Those that `layers=` names, or else the repeated ones. Raises ConfigError if there are none."""
    name = type(model).__name__
    if wanted is None:
        if layers := find_layers(model):
            return layers
        raise ConfigError(
            f"{name} has no list of repeated layers to recompute or tile. Pass layers=[...], with the "
            "modules or their classes."
        )
    for item in wanted:
        if not any(_matches(module, item) for module in model.modules()):
            label = type(item).__name__ if isinstance(item, nn.Module) else getattr(item, "__name__", item)
            raise ConfigError(
                f"layers: {name} has no such module as {label!r}. Expected modules of the model, their "
                "classes or the classes' names"
            )
    return list(dict.fromkeys(_outermost(model, wanted)))


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """Its children, with lists, which are never called themselves, replaced by their members."""
    for child in module.children():
        yield from parts_of(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


def _repeated_in(module: nn.Module) -> Iterator[nn.Module]:
    children = list(module.children())
    kinds = [type(child) for child in children]
    for child in children:
        is_block = any(True for _ in child.children()) and not isinstance(
            child, nn.ModuleList | nn.ModuleDict
        )
        if is_block and isinstance(module, _CONTAINERS) and kinds.count(type(child)) > 1:
            yield child
        else:
            yield from _repeated_in(child)


def _outermost(module: nn.Module, wanted: Sequence[object]) -> Iterator[nn.Module]:
    if not any(_matches(module, item) for item in wanted):
        for child in module.children():
            yield from _outermost(child, wanted)
    elif isinstance(module, nn.ModuleList | nn.ModuleDict):
        yield from parts_of(module)
    else:
        yield module


def _matches(module: nn.Module, item: object) -> bool:
    if isinstance(item, str):
        return any(kind.__name__ == item.rpartition(".")[2] for kind in type(module).__mro__)
    return isinstance(module, item) if isinstance(item, type) else module is item
