"""Keeps track of the models and optimizers that a run has met, to count the memory that they take."""

import weakref
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from offload._torch.optimizers import kept_on_device
from offload._torch.tensors import local_part_of
from offload.model.layers import find_layers
from offload.tiling.logits.output_layer import output_layers_of
from offload.weights.summary import StreamedWeights


class Inventory:
    """The models and optimizers of one run. It holds them weakly, so that a sweep's old models are freed."""

    def __init__(self) -> None:
        self.layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.streamed = StreamedWeights()
        self.has_output_layer = False
        """Whether `tile` would find one, to make lazy logits."""
        self.weight_copies: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """What lazy logits hold of the output layer's weights, by `id`."""
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def add_model(self, model: nn.Module, layers: Sequence[nn.Module] = ()) -> None:
        if model not in self._models:
            self._models.add(model)
            self.layers.update(layers or find_layers(model))
            self.has_output_layer |= bool(output_layers_of(model, list(self.layers)))

    def weights(self) -> Iterator[Tensor]:
        for model in list(self._models):
            yield from model.parameters()
        for optimizer in list(self.optimizers):
            yield from (weight for group in optimizer.param_groups for weight in group["params"])

    def weight_bytes(self, device: torch.device | None = None) -> int:
        """Returns the bytes of weights and buffers in the memory of one device, or of all devices."""
        buffers = (buffer for model in list(self._models) for buffer in model.buffers())
        streamed = self.streamed
        resident = (each for each in (*self.weights(), *buffers) if not streamed.has(each))
        return _bytes_on(device, [*resident, *self.weight_copies.values()]) + streamed.bytes_in_memory(device)

    def streamable_bytes(self, device: torch.device) -> int:
        """Returns the bytes that `stream_weights` could move: the layers' frozen weights that
        aren't sharded.
        """
        weights = (weight for layer in list(self.layers) for weight in layer.parameters())
        return _bytes_on(
            device, (each for each in weights if not each.requires_grad and local_part_of(each) is each)
        )

    def gradient_bytes(self, device: torch.device) -> int:
        return _bytes_on(device, (weight.grad for weight in self.weights() if weight.is_leaf))

    def state_to_come(self, device: torch.device) -> tuple[int, int]:
        """Returns the bytes of gradients that don't exist yet, and of two moments until the first update."""
        trainable = [(each, kept_on_device(each)) for each in self.weights() if each.requires_grad]
        gradients = _bytes_on(device, (each for each, kept in trainable if kept.gradient))
        moment = _bytes_on(device, (each for each, kept in trainable if kept.optimizer_state))
        return max(0, gradients - self.gradient_bytes(device)), 0 if self.optimizers else 2 * moment

    def optimizer_bytes(self, device: torch.device) -> int:
        states = (state for optimizer in list(self.optimizers) for state in optimizer.state.values())
        return _bytes_on(
            device, (value for each in states if isinstance(each, dict) for value in each.values())
        )


def _bytes_on(device: torch.device | None, values: Iterable[object]) -> int:
    tensors = {id(value): local_part_of(value) for value in values if isinstance(value, Tensor)}
    return sum(
        tensor.nbytes
        for tensor in tensors.values()
        if not nn.parameter.is_lazy(tensor)
        and device in (None, tensor.device)
        and tensor.layout is torch.strided
    )
