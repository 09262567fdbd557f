"""Sums a function over tiles, for `tiled_loss`.

A sum's gradients are known up to a factor. So each tile takes its gradients in forward, backward only scales
them, and nothing has to run twice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from offload._torch.autograd import keeps_graph
from offload._torch.dispatch import never_compiled
from offload.errors import ConfigError, OffloadError
from offload.tiling.graphs import (
    TileGraphs,
    gradients_of,
    running_tiles,
    saving_in_memory,
)
from offload.tiling.obstacles import CannotTile
from offload.tiling.sizes import rows_for_loss
from offload.tiling.split import GradientSums, TokenSplit
from offload.tiling.tiled_call import check_backward


@never_compiled
def tiled_sum(function: Callable[..., Tensor], tensors: Sequence[Tensor], tile: int | None) -> Tensor:
    """Returns the sum of the function's results over tiles of the tensors' first dimension."""
    count, tile = len(tensors[0]), tile or rows_for_loss(tensors[0].shape)
    if count <= tile:
        return _checked(function(*tensors)).sum()
    takes_gradients = torch.is_grad_enabled()
    split = TokenSplit((count,), tile)
    graphs, sums, totals = (
        TileGraphs(uses_outer_graph=True),
        GradientSums(split, tensors, [False] * len(tensors)),
        [],
    )
    with running_tiles(), torch.set_grad_enabled(takes_gradients), saving_in_memory():
        for index, parts in split.tiles_of(tensors):
            graph = graphs.build(function, *parts)
            losses = _checked(graph.output).detach()
            totals.append(losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)))
            try:
                graph_inputs = dict(zip(graphs.number(graph, parts), graph.inputs, strict=True))
            except CannotTile as obstacle:
                raise OffloadError(f"tiled_loss can't tile fn, because {obstacle}.") from None
            sums.add(index, gradients_of(graph.output, graph_inputs, torch.ones_like(losses)))
            del graph, graph_inputs
    inputs = [*tensors, *graphs.captured]
    gradients = [sums.take(number) for number in range(len(inputs))]
    used = [None if gradient is None else each for each, gradient in zip(inputs, gradients, strict=True)]
    total: Tensor = _WithGradients.apply([torch.stack(totals).sum().to(losses.dtype)], gradients, *used)
    return total


def _checked(losses: object) -> Tensor:
    if not (isinstance(losses, Tensor) and losses.is_floating_point()):
        got = losses.dtype if isinstance(losses, Tensor) else type(losses).__name__
        raise ConfigError(f"tiled_loss: expected fn to return a floating-point tensor, but got {got}")
    return losses


class _WithGradients(torch.autograd.Function):
    """Joins a sum to the graph, with the gradients that its tiles have taken already."""

    @staticmethod
    def forward(ctx: Any, total: list[Tensor], gradients: list[Tensor | None], *_: Tensor | None) -> Tensor:
        ctx.gradients = gradients
        return total.pop()  # As an argument, it would come back as a view.

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        check_backward(is_released=ctx.gradients is None)
        gradients = ctx.gradients
        if keeps_graph():
            gradients = [None if each is None else each.clone() for each in gradients]
        else:
            ctx.gradients = None
        return (
            None,
            None,
            *(None if each is None else each.mul_(factor.to(each.device)) for each in gradients),
        )
