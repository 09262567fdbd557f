"""Works out how much memory streaming would free, and whether a model needs that before its first forward."""

import contextlib
from collections.abc import Sequence

import torch
from torch import nn

from offload.budget.target import resolve_target
from offload.engine.devices import open_device
from offload.errors import ConfigError
from offload.options import Config
from offload.weights.candidates import frozen_bytes_by_layer, refuse_sharding
from offload.weights.device_map import has_offloaded_weights
from offload.weights.ownership import unread_checkpoint_bytes

# The layer that runs is resident, and so are the two that are being read ahead.
_LAYERS_IN_FLIGHT = 3
# A model that leaves less than this share of the target free may not even reach its first layer.
_CROWDED = 0.9
# A model that is being loaded must leave this share of the memory free, for its loader's temporaries.
_SPARE_FOR_LOADING = 0.15


class WeightSizes:
    """The sizes of one model's weights. `forget` has them counted again, as adapters may be added."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], min_bytes: int) -> None:
        self._model, self._layers, self._min_bytes = model, layers, min_bytes
        self._frozen: list[tuple[torch.device | None, int]] | None = None
        self._may_be_unread = True

    def forget(self) -> None:
        self._frozen, self._may_be_unread = None, True

    def freed_by_streaming(self, device: torch.device) -> int:
        return sum(self._frozen_bytes_on(device)[:-_LAYERS_IN_FLIGHT])

    def yet_to_come(self, device: torch.device, is_streamed: bool) -> int:
        """Returns the bytes of weights that the step will read into memory, from drives or a checkpoint."""
        if is_streamed:
            return sum(self._frozen_bytes_on(device)[-_LAYERS_IN_FLIGHT:])
        unread = unread_checkpoint_bytes(self._model) if self._may_be_unread and device.type == "cpu" else 0
        self._may_be_unread = unread > 0
        return unread

    def _frozen_bytes_on(self, device: torch.device) -> list[int]:
        """Returns what each layer has that could be streamed, from the least to the most."""
        if self._frozen is None:
            self._frozen = []
            with contextlib.suppress(ConfigError):
                refuse_sharding(self._model)
                sizes = frozen_bytes_by_layer(self._model, self._layers, self._min_bytes)
                self._frozen = list(zip(map(_device_of, self._layers), sizes, strict=True))
        return sorted(nbytes for place, nbytes in self._frozen if place == device)


def crowds_memory(model: nn.Module, layers: Sequence[nn.Module], config: Config) -> bool:
    """Returns whether the weights have to be streamed at once, and can't wait for the first layer's call."""
    if has_offloaded_weights(model):
        return True
    assert config.memory is not None
    device, sizes = _device_of(layers[0]), WeightSizes(model, layers, config.min_bytes)
    if device is None or device.type not in ("cpu", "cuda") or not sizes.freed_by_streaming(device):
        return False
    opened = open_device(device)
    opened.reclaim_freed_memory()
    usage = opened.usage().now + sizes.yet_to_come(device, is_streamed=False)
    return usage > _CROWDED * resolve_target(config.memory, opened)


def fits_when_loaded(nbytes: int, config: Config) -> bool:
    """Returns whether weights of this size can be loaded as usual, to the GPU if there is one."""
    assert config.memory is not None
    gpu = torch.cuda.current_device() if torch.cuda.is_available() else None
    device = open_device(torch.device("cpu") if gpu is None else torch.device("cuda", gpu))
    room = min(resolve_target(config.memory, device) - device.usage().now, device.memory().free)
    return nbytes < (1 - _SPARE_FOR_LOADING) * room


def _device_of(layer: nn.Module) -> torch.device | None:
    return next((each.device for each in layer.parameters()), None)
