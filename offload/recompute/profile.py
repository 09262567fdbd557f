"""What has been learnt of a layer from its earlier calls."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from offload._torch.operators import Operator
from offload.model.call_snapshot import ObservedSideEffects
from offload.model.layer_call import LayerCall
from offload.recompute.checkpoints import InnerCheckpoints, watching_checkpoints

_THOROUGH_CALLS = 2


class Repeatability(NamedTuple):
    """How exactly a layer repeated itself in its rehearsal. A saved tensor goes by its index in the call."""

    saved_count: int
    """How many tensors that call saved. One that saves another number has taken another path."""
    exact_count: float = math.inf
    """The tensors before this index repeat bit for bit. Those from it on may differ by rounding."""
    has_rounded: bool = False
    """Whether any really differed. If not, the layer only has an operator that could add in any order."""
    partly_uninitialized: frozenset[int] = frozenset()
    """The indices of tensors that have rows of garbage, which nothing uses."""


@dataclass
class LayerProfile:
    """A layer has one of these for training mode, and one for evaluation mode."""

    side_effects: ObservedSideEffects = field(default_factory=ObservedSideEffects)
    calls: int = 0
    """How many of its calls have been set up to be recomputed."""
    obstacle: str | None = None
    """Why it can't safely run twice. It completes "not recomputed, because"."""
    repeatability: Repeatability | None = None
    """`None` until it has passed a rehearsal."""
    communicates: bool = False
    saves_before_nondeterminism: float = math.inf
    """How many tensors it saves before its first operator that may be nondeterministic."""
    padded_saves: set[int] = field(default_factory=set)
    """The indices of saved tensors that may have uninitialized rows, as a padded `_grouped_mm` leaves."""
    saved_bytes: int = 0
    """What a plain call would save, beyond its inputs and weights."""
    attention_functions: list[type] = field(default_factory=list)
    """The autograd functions that it has ever called for attention."""
    attention_operators: list[Operator] | None = None
    """The fused kernels that it calls. `None` if its attention shows only when every operator is watched."""
    attention_calls: int = 0
    """How often its last watched call used those functions."""
    looks_for_attention: bool = True
    """Whether the next call watches every attention function that is loaded, and not only the known ones."""
    has_several_checkpoints: bool = False
    """Whether it checkpoints several of its own parts. Those are there to lower its peak, so they stay."""
    shares_checkpoint: bool = False
    """Whether the model's checkpoint around it covers more, and so would run it a third time."""

    @property
    def is_new(self) -> bool:
        """In a layer's first calls, every saved value is checked."""
        return self.calls < _THOROUGH_CALLS


def run_layer(
    call: LayerCall, profile: LayerProfile, dissolves_checkpoint: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """Runs the layer's code once, and takes over from a checkpoint inside it."""
    inner = InnerCheckpoints(dissolves_checkpoint)
    try:
        with watching_checkpoints(inner):
            return call.run_layer(*args, **kwargs)
    finally:
        profile.has_several_checkpoints |= inner.count > 1
