"""Runs one step, on real or meta tensors, and records its trace.

The trace must show when the program lets go of a storage, even one that autograd has saved. So the recorder's
pack hook doesn't hold the storage. It sets a copy aside, and the allocational dies when the program drops it.
That also keeps memory as low as with offloading.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from offload._torch.autograd import is_recomputing
from offload._torch.interception import intercepted_by
from offload._torch.operators import Operator
from offload._torch.tensors import is_plain
from offload.api.step_results import StepFunction, checked_loss
from offload.autograd.geometry import Geometry
from offload.autograd.rules import reason_to_keep, shows_progress
from offload.model.contents import leaves_of
from offload.model.layer_call import LayerCall, LayerListener, listening_to
from offload.planning.trace import (
    Allocate,
    Compute,
    Drop,
    Event,
    LayerBackward,
    LayerBoundary,
    Pack,
    Release,
    Trace,
    Unpack,
)

Fetch = Callable[[], UntypedStorage]


class Executor(Protocol):
    """Runs the operators of a step that is being recorded: this machine, or a simulated GPU."""

    def run(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, Compute | None]:
        """Returns the operator's result, and the time that it takes, if any."""

    def stash_copy(self, storage: UntypedStorage) -> Fetch:
        """Copies a storage, and returns a function that makes a new storage from that copy."""


class _Allocation(NamedTuple):
    nbytes: int
    device: torch.device


@dataclass(eq=False)
class _SavedStorage:
    """A storage that is saved for backward. It lives as long as a saved tensor refers to it."""

    number: int
    fetch: Fetch
    in_use: weakref.ref[UntypedStorage]


@dataclass(eq=False)
class _SavedTensor:
    order: int
    rebuild: Callable[[], Tensor]
    shows_progress: bool = True


def record(step: StepFunction, executor: Executor, min_bytes: int, layers: Sequence[nn.Module] = ()) -> Trace:
    """Runs the step and its backward, and returns the trace. Calls of the `layers` are marked in it."""
    recorder = _TraceRecorder(executor, min_bytes, layers)
    with intercepted_by(recorder.run), listening_to(layers, recorder):
        with saved_tensors_hooks(recorder.pack, recorder.unpack):
            loss = checked_loss(step())
        forward_events = len(recorder.events)
        loss.backward()
        del loss
    return recorder.finish(forward_events)


def tensors_in(*values: object) -> list[Tensor]:
    return [leaf for leaf in leaves_of(values) if isinstance(leaf, Tensor) and is_plain(leaf)]


class _TraceRecorder(LayerListener):
    follows_all_backwards = True

    def __init__(self, executor: Executor, min_bytes: int, layers: Sequence[nn.Module]) -> None:
        self.events: list[Event] = []
        self._layer_indices = {layer: index for index, layer in enumerate(layers)}
        self._called_layers: list[int] = []
        self._executor = executor
        self._min_bytes = min_bytes
        self._orders = 0
        self._awaiting_backward: weakref.WeakKeyDictionary[LayerCall, int] = weakref.WeakKeyDictionary()
        self._in_hook = False
        self._recomputes = False
        self._allocations: list[_Allocation] = []
        self._numbers: dict[int, int] = {}  # The numbers of the step's live storages, by their `id`.
        self._stored: weakref.WeakValueDictionary[int, _SavedStorage] = weakref.WeakValueDictionary()
        self._preexisting: weakref.WeakKeyDictionary[UntypedStorage, _Allocation] = (
            weakref.WeakKeyDictionary()
        )
        self._trained: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def run(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._in_hook:
            return operator(*args, **kwargs)
        self._recomputes = self._recomputes or (torch.is_grad_enabled() and is_recomputing())
        for tensor in tensors_in(*args, *kwargs.values()):
            self._note_input(tensor)
        result, compute = self._executor.run(operator, args, kwargs)
        for tensor in tensors_in(result):
            self._note_output(tensor)
        if compute:
            self.events.append(compute)
        return result

    def pre_forward(self, call: LayerCall) -> None:
        self.events.append(LayerBoundary(len(self._called_layers)))

    def post_forward(self, call: LayerCall) -> None:
        self._awaiting_backward[call] = len(self._called_layers)
        self._called_layers.append(self._layer_indices[call.layer])
        self.events.append(LayerBoundary(len(self._called_layers)))

    def pre_backward(self, call: LayerCall) -> None:
        if call in self._awaiting_backward:
            self.events.append(LayerBackward(self._awaiting_backward.pop(call)))

    def pack(self, tensor: Tensor) -> _SavedTensor:
        order, self._orders = self._orders, self._orders + 1
        self._in_hook = True
        try:
            if self._may_leave(tensor):
                stored = self._store(tensor.untyped_storage())
                self.events.append(Pack(order, stored.number))
                saved = _SavedTensor(order, self._view_like(tensor, stored))
            else:
                self.events.append(Pack(order, None))
                kept = (
                    tensor if tensor.is_leaf else tensor.detach()
                )  # An output would form a cycle with its node.
                saved = _SavedTensor(order, lambda: kept, shows_progress(tensor.numel()))
        finally:
            self._in_hook = False
        weakref.finalize(saved, self.events.append, Drop(order))
        return saved

    def unpack(self, saved: _SavedTensor) -> Tensor:
        if saved.shows_progress:
            self.events.append(Unpack(saved.order))
        self._in_hook = True
        try:
            return saved.rebuild()
        finally:
            self._in_hook = False

    def finish(self, forward_events: int) -> Trace:
        """Returns the trace for the device on which the step allocates most. Other storages get size 0."""
        allocated: Counter[torch.device] = Counter()
        for allocation in self._allocations:
            allocated[allocation.device] += allocation.nbytes
        device = max(allocated, key=allocated.__getitem__)
        sizes = [allocation.nbytes if allocation.device == device else 0 for allocation in self._allocations]
        found = {
            storage: allocation.nbytes
            for storage, allocation in self._preexisting.items()
            if allocation.device == device
        }
        trained = sum(found.get(storage, 0) for storage in self._trained)
        return Trace(
            forward=self.events[:forward_events],
            backward=self.events[forward_events:],
            sizes=sizes,
            device=device,
            recomputes=self._recomputes,
            weight_bytes=sum(found.values()),
            trained_bytes=trained,
            called_layers=self._called_layers,
            optimizer_bytes=2 * trained,  # AdamW keeps two moments, in the type of the weights.
        )

    def _note_input(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) in self._numbers:
            return
        if storage not in self._preexisting:
            self._preexisting[storage] = _Allocation(storage.nbytes(), tensor.device)
        if tensor.requires_grad and isinstance(tensor, torch.nn.Parameter):
            self._trained.add(storage)

    def _note_output(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._numbers and storage not in self._preexisting:
            self.events.append(Allocate(len(self._allocations)))
            self._watch(storage, len(self._allocations))
            self._allocations.append(_Allocation(storage.nbytes(), tensor.device))

    def _watch(self, storage: UntypedStorage, number: int) -> None:
        self._numbers[id(storage)] = number
        weakref.finalize(storage, self._released, id(storage))

    def _released(self, key: int) -> None:
        self.events.append(Release(self._numbers.pop(key)))

    def _may_leave(self, tensor: Tensor) -> bool:
        """Returns whether the engine would move this tensor. One from before the step has another holder."""
        if not is_plain(tensor) or tensor.is_neg() or id(tensor.untyped_storage()) not in self._numbers:
            return False
        return reason_to_keep(tensor, tensor.untyped_storage().nbytes(), self._min_bytes) is None

    def _store(self, storage: UntypedStorage) -> _SavedStorage:
        number = self._numbers[id(storage)]
        stored = self._stored.get(number)
        if stored is None:
            stored = _SavedStorage(number, self._executor.stash_copy(storage), weakref.ref(storage))
            self._stored[number] = stored
        return stored

    def _view_like(self, tensor: Tensor, stored: _SavedStorage) -> Callable[[], Tensor]:
        geometry, conjugate = Geometry.of(tensor), tensor.is_conj()

        def rebuild() -> Tensor:
            storage = stored.in_use()
            if storage is None:
                storage = stored.fetch()
                stored.in_use = weakref.ref(storage)
                self._watch(storage, stored.number)
            view = geometry.view_of(storage)
            return view.conj() if conjugate else view

        return rebuild
