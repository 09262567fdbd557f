"""The one walk from modules, variables or arguments to the mutable state that they lead to."""

import functools
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn

from offload._torch.modules import own_buffers
from offload.model.contents import (
    ATOMS,
    CONTAINERS,
    COPIED_BYTES,
    LONGEST_SETTING,
    Container,
    Variable,
    is_library,
    is_plain_object,
    items_in,
    slots_of,
)
from offload.model.generators import is_generator
from offload.model.layers import is_fsdp_unit
from offload.model.wrapping import forwards_of, wrapping_of

SEARCH_DEPTH = 3
"""From an attribute or a variable to an object, to its dict, to a list in that."""
CALLABLES = (FunctionType, MethodType, functools.partial)


class StateSearch:
    """Sorts what it finds by kind. It tests types with `issubclass`, as `isinstance` wakes lazy proxies."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.containers: list[Container] = []
        self.variables: list[Variable] = []
        """The slots of the objects that it has met."""
        self.weights: list[Tensor] = []
        """Parameters, and other leaves that require a gradient."""
        self.buffers: list[Tensor] = []
        """All other leaves, registered or not."""
        self.computed: list[Tensor] = []
        """Tensors that have a graph, such as an auxiliary loss that a layer keeps."""
        self.small_arrays: list[np.ndarray] = []
        self.large_arrays: list[np.ndarray] = []
        self.generators: list[Any] = []
        self.callables: list[Any] = []
        self.iterators: list[Any] = []
        self.is_lazy = False
        """Whether some weights have yet to be made by a first call."""
        self._seen: set[int] = set()

    def add_module(self, module: nn.Module, is_gathered: bool = False, is_sharded: bool = False) -> None:
        """`is_gathered` says that the module's own hooks have run, and have gathered any sharded weights."""
        if id(module) in self._seen:
            return
        self._seen |= {id(module), id(vars(module)["_modules"])}
        self.modules.append(module)
        is_lazy = isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()
        self.is_lazy |= is_lazy
        # FSDP swaps weights in and out on a schedule of its own, and must find them as it left them.
        is_sharded |= is_fsdp_unit(module) and not is_gathered
        if is_sharded or is_lazy:
            self.add([own_buffers(module)], depth=1)
        else:
            self.containers += [vars(module), vars(module)["_modules"]]
            self.add(vars(module).values())
            self._add_patches(module)
        for child in module.children():
            self.add_module(child, is_sharded=is_sharded)

    def add(self, values: Iterable[Any], depth: int = SEARCH_DEPTH) -> None:
        """Adds the values and what is in them. A module is skipped: it is the model around a layer, say."""
        for value in values:
            kind = type(value)
            if kind not in ATOMS and id(value) not in self._seen and not issubclass(kind, nn.Module):
                self._seen.add(id(value))
                self._add_one(value, kind, depth)

    def _add_one(self, value: Any, kind: Any, depth: int) -> None:
        if issubclass(kind, Tensor):
            self._add_tensor(value)
        elif issubclass(kind, (tuple, *CONTAINERS)):
            if depth and not issubclass(kind, tuple):
                self.containers.append(value)
            if depth and 0 < len(value) <= LONGEST_SETTING:
                self.add(list(items_in(value)), depth - 1)
        elif kind in CALLABLES:
            self.callables.append(value)
        elif is_generator(value):
            self.generators.append(value)
        elif issubclass(kind, np.ndarray):
            if value.flags.writeable:
                (self.small_arrays if value.nbytes <= COPIED_BYTES else self.large_arrays).append(value)
        elif issubclass(kind, Iterator) and is_library(kind.__module__):
            self.iterators.append(value)
        elif depth > 1 and (is_plain_object(value) or slots_of(kind)):
            slots = [Variable(value, name) for name in slots_of(kind)]
            self.variables += slots
            self.add(map(Variable.get, slots), depth - 2)
            self.add([vars(value)] if kind.__dictoffset__ else (), depth - 1)

    def _add_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.is_inference():
            return
        if not tensor.is_leaf:
            self.computed.append(tensor)
        elif tensor.requires_grad or isinstance(tensor, nn.Parameter):
            self.weights.append(tensor)
            if type(tensor) not in (Tensor, nn.Parameter) and isinstance(tensor, nn.Parameter):
                self.containers.append(vars(tensor))  # bitsandbytes' first call takes its scales from here.
        else:
            self.buffers.append(tensor)

    def _add_patches(self, module: nn.Module) -> None:
        for forward in forwards_of(module):
            if wrapping := wrapping_of(forward):  # Ours may be removed before backward.
                self.containers.append(vars(wrapping))
            elif isinstance(forward, MethodType) and isinstance(forward.__self__, nn.Module):
                self.add_module(
                    forward.__self__
                )  # kohya's adapters are modules that only `forward` leads to.
