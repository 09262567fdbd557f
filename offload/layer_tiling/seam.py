"""Catches a layer's attention call, so that we can answer it with the keys and values of other tiles.

There are two ways in: torch's `scaled_dot_product_attention`, and the flash functions of transformers'
attention interface, which describe padding, packing and windows without a mask.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from offload._torch.dispatch import without_torch_function
from offload.layer_tiling.arguments import Withheld
from offload.model.patching import patched
from offload.tiling.obstacles import CannotTile

_UNSUPPORTED = {
    "dropout": "dropout",
    "softcap": "a soft cap",
    "s_aux": "attention sinks",
    "position_bias": "a bias for positions",
    "block_table": "a paged cache",
}
# The GPU's kernels need a width that is a multiple of this.
_WIDTH_ALIGNMENT = 8


class AttentionCall(NamedTuple):
    """One tile's call. The tensors are (rows, heads, tokens, width)."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    is_causal: bool
    mask: Tensor | None
    """For flash attention it marks the padding. Otherwise it is as for `scaled_dot_product_attention`."""
    options: Mapping[str, Any]
    """The other keywords, such as `dropout`, `sliding_window` and `cu_seq_lens_q`."""
    is_flash: bool


Attend = Callable[[AttentionCall], Tensor]
IsSeam = Callable[[int, Tensor], bool]
"""Is given the number of attention calls before this one, and its keys. Cross-attention is no seam."""


class _Seam(TorchFunctionMode):
    def __init__(self, is_seam: IsSeam, attend: Attend) -> None:
        self._is_seam = is_seam
        self._attend = attend
        self._calls = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", None) == "scaled_dot_product_attention":
            output = self.answer(_sdpa_call(*args, **kwargs or {}))
            if output is not None:
                return output
        return func(*args, **kwargs or {})

    def answer(self, call: AttentionCall) -> Tensor | None:
        """Returns the output, or `None` for a call that the layer's own kernel can serve."""
        self._calls += 1
        if not self._is_seam(self._calls - 1, call.key):
            return None
        with without_torch_function():  # A probe would take these reads for the layer's own.
            _check(call)
        # Columns of zeros change no score, and let every kernel take any widths.
        widths = [each.shape[-1] for each in call[:3]]
        width, device = max(widths) + -max(widths) % _WIDTH_ALIGNMENT, call.query.device.type
        autocasts = (
            device != "meta" and torch.is_autocast_enabled(device) and call.query.dtype is not torch.float64
        )
        dtype = torch.get_autocast_dtype(device) if autocasts else call.query.dtype
        query, key, value = (_widened(each.to(dtype), width) for each in (call.query, call.key, call.value))
        return self._attend(call._replace(query=query, key=key, value=value)).narrow(-1, 0, widths[2])


class _Thread(threading.local):
    seam: _Seam | None = None


_thread = _Thread()


@contextlib.contextmanager
def answering_attention(is_seam: IsSeam, attend: Attend) -> Iterator[None]:
    """Within the block, `attend` computes each attention call of this thread for which `is_seam` holds."""
    with contextlib.ExitStack() as undo:
        if modeling := sys.modules.get("transformers.modeling_utils"):
            registry = modeling.AttentionInterface
            owner = next(each for each in registry.__mro__ if "__getitem__" in vars(each))
            undo.enter_context(patched(owner, "__getitem__", functools.partial(_looking_up, registry)))
        undo.callback(setattr, _thread, "seam", _thread.seam)
        _thread.seam = undo.enter_context(_Seam(is_seam, attend))
        yield


def _looking_up(registry: type, look_up: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    def look_up_ours(interface: Any, name: str) -> Any:
        function = look_up(interface, name)
        return through_seam(function) if isinstance(interface, registry) and "flash" in name else function

    return look_up_ours


def through_seam(function: Callable[..., Any]) -> Callable[..., Any]:
    """Takes a flash function of transformers' interface, and lets this thread's seam answer it, if any."""
    return functools.partial(_flash_attention, _thread.seam, function) if _thread.seam else function


def _flash_attention(
    seam: Any,
    own_function: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **keywords: Any,
) -> Any:
    options = {name: each.value if type(each) is Withheld else each for name, each in keywords.items()}
    is_causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    scale = _scale(query, options.get("scaling"))
    output = seam.answer(AttentionCall(query, key, value, scale, is_causal, attention_mask, options, True))
    if output is None:
        # A tile may be one row, and transformers takes one row for packed if its positions start again.
        keywords.pop("position_ids", None)
        return own_function(module, query, key, value, attention_mask, **keywords)
    return output.transpose(1, 2), None


def _sdpa_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> AttentionCall:
    return AttentionCall(
        query, key, value, _scale(query, scale), is_causal, attn_mask, {"dropout": dropout_p}, False
    )


def _scale(query: Tensor, given: float | None) -> float:
    return float(query.shape[-1] ** -0.5 if given is None else given)


def _check(call: AttentionCall) -> None:
    """At first a soft cap or a sink may move no value, so no comparison would refuse it."""
    for name, feature in _UNSUPPORTED.items():
        if isinstance(option := call.options.get(name), Tensor) or option:
            raise CannotTile(f"its attention has {feature}")
    if any(isinstance(each, Tensor) and each.requires_grad for each in (call.mask, *call.options.values())):
        raise CannotTile("its attention has a learned bias")
    query, key, value = call.query, call.key, call.value
    if query.dim() != 4 or key.shape[:3] != value.shape[:3] or query.shape[:3:2] != key.shape[:3:2]:
        raise CannotTile("its attention doesn't have one query and one key for each token")


def _widened(tensor: Tensor, width: int) -> Tensor:
    if tensor.shape[-1] < width:
        return functional.pad(tensor, (0, width - tensor.shape[-1]))
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
