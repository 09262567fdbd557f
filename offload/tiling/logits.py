"""Logits that are computed only if someone reads them. Cross-entropy takes a tile of them at a time."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_pre_hook

from offload._torch import Operator, hollow_tensor, never_compiled, tree_map_only, without_torch_function
from offload.errors import OffloadError
from offload.tiling.tiles import ModuleSnapshot, TiledComputation

Step = Callable[[Tensor], Tensor]

# These need no values.
_PROPERTIES = (
    "shape",
    "dtype",
    "device",
    "ndim",
    "layout",
    "requires_grad",
    "grad_fn",
    "is_leaf",
    "output_nr",
)
_QUESTIONS = (
    "size",
    "dim",
    "numel",
    "is_floating_point",
    "is_complex",
    "element_size",
    "register_hook",
    "__len__",
)
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "is_cuda", "is_cpu", "is_meta", "is_nested")),
    *(getattr(Tensor, name) for name in _QUESTIONS),
    torch.is_floating_point,
    Tensor.__hash__,
}

# With numbers as their other arguments, these treat each logit alone: scales, soft caps and casts.
_ELEMENTWISE = {"mul", "div", "true_divide", "add", "sub", "neg", "tanh", "sigmoid", "clamp", "float", "to"}
_ELEMENTWISE |= {"__rmul__", "__radd__", "__truediv__", "__mul__"}


class Head:
    """One call of the output layer."""

    def __init__(
        self, forward: Step, module: ModuleSnapshot, tile: int, on_whole: Callable[[], None]
    ) -> None:
        self.forward = forward
        self.module = module
        self.tile = tile
        self.on_whole = on_whole
        self.weights_before_step: list[Tensor] | None = None


class LazyLogits(Tensor):
    """The output layer on `hidden`, and then `steps`. Any use not foreseen here gets the whole tensor."""

    _head: Head
    _hidden: Tensor
    _steps: tuple[Step, ...]
    _sample: Tensor
    """The logits of one token, which show the dtype and the size of the vocabulary."""
    _whole: Tensor | None

    @classmethod
    def of(cls, head: Head, hidden: Tensor, sample: Tensor, steps: tuple[Step, ...] = ()) -> Tensor:
        def placeholder() -> Tensor:
            logits = hollow_tensor(cls, (*hidden.shape[:-1], sample.shape[-1]), like=sample)
            logits._head, logits._hidden, logits._steps = head, hidden, steps
            logits._sample, logits._whole = sample, None
            _copy_weights_before_optimizer_steps()
            _unread[id(logits)] = logits
            return logits

        # A real part of the graph, so that a gradient for the whole logits finds its way too.
        return _computation(head, steps).apply(hidden, placeholder)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with without_torch_function():
                return func(*args, **kwargs)
        if args and isinstance(args[0], cls) and args[0]._whole is None and torch.is_grad_enabled():
            result = args[0]._defer(func, args[1:], kwargs)
            if result is not None:
                return result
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
                self._whole = _Fill.apply(self)
            _unread.pop(id(self), None)
        assert self._whole is not None
        return self._whole

    def _values(self) -> Tensor:
        if self._whole is not None:
            return self._whole.detach()
        head = self._head
        if head.weights_before_step is None and not head.module.is_intact():
            raise OffloadError(
                "With `tile`, logits are computed when they are first read, and the output layer has changed "
                "since that forward. Read them before backward, or call the model without labels."
            )
        head.on_whole()
        return _computation(head, self._steps).forward(self._hidden, head.weights_before_step)

    def _defer(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
        """The result, if it can be had without the whole logits."""
        name = getattr(func, "__name__", "")
        if func is functional.cross_entropy:
            return self._cross_entropy(*args, **kwargs)
        if name == "contiguous":
            return self
        if name in _ELEMENTWISE and all(map(self._is_constant, (*args, *kwargs.values()))):

            def step(logits: Tensor) -> Tensor:
                result: Tensor = func(logits, *args, **kwargs)
                return result

            return self.of(self._head, self._hidden, step(self._sample), (*self._steps, step))
        hidden = None if kwargs else self._rearranged(name, args)
        return None if hidden is None else self.of(self._head, hidden, self._sample, self._steps)

    def _is_constant(self, value: object) -> bool:
        if isinstance(value, torch.device):
            return value == self.device
        return value is None or isinstance(value, int | float | torch.dtype)

    def _rearranged(self, name: str, args: Sequence[Any]) -> Tensor | None:
        """The hidden states under a view or a slice that leaves the vocabulary's dimension alone."""
        hidden = self._hidden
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
        if (
            self.dim() != 2
            or target.shape != self.shape[:1]
            or any(value is not None for value in rest.values())
        ):
            return None
        head, steps = self._head, self._steps
        autocasts = target.device.type != "meta" and torch.is_autocast_enabled(target.device.type)
        dtype = torch.float32 if autocasts else self.dtype
        precise = torch.promote_types(dtype, torch.float32)
        target = target.clone()  # Backward reads it, and the caller may reuse its buffer.

        def losses(rows: Tensor, place: slice) -> Tensor:
            logits = _logits(head, steps, rows, place).to(precise)
            return functional.cross_entropy(
                logits,
                target[place],
                ignore_index=ignore_index,
                reduction="none",
                label_smoothing=label_smoothing,
            )[:, None]

        each = TiledComputation(losses, head.module, head.tile).apply(self._hidden)[:, 0]
        if reduction == "none":
            return each.to(dtype)
        return (each.sum() if reduction == "sum" else each.sum() / (target != ignore_index).sum()).to(dtype)


class _Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: LazyLogits) -> Tensor:
        return logits._values()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _logits(head: Head, steps: Sequence[Step], rows: Tensor, _: slice) -> Tensor:
    logits = head.forward(rows)
    for step in steps:
        logits = step(logits)
    return logits


def _computation(head: Head, steps: Sequence[Step]) -> TiledComputation:
    return TiledComputation(functools.partial(_logits, head, steps), head.module, head.tile)


# By id, since a weak set would compare tensors by value.
_unread: weakref.WeakValueDictionary[int, LazyLogits] = weakref.WeakValueDictionary()


@functools.cache
def _copy_weights_before_optimizer_steps() -> None:
    """Logits that are first read after the optimizer's step must still be those of their forward."""

    @never_compiled
    def copy_weights(*_: object) -> None:
        for logits in list(_unread.values()):
            head = logits._head
            if head.weights_before_step is None and head.module.is_intact():
                head.weights_before_step = [weight.detach().clone() for weight in head.module.trained]

    register_optimizer_step_pre_hook(copy_weights)
