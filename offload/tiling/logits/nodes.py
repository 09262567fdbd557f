"""The autograd nodes between lazy logits and what is made from them.

A result that is computed in tiles takes its gradient straight to the hidden states and the head's weights.
These nodes are for what else needs a way back: whole logits, and libraries that hook a model's outputs.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from offload.model.thread_state import ThreadState
from offload.tiling.graphs import gradients_of, running_tiles, saving_in_memory
from offload.tiling.logits.deferred import DeferredTensor
from offload.tiling.logits.head import tile_under
from offload.tiling.logits.rows import from_rows
from offload.tiling.tiled_call import values_in_tiles


class AfterLogits(torch.autograd.Function):
    """Lets backward pass through the logits that a result was computed from, with no gradient for them.

    FSDP and DDP learn from hooks on a model's outputs that backward has begun.
    """

    @staticmethod
    def forward(ctx: Any, result: Tensor, *logits: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return result.detach()  # As it is, it would become a view that can't be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


class Derived(torch.autograd.Function):
    """Leads from tensors to lazy logits that are a function of them.

    It gets a gradient only if those logits were made whole. Then it runs the function on whole tensors.
    """

    @staticmethod
    def forward(ctx: Any, result: list[Tensor], function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        ctx.function, ctx.thread, ctx.loaders, saved = function, ThreadState(), [], list[Tensor]()
        for each in tensors:
            # Saved tensors can be offloaded, and backward frees them. A recipe would hold on to its inputs.
            saved += each.recipe.inputs.values() if isinstance(each, DeferredTensor) else [each]
            ctx.loaders.append(_loader_of(each) if isinstance(each, DeferredTensor) else next)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return result.pop()  # As an argument, it would come back as a view.

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        saved, wanted = iter(ctx.saved_tensors), ctx.needs_input_grad[2:]
        tensors = [load(saved).detach().requires_grad_(wanted[n]) for n, load in enumerate(ctx.loaders)]
        with running_tiles(), saving_in_memory(), tile_under(ctx.thread.entered()):
            output = ctx.function(*tensors)
        gradients = gradients_of(output, {n: each for n, each in enumerate(tensors) if wanted[n]}, gradient)
        return None, None, *map(gradients.get, range(len(tensors)))


def _loader_of(logits: DeferredTensor) -> Callable[[Iterator[Tensor]], Tensor]:
    """Returns a function that takes the recipe's inputs from the saved tensors, and computes the logits."""
    program, count, split = logits.recipe.program(), len(logits.recipe.inputs), logits.recipe.split()
    dims, tokens = logits.token_dims, logits.tokens()

    def load(saved: Iterator[Tensor]) -> Tensor:
        (rows,) = values_in_tiles(program, list(itertools.islice(saved, count)), split)
        return from_rows(rows, dims, tokens)

    return load
