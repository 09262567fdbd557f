"""Runs one step, on real or fake tensors, and records its trace.

The recorder never holds a storage that the engine could take. It puts a copy aside, so the original dies at
the very moment when the program lets go of it, and memory stays as low as with offloading.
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
from offload.autograd.geometry import Geometry
from offload.autograd.rules import reason_to_keep, shows_progress
from offload.errors import ConfigError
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

Step = Callable[[], Tensor]
"""Runs a forward pass and returns the loss."""

Fetch = Callable[[], UntypedStorage]


class Machine(Protocol):
    """Where a step is recorded."""

    def run(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, Compute | None]:
        """The operator's result, and the time that it takes, if any."""

    def stash_copy(self, storage: UntypedStorage) -> Fetch:
        """Returns a function that makes a new storage like this one. Neither refers to the other."""


class _Origin(NamedTuple):
    nbytes: int
    device: torch.device


@dataclass(eq=False)
class _Stored:
    """A storage that is saved for backward. Saved views own it."""

    number: int
    fetch: Fetch
    in_use: weakref.ref[UntypedStorage]


@dataclass(eq=False)
class _Saved:
    order: int
    rebuild: Callable[[], Tensor]
    shows_progress: bool = True


def record(step: Step, machine: Machine, min_bytes: int, layers: Sequence[nn.Module] = ()) -> Trace:
    recorder = _Recorder(machine, min_bytes)
    with intercepted_by(recorder.run), listening_to(layers, recorder):
        with saved_tensors_hooks(recorder.pack, recorder.unpack):
            loss = checked_loss(step())
        forward_events = len(recorder.events)
        loss.backward()
        del loss
    return recorder.finish(forward_events)


def checked_loss(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ConfigError(f"step() must return the loss, a tensor with one element, not {found}")
    if not loss.requires_grad:
        raise ConfigError("the loss needs no gradient: is the model frozen, or step() under torch.no_grad()?")
    return loss


def tensors_in(*values: object) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            if is_plain(value):
                tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += tensors_in(*value)
    return tensors


class _Recorder(LayerListener):
    follows_all_backwards = True

    def __init__(self, machine: Machine, min_bytes: int) -> None:
        self.events: list[Event] = []
        self._machine = machine
        self._min_bytes = min_bytes
        self._orders = self._layers = 0
        self._awaiting_backward: weakref.WeakKeyDictionary[LayerCall, int] = weakref.WeakKeyDictionary()
        self._in_hook = False
        self._recomputes = False
        self._made: list[_Origin] = []
        self._numbers: dict[int, int] = {}  # Of the live storages that the step made, by their `id`.
        self._stored: weakref.WeakValueDictionary[int, _Stored] = weakref.WeakValueDictionary()
        self._found: weakref.WeakKeyDictionary[UntypedStorage, _Origin] = weakref.WeakKeyDictionary()
        self._trained: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def run(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._in_hook:
            return operator(*args, **kwargs)
        self._recomputes = self._recomputes or (torch.is_grad_enabled() and is_recomputing())
        for tensor in tensors_in(*args, *kwargs.values()):
            self._note_input(tensor)
        result, compute = self._machine.run(operator, args, kwargs)
        for tensor in tensors_in(result):
            self._note_output(tensor)
        if compute:
            self.events.append(compute)
        return result

    def pre_forward(self, call: LayerCall) -> None:
        self.events.append(LayerBoundary(self._layers))

    def post_forward(self, call: LayerCall) -> None:
        self._awaiting_backward[call] = self._layers
        self._layers += 1
        self.events.append(LayerBoundary(self._layers))

    def pre_backward(self, call: LayerCall) -> None:
        if call in self._awaiting_backward:
            self.events.append(LayerBackward(self._awaiting_backward.pop(call)))

    def pack(self, tensor: Tensor) -> _Saved:
        order, self._orders = self._orders, self._orders + 1
        self._in_hook = True
        try:
            if self._may_leave(tensor):
                stored = self._store(tensor.untyped_storage())
                self.events.append(Pack(order, stored.number))
                saved = _Saved(order, self._view_like(tensor, stored))
            else:
                self.events.append(Pack(order, None))
                kept = tensor if tensor.is_leaf else tensor.detach()  # An output would form a cycle.
                saved = _Saved(order, lambda: kept, shows_progress(tensor.numel()))
        finally:
            self._in_hook = False
        weakref.finalize(saved, self.events.append, Drop(order))
        return saved

    def unpack(self, saved: _Saved) -> Tensor:
        if saved.shows_progress:
            self.events.append(Unpack(saved.order))
        self._in_hook = True
        try:
            return saved.rebuild()
        finally:
            self._in_hook = False

    def finish(self, forward_events: int) -> Trace:
        """The plan is for the device on which the step allocates most. Other storages count for nothing."""
        allocated: Counter[torch.device] = Counter()
        for origin in self._made:
            allocated[origin.device] += origin.nbytes
        device = max(allocated, key=allocated.__getitem__)
        sizes = [origin.nbytes if origin.device == device else 0 for origin in self._made]
        found = {storage: origin.nbytes for storage, origin in self._found.items() if origin.device == device}
        trained = sum(found.get(storage, 0) for storage in self._trained)
        return Trace(
            forward=self.events[:forward_events],
            backward=self.events[forward_events:],
            sizes=sizes,
            device=device,
            recomputes=self._recomputes,
            weight_bytes=sum(found.values()),
            trained_bytes=trained,
            optimizer_bytes=2 * trained,  # AdamW keeps two moments, in the type of the weights.
        )

    def _note_input(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) in self._numbers:
            return
        if storage not in self._found:
            self._found[storage] = _Origin(storage.nbytes(), tensor.device)
        if tensor.requires_grad and isinstance(tensor, torch.nn.Parameter):
            self._trained.add(storage)

    def _note_output(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._numbers and storage not in self._found:
            self.events.append(Allocate(len(self._made)))
            self._watch(storage, len(self._made))
            self._made.append(_Origin(storage.nbytes(), tensor.device))

    def _watch(self, storage: UntypedStorage, number: int) -> None:
        self._numbers[id(storage)] = number
        weakref.finalize(storage, self._released, id(storage))

    def _released(self, key: int) -> None:
        self.events.append(Release(self._numbers.pop(key)))

    def _may_leave(self, tensor: Tensor) -> bool:
        """What the step didn't make is held by someone else throughout."""
        if not is_plain(tensor) or tensor.is_neg() or id(tensor.untyped_storage()) not in self._numbers:
            return False
        return reason_to_keep(tensor, tensor.untyped_storage().nbytes(), self._min_bytes) is None

    def _store(self, storage: UntypedStorage) -> _Stored:
        number = self._numbers[id(storage)]
        stored = self._stored.get(number)
        if stored is None:
            stored = _Stored(number, self._machine.stash_copy(storage), weakref.ref(storage))
            self._stored[number] = stored
        return stored

    def _view_like(self, tensor: Tensor, stored: _Stored) -> Callable[[], Tensor]:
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
