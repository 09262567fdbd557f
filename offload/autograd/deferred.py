"""Holds saved tensors without telling the engine, in a step that is expected to fit under its target.

Registering a tensor with the engine costs the training thread several times as much as holding it. For a
Llama layer with LoRA in which every tensor is large enough to move, that is 9.0 ms against 5.2, where plain
PyTorch takes 3.1. If the step turns out to need more memory than expected, the engine gets the tensors after
all, and can move them.
"""

import weakref

import torch

from offload._torch.dispatch import without_torch_function
from offload._torch.tensors import as_dense
from offload.autograd.saved import KeptTensor, SavedView
from offload.engine.counters import Counters
from offload.engine.engine import Engine
from offload.stats import Reason

# This attribute marks a storage that has been counted, so that its other views don't count it again.
_COUNTED_IN = "_offload_counted_in"
_KEEP = Reason.KEEP


class DeferredTensor:
    """A saved tensor that is held as a `KeptTensor` until it is given to the engine, and then as a
    `SavedView`.
    """

    __slots__ = ("__weakref__", "counted_bytes", "counters", "device", "nbytes", "origin", "saved")

    def __init__(self, saved: KeptTensor, device: torch.device, nbytes: int, counters: Counters) -> None:
        self.saved: KeptTensor | SavedView = saved
        self.device, self.nbytes, self.counters = device, nbytes, counters
        self.origin = saved.origin
        self.counted_bytes = 0

    def give_to(self, engine: Engine) -> None:
        kept = self.saved
        assert isinstance(kept, KeptTensor)
        tensor = kept.if_unchanged()  # One that was modified in place stays, and raises in backward.
        if tensor is None or (dense := as_dense(tensor)) is None or not tensor.untyped_storage().nbytes():
            return
        block = engine.save(tensor.untyped_storage(), kept.order, self.counters)
        view = SavedView(tensor, dense, block, kept.order)
        if self.origin is not None:  # It must follow the program's tensor, and `tensor` is only an alias.
            view.origin = self.origin
        self.saved = view
        self.counters.bytes_kept[_KEEP] -= self.counted_bytes


class DeferredTensors:
    """The deferred tensors of one run."""

    def __init__(self, engine: Engine) -> None:
        self.device: torch.device | None = None
        """The device whose tensors are being deferred, or `None` if none are."""
        self._engine = engine
        self._tensors: list[weakref.ref[DeferredTensor]] = []
        self._batch = object()

    def add(
        self, tensor: torch.Tensor, storage: torch.UntypedStorage, order: int, counters: Counters
    ) -> DeferredTensor:
        deferred = DeferredTensor(KeptTensor(tensor, order), storage.device, storage.nbytes(), counters)
        if getattr(storage, _COUNTED_IN, None) is not self._batch:
            setattr(storage, _COUNTED_IN, self._batch)
            deferred.counted_bytes = deferred.nbytes
            counters.bytes_kept[_KEEP] += deferred.nbytes
        self._tensors.append(weakref.ref(deferred))
        return deferred

    def are_needed(self) -> bool:
        """Returns whether an autograd graph still holds any of them."""
        return any(reference() for reference in self._tensors)

    def hand_over(self) -> None:
        """Gives the engine those that are still needed, and stops deferring."""
        self.device = None
        tensors, self._tensors, self._batch = self._tensors, [], object()
        if not tensors or self._engine.inherited:
            return
        with without_torch_function():
            for reference in tensors:
                if deferred := reference():
                    deferred.give_to(self._engine)
        for scheduler in self._engine.schedulers.values():
            scheduler.find_free()
