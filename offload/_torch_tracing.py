"""The private torch APIs that the planner needs. Importing this is slow, so only planning does."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_C: Any = torch._C

Operator = Any
"""One overload of an ATen operator, which can be called."""

Handler = Callable[[Operator, Sequence[Any], Mapping[str, Any]], Any]
Hook = Callable[[Any], Any]


class _Interceptor(TorchDispatchMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    def __torch_dispatch__(
        self, func: Operator, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return self._handler(func, args, kwargs or {})


def intercepted_by(handler: Handler) -> contextlib.AbstractContextManager[object]:
    """Every operator, in backward too, goes to `handler`, which runs it."""
    return _Interceptor(handler)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is one strided view of one storage."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and _C._has_storage(tensor)
        and not tensor.is_nested
    )


def is_view(operator: Operator) -> bool:
    return bool(operator.is_view) or operator is torch.ops.aten._unsafe_view.default


def makes_only_new_tensors(operator: Operator) -> bool:
    return not (is_view(operator) or operator._schema.is_mutable)


def count_flops(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
    """Of matrix products and convolutions. Anything else counts as none."""
    if operator is torch.ops.aten._grouped_mm.default:
        left, right = args[:2]
        return int(2 * left.numel() * right.shape[-1])
    formula = flop_registry.get(operator.overloadpacket)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def innermost_hooks() -> tuple[Hook, Hook]:
    """The pack and unpack hooks that are in force."""
    hooks: tuple[Hook, Hook] = _C._autograd._top_saved_tensors_default_hooks(False)
    return hooks


@contextlib.contextmanager
def not_intercepted() -> Iterator[None]:
    with _C._DisableTorchDispatch():
        yield
