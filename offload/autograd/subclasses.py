"""Saves tensor subclasses and tensors with attributes, so that backward gets them back as they were.

The hooks pack the plain data inside such a tensor like any other. These classes keep the Python side.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from offload._torch.autograd import copies_unpacked_constants
from offload._torch.dispatch import (
    NO_TORCH_FUNCTION,
    detach_with_version,
    plain_dispatch,
    without_torch_function,
)
from offload._torch.operators import Operator
from offload._torch.tensors import retyped, version_of
from offload._torch.trees import tree_map_only
from offload.autograd.saved import modified_in_place


class SavedWithAttributes:
    """A dense tensor that has a type or attributes of its own. `plain` is its packed data."""

    __slots__ = ("_attributes", "_kind", "_requires_grad", "plain")

    def __init__(self, tensor: torch.Tensor, plain: object) -> None:
        self.plain = plain
        self._kind = type(tensor)
        self._attributes = tensor.__dict__
        self._requires_grad = tensor.requires_grad

    def for_backward(self, data: torch.Tensor) -> torch.Tensor:
        """Returns what the unpack hook must return for backward to get `data` with its type and
        attributes.
        """
        with without_torch_function(), plain_dispatch():
            tensor = retyped(data, self._kind)
        # The dictionary is shared, since what backward sets on a weight must reach that weight.
        tensor.__dict__ = self._attributes
        return _Carrier.carrying(tensor, data, self._requires_grad)


class SavedWrapper:
    """A wrapper subclass such as DTensor, taken apart into the plain tensors that hold its data."""

    def __init__(self, tensor: Any, pack: Callable[[torch.Tensor], object]) -> None:
        self._kind = type(tensor)
        self._names, self._context = tensor.__tensor_flatten__()
        self._geometry = tensor.size(), tensor.stride()
        self._version = version_of(tensor)
        self._requires_grad = tensor.requires_grad
        with without_torch_function(), plain_dispatch():
            self._version_alias = (
                tensor.detach()
            )  # With no Python dispatch, it has none of the inner tensors.
        # A jagged tensor's offsets must keep their identity, since that is what makes two shapes equal.
        movable = ["_values"] if tensor.is_nested else self._names
        inner = {name: getattr(tensor, name) for name in self._names}
        self._packed = {
            name: pack(_without_grad(inner[name]))
            for name in movable
            if isinstance(inner[name], torch.Tensor)
        }
        self._attributes = {
            name: value for name, value in (vars(tensor) | inner).items() if name not in self._packed
        }

    def rebuild(self, unpack: Callable[[Any], torch.Tensor]) -> torch.Tensor:
        if version_of(self._version_alias) != self._version:
            description = f"{self._kind.__name__} {list(self._geometry[0])}"
            raise modified_in_place(description, self._version_alias, self._version)
        parts = self._attributes | {name: unpack(packed) for name, packed in self._packed.items()}
        inner = {name: parts[name] for name in self._names}
        tensor: torch.Tensor = self._kind.__tensor_unflatten__(inner, self._context, *self._geometry)
        for name in self._attributes.keys() - vars(tensor).keys() - inner.keys():
            vars(tensor)[name] = self._attributes[name]
        return tensor

    def for_backward(self, tensor: torch.Tensor) -> torch.Tensor:
        return _Carrier.carrying(tensor, self._version_alias, self._requires_grad)


def _without_grad(inner: torch.Tensor) -> torch.Tensor:
    """Detaches an inner tensor, which would otherwise pass for a weight.

    Autograd follows only the wrapper.
    """
    is_activation = inner.requires_grad and not isinstance(inner, torch.nn.Parameter)
    return detach_with_version(inner) if is_activation else inner


def is_unfinished_collective(tensor: torch.Tensor) -> bool:
    """Returns whether a collective is still filling the tensor, on a stream or thread that we
    can't wait for.
    """
    return type(tensor).__name__ == "AsyncCollectiveTensor" and not getattr(tensor, "completed", False)


class _Carrier(torch.Tensor):
    """Carries a Python tensor object through autograd to backward.

    Autograd doesn't pass on what the unpack hook returns, but the result of calling `detach` on it, which
    loses the type and the attributes. So this subclass answers `detach` with the object that it carries.
    """

    _payload: torch.Tensor

    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def carrying(
        cls, payload: torch.Tensor, versioned_like: torch.Tensor, requires_grad: bool
    ) -> torch.Tensor:
        if not (requires_grad or copies_unpacked_constants()):
            return payload
        with without_torch_function(), plain_dispatch():
            carrier = retyped(versioned_like, cls)
        carrier._payload = payload
        return carrier

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Operator, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:
            return args[0]._payload
        args, kwargs = tree_map_only(cls, lambda carrier: carrier._payload, (args, kwargs or {}))
        return func(*args, **kwargs)
