"""The pack and unpack hooks, which connect autograd to the engine.

Autograd calls `pack` with each tensor that it saves for backward, and holds the result in the tensor's place.
It passes that result to `unpack` when backward needs the tensor. The result is one of these:

- `SavedView`: the engine has the storage, and may move it to the drives.
- `KeptTensor`: the tensor stays in memory, for one of the reasons in `rules.py`.
- `SavedWeight`: a streamed weight, which `weights/` brings back.
- `DeferredTensor`: the step is expected to fit, so the engine isn't told of the tensor unless that changes.
- `SavedWithAttributes` or `SavedWrapper`: a tensor subclass, whose data is packed as one of the above.

These hooks run for every saved tensor on the training thread, so they avoid all work that they can.
"""

import itertools
import sys
from types import FrameType
from typing import Any, Protocol

import torch

from offload._torch.autograd import is_builtin_node, is_checkpoint, is_recomputing
from offload._torch.dispatch import (
    detach_with_version,
    has_torch_dispatch,
    never_compiled,
    without_torch_function,
)
from offload._torch.tensors import as_dense
from offload.autograd.deferred import DeferredTensor, DeferredTensors
from offload.autograd.origin import watch_data_swaps
from offload.autograd.rules import is_weight, reason_to_keep, shows_progress
from offload.autograd.saved import KeptTensor, SavedView
from offload.autograd.streamed import SavedWeight, Source, source_of
from offload.autograd.subclasses import SavedWithAttributes, SavedWrapper, is_unfinished_collective
from offload.engine.block import Block
from offload.engine.counters import BlockStats, Counters
from offload.engine.engine import Engine
from offload.stats import Reason

Saved = KeptTensor | SavedView | DeferredTensor | SavedWithAttributes | SavedWrapper

# A saved tensor's "order" is its position in this sequence, from which the engine knows what backward needs
# next. The whole process shares one sequence, since several offloaders can save the same storage.
_orders = itertools.count()


class HookListener(Protocol):
    """The part of `Run` that the hooks call. They can't import it, since it is in a higher layer."""

    engine: Engine
    deferred: DeferredTensors
    watches_tensors: bool
    """Whether `before_save`, `after_save` and `before_restore` are to be called. They take time."""

    def before_save(self, storage: torch.UntypedStorage, order: int, caller: FrameType | None) -> None: ...
    def after_save(self, block: BlockStats) -> None: ...
    def before_restore(self, block: Block, order: int) -> None: ...
    def sample_if_due(self, device: torch.device, nbytes: int) -> None: ...
    def tensor_unpacked(self, block_bytes: int, caller: FrameType | None) -> None: ...
    def give_warnings(self) -> None: ...


class Hooks:
    """The hooks of one `with` block. What they move is counted in that block's `counters`."""

    def __init__(self, run: HookListener, counters: Counters) -> None:
        watch_data_swaps()
        self.engine = run.engine
        self.counters = counters
        self._run = run
        self._min_bytes = run.engine.config.min_bytes

    @never_compiled
    def pack(self, tensor: torch.Tensor) -> Saved:
        if type(tensor) is torch.Tensor and not tensor.__dict__:
            saved = self._pack_plain(tensor)
            # A checkpoint makes no node of its own, so its inputs would pass for the last node's outputs.
            if saved.origin is not None and is_checkpoint(sys._getframe().f_back):
                saved.origin.saved_at = -1
            return saved
        if has_torch_dispatch(type(tensor)):
            return self._pack_wrapper(tensor)
        with without_torch_function():
            if isinstance(tensor, torch.nn.Parameter):
                source = source_of(tensor.untyped_storage()) if as_dense(tensor) else None
                plain: Saved = self._keep(tensor, Reason.PARAMETER, source)
            else:
                plain = self._pack_plain(tensor)
            return plain if as_dense(tensor) is None else SavedWithAttributes(tensor, plain)

    @never_compiled
    def unpack(self, saved: Saved) -> torch.Tensor:
        caller = sys._getframe().f_back
        tensor = self._unpack(saved, caller)
        # Only a backward that is written in Python can see a tensor's attributes.
        if type(saved) is SavedWrapper or (
            type(saved) is SavedWithAttributes and not is_builtin_node(caller)
        ):
            return saved.for_backward(tensor)
        return tensor

    def _pack_plain(self, tensor: torch.Tensor) -> KeptTensor | SavedView | DeferredTensor:
        try:
            storage = tensor.untyped_storage()
        except RuntimeError:  # It has no single storage, as with a sparse tensor.
            return self._keep(tensor, Reason.UNSUPPORTED)
        if (source := source_of(storage)) and not (
            tensor.requires_grad or tensor.is_conj() or tensor.is_neg()
        ):
            return self._keep(tensor, Reason.PARAMETER, source)
        if reason := reason_to_keep(tensor, storage.nbytes(), self._min_bytes):
            return self._keep(tensor, reason)
        if (deferred := self._run.deferred).device is not None and storage.device == deferred.device:
            self._run.sample_if_due(deferred.device, storage.nbytes())
            if deferred.device is not None:  # The sample may have shown that the step doesn't fit.
                return deferred.add(tensor, storage, next(_orders), self.counters)
        dense = as_dense(tensor)
        if dense is None or self.engine.inherited:
            return self._keep(tensor, Reason.UNSUPPORTED)
        order = next(_orders)
        if is_watched := self._run.watches_tensors:
            self._run.before_save(storage, order, sys._getframe(1).f_back)
        block = self.engine.save(storage, order, self.counters)
        if is_watched:
            self._run.after_save(block.stats)
        if self.engine.warnings.queued:
            self._run.give_warnings()
        return SavedView(tensor, dense, block, order)

    def _pack_wrapper(self, tensor: torch.Tensor) -> KeptTensor | SavedWrapper:
        """Packs a subclass such as DTensor, which holds its data in inner tensors."""
        if isinstance(tensor, torch.nn.Parameter) or is_weight(tensor):
            return self._keep(tensor, Reason.PARAMETER)
        if is_recomputing():
            return self._keep(tensor, Reason.RECOMPUTED)
        if is_unfinished_collective(tensor) or not hasattr(tensor, "__tensor_unflatten__"):
            return self._keep(tensor, Reason.UNSUPPORTED)
        return SavedWrapper(tensor, self.pack)

    def _keep(self, tensor: torch.Tensor, reason: Reason, source: Source | None = None) -> KeptTensor:
        """Leaves a tensor in memory and counts it under `reason`. A `source` says that it is a streamed
        weight.
        """
        elements = tensor.numel()
        if type(elements) is int:
            self.counters.bytes_kept[reason] += elements * tensor.element_size()
        self.engine.release_finished()
        order = next(_orders) if shows_progress(elements) else -1
        return SavedWeight(tensor, source, order) if source else KeptTensor(tensor, order)

    def _unpack(self, saved: Any, caller: FrameType | None) -> torch.Tensor:
        """Rebuilds a tensor's data. `caller` is the frame that asked, and shows whether a built-in operator
        did.
        """
        if isinstance(saved, DeferredTensor):
            if type(saved.saved) is KeptTensor:
                self._run.sample_if_due(saved.device, saved.nbytes)  # It may give the tensor to the engine.
            saved = saved.saved
        if isinstance(saved, KeptTensor):
            if saved.order >= 0:
                self._run.tensor_unpacked(0, None)
                self.engine.follow(saved.order, self.counters)
            return saved.get()
        if isinstance(saved, SavedView):
            return self._unpack_view(saved, caller)
        if isinstance(saved, SavedWrapper):
            # The inner tensors go to the subclass's Python code, even if a built-in operator asked.
            return saved.rebuild(lambda inner: self._unpack(inner, sys._getframe().f_back))
        with without_torch_function():
            return self._unpack(saved.plain, caller)

    def _unpack_view(self, saved: SavedView, caller: FrameType | None) -> torch.Tensor:
        block = saved.block
        saved.check_version()
        self._run.tensor_unpacked(block.nbytes, caller)
        if self._run.watches_tensors and not self.engine.inherited:
            self._run.before_restore(block, saved.order)
        if saved.origin.swapped is not None:
            self.engine.follow(saved.order, self.counters)
            return saved.origin.swapped
        is_for_operator = is_builtin_node(caller)
        storage = self.engine.restore(block, saved.order, self.counters, is_for_operator)
        block.may_have_changed = True  # A backward, in Python or C++, can write to it with no version bump.
        original = saved.original_on(storage)
        if original is None:
            return saved.rebuild(storage)
        return original if is_for_operator else detach_with_version(original)
