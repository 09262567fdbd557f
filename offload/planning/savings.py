"""Decides whether a plan streams weights and what it tiles, in the order that `auto=True` follows.

That order is the cost to the user. Streaming changes no result, so it comes before any tiles. Then the loss
head is tiled, then modules, and then whole layers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from offload.options import MODEL_OPTIONS, ModelConfig, TileScope, is_given, parse_with_model
from offload.paths import Directories
from offload.planning.bandwidth import Bandwidth
from offload.planning.replay import Destinations, Replay
from offload.planning.trace import Trace

# Only the first step is replayed here, and a later one may have a slightly higher peak.
_FILLED_SHARE = 0.98


def parse_for_plan(path: Directories, options: Mapping[str, object]) -> ModelConfig:
    """Parses the options for the model. A plan has `auto=True` unless that, or `keep`, is given."""
    is_auto = not (is_given("auto", options) or is_given("keep", options))
    return parse_with_model(path, {**options, "auto": True} if is_auto else options)[1]


def options_for_auto(asked: ModelConfig, options: Mapping[str, object]) -> dict[str, object] | None:
    """Returns `auto=True` with the options that the user has fixed, or `None` if the plan isn't for it."""
    fixed = (name for name in MODEL_OPTIONS if name != "layers" and is_given(name, options))
    return {"auto": True} | {name: getattr(asked, name) for name in fixed} if asked.auto else None


def candidates(asked: ModelConfig, can_stream: bool) -> list[ModelConfig]:
    """Returns the explicit settings that the options allow, in the order in which they are tried."""
    least = asked.least_tiling
    is_open = asked.stream_weights == "auto" and can_stream
    return [
        replace(asked.with_tiling(least._replace(scope=scope)), stream_weights=streams)
        for scope in TileScope
        if least.scope <= scope <= asked.widest_scope
        for streams in ((False, True) if is_open else (asked.stream_weights is True,))
    ]


def first_that_fits(
    choices: Sequence[ModelConfig], trace_of: Callable[[ModelConfig], Trace], memory: int
) -> ModelConfig:
    """Returns the first settings whose step fits, or else those with the lowest peak.

    `trace_of` records the step with every layer recomputed, which is how `auto=True` begins.
    """
    if len(choices) == 1:
        return choices[0]
    peaks = []
    for choice in choices:
        trace = trace_of(choice)
        # The first step keeps nothing and waits for each write, so any drive gives the same peak.
        peaks.append(
            Replay(trace, Destinations(Bandwidth(1e9, 1e9)), None, max(1, memory)).step(trace).peak_bytes
        )
        if peaks[-1] <= _FILLED_SHARE * memory:
            return choice
    return choices[peaks.index(min(peaks))]


def describe_tiles(tile: object, tile_layers: object) -> str:
    """Returns what these options put in tiles, as the object of a sentence."""
    if tile_layers:
        return "whole layers and any loss head"
    return "the loss head" if tile == "head" else "MLPs, norms and any loss head"
