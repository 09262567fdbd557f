"""Plays a trace to the engine's own scheduler and memory target, on a simulated device and drive.

Only the device, the backend and the clock are simulated, so a plan follows every decision of a real run.
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Literal

from torch import UntypedStorage

from offload.budget.headroom import NO_GROWTH, UNLIMITED, Growth
from offload.budget.target import MemoryTarget
from offload.engine.block import Block
from offload.engine.counters import Counters
from offload.engine.devices import open_device
from offload.engine.keep import AutoKeep, Budget
from offload.engine.route import FailureReporter, Route
from offload.engine.scheduler import DeviceScheduler
from offload.errors import PendingWarnings
from offload.planning.bandwidth import Bandwidth
from offload.planning.simulated_storage import Curve, SimulatedBackend, SimulatedDevice
from offload.planning.simulated_weights import SimulatedWeights
from offload.planning.trace import Allocate, Compute, Drop, LayerBoundary, Pack, Release, Trace, Unpack
from offload.run.sampler import MemorySampler
from offload.storage.ram_pool import RamPool, Slab
from offload.storage.ram_tier import RamTier, SharedRam
from offload.storage.scratch import Scratch
from offload.weights.order import Visit

Keep = int | Literal["auto"]


@dataclass(frozen=True)
class Destinations:
    """The places that activations can go to: the drives, and `host` bytes of pinned RAM over the `bus`."""

    disk: Bandwidth
    bus: Bandwidth | None = None
    host: int = 0
    drives: int = 1


@dataclass
class ReplayResult:
    """The figures of one replayed step."""

    seconds: float
    bytes_written: int
    peak_scratch_bytes: int
    peak_host_bytes: int
    peak_bytes: int
    """The device's highest usage in this step and those before it, with weights and optimizer state."""
    memory: Curve
    weight_bytes_read: int
    weight_stall_seconds: float


def replay(trace: Trace, destinations: Destinations, keep: Keep, memory: int = 0) -> ReplayResult:
    """Returns the second of two steps, since the prefetcher learns from the first.

    `memory` is for `keep="auto"`.
    """
    simulation = Replay(trace, destinations, keep, memory)
    simulation.step(trace)
    return simulation.step(trace)


def replay_plain(trace: Trace) -> ReplayResult:
    """Replays training without offloading, by giving the engine an unlimited `keep`."""
    return Replay(trace, Destinations(Bandwidth(1, 1)), UNLIMITED).step(trace)


class Replay:
    """A simulated training run. With `keep=None`, `memory` is its target, and otherwise the device's size."""

    def __init__(self, trace: Trace, destinations: Destinations, keep: Keep | None, memory: int = 0) -> None:
        real = open_device(trace.device, destinations.drives)
        self._device = SimulatedDevice(real, memory, trace.static_bytes)
        self._backend = SimulatedBackend(
            self._device, destinations.disk, destinations.bus, trace.device.type == "cpu"
        )
        failures = FailureReporter(Scratch([]), PendingWarnings())
        tier = None
        if destinations.host:
            ram = SharedRam(RamPool([Slab(SimpleNamespace(address=0), destinations.host)]))
            tier = RamTier(self._backend, ram, destinations.host, 0, failures.write_failed)
        route = Route(self._backend, failures, tier=tier)
        budget = AutoKeep(self._device) if keep == "auto" else Budget(keep or 0)
        self._scheduler = DeviceScheduler(self._device, route, budget)
        self.weights = SimulatedWeights(trace.streamed, self._device, route, destinations.host)
        self.target = (
            MemoryTarget(self._scheduler, memory, self.weights, trace.device) if keep is None else None
        )
        self._sampler = MemorySampler(self._device)
        self._peaks: list[int] = []

    def begin_step(self) -> None:
        if self.target:
            self.target.step_begins(self._sampler.sample())

    def step(self, trace: Trace, growth: Growth = NO_GROWTH) -> ReplayResult:
        """Plays one step. Its layers save `growth` more than those of the step that the target measured."""
        device, backend = self._device, self._backend
        device.time.now = 0.0
        device.allocated.curve = Curve([0.0], [device.allocated.nbytes])
        for gauge in (backend.scratch, backend.ram):
            gauge.peak = gauge.nbytes if trace.streamed else 0
        self.weights.bytes_read, self.weights.stall_seconds = 0, 0.0
        self._layer_of_order: dict[int, int] = {}
        self._counters = Counters()
        self._sizes = trace.sizes
        self._in_use: dict[int, UntypedStorage] = {}
        self._saved: dict[int, tuple[Block, int, int]] = {}
        self._layers = 0
        self.begin_step()
        if self.target:
            self.target.expect(growth)
        self._play(trace)
        if self.target:
            self.target.backward_began()
        self.weights.finish_reads()
        seconds = device.time.now
        self._in_use.clear()
        self._saved.clear()
        self._scheduler.release_finished()
        self._peaks.append(max(device.allocated.curve.nbytes))
        return ReplayResult(
            seconds,
            self._counters.bytes_written,
            backend.scratch.peak,
            backend.ram.peak,
            max(self._peaks),
            device.allocated.curve,
            self.weights.bytes_read,
            self.weights.stall_seconds,
        )

    def _play(self, trace: Trace) -> None:
        """Dispatches the events.

        A search plays millions, so a storage that is never saved is only counted.
        """
        sizes, device = trace.sizes, self._device
        events = (*trace.forward, *trace.backward)
        ever_saved = {event.storage for event in events if type(event) is Pack}
        temporaries: dict[int, int] = {}
        in_layer = False
        for event in events:
            if type(event) is Compute:
                device.time.elapse(event.seconds)
            elif type(event) is Allocate and event.storage in ever_saved:
                self._in_use[event.storage] = device.allocate(sizes[event.storage])
            elif type(event) is Allocate:
                temporaries[event.storage] = sizes[event.storage]
                device.allocated.change(sizes[event.storage])
            elif type(event) is Release and event.storage in temporaries:
                device.allocated.change(-temporaries.pop(event.storage))
            elif type(event) is Release:
                self._in_use.pop(event.storage, None)
            elif type(event) is Pack:
                if in_layer:
                    self._layer_of_order[event.order] = self._layers
                self._pack(event.order, event.storage)
            elif type(event) is Unpack:
                if trace.streamed and event.order in self._layer_of_order:
                    self.weights.enter(Visit(self._layer_of_order[event.order], "backward"))
                self._unpack(event.order)
            elif type(event) is Drop:
                self._saved.pop(event.order, None)
            elif type(event) is LayerBoundary:
                # A call begins if the count of finished calls is unchanged.
                in_layer, self._layers = event.finished == self._layers, event.finished
                if in_layer:
                    self.weights.enter(Visit(event.finished, "forward"))
                self._set_layers(event.finished)
        device.allocated.change(-sum(temporaries.values()))

    def _pack(self, order: int, number: int | None) -> None:
        if number is None or not self._sizes[number]:
            self._scheduler.release_finished()
            return
        storage = self._in_use[number]
        if block := Block.of(storage):
            self._scheduler.add_again(block, order)
        else:
            if self.target:
                self.target.block_is_coming(self._sizes[number])
            self._sample(self._sizes[number])
            block = self._scheduler.add(storage, order, self._counters)
        self._saved[order] = block, number, self._layers

    def _unpack(self, order: int) -> None:
        if order not in self._saved:
            self._scheduler.follow(order, self._counters)
            return
        block, number, layers = self._saved[order]
        self._set_layers(layers)
        self._sample(block.nbytes)
        self._in_use[number] = self._scheduler.fetch(block, order, self._counters)

    def _sample(self, nbytes: int) -> None:
        if self.target and self._sampler.is_due(nbytes, self.target.bytes_per_sample):
            self._scheduler.release_finished()
            self.target.sampled(self._sampler.sample(), nbytes)

    def _set_layers(self, count: int) -> None:
        if self.target:
            # A real run also samples inside the layers. Here the peak between two samples is known instead.
            self.target.sampled(self._sampler.sample(), 0)
            self._device.allocated.peak = self._device.allocated.nbytes
            self.target.sampled(self._sampler.sample(), 0)
            self.target.layers = count
