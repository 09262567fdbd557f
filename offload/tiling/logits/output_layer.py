"""Decides, at each call of a model's output layer, whether it returns lazy logits."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from offload._torch.dispatch import never_compiled
from offload.model.layer_call import current
from offload.model.listener import ModelListener
from offload.model.model_call import ModelCall, refuse_compiling
from offload.model.wrapping import Around, Forward
from offload.tiling import candidates
from offload.tiling.logits.head import Head
from offload.tiling.logits.lazy import lazy_logits
from offload.tiling.obstacles import CannotTile
from offload.tiling.tokens import TokenCall

if TYPE_CHECKING:
    from offload.tiling.tiler import Tiler

BYTES_PER_LOGIT = 3 * 4
"""What a loss takes for each logit: the logit in float32, its log-softmax, and a gradient."""

_USE_TILED_LOSS = "offload.tiled_loss can tile it together with the loss"


class OutputLayers:
    """Wraps a model's output layers. The tiler proves them, as it does any other module."""

    def __init__(self, tiler: "Tiler", call: ModelCall, listener: ModelListener) -> None:
        self._tiler = tiler
        self._call = call
        self._listener = listener

    def wrappers(self, model: nn.Module, layers: Sequence[nn.Module]) -> dict[nn.Module, Around]:
        """Returns a wrapper for each of the model's output layers."""
        others: dict[nn.Module, Around] = dict.fromkeys(
            candidates.other_heads(model, layers), self._around_other_head
        )
        return others | dict.fromkeys(candidates.output_layers(model), self._around_head)

    def _around_head(self, head: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled() or current.in_tile:
            return forward(*args, **kwargs)
        refuse_compiling()
        logits = self._try_lazy_logits(head, forward, TokenCall((args, kwargs)))
        return forward(*args, **kwargs) if logits is None else logits

    @never_compiled
    def _try_lazy_logits(self, head: nn.Module, forward: Forward, call: TokenCall) -> Tensor | None:
        if not call.count or len(call.call[0]) != 1 or call.call[1]:
            return None
        tiler = self._tiler
        try:
            if not self._call.has_labels:
                raise CannotTile(f"it is the output layer, and the model got no labels. {_USE_TILED_LOSS}")
            if candidates.has_hooks(head) or candidates.has_hooks(None):
                raise CannotTile("it is the output layer, and has hooks, as sharding it alone gives it")
            tiling, verdict = tiler.prove(head, forward, call, is_head=True)
            if verdict.has_dropout:
                raise CannotTile("it is the output layer, and has dropout")
            on_whole = functools.partial(tiler.skip, head, "the program reads its whole logits")
            logits = lazy_logits(Head(tiling, forward, tiler.variables_of(head), self._call, on_whole), call)
        except CannotTile as obstacle:
            tiler.skip(head, str(obstacle))
            return None
        finally:
            tiler.let_go_if_copy(head)
        tiler.count(head, "head", BYTES_PER_LOGIT * logits.numel())
        return logits

    def _around_other_head(self, head: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and not current.in_tile:
            why = f"it is an output layer whose loss is the program's own. {_USE_TILED_LOSS}"
            self._tiler.skip(head, why)
        return forward(*args, **kwargs)
