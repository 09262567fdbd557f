"""Carries the state of a recurrent layer or a short convolution from tile to tile, in transformers' cache.

A hybrid model can already go on from a cached state with many tokens at once, as for a long prompt. We only
have to make the cache's writes differentiable.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")

_UPDATES = {"update_conv_state": "conv_states", "update_recurrent_state": "recurrent_states"}


def new_cache(config: object) -> Any:
    """Returns an empty cache for a model with this configuration."""
    return importlib.import_module("transformers.cache_utils").DynamicCache(config=config)


@contextlib.contextmanager
def carrying_state(layer: nn.Module, cache: Any) -> Iterator[None]:
    """Goes around one tile's run. Afterwards the cache holds only the next tile's starting state."""
    is_checkpointed = vars(layer).get("gradient_checkpointing")
    try:
        if is_checkpointed:  # With this flag a layer drops its cache.
            vars(layer)["gradient_checkpointing"] = False
        for entry in cache.layers:
            for method in filter(functools.partial(hasattr, entry), _UPDATES):
                vars(entry)[method] = functools.partial(
                    _on_copies, entry, _UPDATES[method], getattr(entry, method)
                )
        yield
    finally:
        if is_checkpointed:
            vars(layer)["gradient_checkpointing"] = is_checkpointed
        for entry in cache.layers:
            for method in _UPDATES:
                vars(entry).pop(method, None)
            if getattr(entry, "keys", None) is not None:  # The attention seam has the keys and values.
                entry.keys, entry.values, entry.is_initialized = None, None, False


def _on_copies(entry: Any, name: str, update: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An update overwrites the old state, which backward needs. So it gets a copy to overwrite."""
    states = getattr(entry, name)
    if isinstance(states, dict):
        states.update({index: each.clone() for index, each in states.items() if each is not None})
    elif isinstance(states, Tensor):
        setattr(entry, name, states.clone())
    return update(*args, **kwargs)
