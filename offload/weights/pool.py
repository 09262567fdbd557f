"""Decides which of a model's streamed weights are in memory: those of the running layer and the next two."""

import atexit
import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

import torch
from torch import Tensor, UntypedStorage

from offload._torch.autograd import after_backward, current_backward
from offload._torch.dispatch import never_compiled, unobserved
from offload._torch.tensors import holds_alone, version_of
from offload.autograd.origin import watch_data_swaps
from offload.autograd.streamed import source_of
from offload.engine.counters import Counters
from offload.engine.engine import Engine
from offload.errors import OffloadError, PendingWarnings
from offload.weights.evicted import location_of, pools, recorded_by_profiler
from offload.weights.order import LayerOrder, PassKind, Visit
from offload.weights.placement import Placement, require_room
from offload.weights.read_speed import ReadSpeed
from offload.weights.stored import StreamedStorage
from offload.weights.weight import Weight

if TYPE_CHECKING:
    from offload.weights.collector import WeightCollector

# A pool can read the copies that another has written, if they agree on these options.
_WHERE_COPIES_GO = attrgetter("directories", "backend", "checksum")


class WeightPool:
    """The streamed weights of one model. Layers are known by their index.

    The pool predicts which layers run next. A wrong prediction costs only time, because an evicted weight
    fetches its values when it is used.
    """

    def __init__(
        self, layer_count: int, engine: Engine, counters: Counters, warnings: PendingWarnings
    ) -> None:
        self.engine, self.counters = engine, counters
        self.lock = threading.RLock()
        self.weights: dict[int, Weight] = {}
        """The key is the `id` of the weight's tensor."""
        self.layers: list[list[Weight]] = [[] for _ in range(layer_count)]
        self.placement = Placement(self.layers, engine.host_bytes)
        self.held_by_others: weakref.WeakSet[StreamedStorage] = weakref.WeakSet()
        self.unwritable: weakref.WeakSet[StreamedStorage] = weakref.WeakSet()
        self.read_speed = ReadSpeed()
        self.collector: WeightCollector | None = None
        """It is asked to look for new weights whenever a layer may have been given some."""
        self._warnings = warnings
        self._order = LayerOrder(layer_count)
        self._in_memory: weakref.WeakSet[StreamedStorage] = weakref.WeakSet()
        self._exposed: weakref.WeakSet[StreamedStorage] = weakref.WeakSet()
        self._wanted_layers: set[int] = set()
        self._users: Counter[StreamedStorage] = Counter()
        self._resident: dict[Weight, None] = {}
        self._backward_layer: int | None = None
        pools.add(self)
        watch_data_swaps()  # It is how `other.data = evicted` gets the values.

    # Which weights are streamed

    def add(self, tensor: Tensor, name: str, layers: Sequence[int]) -> Weight:
        """Starts to stream a resident tensor. The next `release_unneeded` writes it."""
        weight = Weight(tensor, self.stream_storage(tensor, name), name, layers)
        self._register(weight, layers)
        return weight

    def take_over(self, weight: Weight, layers: Sequence[int]) -> bool:
        """Makes a weight of this or an earlier pool a weight of these layers, without reading or writing it.

        If its copy is on other drives, this returns False, and leaves it an ordinary tensor.
        """
        stored, earlier = weight.stored, weight.stored.pool
        if _WHERE_COPIES_GO(earlier.engine.config) != _WHERE_COPIES_GO(self.engine.config):
            earlier.bring_back([stored])
            return False
        with self.lock, earlier.lock:
            if earlier is not self:
                weights = list(stored.weights)
                earlier._forget(weights)
                earlier._in_memory.discard(stored)
                stored.move_to(self)
                for each in weights:
                    self._register(each, layers=())
            if weight.layers != layers:
                self._forget([weight])
                self._register(weight, layers)
        return True

    def stream_storage(self, tensor: Tensor, name: str) -> StreamedStorage:
        """Starts to stream the tensor's storage, unless another tensor on it is streamed already."""
        with self.lock:
            stored = self.storage_under(tensor) or StreamedStorage(tensor.untyped_storage(), name, self)
            self._in_memory.add(stored)
            return stored

    def storage_under(self, tensor: Tensor) -> StreamedStorage | None:
        """Returns this pool's storage that an ordinary tensor lies on, if there is one."""
        stored = source_of(tensor.untyped_storage())
        return stored if isinstance(stored, StreamedStorage) and stored.pool is self else None

    def bring_back(self, storages: Iterable[StreamedStorage]) -> None:
        """Stops streaming the weights on these storages, and leaves them as ordinary tensors."""
        with self._locked():
            for stored in dict.fromkeys(storages):
                self._load(stored)
                with self._using([stored]):
                    stored.leave_read_buffers()
                    for weight in stored.weights:
                        self._make_resident(weight)
                if not all(weight.is_resident for weight in stored.weights):
                    raise recorded_by_profiler()
                self._forget(list(stored.weights))
                self._in_memory.discard(stored)
                stored.stop_streaming()

    def keep_only(self, tensors: Sequence[Tensor]) -> None:
        """Forgets all other weights."""
        with self.lock:
            ids = set(map(id, tensors))
            self._forget([each for key, each in self.weights.items() if key not in ids])

    def forget(self, weights: Sequence[Weight]) -> None:
        """Forgets weights that have left the layers. They stay evicted, and can still be read."""
        with self.lock:
            self._forget(weights)

    def bytes_in_memory(self, device: torch.device | None) -> int:
        in_memory = (stored for stored in list(self._in_memory) if stored.takes_memory)
        return sum(stored.nbytes for stored in in_memory if device in (None, stored.device))

    def has_views(self, layer: int) -> bool:
        """Returns whether tensors other than a resident layer's weights lie on their memory."""
        return any(weight.stored.has_other_tensors() for weight in self.layers[layer])

    # A layer's call

    @contextlib.contextmanager
    def running(self, layer: int, phase: PassKind) -> Iterator[None]:
        """Keeps the layer's weights resident for one forward."""
        with self._using([weight.stored for weight in self.layers[layer]]):
            try:
                self.prepare(layer, phase)
                yield
            except BaseException:
                _mark_maybe_modified(self.layers[layer])
                raise
        with self._locked():
            self._evict_idle(just_ran=layer)

    def prepare(self, layer: int, phase: PassKind) -> None:
        """Makes the layer's weights resident ahead of its call."""
        with self._locked():
            self._enter(Visit(layer, phase))

    def enter_backward(self, layer: int) -> None:
        """Keeps the layer's weights resident until backward uses another layer's, or ends."""
        with self._locked():
            if layer != self._backward_layer:
                self._enter(Visit(layer, "backward"))
                self._backward_layer = layer
                after_backward(self._backward_ends)

    def release_unneeded(self) -> None:
        """Evicts the weights that aren't in use, and releases the memory that no coming layer needs."""
        with self._locked():
            self._evict_idle()
            self._release_unwanted()

    def evict_idle(self) -> None:
        """Evicts the weights that aren't in use. Their memory is released at the next read."""
        if not self._is_interrupted():
            with self._locked():
                self._evict_idle()

    def stop_reading_ahead(self) -> None:
        """Lets the layers that were read ahead go at the next read, to make room for merging or saving."""
        self._wanted_layers = set()

    def start_writes(self, storages: Iterable[StreamedStorage]) -> None:
        """Evicts new weights and begins to write them. If that fails, `release` tries again, and raises."""
        with self._locked(), contextlib.suppress(OSError):
            self._evict_idle()
            for stored in storages:
                stored.start_write()

    def release(self, stored: StreamedStorage) -> None:
        """Gives up the storage's memory, unless something else holds it. Raises OSError if a write fails."""
        with self._locked():
            if stored.release(self.placement.belongs_in_ram_tier(stored)):
                self._in_memory.discard(stored)
                self.held_by_others.discard(stored)
            else:
                self.held_by_others.add(stored)

    # For evicted tensors, and for the views that autograd has saved

    def use(self, stored: StreamedStorage) -> UntypedStorage:
        """Returns the storage. In backward, this is also how the pool learns that a layer has begun."""
        with self._locked():
            if current_backward() != -1 and (layer := self._layer_that_needs(stored)) is not None:
                self.enter_backward(layer)
            return self._load(stored)

    @contextlib.contextmanager
    def materialized(self, evicted: Tensor, in_place: bool) -> Iterator[Tensor]:
        """Yields an ordinary tensor with the values of an evicted one.

        With `in_place`, a weight of this pool is itself made resident, so that it has its own class and
        attributes. It stays so until the next eviction, since the caller may return it.
        """
        location = location_of(evicted)
        if self._is_interrupted():
            version = version_of(evicted)
            yield location.geometry.on(location.stored.peek(), location.version_alias)
            if version_of(evicted) != version:
                raise OffloadError(
                    "A signal handler can read streamed weights, but its write to one was lost."
                )
            return
        stored, weight = location.stored, self.weights.get(id(evicted)) if in_place else None
        is_outside_layers = current_backward() == -1 and stored not in self._users
        if is_outside_layers and self.collector and stored.layers:
            self.collector.follow_edits(stored.layers)
        with self._using([stored]):
            with self._locked():
                self.use(stored)
                stored.may_have_changed |= is_outside_layers
                if weight:
                    self._make_resident(weight)
                values = evicted if weight and weight.is_resident else location.values()
            yield values

    def read_only(self, stored: StreamedStorage) -> UntypedStorage:
        if self._is_interrupted():
            return stored.peek()
        self.stop_reading_ahead()
        with self._locked():
            return self._load(stored)

    def expose(self, stored: StreamedStorage) -> None:
        """Keeps a storage in memory until its layer runs again, since a raw pointer's end can't be seen."""
        if current_backward() == -1 and self._users[stored] == 1:
            self._exposed.add(stored)

    def stop_streaming(self, evicted: Tensor) -> None:
        if weight := self.weights.get(id(evicted)):
            self.bring_back([weight.stored])

    def _is_interrupted(self) -> bool:
        """Returns whether the caller is a signal's handler that has cut in on this thread's work in the pool.

        Such a handler often saves a checkpoint. It gets private copies, and leaves the pool's state alone.
        """
        return bool(self.lock._is_owned())  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Our own operators are hidden from the user's modes, and their buffers outlive inference mode."""
        with self.lock, torch.inference_mode(False), unobserved():
            yield

    @contextlib.contextmanager
    def _using(self, storages: Sequence[StreamedStorage]) -> Iterator[None]:
        """Protects these storages, and the weights on them, from release and eviction."""
        with self.lock:
            self._users.update(storages)
        try:
            yield
        finally:
            with self.lock:
                self._users -= Counter(storages)

    @never_compiled
    def _backward_ends(self) -> None:
        with self._locked():
            self._leave_backward_layer()

    # The rest runs under the lock.

    def _enter(self, visit: Visit) -> None:
        if self._backward_layer is not None and visit.phase != "backward":
            # A backward has failed and left its layer resident, so anyone may have written to it since.
            _mark_maybe_modified(self._resident)
        self._leave_backward_layer()
        self._order.visit(visit)
        ahead = self._order.layers_ahead(self.placement.on_device)
        self._wanted_layers = {visit.layer, *ahead}
        self._release_unwanted()
        for layer in (visit.layer, *ahead):
            self._prefetch(self.layers[layer][:: -1 if visit.phase == "backward" else 1])
        for weight in self.layers[visit.layer]:
            self._exposed.discard(weight.stored)
            self._in_memory.add(weight.stored)
            self._make_resident(weight)

    def _leave_backward_layer(self) -> None:
        layer, self._backward_layer = self._backward_layer, None
        self._evict_idle(just_ran=layer)

    def _layer_that_needs(self, stored: StreamedStorage) -> int | None:
        """If layers share the storage, this is the one that backward is in, or else will reach first."""
        layers = stored.layers
        if self._backward_layer in layers:
            return self._backward_layer
        expected = (layer for layer, phase in self._order.upcoming() if phase == "backward")
        return next((layer for layer in expected if layer in layers), max(layers, default=None))

    def _prefetch(self, weights: Sequence[Weight]) -> None:
        # There may be room by the time that the weight is needed. If not, that is the time to fail.
        with contextlib.suppress(torch.OutOfMemoryError):
            for weight in weights:
                self._in_memory.add(weight.stored)
                weight.stored.prefetch()

    def _load(self, stored: StreamedStorage) -> UntypedStorage:
        if not stored.takes_memory:
            self._evict_idle()
            self._release_unwanted()
            require_room(
                stored.device, stored.nbytes, "Something holds on to the streamed weights that it uses"
            )
            self._in_memory.add(stored)
        return stored.load()

    def _make_resident(self, weight: Weight) -> None:
        self._resident[weight] = None
        weight.make_resident()

    def _evict_idle(self, just_ran: int | None = None) -> None:
        """Evicts the resident weights that aren't in use, and notes which of them may have been changed."""
        if just_ran is not None and self.collector and self.has_views(just_ran):
            self.collector.follow_replacements(just_ran)
        idle = [
            weight
            for weight in self._resident
            if weight.stored not in self._users and self._backward_layer not in weight.layers
        ]
        replaced = []
        for weight in idle:
            if weight.is_resident and weight.has_other_data():
                if just_ran in weight.layers and weight.has_equal_data():
                    weight.reset_data()
                else:
                    weight.move_to(self.stream_storage(weight.tensor, weight.name))
                    replaced.append(weight)
            weight.stored.may_have_changed |= weight.has_new_version()
            if weight.evict():
                del self._resident[weight]
            else:
                self.held_by_others.add(weight.stored)
        for weight in idle:  # Whoever has an alias could write to it, and drop it before we look again.
            if weight.stored.storage is not None and not holds_alone(weight.stored):
                weight.stored.may_have_changed = True
        if self.collector and replaced and self.collector.follow_scales(replaced):
            self._evict_idle()

    def _release_unwanted(self) -> None:
        layers = self._wanted_layers | self.placement.on_device
        needed = {*self._users, *self._exposed, *self.unwritable, *(each.stored for each in self._resident)}
        for stored in [each for each in self._in_memory if each not in needed and not each.layers & layers]:
            try:
                self.release(stored)
            except OSError as error:
                self.unwritable.add(stored)
                self._warnings.add(
                    "weights unwritten",
                    f"Can't write weights to {error.filename or ', '.join(self.engine.config.directories)}: "
                    f"{error.strerror}. They stay in memory, and are streamed once writes succeed.",
                )

    def _register(self, weight: Weight, layers: Sequence[int]) -> None:
        self.weights[id(weight.tensor)], weight.layers = weight, layers
        weight.stored.weights.add(weight)
        self._in_memory.add(weight.stored)
        self._resident[weight] = None
        for layer in layers:
            self.layers[layer].append(weight)

    def _forget(self, weights: Sequence[Weight]) -> None:
        for weight in weights:
            for layer in weight.layers:
                self.layers[layer].remove(weight)
            weight.stored.weights.discard(weight)
            self._resident.pop(weight, None)
            del self.weights[id(weight.tensor)]


def _mark_maybe_modified(weights: Iterable[Weight]) -> None:
    for weight in weights:
        weight.stored.may_have_changed |= weight.is_resident


def all_pools() -> list[WeightPool]:
    return list(pools)


def weight_in_any_pool(tensor: Tensor) -> Weight | None:
    return next((pool.weights[id(tensor)] for pool in all_pools() if id(tensor) in pool.weights), None)


def bring_back_tensors(tensors: Iterable[Tensor]) -> None:
    """Stops streaming those of them that are streamed. Raises OffloadError beforehand if they don't fit."""
    storages = {weight.stored for weight in map(weight_in_any_pool, tensors) if weight}
    needed = Counter[torch.device]()
    for stored in storages:
        needed[stored.device] += 0 if stored.takes_memory else stored.nbytes
    for device, nbytes in (+needed).items():
        require_room(device, nbytes, "The streamed weights have to come back")
    for stored in storages:
        stored.pool.bring_back([stored])


@atexit.register
def _cancel_reads() -> None:
    """Reads must end before the interpreter and the CUDA driver shut down."""
    for pool in all_pools():
        for weight in pool.weights.values() if not pool.engine.inherited else ():
            weight.stored.cancel_read()
