"""Proves on a sample of a call that a layer in tiles gives the layer's own results.

There are two steps. First the attention seam is replaced by something token-wise, and the probe for modules
must then find the whole layer token-wise. Then the real tiles run on the sample, with the real seams, and
are compared with the layer as it is.

A layer that is cut only between rows needs just the first step, with a row as the probe's token. A recurrent
layer isn't token-wise even without its attention, so its first step is by rows too.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from offload._torch.dispatch import outside_inference_mode
from offload._torch.interception import intercepted_by
from offload._torch.operators import Operator
from offload.layer_tiling.folding import FoldedLayer
from offload.layer_tiling.layout import Extent, Layout
from offload.layer_tiling.passes import LayerPasses
from offload.layer_tiling.plan import CutCall, LayerPlan
from offload.model.state import ModuleState
from offload.model.variables import NamedVariables
from offload.tiling.graphs import gradients_of, saving_in_memory
from offload.tiling.obstacles import MIXES, USES_OUTER_GRAPH, CannotTile
from offload.tiling.probe import ProbeResult, probe
from offload.tiling.sampling import (
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    Projector,
    expect_close,
    finite_norm,
    leaving_no_trace,
)
from offload.tiling.switches import Switches
from offload.tiling.tokens import ALIGNMENT
from offload.tiling.watcher import dropout_as_identity

TILES_IN_SAMPLE = 3
SHORTEST_PROOF = TILES_IN_SAMPLE * ALIGNMENT
"""A proof takes so many tokens, however small the tiles are, if the rows have them."""

# In half precision, rounding sends a few tokens to other experts. One token in so many may differ.
_TOKENS_FOR_EACH_OUTLIER = 8


@outside_inference_mode()
def prove(
    call: CutCall, tokens: int, state: ModuleState, variables: NamedVariables, switches: Switches
) -> tuple[LayerPlan, ProbeResult]:
    """Raises CannotTile if the layer fails. The sample has `tokens` in a row of its shortest stream.

    The planner's meta tensors have no values to compare, so for them only the operators are checked.
    """
    cut, rows = call.cut, min(call.extent.rows, 2)
    has_values = not call.tensors[cut.hidden].is_meta
    # Streams of different lengths can't be mistaken for one another.
    lengths = tuple(tokens * factor for factor in range(len(cut.streams), 0, -1))
    folded = FoldedLayer(call, Extent(1 if cut.streams else rows, lengths))
    result = probe(folded.forward, folded, state, variables, switches, (folded.units,), proves=has_values)
    if result.uses_outer_graph:
        raise CannotTile(USES_OUTER_GRAPH)
    if len(folded.seams) > 1:
        raise CannotTile(MIXES)
    plan = LayerPlan(cut, folded.output_layouts, folded.seams.pop(), result.has_dropout, result.is_exact)
    extents = [Extent(rows, lengths)] if cut.streams else []
    if (
        cut.recurrence and tokens > SHORTEST_PROOF
    ):  # Over long tiles a state can fade, and hide that it is lost.
        extents.append(Extent(rows, (SHORTEST_PROOF,)))
    identity = (
        intercepted_by(_without_dropout, plain_only=True) if result.has_dropout else contextlib.nullcontext()
    )
    with leaving_no_trace(state, variables), saving_in_memory(), identity:
        for extent in extents if has_values else ():
            _compare_with_whole(call.sample(extent), plan._replace(has_dropout=False), result.epsilon)
    return plan, result._replace(saved_per_token=result.saved_per_token / folded.tokens_in_unit)


def _without_dropout(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    result = dropout_as_identity(operator, args)
    return operator(*args, **kwargs) if result is None else result


def _compare_with_whole(sample: CutCall, plan: LayerPlan, epsilon: float) -> None:
    """Compares the outputs, and the gradient that the last tile's outputs give each tile's input.

    An earlier tile gets that gradient only through a seam, so a fault there isn't drowned by the residual.
    """
    cut, extent, tensors = sample.cut, sample.extent, sample.tensors
    # Real padding could keep a recurrent state at zero. A gap shows whether a later tile heeds the mask.
    if cut.recurrence and (mask := sample.arguments.padding_mask) is not None and tensors[mask].dim() == 2:
        tensors[mask].fill_(1)[:, extent.lengths[0] // 3 : extent.lengths[0] // 2] = 0
    hidden, tiles = tensors[cut.hidden].requires_grad_(), extent.tiles(1, TILES_IN_SAMPLE)
    projector = Projector(hidden.device)

    expected = sample.run_whole().leaves
    incoming = [
        _gradient_for_last_tile(leaf, layout, extent, projector) if layout and leaf.requires_grad else None
        for leaf, layout in zip(expected, plan.output_layouts, strict=True)
    ]
    pairs = [(leaf, each.clone()) for leaf, each in zip(expected, incoming, strict=True) if each is not None]
    leaves, gradients = zip(*pairs, strict=True)
    expected_gradient = gradients_of(leaves, {0: hidden}, gradients)[0]

    passes = LayerPasses(sample, plan, stores_attention=True)
    for wanted, got in zip(expected, passes.forward(sample, tiles)[0].leaves, strict=True):
        if wanted is not None and wanted.is_floating_point():
            _expect_most_close(projector.project(wanted), projector.project(got), epsilon)
    gradient = passes.backward(sample.forward, incoming)[cut.hidden]
    assert gradient is not None
    for tile in tiles[0]:
        wanted, got = (each[:, tile.tokens[0]].float() for each in (expected_gradient, gradient))
        expect_close(wanted, got, GRADIENT_TOLERANCE, epsilon, noise=1e-6 * finite_norm(expected_gradient))

    if extent.rows > 1:  # The probe has seen only one row.
        hidden.detach()[0] = math.nan
        for before, after, layout in zip(
            expected, sample.run_whole().leaves, plan.output_layouts, strict=True
        ):
            if layout and layout.unflattened(after.isnan() & ~before.isnan(), extent)[1].any():
                raise CannotTile("one row of its batch depends on another")


def _gradient_for_last_tile(output: Tensor, layout: Layout, extent: Extent, projector: Projector) -> Tensor:
    gradient, ((*_, last_tile),) = torch.zeros_like(output), extent.tiles(extent.rows, TILES_IN_SAMPLE)
    for piece in layout.pieces(gradient, extent, last_tile):
        piece.copy_(projector.direction(piece.numel()).view(piece.shape))
    return gradient


def _expect_most_close(expected: Tensor, actual: Tensor, epsilon: float) -> None:
    outliers = len(expected) // _TOKENS_FOR_EACH_OUTLIER if epsilon > torch.finfo(torch.float32).eps else 0
    closest = (expected - actual).abs().argsort()[: len(expected) - outliers]
    expect_close(expected[closest], actual[closest], OUTPUT_TOLERANCE, epsilon)
