"""Scratch space, and a scheduler for each device. It knows blocks and drives, and no model or step."""

import atexit
import functools
import os
import threading
import weakref
from collections.abc import Mapping

import torch

from offload._torch.checks import self_check
from offload.engine.block import Block, State
from offload.engine.counters import Counters
from offload.engine.devices import open_device
from offload.engine.keep import AutoKeep, Budget
from offload.engine.route import FailureReporter, Route
from offload.engine.scheduler import DeviceScheduler
from offload.engine.timeline import Timeline
from offload.errors import OffloadError, PendingWarnings
from offload.options import Config
from offload.storage import check_backend, open_backend, pinned_ram
from offload.storage.cuda import CudaBackend
from offload.storage.free_memory import shares_host_memory
from offload.storage.kvikio.backend import KvikioBackend
from offload.storage.ram_tier import RamTier
from offload.storage.scratch import Scratch


class Engine:
    def __init__(self, config: Config) -> None:
        self_check()
        self._planned_backend = check_backend(config)
        self.warnings = PendingWarnings()
        """Of drives and backends. The run that meets them takes them over."""
        self.inherited = False
        """In a forked child, where its threads and files don't exist."""
        self.config = config
        self._scratch = Scratch(config.directories, config.disk)
        # Replaced, never changed, so that it can be read with no lock.
        self._schedulers: dict[torch.device, DeviceScheduler] = {}
        self._ram = None
        self.host_bytes = pinned_ram.host_bytes(config)
        """The most that the RAM tier may hold."""
        if config.host == "auto" and self.host_bytes:
            self._ram = pinned_ram.shared_ram()
        elif self.host_bytes and torch.cuda.is_available():
            self._ram = pinned_ram.reserve_ram(self.host_bytes)
            pinned_ram.pin(self._ram, self.warnings)
        self.trace = Timeline.at(config.trace) if config.trace else None
        _all_engines.add(self)

    @property
    def writes_finished(self) -> int:
        return sum(scheduler.writes_finished for scheduler in self._schedulers.values())

    @property
    def backend_name(self) -> str:
        """A GPU's backend, once there is one, says more than the CPU's."""
        schedulers = sorted(self._schedulers.items(), key=lambda item: item[0].type == "cpu")
        return schedulers[0][1].route.backend.name if schedulers else self._planned_backend

    @property
    def library_buffer_bytes(self) -> int:
        """What a backend's library has taken from the heap, where it looks like the program's memory."""
        backends = (scheduler.route.backend for scheduler in self._schedulers.values())
        return sum(backend.host_buffer_bytes for backend in backends if isinstance(backend, KvikioBackend))

    @property
    def schedulers(self) -> Mapping[torch.device, DeviceScheduler]:
        return self._schedulers

    def write_speed(self) -> float:
        """Of all drives together, as measured so far and as capped, or 0 before the first write."""
        measured = sum(drive.write_speed() for drive in self._scratch.drives)
        return min(measured, self.config.max_write_rate or measured)

    def disk_room(self) -> float:
        room = sum(drive.room() for drive in self._scratch.drives)
        return room if self.config.disk is None else min(room, self.config.disk)

    def live_bytes(self) -> int:
        """Of the saved storages that some graph still needs, in memory or not."""
        self.release_finished()
        return sum(scheduler.policy.live_bytes for scheduler in self._schedulers.values())

    def backward_begins(self, keeps_graph: bool) -> None:
        for scheduler in self._schedulers.values():
            scheduler.policy.backward_begins(keeps_graph)

    def save(self, storage: torch.UntypedStorage, order: int, counters: Counters) -> Block:
        block = Block.of(storage)
        if block is None or block.owner not in _live_schedulers:
            block = self.scheduler_for(storage.device).add(storage, order, counters)
        else:
            block.owner.add_again(block, order)
        return block

    def restore(
        self, block: Block, order: int, counters: Counters, for_one_operator: bool
    ) -> torch.UntypedStorage:
        if self.inherited:
            if block.state is not State.HELD or block.storage is None:
                raise OffloadError("A forked process can't read activations that its parent offloaded.")
            return block.storage
        scheduler: DeviceScheduler = block.owner
        storage = scheduler.fetch(block, order, counters, for_one_operator)
        self.follow(order, counters, but=scheduler)
        return storage

    def follow(self, cursor: int, counters: Counters, but: DeviceScheduler | None = None) -> None:
        for scheduler in self._schedulers.values():
            if scheduler is not but:
                scheduler.follow(cursor, counters)

    def flush(self) -> None:
        for scheduler in self._schedulers.values():
            scheduler.flush()

    def save_trace(self) -> None:
        if self.trace:
            try:
                self.trace.save()
            except OSError as error:
                self.warnings.add("trace", f"Can't write the trace to {self.trace.path}: {error.strerror}.")

    def release_finished(self) -> None:
        for scheduler in self._schedulers.values():
            scheduler.release_finished()

    def scheduler_for(self, device: torch.device) -> DeviceScheduler:
        if device not in self._schedulers:
            with _lock:
                if device not in self._schedulers:
                    scheduler = self._open_scheduler(device)
                    _live_schedulers.add(scheduler)
                    self._schedulers = {**self._schedulers, device: scheduler}
        return self._schedulers[device]

    def _open_scheduler(self, device: torch.device) -> DeviceScheduler:
        config, route = self.config, self._open_route(device)
        paced = open_device(device, drives=len(self._scratch.drives))
        # Under `memory`, the run's target takes over on the devices that train.
        fixed = config.memory is None and config.keep != "auto"
        return DeviceScheduler(paced, route, Budget(int(config.keep)) if fixed else AutoKeep(paced))

    def _open_route(self, device: torch.device) -> Route:
        backend = open_backend(self.config, device, self._scratch, self.warnings)
        failures = FailureReporter(self._scratch, self.warnings)
        max_rate = self.config.max_write_rate or 0
        tier = None
        if self.config.host == "auto" and device.type == "cuda" and shares_host_memory(device):
            self._ram, self.host_bytes = None, 0
        if self._ram and isinstance(backend, CudaBackend):
            pinned_ram.pin(self._ram, self.warnings, device)
            grow = functools.partial(pinned_ram.grow, self._ram, self.warnings, device)
            on_demand = grow if self.config.host == "auto" else None
            tier = RamTier(backend, self._ram, self.host_bytes, max_rate, failures.write_failed, on_demand)
        return Route(backend, failures, max_rate, tier)


_lock = threading.Lock()
_shared_engines: weakref.WeakValueDictionary[Config, Engine] = weakref.WeakValueDictionary()
_all_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_live_schedulers: weakref.WeakSet[DeviceScheduler] = weakref.WeakSet()


def shared_engine(config: Config) -> Engine:
    """One for equal settings, so that `keep` and the order of prefetches span all of their graphs."""
    with _lock:
        return _shared_engines.get(config) or _shared_engines.setdefault(config, Engine(config))


def _disown_engines() -> None:
    global _lock
    _lock = threading.Lock()
    for engine in list(_all_engines):
        engine.inherited = True
        engine._schedulers = {}
    _shared_engines.clear()
    _all_engines.clear()
    _live_schedulers.clear()


def _stop_transfers() -> None:
    # While the interpreter and the CUDA driver are still whole.
    for scheduler in list(_live_schedulers):
        scheduler.stop_transfers()


os.register_at_fork(after_in_child=_disown_engines)
atexit.register(_stop_transfers)
