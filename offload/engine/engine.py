"""What all offloaders with equal settings share: scratch space, and a scheduler for each device."""

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping

import torch

from offload._torch import self_check
from offload.config import Config, misspelt_variables
from offload.engine.block import Block, State
from offload.engine.counters import Counters
from offload.engine.devices import Device, open_device
from offload.engine.keep import AutoKeep, Budget
from offload.engine.route import FailureReporter, Route
from offload.engine.scheduler import DeviceScheduler
from offload.engine.streams import watch_record_stream
from offload.engine.target import MemoryTarget
from offload.engine.timeline import Timeline
from offload.errors import OffloadError, PendingWarnings
from offload.storage import check_backend, open_backend, pinned_ram
from offload.storage.cuda import CudaBackend
from offload.storage.kvikio.backend import KvikioBackend
from offload.storage.ram_tier import RamTier
from offload.storage.scratch import Scratch, location_warning

# A fresh `to_ssd` in every step must find its engine again, but engines for old settings must not pile up.
_ENGINES_KEPT = 4


class Engine:
    def __init__(self, config: Config) -> None:
        self_check()
        self._planned_backend = check_backend(config)
        self.warnings = PendingWarnings()
        self.forwards = 0
        self.inherited = False
        """In a forked child, where its threads and files don't exist."""
        self.config = config
        self._scratch = Scratch(config.directories, config.disk)
        # Replaced, never changed, so that it can be read with no lock.
        self._schedulers: dict[torch.device, DeviceScheduler] = {}
        self._ram = None
        if config.host and torch.cuda.is_available():
            self._ram = pinned_ram.reserve_ram(config.host)
            pinned_ram.pin(self._ram, self.warnings)
        watch_record_stream()
        self.trace = Timeline.at(config.trace) if config.trace else None
        for doubt in _doubts_about(config):
            self.warnings.add(doubt, doubt)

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

    def forward_begins(self) -> None:
        if self.config.memory is not None:
            self.release_finished()
            for target in self._targets():
                target.forward_begins()

    def backward_begins(self, keeps_graph: bool) -> None:
        for scheduler in self._schedulers.values():
            scheduler.policy.backward_begins(keeps_graph)

    def backward_ends(self) -> None:
        self.release_finished()
        for target in self._targets():
            target.backward_ends()

    def save(self, storage: torch.UntypedStorage, order: int, counters: Counters) -> Block:
        block = Block.of(storage)
        if block is None or block.owner not in _live_schedulers:
            block = self.scheduler_for(storage.device).add(storage, order, counters)
        else:
            block.owner.add_again(block, order)
        self.warnings.emit()
        return block

    def restore(self, block: Block, order: int, counters: Counters) -> torch.UntypedStorage:
        if self.inherited:
            if block.state is not State.HELD or block.storage is None:
                raise OffloadError("A forked process can't read activations that its parent offloaded.")
            return block.storage
        scheduler: DeviceScheduler = block.owner
        storage = scheduler.fetch(block, order, counters)
        self.follow(order, counters, but=scheduler)
        return storage

    def follow(self, cursor: int, counters: Counters, but: DeviceScheduler | None = None) -> None:
        for scheduler in self._schedulers.values():
            if scheduler is not but:
                scheduler.follow(cursor, counters)
        self.warnings.emit()

    def flush(self) -> None:
        for scheduler in self._schedulers.values():
            scheduler.flush()
        self.report()

    def report(self) -> None:
        """At a pause between passes: brings the trace up to date, and gives any warnings."""
        self.release_finished()
        if self.trace:
            try:
                self.trace.save()
            except OSError as error:
                self.warnings.add("trace", f"Can't write the trace to {self.trace.path}: {error.strerror}.")
        self.warnings.emit()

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
        # In training on a GPU, the target is for the GPU.
        is_sideline = device.type == "cpu" and bool(self._schedulers)
        if config.memory is not None and not is_sideline:
            return schedule_to_target(paced, route, MemoryTarget(paced, config.memory, self.warnings))
        fixed = config.memory is None and config.keep != "auto"
        return DeviceScheduler(paced, route, Budget(int(config.keep)) if fixed else AutoKeep(paced))

    def _targets(self) -> list[MemoryTarget]:
        budgets = (scheduler.budget for scheduler in self._schedulers.values())
        return [budget for budget in budgets if isinstance(budget, MemoryTarget)]

    def _open_route(self, device: torch.device) -> Route:
        backend = open_backend(self.config, device, self._scratch, self.warnings)
        failures = FailureReporter(self._scratch, self.warnings)
        max_rate = self.config.max_write_rate or 0
        tier = None
        if self._ram and isinstance(backend, CudaBackend):
            pinned_ram.pin(self._ram, self.warnings, device)
            tier = RamTier(backend, self._ram, self.config.host, max_rate, failures.write_failed)
        return Route(backend, failures, max_rate, tier)


def schedule_to_target(device: Device, route: Route, target: MemoryTarget) -> DeviceScheduler:
    scheduler = DeviceScheduler(device, route, target)
    target.policy, target.release_buffers = scheduler.policy, route.backend.release_buffers
    target.forward_begins()
    return scheduler


def _doubts_about(config: Config) -> Iterator[str]:
    yield from misspelt_variables()
    yield from filter(None, map(location_warning, config.directories))
    if config.host and not torch.cuda.is_available():
        yield "`host` has no effect without a GPU. For CPU training, use `keep`."


_lock = threading.Lock()
_engines: weakref.WeakValueDictionary[Config, Engine] = weakref.WeakValueDictionary()
_recent: deque[Engine] = deque(maxlen=_ENGINES_KEPT)
_live_schedulers: weakref.WeakSet[DeviceScheduler] = weakref.WeakSet()


def engine_for(config: Config) -> Engine:
    with _lock:
        engine = _engines.get(config) or _engines.setdefault(config, Engine(config))
        if engine in _recent:
            _recent.remove(engine)
        _recent.append(engine)
        return engine


def _disown_engines() -> None:
    global _lock
    _lock = threading.Lock()
    for engine in list(_engines.values()):
        engine.inherited = True
        engine._schedulers = {}
    _engines.clear()
    _recent.clear()
    _live_schedulers.clear()


def _stop_transfers() -> None:
    # While the interpreter and the CUDA driver are still whole.
    for scheduler in list(_live_schedulers):
        scheduler.stop_transfers()


os.register_at_fork(after_in_child=_disown_engines)
atexit.register(_stop_transfers)
