"""A snapshot of a call's arguments and context variables, with the tensors taken out to be saved."""

import contextvars
import copy
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn

from offload._torch.tensors import is_plain, negative_view, version_of
from offload.model.caches import EmptiedTensor
from offload.model.contents import ATOMS, COPIED_BYTES, UNSET, Variable, is_plain_object, slots_of
from offload.model.generators import is_generator
from offload.model.hugging_face import is_part_of_cache

CallArguments = tuple[tuple[Any, ...], dict[str, Any]]

# A tensor this small is a counter or a time step, which programs change in place.
_COUNTER_ELEMENTS = 16
# An argument may be an object with further objects in it, but not the way to all of a trainer.
_OBJECT_DEPTH = 2


class _Slot:
    """Stands for a tensor in the snapshot: either a position among the saved ones, or a counter's copy."""

    __slots__ = ("_counter", "_original", "_position", "_version")

    def __init__(self, tensor: Tensor, position: int | None) -> None:
        self._position, self._counter = position, _copy_of_counter(tensor) if position is None else None
        # flash-linear-attention caches what it derives from `cu_seqlens` by that tensor's identity, and waits
        # for the GPU when it gets another object.
        is_constant = tensor.is_cuda and not (
            tensor.is_floating_point() or tensor.requires_grad or tensor.is_inference()
        )
        self._original = weakref.ref(tensor) if is_constant else None
        self._version = version_of(tensor) if is_constant else 0

    def tensor(self, saved: Sequence[Tensor]) -> Tensor:
        original = self._original() if self._original else None
        if original is not None and version_of(original) == self._version:
            return original
        return saved[self._position or 0] if self._counter is None else _copy_of_counter(self._counter)


class Arguments:
    """The first run gets the caller's own objects. A later one gets copies, so its writes reach nobody."""

    def __init__(self, call: CallArguments) -> None:
        self.tensors: list[Tensor] = []
        """The caller saves these, and then clears the list."""
        self.counters: list[Tensor] = []
        """The tiny tensors, of which the snapshot has copies."""
        self.generators: list[Any] = []
        self.modules: list[nn.Module] = []
        copier = _Copier(self._take_out)
        self._call = copier.copy(call, _OBJECT_DEPTH)
        self._context = contextvars.copy_context()
        # What a variable collects, such as the model's hidden states, must not stay with the graph.
        self._copied_variables = _copy_values(self._context, list(self._context), copier)

    def call(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        """Calls `function` as at the snapshot, with `tensors` in the places of those that were taken out."""

        def put_in(leaf: Any) -> Any:
            return leaf.tensor(tensors) if type(leaf) is _Slot else leaf

        copier, context = _Copier(put_in), self._context.copy()
        args, kwargs = copier.copy(self._call, _OBJECT_DEPTH)
        _copy_values(context, self._copied_variables, copier)
        return context.run(function, *args, **kwargs)

    def _take_out(self, leaf: Any) -> Any:
        if not issubclass(type(leaf), Tensor):
            if is_generator(leaf):
                self.generators.append(leaf)
            elif isinstance(leaf, nn.Module):
                self.modules.append(leaf)
            return leaf
        if type(leaf) is Tensor and not leaf.requires_grad and leaf.numel() <= _COUNTER_ELEMENTS:
            self.counters.append(leaf)
            return _Slot(leaf, None)
        if type(leaf) is EmptiedTensor or leaf.is_inference():  # Autograd can't save either.
            return leaf
        self.tensors.append(leaf)
        return _Slot(leaf, len(self.tensors) - 1)


def _copy_of_counter(tensor: Tensor) -> Tensor:
    """Copies a tiny tensor. One that is expanded, as a time step for a batch often is, stays so."""
    # A clone would apply a lazy conjugation or negation, and so have other bytes than the first run saw.
    if tensor.is_conj():
        return _copy_of_counter(tensor.conj()).conj()
    if tensor.is_neg():
        return negative_view(_copy_of_counter(negative_view(tensor)))
    strides = tensor.stride() if is_plain(tensor) else ()
    if 0 not in strides or not tensor.numel():
        return tensor.clone()
    distinct = tensor[tuple(slice(None if step else 1) for step in strides)]
    return distinct.clone().expand(tensor.shape)


class _Copier:
    """Copies containers and plain objects, and passes all else through `convert`."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert
        # What is passed twice must be one object again: attention modules test `query is key`.
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, object_depth: int) -> Any:
        kind: Any = type(value)
        key = id(value)
        if kind in ATOMS or (kind is tuple and not value):
            return value
        if key in self._copies:
            return self._copies[key]
        twin: Any
        # Every call of a layer comes here twice, so the usual types are asked for first, and by identity.
        if kind is Tensor or kind is _Slot:
            twin = self._convert(value)
        elif issubclass(kind, tuple):
            items = [self.copy(item, object_depth) for item in value]
            # A subclass's constructor may take anything, so it is bypassed where Python allows that.
            is_pythons = kind is not tuple and type(kind.__new__) is FunctionType
            twin = tuple.__new__(kind, items) if is_pythons else kind(items)
            if kind.__dictoffset__:
                vars(twin).update(vars(value))
        elif issubclass(kind, (dict, list)):
            twin = self._copies[key] = value.copy() if kind is dict else copy.copy(value)
            for place, item in value.items() if isinstance(value, dict) else enumerate(value):
                if type(item) not in ATOMS and (copied := self.copy(item, object_depth)) is not item:
                    _set_item(twin, place, copied)
        elif kind is set:
            twin = set(value)
        elif kind is np.ndarray and value.nbytes <= COPIED_BYTES:
            twin = value.copy(order="K")
        elif issubclass(kind, (Tensor, nn.Module)) or is_generator(value):
            twin = self._convert(value)
        elif is_part_of_cache(value):
            twin = self._copy_object(value, object_depth)
        elif object_depth and (is_plain_object(value) or slots_of(kind)):
            twin = self._copy_object(value, object_depth - 1)
        else:
            twin = value
        self._copies[key] = twin
        return twin

    def _copy_object(self, value: Any, object_depth: int) -> Any:
        # Not `copy.copy`, which runs the class's own code for pickling.
        kind: Any = type(value)
        twin = self._copies[id(value)] = kind.__new__(kind)
        if kind.__dictoffset__:
            vars(twin).update({name: self.copy(item, object_depth) for name, item in vars(value).items()})
        for name in slots_of(kind):
            if (item := Variable(value, name).get()) is not UNSET:
                Variable(twin, name).set(self.copy(item, object_depth))
        return twin


def _set_item(container: Any, place: Any, item: Any) -> None:
    try:
        container[place] = item
    except TypeError:  # It is a subclass that forbids changes, as those of `torch.fx` do.
        (dict if isinstance(container, dict) else list).__setitem__(container, place, item)


def _copy_values(
    context: contextvars.Context, variables: Iterable[contextvars.ContextVar[Any]], copier: _Copier
) -> list[contextvars.ContextVar[Any]]:
    """Gives the variables copies of their values. Returns those that needed one."""
    copied = []
    for variable in variables:
        value = context[variable]
        if (twin := copier.copy(value, 0)) is not value:
            context.run(variable.set, twin)
            copied.append(variable)
    return copied
