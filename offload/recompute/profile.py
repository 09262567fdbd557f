"""What is known of a layer, and how its forward is run at any level."""

from dataclasses import dataclass, field
from typing import Any

from offload._torch.operators import Operator
from offload.model.call_snapshot import ObservedSideEffects
from offload.model.layer_call import LayerCall
from offload.recompute.checkpoints import InnerCheckpoints, watching_checkpoints

_THOROUGH_CALLS = 2


@dataclass
class LayerProfile:
    """What is known of a layer, in training mode or in evaluation mode."""

    side_effects: ObservedSideEffects = field(default_factory=ObservedSideEffects)
    calls: int = 0
    obstacle: str | None = None
    """Why it can't safely run twice. It completes "not recomputed, because"."""
    communicates: bool = False
    may_round_differently: bool = False
    saved_bytes: int = 0
    attention_functions: list[type] = field(default_factory=list)
    attention_operators: list[Operator] | None = None
    """The fused kernels that it calls. `None` if its attention shows only when every operator is watched."""
    has_several_checkpoints: bool = False
    """Then they are there to lower its own peak, and stay."""
    shares_checkpoint: bool = False
    """The model's checkpoint around it covers more, and would run it a third time if we took it over."""

    @property
    def is_new(self) -> bool:
        """In its first calls, every saved value is checked, and kernels are looked for everywhere."""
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
