"""Finds a model's repeated layers, which are the unit of recomputation and of streamed weights."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from offload._torch.compiler import original_module
from offload.errors import ConfigError
from offload.model.hugging_face import is_checkpointable_layer

_LISTS = (nn.ModuleList, nn.ModuleDict)
_CONTAINERS = (*_LISTS, nn.Sequential)
# A stage has at most this many linear layers or convolutions outside its blocks. A module with more, such
# as one with attention and a router, is a block itself.
_PRODUCTS_BESIDE_BLOCKS = 2


def find_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the members of module lists that have parts, and whose class recurs. None is inside another.

    A member that is itself little but a list of such blocks, as a stage of a U-Net is, gives way to those.
    """
    listed = Counter(type(member) for module in model.modules() for member in _listed_in(module))
    return _originals(_blocks_in(model, {kind for kind, count in listed.items() if count > 1}))


def choose_layers(
    model: nn.Module, wanted: Sequence[object] | None, are_needed: bool = True
) -> list[nn.Module]:
    """Returns the layers that `layers=` names, or else the repeated ones.

    Raises ConfigError if there are none, and they `are_needed`.
    """
    name = type(model).__name__
    if wanted is None:
        if (layers := find_layers(model)) or not are_needed:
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
    return _originals(_outermost(model, wanted))


def is_fsdp_unit(module: nn.Module) -> bool:
    """Whether FSDP1 or FSDP2 gathers this module's weights for each of its calls."""
    return any(kind.__module__.startswith("torch.distributed.fsdp") for kind in type(module).__mro__)


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the children, with a list's members for the list, and a compiled module's original for it."""
    for child in map(original_module, module.children()):
        yield from parts_of(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


def _originals(layers: Iterator[nn.Module]) -> list[nn.Module]:
    """Returns each layer once. For the result of `torch.compile`, the layer is the module inside it."""
    return list(dict.fromkeys(map(original_module, layers)))


def _listed_in(module: nn.Module) -> list[nn.Module]:
    children = module.children() if isinstance(module, _CONTAINERS) else ()
    return [child for child in children if not (_is_leaf(child) or isinstance(child, _LISTS))]


def _blocks_in(module: nn.Module, recurring: set[type]) -> Iterator[nn.Module]:
    listed = _listed_in(module)
    blocks = [member for member in listed if type(member) in recurring]
    if blocks and isinstance(module, nn.ModuleList):
        blocks = listed  # A hybrid may have just one layer of a kind.
    for child in module.children():
        if is_checkpointable_layer(child) or (child in blocks and not _is_stage(child, recurring)):
            yield child
        elif not _is_leaf(child):
            yield from _blocks_in(child, recurring)


def _is_stage(module: nn.Module, recurring: set[type]) -> bool:
    if any(map(is_checkpointable_layer, module.modules())):
        return True
    lists = [module, *(child for name, child in module.named_children() if "expert" not in name)]
    members = [member for each in lists for member in _listed_in(each)]
    # A convolution with its norm and activation is too small to be a block.
    blocks = [each for each in members if type(each) in recurring and _count_products(each) > 1]
    beside = _count_products(module) - sum(map(_count_products, members))
    return bool(blocks) and beside <= _PRODUCTS_BESIDE_BLOCKS


def _count_products(module: nn.Module) -> int:
    """Counts the module's linear layers and convolutions."""
    if _is_leaf(module):
        return any(nn.parameter.is_lazy(weight) or weight.dim() != 1 for weight in module.parameters())
    return sum(map(_count_products, module.children()))


def _is_leaf(module: nn.Module) -> bool:
    """Whether the module has no parts. A Linear still counts when it has an adapter or a parametrization."""
    names = {name for name, _ in module.named_children()}
    return "base_layer" in names or names <= {"parametrizations"}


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
