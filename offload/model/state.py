"""The one way to save and restore a module's state, for second runs, `verify` and `plan`."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from operator import attrgetter
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offload._torch.autograd import gradient_hooks_of
from offload._torch.dispatch import unobserved
from offload._torch.modules import own_buffers
from offload._torch.tensors import is_plain, set_versions, version_of
from offload.autograd.geometry import Geometry
from offload.model.contents import (
    ATOMS,
    CONTAINERS,
    LONGEST_SETTING,
    SEARCH_DEPTH,
    Container,
    Contents,
    is_plain_object,
    items_in,
)
from offload.model.generators import is_generator
from offload.model.wrapping import wrapping_of

# Larger buffers are masks, tables and quantized weights, which forward nearly always only reads.
COPIED_BYTES = 1 << 20

_REQUIRES_GRAD = attrgetter("requires_grad")


class ModuleState:
    """A shallow picture of modules: parameters, buffers, attributes, hooks, and the containers among them.

    It holds the objects, not their values. `TensorValues` and `RandomState` do that.
    """

    def __init__(self, modules: Iterable[nn.Module], inside_hooks: bool = True) -> None:
        """`inside_hooks`: it is taken and used where the modules' own hooks have gathered their weights."""
        found = _Search(modules, inside_hooks)
        self.weights, self.buffers, self.generators = found.weights, found.buffers, found.generators
        self.small_buffers = list(filter(_is_worth_copying, self.buffers))
        self.large_tensors = [*self.weights, *itertools.filterfalse(_is_worth_copying, self.buffers)]
        """Those that aren't worth copying at every call."""
        self.large_tensors += [each.detach() for each in found.computed if not is_small(each)]
        self.containers = found.containers
        self.is_lazy = found.is_lazy
        """Whether some weights have yet to be made by a first call."""
        self._requires_grad = list(map(_REQUIRES_GRAD, self.weights))
        # With its graph, a result that a layer keeps would chain every step to the one before.
        self._contents = Contents(found.containers, _Detached.of if found.computed else None)
        self._has_computed = bool(found.computed)

    def is_current(self) -> bool:
        """Whether a new picture would be the same, so that this one can serve again."""
        return (
            not self.is_lazy
            and self._contents.is_current()
            and self._requires_grad == list(map(_REQUIRES_GRAD, self.weights))
        )

    def present_contents(self) -> Contents:
        """What the picture's containers hold now."""
        return self._contents if self._contents.is_current() else Contents(self.containers)

    def preserved(self) -> contextlib.AbstractContextManager[None]:
        """What the block does to these modules' attributes, containers and hooks is undone."""
        return self._undone_afterwards(rewind=False)

    def rewound(self) -> contextlib.AbstractContextManager[None]:
        """Inside the block the modules are as in the picture. Afterwards they are as before the block."""
        return self._undone_afterwards(rewind=True)

    @contextlib.contextmanager
    def _undone_afterwards(self, rewind: bool) -> Iterator[None]:
        present = self.present_contents()
        hooks = list(filter(None, map(gradient_hooks_of, self.weights)))
        pictures = (present, Contents(hooks)) if hooks else (present,)
        requires_grad = list(map(_REQUIRES_GRAD, self.weights))
        try:
            if rewind and present is not self._contents:
                self._contents.put_back(_Detached.revive if self._has_computed else None)
            if rewind and requires_grad != self._requires_grad:
                _set_requires_grad(self.weights, self._requires_grad)
            yield
        finally:
            for contents in pictures:
                if not contents.is_current():
                    contents.put_back()
            _set_requires_grad(self.weights, requires_grad)


class TensorValues:
    """Copies of tensors' bytes. They go back into the same memory, so that every alias sees them."""

    def __init__(self, tensors: Iterable[Tensor], device: str | None = None) -> None:
        """The copies stay on each tensor's own device, unless another is given."""
        self._device = device
        self._copies: list[tuple[Tensor, Tensor]] = []
        for tensor in tensors:
            self.add(tensor)

    def __bool__(self) -> bool:
        return bool(self._copies)

    def add(self, tensor: Tensor) -> None:
        if is_plain(tensor) and not tensor.is_meta:
            with unobserved():
                self._copies.append((tensor, _bytes_under(tensor).to(self._device, copy=True)))

    def restore(self) -> None:
        with unobserved():
            for tensor, values in self._copies:
                memory = _bytes_under(tensor)
                # What is unchanged may be mapped read-only. On a GPU, comparing would wait for it.
                if memory.shape == values.shape and not (memory.is_cpu and torch.equal(memory, values)):
                    memory.copy_(values)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        tensors = [tensor for tensor, _ in self._copies]
        present, versions = TensorValues(tensors, self._device), list(map(version_of, tensors))
        try:
            self.restore()
            yield
        finally:
            present.restore()
            set_versions(tensors, versions)  # Or graphs that saved them would refuse their backward.


def is_small(tensor: Tensor) -> bool:
    """Whether it is cheap to copy at every call."""
    return is_plain(tensor) and tensor.untyped_storage().nbytes() <= COPIED_BYTES


def _is_worth_copying(buffer: Tensor) -> bool:
    """BatchNorm's statistics change with no version bump, so small buffers always are, but for masks."""
    return is_small(buffer) and not (buffer.dtype is torch.bool and buffer.dim() > 1)


class _Detached(NamedTuple):
    values: Tensor
    is_copy: bool

    @staticmethod
    def of(item: Any) -> Any:
        if not issubclass(type(item), Tensor) or item.is_leaf:
            return item
        return _Detached(item.detach().clone(), True) if is_small(item) else _Detached(item.detach(), False)

    @staticmethod
    def revive(item: Any) -> Any:
        if type(item) is not _Detached:
            return item
        with torch.enable_grad():
            leaf = item.values.detach().requires_grad_()
            return leaf.clone() if item.is_copy else leaf.view_as(leaf)


class _Search:
    """Finds what the modules' attributes lead to."""

    def __init__(self, modules: Iterable[nn.Module], inside_hooks: bool) -> None:
        self.containers: list[Container] = []
        self.weights: list[Tensor] = []
        self.buffers: list[Tensor] = []
        self.computed: list[Tensor] = []
        self.generators: list[Any] = []
        self.is_lazy = False
        self._seen: set[int] = set()
        for module in modules:
            self._add_module(module, is_sharded=False, is_root=inside_hooks)

    def _add_module(self, module: nn.Module, is_sharded: bool, is_root: bool = False) -> None:
        if id(module) in self._seen:
            return
        self._seen |= {id(module), id(vars(module)["_modules"])}
        is_lazy = isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()
        self.is_lazy |= is_lazy
        # FSDP swaps weights in and out on a schedule of its own, and must find them as it left them.
        is_sharded |= _is_sharded(module) and not is_root
        if is_sharded or is_lazy:
            self._add(own_buffers(module), 1)
        else:
            self.containers += [vars(module), vars(module)["_modules"]]
            for value in vars(module).values():
                if type(value) not in ATOMS:
                    self._add(value, SEARCH_DEPTH)
            self._add_patches(vars(module).get("forward"))
        for child in module.children():
            self._add_module(child, is_sharded)

    def _add_patches(self, forward: Any) -> None:
        """Ours may be removed before backward. kohya's adapters are modules that only `forward` leads to."""
        while forward is not None:
            if wrapping := wrapping_of(forward):
                self.containers.append(vars(wrapping))
            elif isinstance(forward, MethodType) and isinstance(forward.__self__, nn.Module):
                self._add_module(forward.__self__, is_sharded=False)
            forward = getattr(forward, "__wrapped__", None)

    def _add(self, value: Any, depth: int) -> None:
        kind = type(value)
        if kind in ATOMS or id(value) in self._seen:
            return
        if issubclass(kind, nn.Module):  # Not a part, but the model around it, say.
            return
        self._seen.add(id(value))
        if issubclass(kind, Tensor):
            self._add_tensor(value)
        elif is_generator(value):
            self.generators.append(value)
        elif depth and issubclass(kind, (tuple, *CONTAINERS)):
            if not issubclass(kind, tuple):
                self.containers.append(value)
            for item in items_in(value) if len(value) <= LONGEST_SETTING else ():
                self._add(item, depth - 1)
        elif depth > 1 and is_plain_object(value):
            self._add(vars(value), depth - 1)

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


def _is_sharded(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("torch.distributed.fsdp") for kind in type(module).__mro__)


def _set_requires_grad(weights: list[Tensor], flags: list[bool]) -> None:
    if list(map(_REQUIRES_GRAD, weights)) == flags:
        return
    for weight, flag in zip(weights, flags, strict=True):
        weight.requires_grad_(flag)


def _bytes_under(tensor: Tensor) -> Tensor:
    """From its first element to its last, with a version counter of its own."""
    start, storage = tensor.storage_offset() * tensor.element_size(), tensor.untyped_storage()
    nbytes = min(Geometry.of(tensor).span() * tensor.element_size(), max(0, storage.nbytes() - start))
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(
        storage, start if nbytes else 0, (nbytes,), (1,)
    )
