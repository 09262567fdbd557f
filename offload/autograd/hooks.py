"""The pack and unpack hooks: which saved tensors go to the engine."""

import itertools

import torch

from offload._torch import Dense, as_dense, base_of, is_recomputing, never_compiled
from offload.autograd.advice import Advisor
from offload.autograd.saved import KeptTensor, SavedView
from offload.engine.counters import Counters
from offload.engine.engine import Engine
from offload.stats import Reason

# One sequence for the process, since offloaders with different settings can save the same storage.
_orders = itertools.count()


class Hooks:
    def __init__(self, engine: Engine, min_bytes: int, counters: Counters) -> None:
        self.engine = engine
        self.advisor = Advisor(engine, counters)
        self._min_bytes = max(min_bytes, 1)
        self._counters = counters

    @never_compiled
    def pack(self, tensor: torch.Tensor) -> KeptTensor | SavedView:
        if type(tensor) is not torch.Tensor:
            is_weight = isinstance(tensor, torch.nn.Parameter)
            return self._keep(tensor, Reason.PARAMETER if is_weight else Reason.UNSUPPORTED)
        dense = as_dense(tensor)
        if dense is None or self.engine.inherited:
            return self._keep(tensor, Reason.UNSUPPORTED)
        storage = tensor.untyped_storage()
        if reason := self._reason_to_keep(tensor, dense, storage.nbytes()):
            return self._keep(tensor, reason)
        order = next(_orders)
        return SavedView(tensor, dense, self.engine.save(storage, order, self._counters), order)

    @never_compiled
    def unpack(self, saved: KeptTensor | SavedView) -> torch.Tensor:
        if isinstance(saved, KeptTensor):
            if saved.order >= 0:
                self.advisor.unpacked(0)
                self.engine.follow(saved.order, self._counters)
            return saved.get()
        saved.check_version()
        self.advisor.unpacked(saved.block.nbytes)
        return saved.rebuild(self.engine.restore(saved.block, saved.order, self._counters))

    def _reason_to_keep(self, tensor: torch.Tensor, dense: Dense, nbytes: int) -> Reason | None:
        if is_recomputing():
            return Reason.RECOMPUTED
        # Weights are never let go. Setting them aside here keeps the engine from asking again and again.
        base = base_of(tensor)
        views_weight = base is not None and isinstance(base, torch.nn.Parameter)
        if views_weight or (tensor.is_leaf and tensor.requires_grad):
            return Reason.PARAMETER
        if nbytes < self._min_bytes:
            return Reason.SMALL
        if dense.cuda:
            return Reason.UNSUPPORTED if torch.cuda.is_current_stream_capturing() else None
        # A copy from a GPU may still be on its way into it.
        return Reason.PINNED if torch.cuda.is_initialized() and tensor.is_pinned() else None

    def _keep(self, tensor: torch.Tensor, reason: Reason) -> KeptTensor:
        elements = tensor.numel()
        if isinstance(elements, int):
            self._counters.bytes_kept[reason] += elements * tensor.element_size()
        self.engine.release_finished()
        # A recomputed tensor is newer than anything around it, and says nothing about where backward is.
        return KeptTensor(tensor, -1 if is_recomputing() else next(_orders))
