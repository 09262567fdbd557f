"""Adds to a trace the time that a GPU waits because Python launches kernels more slowly than they run.

The constants are fitted to benchmarks/thread_time.py, on a server's CPU that takes 4.1 ms for a checkpointed
Llama layer with LoRA.
"""

from collections.abc import Sequence
from dataclasses import replace

from offload.options import Level
from offload.planning.trace import Compute, Event, LayerBackward, LayerBoundary, Trace

OPERATOR_SECONDS = 4.3e-6
"""The time in Python, autograd and the dispatcher for each operator, views included."""
LAUNCH_SECONDS = 3e-6
"""The driver's further time for an operator that launches a kernel. No run on a CPU can measure it."""
TILE_SECONDS = 3e-5
"""The time for each pass over a tile, besides its operators."""

# The time for each call of a layer, besides the operators that run again. Checkpointing counts as "all".
_LAYER_SECONDS = {
    Level.NONE: 0.0,
    Level.CHEAP: 5.5e-3,
    Level.ALL_BUT_ATTENTION: 2.0e-3,
    Level.ALL: 1.6e-3,
}


def with_thread_waits(trace: Trace, levels: Sequence[Level]) -> Trace:
    """Adds to each kernel the time that the GPU waits for its launch.

    The layer calls have the `levels` in turn.
    """
    queued = waited = 0.0  # Work that is queued on the GPU hides the launches that follow it.
    begun = 0

    def paced(events: Sequence[Event]) -> list[Event]:
        nonlocal queued, waited, begun
        result = list(events)
        for index, event in enumerate(events):
            if type(event) is Compute:
                queued -= event.launch_seconds
                if queued < 0:
                    result[index] = Compute(event.seconds - queued)
                    waited, queued = waited - queued, 0.0
                queued += event.seconds
            elif type(event) is LayerBoundary and event.finished == begun < len(trace.called_layers):
                queued -= _LAYER_SECONDS[levels[begun % len(levels)]] / 2
                begun += 1
            elif type(event) is LayerBackward:
                queued -= _LAYER_SECONDS[levels[event.call % len(levels)]] / 2
        return result

    forward, backward = paced(trace.forward), paced(trace.backward)
    return replace(trace, forward=forward, backward=backward, thread_wait_seconds=waited)
