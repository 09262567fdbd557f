"""Streams one model's weights: writes them to the drives, follows the model's calls, and brings them back."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from offload._torch.autograd import current_backward, next_sequence_number
from offload._torch.dispatch import never_compiled
from offload._torch.modules import is_in_functional_call, own_buffers, own_parameters
from offload.engine.counters import Counters
from offload.engine.devices import open_device
from offload.engine.engine import Engine
from offload.errors import ConfigError, PendingWarnings
from offload.model.layer_call import LayerCall, LayerListener, LayerPhase, LayerWrapper
from offload.model.listener import ModelListener
from offload.model.wrapping import Forward, Wrapping, wrappings_on
from offload.sizes import format_size
from offload.weights.adapters import has_adapters
from offload.weights.candidates import Candidate, all_tensors_in, refuse_sharding, tensors_of
from offload.weights.collector import WeightCollector
from offload.weights.device_map import DeviceMap
from offload.weights.evicted import is_evicted, location_of, make_resident
from offload.weights.ownership import unmap_checkpoint
from offload.weights.pool import WeightPool, bring_back_tensors, weight_in_any_pool
from offload.weights.saving import patch_savers
from offload.weights.summary import ForwardTiming
from offload.weights.views import evict_views


class _ModelForward(threading.local):
    """What a thread knows of the forward of the whole model that it is in."""

    is_running = False
    tokens = 0
    began: ForwardTiming | None = None
    """The clocks' readings when it began."""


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
        is_optional: bool = False,
    ) -> None:
        """With `is_optional`, a model that turns out to have nothing frozen gets its weights back."""
        self._is_optional = is_optional
        refuse_sharding(model)
        device_map = DeviceMap(model)
        self._model, self._listener = model, listener
        self._warnings = PendingWarnings()
        self._forward = _ModelForward()
        self._structure: list[object] = []
        self._checked_calls: set[tuple[int, bool, bool]] = set()
        self.timing: ForwardTiming | None = None
        """The timing of the latest forward in training."""
        self._use_layers(layers, engine, counters)
        candidates = _to_stream_at_attach(model, self.collector.candidates(), device_map)
        device_map.initialize_adapters(self._warnings)
        unmap_checkpoint(model, but={id(each.tensor) for each in candidates})
        try:
            self.collector.stream(candidates, device_map)
        except BaseException:
            with contextlib.suppress(Exception):
                self.bring_back()
            raise
        bring_back_tensors([each for each in all_tensors_in(model) if id(each) not in self.pool.weights])
        device_map.finish()
        unmap_checkpoint(model, but=self.pool.weights)
        open_device(torch.device("cpu")).reclaim_freed_memory()  # The heap would keep the weights' pages.
        patch_savers()
        self._give_warnings()

    def _use_layers(self, layers: Sequence[nn.Module], engine: Engine, counters: Counters) -> None:
        self._indices = {layer: index for index, layer in enumerate(layers)}
        self.pool = WeightPool(len(layers), engine, counters, self._warnings)
        self.collector = WeightCollector(self._model, layers, self.pool, self._listener)
        self.pool.collector = self.collector

    def bring_back(self) -> None:
        """Makes all weights ordinary again. Raises OffloadError, with nothing lost, if they don't fit."""
        self._structure = []
        bring_back_tensors([weight.tensor for weight in self.pool.weights.values()])
        for tensor in all_tensors_in(self._model):  # Views, and weights that had left the layers for a while.
            if is_evicted(tensor) and location_of(tensor).stored.pool is self.pool:
                make_resident(tensor)

    # Calls of the model

    @contextlib.contextmanager
    def around_model(self) -> Iterator[None]:
        """Goes around a call of the model, or of a transformers model inside it."""
        if self._forward.is_running or current_backward() != -1:
            yield
            return
        self._forward_begins()
        self._forward.is_running = True
        try:
            yield
        finally:
            self._forward.is_running = False
        self._forward_ends()

    def wrap_encoders(self) -> list[Wrapping]:
        """Makes the first layer of each `nn.TransformerEncoder` resident when the encoder is called.

        The encoder looks at that layer's weights before it calls any layer. If they are a tensor subclass, it
        leaves its fast path, and gives other values at padded positions.
        """
        encoders = (each for each in self._model.modules() if isinstance(each, nn.TransformerEncoder))
        return [Wrapping(encoder, self._around_encoder) for encoder in encoders]

    def _around_encoder(self, encoder: Any, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if (index := self._indices.get(encoder.layers[0])) is not None and current_backward() == -1:
            self.pool.prepare(index, "forward" if torch.is_grad_enabled() else "inference")
        return forward(*args, **kwargs)

    @never_compiled
    def follow_model(self) -> None:
        """Follows what has been frozen, unfrozen, added, replicated or sharded since the last forward."""
        self.pool.unwritable.clear()
        structure = _structure_of(self._model)
        # `functional_call` puts the caller's own tensors in the weights' places, for this call only.
        if structure == self._structure or is_in_functional_call():
            return
        refuse_sharding(self._model)
        layers = list(filter(self._listens_to, self._model.modules()))
        if layers and set(layers) != self._indices.keys():
            self._use_layers(layers, self.pool.engine, self.pool.counters)
        candidates = self.collector.candidates()
        frozen = [each for each in candidates if not each.tensor.requires_grad]
        if torch.is_grad_enabled() and not (frozen or self._is_optional):
            raise ConfigError(
                f"stream_weights moves only frozen weights, and the layers of {type(self._model).__name__} "
                "have none. Add adapters or freeze weights, or run inference under torch.no_grad(). To train "
                "all weights, pass stream_weights=False."
            )
        self.pool.keep_only([tensor for each in candidates for tensor in tensors_of(each)])
        self.collector.stream(
            [each for each in candidates if not each.tensor.requires_grad or weight_in_any_pool(each.tensor)]
        )
        self._give_warnings()
        if frozen:
            unmap_checkpoint(self._model, but=self.pool.weights)
            self._structure = structure

    def _listens_to(self, module: nn.Module) -> bool:
        """A deep copy of a layer shares its wrapper, so this is also true of PEFT's replicated layers."""
        return any(isinstance(each, LayerWrapper) and self in each.listeners for each in wrappings_on(module))

    def _forward_begins(self) -> None:
        self.follow_model()
        self._forward.began = ForwardTiming(0, time.monotonic(), self.pool.counters.weight_stall_seconds)
        self._forward.tokens = 0

    def _forward_ends(self) -> None:
        began, self._forward.began = self._forward.began, None
        if began and torch.is_grad_enabled():
            stalled = self.pool.counters.weight_stall_seconds - began.stall_seconds
            self.timing = ForwardTiming(self._forward.tokens, time.monotonic() - began.seconds, stalled)
        self._warn_if_held()
        self._give_warnings()

    # Calls of layers. Those of a deep copy of the model arrive here too, and have no index.

    def pre_forward(self, call: LayerCall) -> None:
        # Lightning's `training_step` often calls the model's parts, and never the model.
        if self._indices.get(call.layer) == 0 and not self._forward.is_running and current_backward() == -1:
            self._forward_begins()
        if (index := self._indices.get(call.layer)) is None or current_backward() != -1:
            return
        self._forward.tokens = max(self._forward.tokens, _tokens_in(call))
        if torch.is_grad_enabled():
            self.pool.bring_back(
                [each.stored for each in self.pool.layers[index] if each.tensor.requires_grad]
            )
        assert call.cleanup is not None
        call.cleanup.enter_context(
            self.pool.running(index, "forward" if torch.is_grad_enabled() else "inference")
        )
        call.cleanup.callback(functools.partial(self._after_forward, call, index, next_sequence_number()))

    def post_forward(self, call: LayerCall) -> None:
        is_last = call.layer is self.collector.layers[-1]
        if is_last and not self._forward.is_running and current_backward() == -1:
            self._forward_ends()

    def pre_backward(self, call: LayerCall) -> None:
        if (index := self._indices.get(call.layer)) is not None:
            self.pool.enter_backward(index)

    def around_run(self, call: LayerCall) -> contextlib.AbstractContextManager[None] | None:
        index = self._indices.get(call.layer)
        is_first_run = call.phase is LayerPhase.FORWARD and current_backward() == -1
        return None if index is None or is_first_run else self._running_again(index, call)

    @never_compiled
    def _after_forward(self, call: LayerCall, index: int, first_node: int) -> None:
        """Deals with the writes that the layer has made to its weights, and with the views that it keeps."""
        kind_of_call = index, call.layer.training, torch.is_grad_enabled()
        is_first = kind_of_call not in self._checked_calls
        self._checked_calls.add(kind_of_call)
        for weight in list(self.pool.layers[index]) if index not in self.pool.placement.on_device else ():
            if weight in weight.stored.weights and weight.was_written(may_wait=is_first):
                self.collector.keep_in_memory(weight, call.layer)
        if self.pool.has_views(index):
            evict_views(self.pool, call.layer, call.output, first_node)

    @contextlib.contextmanager
    def _running_again(self, index: int, call: LayerCall) -> Iterator[None]:
        if current_backward() != -1:
            self.pool.enter_backward(index)
        # Otherwise this is a rehearsal inside forward, or a saved tensor is being read outside of backward.
        is_outside = current_backward() == -1 and call.cleanup is None
        for weight in self.pool.layers[index]:  # A hook may have written to it, earlier in backward.
            weight.stored.may_have_changed |= current_backward() != -1 and weight.has_new_version()
        try:
            with self.pool.running(index, "forward") if is_outside else contextlib.nullcontext():
                yield
        finally:
            # A second run must leave no trace, and it may have stopped between a cast and the cast back.
            for weight in self.pool.layers[index]:
                if weight.is_resident and weight.has_other_data():
                    weight.reset_data()
                if call.cleanup is None:
                    weight.accept_version()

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


def _to_stream_at_attach(
    model: nn.Module, candidates: list[Candidate], device_map: DeviceMap
) -> list[Candidate]:
    """Returns the frozen candidates, and the rest too if the user has yet to say what trains.

    A model comes from `from_pretrained` with its weights unfrozen, and has to fit until adapters freeze them.
    """
    frozen = [each for each in candidates if not each.tensor.requires_grad]
    parameters = [each.tensor for each in frozen if isinstance(each.tensor, nn.Parameter)]
    if not parameters or (device_map.has_offloaded_weights and not has_adapters(model)):
        return candidates
    # Quantized weights are frozen from the start. A frozen matrix of floats shows the user's choice.
    if has_adapters(model) or any(each.is_floating_point() and each.dim() > 1 for each in parameters):
        return frozen
    return [each for each in candidates if not each.tensor.requires_grad or weight_in_any_pool(each.tensor)]


def _structure_of(model: nn.Module) -> list[object]:
    """Returns a value that changes when a module or a tensor is replaced, moved, frozen or unfrozen."""
    structure: list[object] = []
    for module in model.modules():
        tensors = (*own_parameters(module).values(), *own_buffers(module).values())
        structure += [
            id(module),
            *((id(each), each.requires_grad, each.device) for each in tensors if each is not None),
        ]
    return structure


def _tokens_in(call: LayerCall) -> int:
    hidden = next(iter(call.input_tensors()), None)
    return 0 if hidden is None or hidden.is_nested else math.prod(hidden.shape[:-1])
