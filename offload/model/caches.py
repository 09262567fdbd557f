"""Empties a key-value cache that nobody asked for, which would hold every layer's keys and states.

The layers still get the cache, since without one some models lay attention's inputs out differently, and give
other bits.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

from torch import Tensor

from offload._torch.dispatch import NO_TORCH_FUNCTION
from offload._torch.tensors import tensor_without_storage
from offload.errors import OffloadError
from offload.model.contents import leaves_of
from offload.model.hugging_face import is_cache, is_part_of_cache
from offload.model.layer_call import LayerCall, LayerListener
from offload.model.model_call import ModelCall


class EmptiedTensor(Tensor):
    """Replaces a cache tensor. It has its shape, so the cache's lengths stay right. Reading it raises."""

    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> NoReturn:
        raise OffloadError(
            "This key-value cache has been emptied: a forward that trains or has labels keeps it only if it "
            "is called with use_cache=True."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"EmptiedTensor(shape={list(self.shape)})"


class CacheEmptier(LayerListener):
    """Empties what each layer adds to an unwanted cache during an evaluation, as soon as the layer ends."""

    follows_inference = True

    def __init__(self, model_call: ModelCall) -> None:
        self._model_call = model_call

    def pre_forward(self, call: LayerCall) -> None:
        # Other threads' calls of the same layers are heard too, and may want their caches.
        if call.cleanup is not None and self._model_call.discards_cache:
            for cache in filter(is_cache, leaves_of((call.args, call.kwargs))):
                call.cleanup.callback(empty_new_entries, cache, tensors_in(cache))


def empty_new_entries(cache: object, earlier: list[Tensor]) -> None:
    """Empties the cache tensors that a layer has added to the `earlier` ones. Counters stay as they are."""
    known = set(map(id, earlier))
    for container, place in list(_places_of_tensors(vars(cache))):
        tensor = container[place]
        if id(tensor) not in known and tensor.dim() > 1:
            container[place] = tensor_without_storage(EmptiedTensor, tensor.shape, like=tensor)


def tensors_in(cache: object) -> list[Tensor]:
    return [container[place] for container, place in _places_of_tensors(vars(cache))]


def _places_of_tensors(container: dict[Any, Any] | list[Any]) -> Iterator[tuple[Any, Any]]:
    for place, item in container.items() if isinstance(container, dict) else enumerate(container):
        if type(item) is Tensor:
            yield container, place
        elif type(item) in (dict, list):
            yield from _places_of_tensors(item)
        elif item is not None and is_part_of_cache(item):
            yield from _places_of_tensors(vars(item))
