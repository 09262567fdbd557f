"""Simulates streamed weights in a replay, with the real order of reads and the real placement.

They share the simulated drive and RAM with the activations.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import UntypedStorage

from offload.engine.devices import Device
from offload.engine.route import Route
from offload.storage import Transfer
from offload.storage.ram_pool import Region
from offload.weights.order import LayerOrder, Visit, layers_that_fit, layers_to_keep


class SimulatedWeights:
    """Implements `budget.target.Weights`. With no `sizes`, it does nothing."""

    def __init__(self, sizes: Sequence[int], device: Device, route: Route, host: int) -> None:
        self.bytes_read = 0
        self.stall_seconds = 0.0
        self._sizes, self._device, self._route, self._host = sizes, device, route, host
        self._order = LayerOrder(len(sizes))
        self._records: list[Any] = [route.backend.write(_storage(size), ())[1] for size in sizes]
        self._regions: dict[int, Region] = {}
        self._kept: set[int] = set()
        self._wanted: set[int] = set()
        self._in_memory: dict[int, tuple[Transfer, UntypedStorage]] = {}

    def bytes_in_memory(self, device: torch.device) -> int:
        return sum(self._sizes[layer] for layer in self._in_memory)

    def bytes_by_place(self) -> dict[str, int]:
        device, host = (sum(self._sizes[layer] for layer in each) for each in (self._kept, self._regions))
        return {"device": device, "host": host, "drive": sum(self._sizes) - device - host}

    def keep(self, device: torch.device, room: int) -> int:
        self._kept, nbytes = layers_to_keep(self._sizes, room)
        self._drop_unwanted()
        if tier := self._route.tier:
            chosen = layers_that_fit(self._sizes, self._host, taken=self._kept)
            self._regions = {layer: region for layer, region in self._regions.items() if layer in chosen}
            for layer in chosen - self._regions.keys():
                if place := tier.hold(_storage(self._sizes[layer]), ()):
                    self._regions[layer] = place[1]
        return nbytes

    def enter(self, visit: Visit) -> None:
        """Waits for a layer's weights, and starts to read those ahead. Here `visit.layer` counts calls."""
        visit = visit._replace(layer=visit.layer % max(1, len(self._sizes)))
        if not self._sizes or visit == self._order.latest:
            return
        self._order.visit(visit)
        ahead = self._order.layers_ahead(self._kept)
        self._wanted = {visit.layer, *ahead}
        self._drop_unwanted()
        for layer in (visit.layer, *ahead):
            if layer not in self._in_memory and self._sizes[layer]:
                self._in_memory[layer] = self._start_read(layer)
        if read := self._in_memory.get(visit.layer):
            read[0].hurry()
            self.stall_seconds += self._device.stall_on(read[0])

    def finish_reads(self) -> None:
        """Waits for all reads. The clock restarts with each step, so no transfer may outlast one."""
        for transfer, _ in self._in_memory.values():
            self._device.stall_on(transfer)

    def _start_read(self, layer: int) -> tuple[Transfer, UntypedStorage]:
        if self._route.tier and layer in self._regions:
            transfer, storage = self._route.tier.read_held(self._regions[layer], ())
        else:
            transfer, storage = self._route.backend.read(self._records[layer], ())
            self.bytes_read += self._sizes[layer]
        transfer.start(0)
        return transfer, storage

    def _drop_unwanted(self) -> None:
        for layer in self._in_memory.keys() - self._wanted - self._kept:
            del self._in_memory[layer]


def _storage(nbytes: int) -> UntypedStorage:
    return UntypedStorage(nbytes, device="meta")
