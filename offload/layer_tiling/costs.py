"""Tells `recompute="auto"` what a layer in tiles gains by storing attention's results, and at what cost."""

from collections.abc import Callable

from offload.layer_tiling.plan import CutCall, LayerPlan
from offload.options import Level
from offload.recompute.levels import Cost, LayerCosts
from offload.recompute.measurement import Stopwatch

# Attention's output, keys and values come to at most this many hidden states.
_STORED_HIDDEN_STATES = 3


def costs_in_tiles(call: CutCall, plan: LayerPlan, forward: Stopwatch) -> Callable[[], LayerCosts]:
    """Returns a function that holds no tensor, and that waits for the device's timers when it is called.

    Attention is spread over all tiles, so its share of the time is estimated from its arithmetic. For each
    token, a causal attention multiplies `length * width` pairs, and the products one for each weight.
    """
    hidden = call.tensors[call.cut.hidden]
    pairs = sum(call.extent.lengths) * hidden.shape[-1] if plan.seam is not None else 0
    share = pairs / (1 + pairs + sum(weight.numel() for weight in call.layer.parameters()))
    stored_bytes = _STORED_HIDDEN_STATES * hidden.nbytes

    def costs() -> LayerCosts:
        seconds = forward.seconds()
        levels = {
            Level.ALL: Cost(0, seconds),
            Level.ALL_BUT_ATTENTION: Cost(stored_bytes, seconds * (1 - share)),
        }
        return LayerCosts(seconds, levels)

    return costs
