"""Notices attention scores that a model keeps from one layer to the next, as GPT-Neo and MPT do.

A first run holds all that it saves until it ends, in case it turns out to be unsafe to run twice. Backward
needs that much memory anyway, but on top of the previous layer's scores it would be more than checkpointing
takes. So while those are alive, a layer of the same class holds none of its activations.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


class ReturnedScores:
    """Only memory depends on its answers, so threads that share a model needn't be told apart."""

    _latest: tuple[type, weakref.ref[Tensor]] | None = None

    def layer_returned(self, layer: nn.Module, output: Any) -> None:
        """Looks for scores in the output of a call that has been safe to recompute."""
        if isinstance(output, tuple) and output and isinstance(hidden := output[0], Tensor):
            for each in output[1:]:
                if type(each) is Tensor and each.requires_grad and each.numel() > hidden.numel():
                    self._latest = type(layer), weakref.ref(each)

    def are_kept_during(self, layer: nn.Module, arguments: Sequence[Any]) -> bool:
        """Ask as the layer's call begins. Scores among its arguments don't count, since they are saved."""
        latest, self._latest = self._latest, None
        if latest is None or type(layer) is not latest[0] or (scores := latest[1]()) is None:
            return False
        return not any(each is scores for each in arguments)
