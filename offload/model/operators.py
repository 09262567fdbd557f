"""Sorts operators by what recomputing them would cost, and by whether they repeat themselves."""

import functools
import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

from torch import Tensor

from offload._torch.operators import Operator, arguments_by_name, is_mutating, is_random, name_of
from offload.model.contents import leaves_of


class Kind(Enum):
    ATTENTION = auto()
    """A fused kernel, whose output is no larger than its input."""
    PRODUCT = auto()
    """A matrix product or a convolution."""
    BATCHED_PRODUCT = auto()
    """The same, but it may be one half of an attention that isn't fused."""
    SOFTMAX = auto()
    COLLECTIVE = auto()
    OTHER = auto()


_PATTERNS = {
    # The namespaces of flash-attn's operators can carry a hash, so only their names are matched.
    Kind.ATTENTION: r"aten::_scaled_dot_product_\w+|aten::_(flash|efficient|cudnn)_attention_forward"
    r"|higher_order::flex_attention|.*::_?flash_attn\w*_(forward|fwd)|.*flash_attn.*::(\w+_)?fwd"
    r"|torch_attn::_varlen_attn|xformers\w*::(flash_fwd|efficient_attention_forward\w*)",
    Kind.PRODUCT: r"aten::(mm|addmm|_addmm_activation|_scaled_mm|_grouped_mm|_int_mm|_?convolution)"
    r"|bitsandbytes::(int8_linear_matmul|int8_scaled_mm|gemv_4bit|gemm_4bit)",
    Kind.BATCHED_PRODUCT: r"aten::(bmm|baddbmm)",
    Kind.SOFTMAX: r"aten::_(safe_)?softmax",
    Kind.COLLECTIVE: r"(c10d|_?c10d_functional\w*|_dtensor|fsdp)::.*",
}

# These add with atomics, or leave the choice of algorithm to cuDNN or cuSPARSE.
_NONDETERMINISTIC_ON_GPU = re.compile(
    r"aten::_*(index_(add|reduce)|scatter|bincount|histc|cumsum|embedding_bag|segment_reduce|sparse|\w*conv|cudnn_rnn)"
)
_SHORT_TEXT = 8


@functools.cache
def kind_of(operator: Operator) -> Kind:
    name = name_of(operator)
    kind = next((kind for kind, pattern in _PATTERNS.items() if re.fullmatch(pattern, name)), Kind.OTHER)
    # An operator that writes to its arguments has to run, so there is nothing to gain from its result.
    # The exception is an `out` argument, which Inductor gives to its products.
    writes_arguments = is_mutating(operator) and not str(operator).endswith(".out")
    if kind is not Kind.COLLECTIVE and (writes_arguments or "backward" in name):
        return Kind.OTHER
    return kind


def attends_to_short_text(name: str, arguments: Sequence[Any]) -> bool:
    """Whether this is cross-attention over a prompt, whose output is large and quick to compute again."""
    tensors = [each for each in arguments if isinstance(each, Tensor) and not each.is_nested]
    if len(tensors) < 3 or tensors[0].dim() not in (3, 4) or tensors[1].dim() != tensors[0].dim():
        return False
    query, key = tensors[:2]
    # Other kernels have the heads before the tokens or after, and there are fewer heads for keys.
    tokens = -2 if "scaled_dot_product" in name else query.shape.index(max(query.shape[:-1]))
    return bool(key.shape[tokens] * _SHORT_TEXT <= query.shape[tokens])


def draws_numbers(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call takes from a random generator. Attention does so only for dropout."""
    if kind_of(operator) is not Kind.ATTENTION:
        return is_random(operator)
    return bool(arguments_by_name(operator, args, kwargs).get("dropout_p", True))


def draws_on_cpu(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call takes from a generator for the CPU."""
    return draws_numbers(operator, args, kwargs) and not _is_on_gpu(args, kwargs)


def may_round_differently(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether two such calls can give other bits, even if two have been seen to agree.

    That is so where threads add in any order, where cuDNN picks an algorithm anew for each thread, and for
    any kernel that we know nothing about.
    """
    name = name_of(operator)
    if not name.startswith(("aten::", "prim::", "prims::", "profiler::")):
        return kind_of(operator) in (Kind.OTHER, Kind.COLLECTIVE)
    if "put" in name:
        return bool(arguments_by_name(operator, args, kwargs).get("accumulate"))
    return bool(_NONDETERMINISTIC_ON_GPU.match(name)) and _is_on_gpu(args, kwargs)


def padded_rows_of(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int | None:
    """Returns the rows of a grouped product's result, if its groups leave some unset. It waits for a GPU."""
    if name_of(operator) != "aten::_grouped_mm" or args[0].is_meta:
        return None
    offsets = arguments_by_name(operator, args, kwargs)["offs"]
    return len(args[0]) if offsets is not None and args[0].dim() == 2 and offsets[-1] < len(args[0]) else None


def _is_on_gpu(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    devices = (each.device for each in leaves_of(args) if isinstance(each, Tensor))
    return getattr(kwargs.get("device") or next(devices, None), "type", None) == "cuda"
