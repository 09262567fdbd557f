"""Chooses the layers that stay on their device under `memory`, and those that wait in the RAM of `host`."""

from collections.abc import Sequence

import torch

from offload.engine.devices import open_device
from offload.errors import OffloadError
from offload.sizes import format_size
from offload.weights.order import layers_that_fit, layers_to_keep
from offload.weights.stored import StreamedStorage
from offload.weights.weight import Weight

# This share of the host's memory stays free. A process that takes the last of it is killed with no error.
_SPARE_SHARE = 0.05


class Placement:
    """Every weight is on the drives as well, so a layer can give its place up at any time."""

    def __init__(self, layers: Sequence[Sequence[Weight]], host_bytes: int) -> None:
        self.on_device: set[int] = set()
        self._layers = layers
        self._host_bytes = host_bytes
        self._in_ram_tier: set[int] = set()

    def keep(self, device: torch.device, room: int) -> int:
        """Keeps as many layers on the device as fit in `room`, and returns their bytes."""
        sizes = [_bytes_of(weights, device) for weights in self._layers]
        chosen, nbytes = layers_to_keep(sizes, room)
        self.on_device = {layer for layer in self.on_device if not sizes[layer]} | chosen
        self.fill_ram_tier()
        return nbytes

    def fill_ram_tier(self, sizes: Sequence[int] | None = None) -> None:
        """Chooses the RAM tier's layers. Each is copied there when its memory on the GPU is next released."""
        if self._host_bytes:
            sizes = sizes or [_bytes_of(weights) for weights in self._layers]
            chosen = layers_that_fit(sizes, self._host_bytes, taken=self.on_device)
            for layer in self._in_ram_tier - chosen:
                for weight in self._layers[layer]:
                    weight.stored.leave_ram_tier()
            self._in_ram_tier = chosen

    def belongs_in_ram_tier(self, stored: StreamedStorage) -> bool:
        return not self._in_ram_tier.isdisjoint(stored.layers)


def require_room(device: torch.device, nbytes: int, situation: str) -> None:
    """Raises OffloadError unless `nbytes` more fit on the device. The message begins with `situation`."""
    free, total = open_device(device).memory()
    free -= int(total * _SPARE_SHARE) if device.type == "cpu" else 0
    if nbytes > free:
        raise OffloadError(
            f"{situation}, and they don't fit: {format_size(nbytes)} more are needed on {device}, which has "
            f"{format_size(max(0, free))} to spare. No weight is lost, and the model goes on streaming. Save "
            "only the trained weights, as PEFT's save_pretrained does, and merge them where there is room."
        )


def _bytes_of(weights: Sequence[Weight], device: torch.device | None = None) -> int:
    return sum(
        stored.nbytes for stored in {each.stored for each in weights} if device in (None, stored.device)
    )
