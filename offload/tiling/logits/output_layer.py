"""Decides, at each call of a model's output layer, whether it returns lazy logits."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from offload._torch.autograd import is_in_custom_forward
from offload._torch.dispatch import never_compiled, outside_inference_mode
from offload._torch.modules import is_managed_by_fsdp
from offload.model.listener import ModelListener
from offload.model.model_call import ModelCall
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

_wants_ordinary_logits = ContextVar("wants_ordinary_logits", default=False)


@contextlib.contextmanager
def ordinary_logits() -> Iterator[None]:
    """Makes the models that this thread calls in the block return ordinary logits, and not lazy ones.

        with offload.ordinary_logits():
            logits = model(tokens).logits

    It is for the few uses that lazy logits refuse, such as reading them after the weights were replaced.
    The logits then take their full memory. MLPs and norms still run in tiles. It also works as a decorator.
    """
    earlier = _wants_ordinary_logits.set(True)
    try:
        yield
    finally:
        _wants_ordinary_logits.reset(earlier)


def output_layers_of(model: nn.Module, layers: Sequence[nn.Module]) -> list[nn.Module]:
    """Returns the modules whose outputs are taken for logits."""
    return [*candidates.output_layers(model), *candidates.other_heads(model, layers)]


class OutputLayers:
    """Wraps a model's output layers. The tiler proves them, as it does any other module."""

    def __init__(self, tiler: "Tiler", call: ModelCall, listener: ModelListener) -> None:
        self._tiler = tiler
        self._call = call
        self._listener = listener

    def wrappers(self, model: nn.Module, layers: Sequence[nn.Module]) -> dict[nn.Module, Around]:
        """Returns a wrapper for each of the model's output layers."""
        return dict.fromkeys(output_layers_of(model, layers), self._around_head)

    def _around_head(self, head: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._tiler.may_tile():
            return forward(*args, **kwargs)
        logits = self._try_lazy_logits(head, forward, args, kwargs)
        return forward(*args, **kwargs) if logits is None else logits

    @never_compiled
    def _try_lazy_logits(self, head: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Tensor | None:
        call, tiler = TokenCall((args, kwargs)), self._tiler
        # A custom autograd function that calls the head computes a loss in its own way.
        if not call.count or len(args) != 1 or kwargs or is_in_custom_forward():
            return None
        if not tiler.rule.tiles_head(head, call.tensors[0]):
            return None
        try:
            if _wants_ordinary_logits.get():
                raise CannotTile("it is the output layer, and the program asks for ordinary logits")
            if candidates.has_hooks(head) or candidates.has_hooks(None):
                raise CannotTile("it is the output layer, and has hooks, as sharding it alone gives it")
            with outside_inference_mode():
                plan, result = tiler.prove(head, forward, call, is_head=True)
                if result.has_dropout:
                    raise CannotTile("it is the output layer, and has dropout")
                if args[0].is_inference():  # It has no version counter to show a later write.
                    call = TokenCall(((args[0].clone(),), {}))
                head_call = Head(plan, forward, self._call, self._listener)
                logits = lazy_logits(head_call, call)
                if is_managed_by_fsdp(head):  # It may free the weights when the forward ends.
                    head_call.copy_weights(frozen_too=True, shared={})
        except CannotTile as obstacle:
            tiler.skip(head, str(obstacle))
            return None
        finally:
            tiler.let_go_if_copy(head)
        tiler.count(head, "head", BYTES_PER_LOGIT * logits.numel())
        return logits
