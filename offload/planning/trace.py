"""The trace of one training step: the events in it that matter for memory and time.

`recorder.py` records a trace, and `replay.py` plays it to the engine. Events refer to a storage by its index
in `Trace.sizes`, and to a saved tensor by its "order": 0 for the first that autograd saves, then 1, and so
on.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch


class Compute(NamedTuple):
    """An operator runs."""

    seconds: float
    launch_seconds: float = 0.0
    """The time that the training thread needs to launch it, if that isn't part of `seconds` yet."""


class Allocate(NamedTuple):
    storage: int


class Release(NamedTuple):
    """The program lets go of a storage. Autograd may still have it saved."""

    storage: int


class Pack(NamedTuple):
    """Autograd saves a tensor."""

    order: int
    storage: int | None
    """It is `None` for a tensor that stays in memory, such as a weight."""


class Unpack(NamedTuple):
    """Backward gets a saved tensor. The program then holds its storage again, until the next `Release`."""

    order: int


class Drop(NamedTuple):
    """Autograd is done with a saved tensor."""

    order: int


class LayerBoundary(NamedTuple):
    """A call of one of the repeated layers begins or ends in forward."""

    finished: int
    """The number of calls that have ended."""


class LayerBackward(NamedTuple):
    """Backward has reached the output of this call of a layer."""

    call: int


Event = Compute | Allocate | Release | Pack | Unpack | Drop | LayerBoundary | LayerBackward


@dataclass(frozen=True)
class Trace:
    forward: Sequence[Event]
    backward: Sequence[Event]
    sizes: Sequence[int]
    device: torch.device
    recomputes: bool
    """Whether backward runs parts of forward again, as checkpointing does."""
    weight_bytes: int
    """The memory that was in use before the step: weights, buffers and inputs."""
    trained_bytes: int
    """The part of `weight_bytes` that gets gradients."""
    optimizer_bytes: int = 0
    streamed: Sequence[int] = ()
    """For each layer, the part of `weight_bytes` that is on the drives."""
    called_layers: Sequence[int] = ()
    """For each call of a layer in forward, that layer's index among those that the recorder was given."""
    thread_wait_seconds: float = 0.0
    """The part of `seconds` in which a GPU waits for the training thread."""

    @functools.cached_property
    def seconds(self) -> float:
        return _seconds_in(self.forward) + _seconds_in(self.backward)

    @property
    def static_bytes(self) -> int:
        """The memory that is in use between steps."""
        return self.weight_bytes - sum(self.streamed) + self.optimizer_bytes

    def by_layer(self) -> list[tuple[int, float]]:
        """Returns for each layer call the bytes that it is the first to save, and its seconds in forward."""
        layers: list[tuple[int, float]] = []
        seen: set[int] = set()
        nbytes, seconds = 0, 0.0
        for event in self.forward:
            if isinstance(event, Compute):
                seconds += event.seconds
            elif isinstance(event, Pack) and event.storage is not None and event.storage not in seen:
                seen.add(event.storage)
                nbytes += self.sizes[event.storage]
            elif isinstance(event, LayerBoundary):
                if event.finished > len(layers):
                    layers.append((nbytes, seconds))
                nbytes, seconds = 0, 0.0
        return layers

    def stretched_to(self, forward_seconds: float, backward_seconds: float) -> Self:
        """Returns a copy whose operators are scaled evenly, so that each pass lasts that long."""
        return replace(
            self,
            forward=_stretched(self.forward, forward_seconds),
            backward=_stretched(self.backward, backward_seconds),
        )


def _seconds_in(events: Sequence[Event]) -> float:
    return sum(event.seconds for event in events if isinstance(event, Compute))


def _stretched(events: Sequence[Event], seconds: float) -> list[Event]:
    factor = seconds / (_seconds_in(events) or 1)
    return [Compute(event.seconds * factor) if isinstance(event, Compute) else event for event in events]
