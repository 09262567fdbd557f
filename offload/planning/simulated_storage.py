"""A simulated device and backend for the real scheduler. They move no bytes, and only count them."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import UntypedStorage

from offload.engine.devices import Device, wait_for
from offload.planning.bandwidth import Bandwidth, Channel, Clock, SimulatedTransfer
from offload.storage import Transfer
from offload.storage.free_memory import Memory, Usage
from offload.storage.ram_pool import Region

_LARGE_BUFFER = 32 << 20  # This mirrors csrc/memory/read_buffers.cpp.


class Curve(NamedTuple):
    """Memory over time. Each size holds from its moment until the next."""

    seconds: list[float]
    nbytes: list[int]


class Gauge:
    """Tracks the total size of some objects, each for as long as it lives."""

    def __init__(self, clock: Clock, nbytes: int = 0) -> None:
        self.nbytes = self.peak = nbytes
        self.curve = Curve([clock.now], [nbytes])
        self._clock = clock

    def add(self, owner: object, nbytes: int) -> None:
        self.change(nbytes)
        weakref.finalize(owner, self.change, -nbytes).atexit = False

    def change(self, nbytes: int) -> None:
        self.nbytes += nbytes
        if self.nbytes > self.peak:
            self.peak = self.nbytes
        self.curve.seconds.append(self._clock.now)
        self.curve.nbytes.append(self.nbytes)


class SimulatedDevice(Device):
    def __init__(self, real: Device, total_bytes: int, static_bytes: int) -> None:
        self.window, self.allows_bursts = real.window, real.allows_bursts
        self.time = Clock()
        self.allocated = Gauge(self.time, static_bytes)
        self._total_bytes = total_bytes

    def allocate(self, nbytes: int) -> UntypedStorage:
        """Returns a meta storage. The engine looks only at a storage's size and reference count."""
        storage = UntypedStorage(nbytes, device="meta")
        self.allocated.add(storage, nbytes)
        return storage

    def memory(self) -> Memory:
        return Memory(self._total_bytes - self.allocated.nbytes, self._total_bytes)

    def usage(self) -> Usage:
        return Usage(self.allocated.nbytes, self.allocated.peak)

    def hoards_freed_memory(self) -> bool:
        return False

    def reclaim_freed_memory(self) -> None:
        """Does nothing, since freed memory is free at once."""

    def clock(self) -> float:
        return self.time.now

    def stall_on(self, transfer: Transfer) -> float:
        began = self.time.now
        wait_for(transfer)
        return self.time.now - began


class ReadBuffers:
    """Models the CPU backend's read buffers, which stay resident after use and serve the next reads."""

    def __init__(self, allocated: Gauge) -> None:
        self._allocated = allocated
        self._idle_bytes = 0
        self._recycling = False

    def take(self, nbytes: int) -> UntypedStorage:
        reused = min(nbytes, self._idle_bytes) if nbytes < _LARGE_BUFFER else 0
        self._idle_bytes -= reused
        self._recycling = True
        self._allocated.change(nbytes - reused)
        storage = UntypedStorage(nbytes, device="meta")
        weakref.finalize(storage, self._give_back, nbytes).atexit = False
        return storage

    def release(self) -> None:
        if self._recycling:
            self._allocated.change(-self._idle_bytes)
            self._idle_bytes, self._recycling = 0, False

    def _give_back(self, nbytes: int) -> None:
        if self._recycling and nbytes < _LARGE_BUFFER:
            self._idle_bytes += nbytes
        else:
            self._allocated.change(-nbytes)


@dataclass(eq=False)
class _OnDisk:
    nbytes: int


class SimulatedBackend:
    """Implements `storage.ram_tier.RamBackend`."""

    name = "simulated"

    def __init__(self, device: SimulatedDevice, disk: Bandwidth, bus: Bandwidth | None, on_cpu: bool) -> None:
        self.scratch = Gauge(device.time)
        self.ram = Gauge(device.time)
        self._device = device
        self._disk = Channel(disk, device.time)
        self._bus = Channel(bus or disk, device.time)
        self._buffers = ReadBuffers(device.allocated) if on_cpu else None

    def write(
        self, storage: UntypedStorage, after: Sequence[int], earlier: _OnDisk | None = None
    ) -> tuple[Transfer, _OnDisk]:
        return self._write(storage.nbytes(), storage)

    def read(self, record: _OnDisk, after: Sequence[int]) -> tuple[Transfer, UntypedStorage]:
        allocate = self._buffers.take if self._buffers else self._device.allocate
        storage = allocate(record.nbytes)
        return SimulatedTransfer(self._disk, record.nbytes, False, (storage, record)), storage

    def recycle(self, storage: UntypedStorage | None) -> None:
        """Does nothing.

        A real backend holds the storage only while nothing is computed, so no peak changes.
        """

    def release_buffers(self) -> None:
        if self._buffers:
            self._buffers.release()

    def write_to_ram(self, storage: UntypedStorage, region: Region, after: Sequence[int]) -> Transfer:
        self.ram.add(region, region.nbytes)
        return SimulatedTransfer(self._bus, region.nbytes, True, (storage, region))

    def read_from_ram(self, region: Region, after: Sequence[int]) -> tuple[Transfer, UntypedStorage]:
        storage = self._device.allocate(region.nbytes)
        return SimulatedTransfer(self._bus, region.nbytes, False, (storage, region)), storage

    def spill(self, region: Region) -> tuple[Transfer, _OnDisk]:
        return self._write(region.nbytes, region)

    def _write(self, nbytes: int, source: object) -> tuple[Transfer, _OnDisk]:
        record = _OnDisk(nbytes)
        self.scratch.add(record, nbytes)
        return SimulatedTransfer(self._disk, nbytes, True, (source, record)), record
