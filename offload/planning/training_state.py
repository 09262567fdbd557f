"""Computes a job's memory besides activations: weights, gradients and optimizer state, sharded or not."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from offload.planning.job import Job
from offload.planning.trace import Allocate, Release, Trace


class TrainingState:
    def __init__(self, job: Job, model: nn.Module, layers: Sequence[nn.Module]) -> None:
        # Parts that text doesn't pass through, such as a vision tower, take memory too.
        whole, trained = _bytes_in(model), _bytes_in(model, trained_only=True)
        elements = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        moments = {
            "adamw": 2 * (4 * elements if job.master_weights else trained),
            "adamw-8bit": 2 * elements,
            "sgd": 0,
        }
        state = moments[job.optimizer] + 4 * elements * job.master_weights
        layer_weights = [_bytes_in(layer) for layer in layers]
        layer_gradients = [_bytes_in(layer, trained_only=True) for layer in layers]

        self._gradient_share = 1 / job.gpus
        if (
            job.accumulate > 1
        ):  # The gradients then exist throughout, and each new one is added to them at once.
            self._gradient_share, state = 0, state + trained
        weights, state = whole // job.gpus, state // job.gpus
        if job.gpus > 1:
            # FSDP2 has these unsharded: all outside the layers, this layer, the next, and its gather buffer.
            weights += whole - sum(layer_weights) + 3 * max(layer_weights, default=0)
            state += trained - sum(layer_gradients) + 2 * max(layer_gradients, default=0)
        elif job.accumulate > 1:
            state += max(layer_gradients, default=0)
        self._weights, self._trained, self._optimizer = weights, trained // job.gpus, state

    def added_to(self, trace: Trace) -> Trace:
        """Returns the trace of a bare forward and backward as it would be in the job's training loop."""
        sizes = list(trace.sizes)
        if self._gradient_share != 1:
            # What is still allocated at the end is the gradients.
            events = (*trace.forward, *trace.backward)
            gradients = {event.storage for event in events if type(event) is Allocate}
            for number in gradients - {event.storage for event in events if type(event) is Release}:
                sizes[number] = int(sizes[number] * self._gradient_share)
        return replace(
            trace,
            sizes=sizes,
            device=torch.device("cuda", 0),
            weight_bytes=self._weights,
            trained_bytes=self._trained,
            optimizer_bytes=self._optimizer,
        )


def _bytes_in(module: nn.Module, trained_only: bool = False) -> int:
    tensors = (*module.parameters(), *module.buffers())
    return sum(tensor.nbytes for tensor in tensors if tensor.requires_grad or not trained_only)
