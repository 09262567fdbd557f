"""What all offloaders with equal settings share: scratch space, and a lane for each device."""

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator

import torch

from offload._torch import self_check
from offload.backends import check_backend
from offload.block import Block, State
from offload.config import Config, misspelt_variables
from offload.counters import Counters
from offload.devices import open_device
from offload.errors import Notices, OffloadError
from offload.lane import Lane
from offload.route import Route
from offload.scratch import Scratch, ram_backed_warning
from offload.trace import Trace

# A fresh `to_ssd` in every step must find its engine again, but engines for old settings must not pile up.
_ENGINES_KEPT = 4


class Engine:
    def __init__(self, config: Config) -> None:
        self_check()
        self._planned_backend = check_backend(config)
        self.notices = Notices()
        self.inherited = False
        """In a forked child, where its threads and files don't exist."""
        self._config = config
        self._scratch = Scratch(config.directories, config.disk)
        self._lanes: dict[torch.device, Lane] = {}  # Replaced, never changed, so it can be read with no lock.
        self.trace = Trace.at(config.trace) if config.trace else None
        for doubt in _doubts_about(config):
            self.notices.add(doubt, doubt)

    @property
    def writes_finished(self) -> int:
        return sum(lane.writes_finished for lane in self._lanes.values())

    @property
    def backend_name(self) -> str:
        """A GPU's backend, once there is one, says more than the CPU's."""
        lanes = sorted(self._lanes.items(), key=lambda item: item[0].type == "cpu")
        return lanes[0][1].route.backend.name if lanes else self._planned_backend

    def save(self, storage: torch.UntypedStorage, order: int, counters: Counters) -> Block:
        block = Block.of(storage)
        if block is None or block.owner not in _live_lanes:
            block = self._lane_for(storage.device).add(storage, order, counters)
        else:
            block.owner.add_again(block, order)
        self.notices.give()
        return block

    def restore(self, block: Block, order: int, counters: Counters) -> torch.UntypedStorage:
        if self.inherited:
            if block.state is not State.HELD or block.storage is None:
                raise OffloadError("A forked process can't read activations that its parent offloaded.")
            return block.storage
        lane: Lane = block.owner
        storage = lane.fetch(block, order, counters)
        self.follow(order, counters, but=lane)
        return storage

    def follow(self, cursor: int, counters: Counters, but: Lane | None = None) -> None:
        for lane in self._lanes.values():
            if lane is not but:
                lane.follow(cursor, counters)
        self.notices.give()

    def flush(self) -> None:
        for lane in self._lanes.values():
            lane.flush()
        self.report()

    def report(self) -> None:
        """At a pause between passes: brings the trace up to date, and gives any warnings."""
        self.release_finished()
        if self.trace:
            try:
                self.trace.save()
            except OSError as error:
                self.notices.add("trace", f"Can't write the trace to {self.trace.path}: {error.strerror}.")
        self.notices.give()

    def release_finished(self) -> None:
        for lane in self._lanes.values():
            lane.release_finished()

    def _lane_for(self, device: torch.device) -> Lane:
        if device not in self._lanes:
            with _lock:
                if device not in self._lanes:
                    route = Route(self._config, device, self._scratch, self.notices)
                    lane = Lane(open_device(device), route, self._config.keep)
                    _live_lanes.add(lane)
                    self._lanes = {**self._lanes, device: lane}
        return self._lanes[device]


def _doubts_about(config: Config) -> Iterator[str]:
    yield from misspelt_variables()
    yield from filter(None, map(ram_backed_warning, config.directories))
    if config.host and not torch.cuda.is_available():
        yield "`host` has no effect without a GPU. For CPU training, use `keep`."


_lock = threading.Lock()
_engines: weakref.WeakValueDictionary[Config, Engine] = weakref.WeakValueDictionary()
_recent: deque[Engine] = deque(maxlen=_ENGINES_KEPT)
_live_lanes: weakref.WeakSet[Lane] = weakref.WeakSet()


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
        engine._lanes = {}
    _engines.clear()
    _recent.clear()
    _live_lanes.clear()


def _stop_transfers() -> None:
    # While the interpreter and the CUDA driver are still whole.
    for lane in list(_live_lanes):
        lane.stop_transfers()


os.register_at_fork(after_in_child=_disown_engines)
atexit.register(_stop_transfers)
