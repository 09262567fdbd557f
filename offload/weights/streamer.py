"""Streams one model's weights: takes them off to the drives, follows its calls, and brings them back."""

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offload._torch.autograd import current_backward
from offload._torch.dispatch import never_compiled
from offload._torch.interception import intercepted_by
from offload._torch.trees import tree_flatten
from offload.engine.counters import Counters
from offload.engine.engine import Engine
from offload.errors import ConfigError, PendingWarnings
from offload.model.layer_call import LayerCall, LayerListener, LayerPhase
from offload.model.listener import ModelListener
from offload.paths import is_first_rank
from offload.sizes import format_size
from offload.weights.adapters import has_adapters
from offload.weights.candidates import (
    Candidate,
    find_candidates,
    reason_not_to_stream,
    refuse_sharding,
    tensors_of,
)
from offload.weights.device_map import DeviceMap, unmap_checkpoint
from offload.weights.evicted import is_evicted, location_of, make_resident
from offload.weights.placement import require_room
from offload.weights.pool import WeightPool, all_pools
from offload.weights.summary import ForwardTiming
from offload.weights.watch import Watch

# Less is written before a progress bar could be read.
_BYTES_WORTH_A_BAR = 1 << 30


class _Calls(threading.local):
    inside_model = False
    tokens = 0
    began: ForwardTiming | None = None
    """The clocks, when this forward began."""


class Streamer(LayerListener):
    """Making one writes the weights. It then listens to the calls of the layers, and of the model."""

    follows_inference = True

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[nn.Module],
        engine: Engine,
        counters: Counters,
        listener: ModelListener,
    ) -> None:
        refuse_sharding(model)
        device_map = DeviceMap(model)
        self._model, self._layers, self._listener = model, layers, listener
        self._indices = {layer: index for index, layer in enumerate(layers)}
        self._warnings = PendingWarnings()
        self._calls = _Calls()
        self._written_by_forward: set[int] = set()
        self._flags: list[tuple[int, bool]] = []
        self.pool = WeightPool(len(layers), engine, counters, self._warnings)
        self.timing: ForwardTiming | None = None
        """Of the latest forward in training."""
        candidates = find_candidates(model, layers)
        frozen = [each for each in candidates if not each.parameter.requires_grad]
        # Adapters may be about to freeze the rest, and until then the weights must fit.
        if frozen and (has_adapters(model) or not device_map.has_offloaded_weights):
            candidates = frozen
        device_map.initialize_adapters(self._warnings)
        unmap_checkpoint(self._model, but={id(each.parameter) for each in candidates})
        try:
            self._stream(candidates, device_map)
        except BaseException:
            with contextlib.suppress(Exception):
                self.bring_back()
            raise
        device_map.finish()
        unmap_checkpoint(self._model, but=self.pool.weights)

    def bring_back(self) -> None:
        """Makes all weights ordinary again. Raises OffloadError, with nothing lost, if they don't fit."""
        storages = {weight.stored for weight in self.pool.weights.values()}
        needed = Counter[torch.device]()
        for stored in storages:
            needed[stored.device] += 0 if stored.takes_memory else stored.nbytes
        for device, nbytes in (+needed).items():
            require_room(device, nbytes, "The streamed weights have to come back")
        self._flags = []
        self.pool.bring_back(storages)
        for parameter in self._model.parameters():  # Any that had left the layers when we last looked.
            if is_evicted(parameter) and location_of(parameter).stored.pool is self.pool:
                make_resident(parameter)

    # Calls

    @contextlib.contextmanager
    def around_model(self) -> Iterator[None]:
        """Goes around a call of the model, or of a transformers model inside it."""
        if self._calls.inside_model or current_backward() != -1:
            yield
            return
        self._forward_begins()
        self._calls.inside_model = True
        try:
            yield
        finally:
            self._calls.inside_model = False
        self._forward_ends()

    def pre_forward(self, call: LayerCall) -> None:
        index = self._indices.get(call.layer)  # A deep copy shares our wrappers, and has weights of its own.
        if index is None or current_backward() != -1:
            return
        # Lightning's `training_step` often calls the model's parts, and never the model.
        if index == 0 and not self._calls.inside_model:
            self._forward_begins()
        self._calls.tokens = max(self._calls.tokens, _tokens_in(call.args, call.kwargs))
        if torch.is_grad_enabled():
            self._bring_back_trained(index)
        assert call.cleanup is not None
        call.cleanup.enter_context(
            self.pool.running(index, "forward" if torch.is_grad_enabled() else "inference")
        )

    def post_forward(self, call: LayerCall) -> None:
        if call.layer is self._layers[-1] and not self._calls.inside_model and current_backward() == -1:
            self._forward_ends()

    @contextlib.contextmanager
    def around_run(self, call: LayerCall) -> Iterator[None]:
        index = self._indices.get(call.layer)
        with contextlib.ExitStack() as contexts:
            if index is not None and call.phase is LayerPhase.FORWARD and current_backward() == -1:
                watch = Watch()
                assert call.cleanup is not None
                call.cleanup.callback(self._after_watching, call.layer, watch)
                contexts.enter_context(intercepted_by(watch.run, plain_only=True))
            elif index is not None:
                contexts.enter_context(self._running_again(index, call))
            yield

    def _forward_begins(self) -> None:
        self.before_forward()
        self._calls.began = ForwardTiming(0, time.monotonic(), self.pool.counters.weight_stall_seconds)
        self._calls.tokens = 0

    def _forward_ends(self) -> None:
        began, self._calls.began = self._calls.began, None
        if began and torch.is_grad_enabled():
            stalled = self.pool.counters.weight_stall_seconds - began.stall_seconds
            self.timing = ForwardTiming(self._calls.tokens, time.monotonic() - began.seconds, stalled)
        self._warn_if_held()
        self._give_warnings()

    @contextlib.contextmanager
    def _running_again(self, index: int, call: LayerCall) -> Iterator[None]:
        if current_backward() != -1:
            self.pool.enter_backward(index)
        # Otherwise it is a rehearsal in forward, or a saved tensor is read outside of backward.
        is_outside = current_backward() == -1 and call.cleanup is None
        for weight in self.pool.layers[index]:  # By a hook, earlier in backward.
            weight.stored.may_have_changed |= weight.has_new_version()
        try:
            with self.pool.running(index, "forward") if is_outside else contextlib.nullcontext():
                yield
        finally:
            # A second run must leave no trace, and it may have stopped between a cast and the cast back.
            for weight in self.pool.layers[index]:
                if weight.is_resident and weight.has_other_data():
                    weight.reset_data()
                weight.accept_version()

    @never_compiled
    def _after_watching(self, layer: nn.Module, watch: Watch) -> None:
        watch.evict_views()
        for weight in list(self.pool.weights.values()) if watch.written or watch.rebound else ():
            if weight.stored in watch.written:
                # Streaming it would mean a write to the drive in every step.
                self._written_by_forward.add(id(weight.tensor))
                self.pool.bring_back([weight.stored])
                self._listener.skipped("streamed in full", layer, "its forward writes to a weight")
            elif weight.stored in watch.rebound:
                weight.accept_version()

    @never_compiled
    def before_forward(self) -> None:
        """Follows what has been frozen, unfrozen, added or sharded since the last call."""
        self.pool.unwritable.clear()
        flags = [(id(each), each.requires_grad) for each in self._model.parameters()]
        if flags == self._flags:
            return
        refuse_sharding(self._model)
        candidates = find_candidates(self._model, self._layers)
        frozen = [each for each in candidates if not each.parameter.requires_grad]
        if torch.is_grad_enabled() and not frozen:
            raise ConfigError(
                f"stream_weights moves only frozen weights, and the layers of {type(self._model).__name__} "
                "have none. Add adapters or freeze weights, or run inference under torch.no_grad(). To train "
                "all weights, leave stream_weights out."
            )
        self.pool.keep_only([tensor for each in candidates for tensor in tensors_of(each)])
        self._stream(frozen)
        if frozen:
            unmap_checkpoint(self._model, but=self.pool.weights)
            self._flags = flags

    def _bring_back_trained(self, index: int) -> None:
        self.pool.bring_back([each.stored for each in self.pool.layers[index] if each.tensor.requires_grad])

    def _warn_if_held(self) -> None:
        held = sum(stored.nbytes for stored in list(self.pool.held_by_others))
        if held and 2 * held > sum(weight.stored.nbytes for weight in self.pool.weights.values()):
            self._warnings.add(
                "weights held",
                f"{format_size(held)} of the weights can't leave memory, because something else holds them. "
                "Look for a state_dict from before attach, or a model that shares them. Weights that are "
                "cast in every forward, as from fp8, need recompute.",
            )

    def _give_warnings(self) -> None:
        while self._warnings.queued:
            self._listener.warn(*self._warnings.queued.popleft())

    # Taking weights off

    def _stream(self, candidates: Sequence[Candidate], device_map: DeviceMap | None = None) -> None:
        """Writes one parameter at a time, so that a model that is larger than memory is never in it."""
        pool = self.pool
        sizes = [0] * len(self._layers)
        for candidate in candidates:
            sizes[candidate.layers[0]] += _bytes_of(candidate)
        pool.placement.fill_ram_tier(sizes)
        # Not the tensors that `functional_call` lends to the model.
        candidates = [
            each
            for each in candidates
            if isinstance(each.parameter, nn.Parameter) and id(each.parameter) not in pool.weights
        ]
        total = sum(map(_bytes_of, candidates))
        with _progress_bar(is_shown=total >= _BYTES_WORTH_A_BAR and is_first_rank()) as bar:
            task = bar.add_task("offload: writing weights", total=total)
            for candidate in candidates:
                if device_map:
                    device_map.load(candidate.parameter)
                if id(candidate.parameter) not in self._written_by_forward:
                    self._add(candidate)
                bar.advance(task, _bytes_of(candidate))
        if candidates and not pool.weights and not self._written_by_forward:
            self._listener.skipped("streamed", self._model, "no frozen weight is as large as min_bytes", True)
        self._give_warnings()

    def _add(self, candidate: Candidate) -> None:
        pool = self.pool
        for tensor in tensors_of(candidate):
            if id(tensor) in pool.weights or id(tensor) in self._written_by_forward:
                continue
            for earlier in all_pools():  # Of an earlier `attach`.
                if weight := earlier.weights.get(id(tensor)):
                    earlier.bring_back([weight.stored])
            if is_evicted(tensor) and isinstance(tensor, nn.Parameter):  # It had left the layers for a while.
                stored = location_of(tensor).stored
                make_resident(tensor)
                pool.add(tensor, candidate.name, candidate.layers)
                del stored  # Held until here, so that its copy on the drive serves again.
            elif is_evicted(tensor):  # It is an alias of a weight, and holds no memory.
                continue
            elif obstacle := reason_not_to_stream(tensor):
                self._listener.skipped("streamed", candidate.module, obstacle, warn=True)
            elif tensor.nbytes >= max(1, pool.engine.config.min_bytes):
                pool.add(tensor, candidate.name, candidate.layers)
        pool.release_unneeded()


def _bytes_of(candidate: Candidate) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_of(candidate))


def _progress_bar(is_shown: bool) -> Any:
    # Slow to import, and most runs never need it.
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = *Progress.get_default_columns(), DownloadColumn(binary_units=True)
    return Progress(*columns, console=Console(stderr=True), disable=not is_shown)


def _tokens_in(args: Any, kwargs: dict[str, Any]) -> int:
    hidden = next((each for each in tree_flatten((args, kwargs))[0] if isinstance(each, Tensor)), None)
    return 0 if hidden is None or hidden.is_nested else math.prod(hidden.shape[:-1])
