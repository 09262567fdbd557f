"""Logits that are computed only if someone reads them. Cross-entropy takes a tile of them at a time."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_pre_hook

from offload._torch.autograd import is_in_custom_forward
from offload._torch.dispatch import never_compiled, unobserved, without_torch_function
from offload._torch.operators import Operator
from offload._torch.tensors import hollow_tensor, version_of
from offload._torch.trees import tree_map_only
from offload.errors import OffloadError
from offload.model.contents import leaves_of
from offload.tiling.logits.head import Head, Recipe, Step
from offload.tiling.tokens import TokenCall

# These need no values.
_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta", "is_nested")
_GRAPH_PROPERTIES = ("requires_grad", "grad_fn", "is_leaf", "output_nr", "_base")
_QUESTIONS = (
    "size",
    "dim",
    "numel",
    "is_floating_point",
    "is_complex",
    "element_size",
    "__len__",
    "__hash__",
)
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _QUESTIONS),
    torch.is_floating_point,
    torch.is_complex,
}
_GRAPH_METADATA = {getattr(Tensor, name).__get__ for name in _GRAPH_PROPERTIES}

# With numbers as their other arguments, these treat each logit alone: scales, soft caps and casts.
_ELEMENTWISE = {"mul", "div", "true_divide", "add", "sub", "neg", "tanh", "sigmoid", "clamp", "float", "to"}
_ELEMENTWISE |= {"__rmul__", "__radd__", "__truediv__", "__mul__"}

# Their hooks on a model's outputs only mark the start of backward.
_SHARDING_LIBRARIES = ("torch.distributed.", "deepspeed.")


class LazyLogits(Tensor):
    """A real part of the graph, with no memory. Any use not foreseen here gets the whole tensor."""

    _recipe: Recipe
    _sample: Tensor
    """The logits of one token, which show the dtype and the size of the vocabulary."""
    _layout: Tensor
    """On the meta device, with the strides that the real logits would have."""
    _view_of: tuple["LazyLogits", Step] | None
    """Their whole tensor is then a view too, so that a write to either shows in both."""
    _whole: Tensor | None
    _is_bypassed: bool
    """Whether something lazy was made from them, whose gradient doesn't pass through their whole tensor."""
    _defers: bool

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args and isinstance(args[0], cls) else None
        is_lazy = first is not None and first._is_lazy()
        is_marker = func is Tensor.register_hook and _only_marks_backward(*args[1:], **kwargs)
        if func in _METADATA or (is_lazy and (func in _GRAPH_METADATA or is_marker)):
            with without_torch_function():
                return func(*args, **kwargs)
        if first is not None and is_lazy and (result := first._defer(func, args[1:], kwargs)) is not None:
            return result
        for logits in _whose_gradient_is_wanted(func, args, kwargs) if not is_marker else ():
            logits._check_not_bypassed()
        if is_in_custom_forward():
            tree_map_only(cls, cls._check_not_written, (args, kwargs))
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs))
        with without_torch_function():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Operator, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def whole(self) -> Tensor:
        if self._whole is None:
            with torch.inference_mode(False), torch.enable_grad():
                self._whole = (
                    self._view_of[1](self._view_of[0].whole()) if self._view_of else _Fill.apply(self)
                )
            _unread.pop(id(self), None)
        assert self._whole is not None
        return self._whole

    def _values(self) -> Tensor:
        if self._whole is not None:
            return self._whole.detach()
        return self._view_of[1](self._view_of[0]._values()) if self._view_of else self._recipe.values()

    def _is_lazy(self) -> bool:
        """Once there is a whole tensor, it may be written to or get hooks, and everything has to use it."""
        return self._whole is None and (self._view_of is None or self._view_of[0]._is_lazy())

    def _check_not_bypassed(self) -> None:
        if self._is_bypassed:
            raise OffloadError(
                "With `tile`, the loss is computed without the whole logits, so they have no gradient "
                "to hook, retain or ask for. Call the model without labels and compute the loss from its "
                "logits, or train with tile=False."
            )

    def _check_not_written(self) -> None:
        """A custom function takes its arguments' place in the graph unseen, and would miss the write."""
        if not self._is_lazy() and version_of(self.whole()):
            raise OffloadError(
                "With `tile`, logits that were changed in place can't go to a custom autograd function. "
                "Give it a clone of them."
            )

    # What can be had without the whole logits

    def _defer(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
        name = getattr(func, "__name__", "")
        if name == "clone" and not (args or kwargs) and is_in_custom_forward():
            # DDP's sink copies every output. The copy's gradient has to go through that function.
            return _hollow(self._recipe, self._sample, defers=False)
        if not (self._defers and torch.is_grad_enabled()):
            return None
        if func is functional.cross_entropy:
            return self._cross_entropy(*args, **kwargs)
        step = functools.partial(_apply, func, args, kwargs)
        head, hidden, steps = self._recipe
        if name in _ELEMENTWISE and all(map(self._is_constant, (*args, *kwargs.values()))):
            sample = step(self._sample)
            if sample is self._sample or not sample.is_floating_point():
                return self if sample is self._sample else None
            return self._derive(step, _hollow(Recipe(head, hidden, (*steps, step)), sample))
        if kwargs or (hidden_now := self._rearranged(name, args)) is None:
            return None
        with unobserved():
            layout = step(self._layout)
        if layout is self._layout:
            return self
        logits = _hollow(Recipe(head, hidden_now, steps), self._sample)
        if layout.untyped_storage() is self._layout.untyped_storage():
            logits._layout, logits._view_of = layout, (self, step)
        return self._derive(step, logits)

    def _derive(self, step: Step, logits: "LazyLogits") -> Tensor:
        self._is_bypassed = True
        result: Tensor = _Derived.apply(self, step, [logits])
        return result

    def _is_constant(self, value: object) -> bool:
        if isinstance(value, torch.device):
            return value == self.device
        return value is None or isinstance(value, int | float | torch.dtype)

    def _rearranged(self, name: str, args: Sequence[Any]) -> Tensor | None:
        """The hidden states under a view or a slice that leaves the vocabulary's dimension alone."""
        hidden = self._recipe.hidden
        if name == "contiguous":
            return hidden
        if name in ("view", "reshape"):
            shape = args[0] if len(args) == 1 and isinstance(args[0], Sequence) else args
            if len(shape) > 1 and shape[-1] == self.shape[-1]:
                return hidden.reshape(*shape[:-1], hidden.shape[-1])
        if name == "flatten" and len(args) == 2 and args[1] % hidden.dim() < hidden.dim() - 1:
            return hidden.flatten(*args)
        if name == "__getitem__":
            index = args[0] if isinstance(args[0], tuple) else (args[0],)
            reaches_vocabulary = len(index) >= hidden.dim() or any(part is ... for part in index)
            if all(part is ... or isinstance(part, slice) for part in index) and (
                not reaches_vocabulary or index[-1] == slice(None)
            ):
                return hidden[index] if hidden[index].numel() else None
        return None

    def _cross_entropy(
        self,
        target: Tensor,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0,
        **rest: Any,
    ) -> Tensor | None:
        head, hidden, steps = self._recipe
        is_usual = type(target) is Tensor and all(value is None for value in rest.values())
        if not (is_usual and self.dim() == 2 and target.shape == self.shape[:1] and head.is_as_at_its_call()):
            return None
        self._is_bypassed = True
        autocasts = target.device.type != "meta" and torch.is_autocast_enabled(target.device.type)
        dtype = torch.float32 if autocasts else self.dtype
        each = head.losses(hidden, steps, target, ignore_index=ignore_index, label_smoothing=label_smoothing)
        if reduction == "none":
            return each.to(dtype)
        return (each.sum() if reduction == "sum" else each.sum() / (target != ignore_index).sum()).to(dtype)


def lazy_logits(head: Head, call: TokenCall) -> Tensor:
    return head.call(call, functools.partial(_hollow, Recipe(head, call.tensors[0])))


def _hollow(recipe: Recipe, sample: Tensor, defers: bool = True) -> LazyLogits:
    shape = (*recipe.hidden.shape[:-1], sample.shape[-1])
    logits = hollow_tensor(LazyLogits, shape, like=sample)
    logits._recipe, logits._sample, logits._defers = recipe, sample, defers
    logits._view_of, logits._whole, logits._is_bypassed = None, None, False
    with unobserved():
        logits._layout = torch.empty(shape, device="meta")
    _copy_weights_before_optimizer_steps()
    _unread[id(logits)] = logits
    return logits


def _apply(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], logits: Tensor) -> Tensor:
    result: Tensor = func(logits, *args, **kwargs)
    return result


def _only_marks_backward(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith(_SHARDING_LIBRARIES)


def _whose_gradient_is_wanted(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[LazyLogits]:
    if func in (Tensor.register_hook, Tensor.retain_grad):
        wanted = args[0]
    elif func is torch.autograd.grad:
        wanted = args[1]
    else:
        wanted = kwargs.get("inputs") if func in (torch.autograd.backward, Tensor.backward) else None
    return [each for each in leaves_of(wanted) if isinstance(each, LazyLogits)]


class _Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: LazyLogits) -> Tensor:
        ctx.set_materialize_grads(False)
        return logits._values()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


class _Derived(torch.autograd.Function):
    """The way back for a gradient of whole logits that are `step` of lazy ones."""

    @staticmethod
    def forward(ctx: Any, source: LazyLogits, step: Step, result: list[LazyLogits]) -> Tensor:
        ctx.recipe, ctx.step = source._recipe, step
        ctx.set_materialize_grads(False)
        return result.pop()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if gradient is None:
            return None, None, None
        source = ctx.recipe.values().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(ctx.step(source), source, gradient)[0], None, None


# By id, since a weak set would compare tensors by value.
_unread: weakref.WeakValueDictionary[int, LazyLogits] = weakref.WeakValueDictionary()


@functools.cache
def _copy_weights_before_optimizer_steps() -> None:
    """Logits that are first read after the optimizer's step must still be those of their forward."""

    @never_compiled
    def copy_weights(*_: object) -> None:
        for logits in list(_unread.values()):
            logits._recipe.head.copy_weights()

    register_optimizer_step_pre_hook(copy_weights)
