"""Sorts operators by what recomputing them would cost."""

import functools
import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

from offload._torch import Operator, arguments_by_name, is_mutating, is_random, name_of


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
    r"|torch_attn::_varlen_attn",
    Kind.PRODUCT: r"aten::(mm|addmm|_addmm_activation|_scaled_mm|_grouped_mm|_int_mm|_?convolution)",
    Kind.BATCHED_PRODUCT: r"aten::(bmm|baddbmm)",
    Kind.SOFTMAX: r"aten::_(safe_)?softmax",
    Kind.COLLECTIVE: r"(c10d|_?c10d_functional\w*|_dtensor|fsdp)::.*",
}


@functools.cache
def kind_of(operator: Operator) -> Kind:
    name = name_of(operator)
    kind = next((kind for kind, pattern in _PATTERNS.items() if re.fullmatch(pattern, name)), Kind.OTHER)
    # An operator that writes to its arguments has to run, so there is nothing to gain from its result.
    if kind is not Kind.COLLECTIVE and (is_mutating(operator) or "backward" in name):
        return Kind.OTHER
    return kind


def draws_numbers(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call takes from a random generator. Attention does so only for dropout."""
    if kind_of(operator) is not Kind.ATTENTION:
        return is_random(operator)
    return bool(arguments_by_name(operator, args, kwargs).get("dropout_p", True))


def may_round_differently(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether two calls on a CPU can give other bits: threads add in any order, or the kernel is unknown."""
    name = name_of(operator)
    if "put" in name and name.startswith("aten::"):
        return bool(arguments_by_name(operator, args, kwargs).get("accumulate"))
    return not name.startswith(("aten::", "prim::", "prims::", "profiler::"))
