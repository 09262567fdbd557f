"""Sends each torch function that gets lazy logits one of three ways: lazily, in tiles, or to whole logits."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from offload._torch.autograd import is_in_custom_forward, is_in_ddp_sink
from offload._torch.dispatch import never_compiled, outside_inference_mode, without_torch_function
from offload._torch.operators import Operator
from offload._torch.trees import tree_flatten, tree_map_only, tree_unflatten
from offload.errors import OffloadError
from offload.model.contents import leaves_of
from offload.tiling.logits import rewrites
from offload.tiling.logits.deferred import DeferredTensor
from offload.tiling.logits.deriving import apply_to_each_token, view_tokens
from offload.tiling.logits.head import ASK_FOR_ORDINARY, Head
from offload.tiling.logits.recipe import Recipe
from offload.tiling.logits.rule import NotTokenWise, require
from offload.tiling.tokens import TokenCall

_PROPERTIES = (
    *("shape", "dtype", "device", "ndim", "layout", "nbytes", "itemsize", "_version", "_base"),
    *("is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_quantized"),
    *("requires_grad", "grad_fn", "is_leaf", "output_nr"),
)
_METHODS = (
    *("size", "dim", "ndimension", "numel", "nelement", "__len__", "stride", "is_contiguous"),
    *("is_floating_point", "is_complex", "element_size", "get_device"),
)
# These describe a tensor, and need none of its values.
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
    torch.is_floating_point,
    torch.is_complex,
}
# These take only the dtype, the device or the shape from their second argument.
_LIKE_ANOTHER = (Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as)

# Their hooks on a model's outputs only mark the start of backward.
_SHARDING_LIBRARIES = ("torch.distributed.", "deepspeed.")

# It keeps a tensor's place among a function's arguments.
_TENSOR = object()


class LazyLogits(DeferredTensor):
    """A model's logits under `tile`. They behave as the real ones, or raise OffloadError."""

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args and isinstance(args[0], cls) else None
        if first is not None and func in _METADATA:
            args = (first if first._whole is None else first._whole, *args[1:])
        elif func is Tensor.clone and first is not None and first.is_lazy() and is_in_ddp_sink():
            # DDP copies every output, and passes the copy's gradient on unchanged.
            return cls.of(first.recipe, first.token_dims, first, first.shape, first.stride())
        elif _needs_values(func, first, args, kwargs):
            _check_gradient_is_not_wanted(func, args, kwargs)
            if is_in_custom_forward():
                args, kwargs = tree_map_only(cls, cls._values_for_custom_function, (args, kwargs))
            else:
                with contextlib.suppress(NotTokenWise), outside_inference_mode():
                    return _call_lazily(func, *tree_map_only(cls, cls._whole_if_computed, (args, kwargs)))
                args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs))
        with without_torch_function():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Operator, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _whole_if_computed(self) -> Tensor:
        return self if self.is_lazy() else self.whole()


def lazy_logits(head: Head, call: TokenCall) -> Tensor:
    """Returns the output of the head's call, without computing it."""
    recipe = Recipe.of(head, call.tensors[0].flatten(0, -2))
    if not torch.is_grad_enabled():
        recipe = recipe.detached()
    dims = tuple(range(-len(call.shape) - 1, -1))
    return head.call(call, lambda like: LazyLogits.of(recipe, dims, like, (*call.shape, like.shape[-1])))


def _call_lazily(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls a torch function without making the logits among its arguments whole. Raises NotTokenWise."""
    leaves, structure = tree_flatten((args, kwargs))
    tensors = [each for each in leaves if isinstance(each, Tensor)]
    others = [_TENSOR if isinstance(each, Tensor) else each for each in leaves]
    name = getattr(func, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith("__")  # No operator would show `requires_grad_`.
    require(any(isinstance(each, LazyLogits) for each in tensors))
    require(not is_in_place and func is not Tensor.__deepcopy__)
    is_method = bool(args) and isinstance(args[0], LazyLogits)
    if func is getattr(functional, name, None) and "reduction" in kwargs:
        return rewrites.loss(func, *args, **kwargs)

    def function(*tensors: Tensor) -> Any:
        given = iter(tensors)
        args, kwargs = tree_unflatten(
            [next(given) if each is _TENSOR else each for each in others], structure
        )
        return func(*args, **kwargs)

    with contextlib.suppress(NotTokenWise):
        require(is_method and len(tensors) == 1)
        return view_tokens(function, args[0])
    with contextlib.suppress(NotTokenWise):
        return apply_to_each_token(function, *tensors)
    require(is_method and name in rewrites.METHODS)
    return rewrites.METHODS[name](func, *args, **kwargs)


def _needs_values(
    func: Any, first: LazyLogits | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    if first is None:
        return func not in _LIKE_ANOTHER
    return func is not Tensor.__hash__ and not (first.is_lazy() and _only_marks_backward(func, args, kwargs))


def _only_marks_backward(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call registers a sharding library's hook, which has no use for the gradient."""
    if func is not Tensor.register_hook:
        return False
    hook = kwargs.get("hook") or args[1]
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith(_SHARDING_LIBRARIES)


def _check_gradient_is_not_wanted(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raises OffloadError for a hook or the like that would miss a part of the logits' gradient."""
    if func in (Tensor.register_hook, Tensor.retain_grad) and not _only_marks_backward(func, args, kwargs):
        wanted = args[0]
    elif func is torch.autograd.grad:
        wanted = args[1]
    else:
        wanted = kwargs.get("inputs") if func in (torch.autograd.backward, Tensor.backward) else None
    if any(isinstance(each, LazyLogits) and each.is_bypassed for each in leaves_of(wanted)):
        raise OffloadError(
            "With `tile`, the loss is computed without the whole logits, so they have no gradient to hook, "
            f"retain or ask for. {ASK_FOR_ORDINARY}"
        )
