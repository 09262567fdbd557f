"""What recomputation has to know about transformers. It is told by types, and never imported here."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from torch import Tensor, nn

from offload.errors import OffloadError


def is_pretrained_model(module: nn.Module) -> bool:
    return _descends_from(module, "transformers.modeling_utils", "PreTrainedModel")


def entry_points(model: nn.Module) -> list[nn.Module]:
    """The model, and the transformers models inside it, which trainers often call directly."""
    return [module for module in model.modules() if module is model or is_pretrained_model(module)]


def is_cache(value: object) -> bool:
    """A key-value cache. The keyword that carries one differs between versions."""
    return _descends_from(value, "transformers.cache_utils", "Cache")


def copy_cache(value: Any) -> Any:
    """A cache with the same tensors, which can be extended without changing the original."""
    if type(value) in (list, tuple):
        return type(value)(map(copy_cache, value))
    if type(value) is dict:
        return {key: copy_cache(item) for key, item in value.items()}
    if not is_part_of_cache(value):
        return value
    twin = copy.copy(value)
    vars(twin).update(copy_cache(vars(value)))
    return twin


def tensors_in_cache(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif is_part_of_cache(value):
        yield from tensors_in_cache(vars(value))
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in_cache(item)


def mark_unfilled(cache: Any) -> None:
    """Generating from a cache that was left empty would give wrong results in silence."""
    cache.update = _refuse_update


@contextlib.contextmanager
def own_checkpointing_off(layers: Iterable[nn.Module]) -> Iterator[None]:
    """We take over from transformers' flag, or the layers would be recomputed twice."""
    flagged = [layer for layer in layers if getattr(layer, "gradient_checkpointing", None) is True]
    try:
        for layer in flagged:
            vars(layer)["gradient_checkpointing"] = False
        yield
    finally:
        for layer in flagged:
            vars(layer)["gradient_checkpointing"] = True


def _refuse_update(*_: object, **__: object) -> NoReturn:
    raise OffloadError(
        "This key-value cache is empty: with `recompute`, a training forward fills it only if it is called "
        "with use_cache=True."
    )


def is_part_of_cache(value: object) -> bool:
    kinds = type(value).__mro__
    return any(kind.__module__ == "transformers.cache_utils" for kind in kinds) and hasattr(value, "__dict__")


def _descends_from(value: object, module: str, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__ == module for kind in type(value).__mro__)
