"""What we have to know about transformers. Its classes are recognised by name, so it is never imported."""

import contextlib
import functools
import inspect
import operator
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

_CHECKPOINT = "_gradient_checkpointing_func"


def is_pretrained_model(module: nn.Module) -> bool:
    return _is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_checkpointable_layer(module: nn.Module) -> bool:
    """Whether transformers' own checkpointing flag would recompute this layer."""
    return _is_instance(module, "transformers.modeling_layers", "GradientCheckpointingLayer")


def entry_points(model: nn.Module) -> list[nn.Module]:
    """Returns the model, and the transformers models inside it, which trainers often call directly."""
    return [module for module in model.modules() if module is model or is_pretrained_model(module)]


def is_cache(value: object) -> bool:
    """Whether it is a key-value cache. The keyword that carries one differs between versions."""
    return _is_instance(value, "transformers.cache_utils", "Cache")


@contextlib.contextmanager
def own_checkpointing_off(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Switches transformers' checkpointing off for the block, or the layers would be recomputed twice.

    Where it can, the flag itself stays on: it also withholds the cache, and that chooses Mamba's kernels.
    """
    replaced: list[tuple[dict[str, Any], str, Any]] = []
    try:
        for layer in layers:
            if getattr(layer, "gradient_checkpointing", None) is True:
                has_function = is_checkpointable_layer(layer) and _CHECKPOINT in vars(layer)
                name, off = (
                    (_CHECKPOINT, operator.call) if has_function else ("gradient_checkpointing", False)
                )
                replaced.append((vars(layer), name, getattr(layer, name)))
                vars(layer)[name] = off
        yield
    finally:
        for attributes, name, value in reversed(replaced):
            attributes[name] = value


def is_inside_generate() -> bool:
    """Whether transformers' code for generation is among this thread's callers."""
    callers = (
        str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    return any(name.startswith("transformers.generation.") for name in callers)


def is_part_of_cache(value: object) -> bool:
    return _is_instance(value, "transformers.cache_utils")


def _is_instance(value: Any, module: str, name: str | None = None) -> bool:
    kind: Any = type(value)
    return _descends_from(kind, module, name)


@functools.lru_cache(maxsize=1024)
def _descends_from(kind: type, module: str, name: str | None) -> bool:
    return any(base.__module__ == module and name in (None, base.__name__) for base in kind.__mro__)
