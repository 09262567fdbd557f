"""Snapshots of the Python state that a module's code reaches.

There are two kinds of such state, and a second run treats them differently.

`ModuleState` is the module's own: its weights, buffers, attributes, hooks and parts. It is *rewound*, so that
the second run sees it as the first did:

    loss = model(x)
    layer.scale = 0.5   # The second run still sees the old scale.
    loss.backward()

`ExternalState` is what the module's code names outside the module: globals, closures, attributes of classes.
The rest of the program uses those too, so they are never rewound. They are only *preserved*: what a second
run does to them is undone. If the program changes one that matters before backward, the checksums differ.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offload._torch.autograd import gradient_hooks_of
from offload._torch.modules import module_hooks
from offload.autograd.streamed import source_of
from offload.model.contents import Contents, Variable, leaves_of
from offload.model.search import SEARCH_DEPTH, StateSearch
from offload.model.tensor_values import TensorValues, is_small

_REQUIRES_GRAD = attrgetter("requires_grad")


class _Snapshot:
    """Holds the objects that a search has found, and not their values. `TensorValues` copies those."""

    def __init__(self, found: StateSearch) -> None:
        self.containers, self.variables = found.containers, found.variables
        self.weights, self.buffers, self.generators = found.weights, found.buffers, found.generators
        self.small_buffers = list(filter(_is_worth_copying, self.buffers))
        self.large_tensors = [*self.weights, *itertools.filterfalse(_is_worth_copying, self.buffers)]
        """The weights, and the buffers that aren't worth copying at every call."""
        self.large_arrays, self._iterators = found.large_arrays, found.iterators
        self._small_arrays = found.small_arrays

    def names_of_iterators(self) -> set[Any]:
        """Returns the attributes and variables that hold an iterator, whose position nothing can put back."""
        if not self._iterators:
            return set()
        named = [pair for each in self.containers if isinstance(each, dict) for pair in each.items()]
        named += [(variable.name, variable.get()) for variable in self.variables]
        return {name for name, value in named if self._leads_to_iterator(value)}

    def _leads_to_iterator(self, value: Any) -> bool:
        return any(leaf is each for leaf in leaves_of(value) for each in self._iterators)

    def _take_contents(self, convert: Any = None) -> Contents:
        return Contents(self.containers, self.variables, self._small_arrays, convert)


class ExternalState(_Snapshot):
    """A snapshot of some variables, and of everything that they and the `objects` lead to."""

    def __init__(
        self, variables: Sequence[Variable], objects: Iterable[Any] = (), depth: int = SEARCH_DEPTH
    ) -> None:
        found = StateSearch()
        found.add([*map(Variable.get, variables), *objects], depth)
        for each in found.callables:  # A hook may be a method of an object that collects results.
            if isinstance(each, functools.partial):
                found.add([each.func, *each.args, *each.keywords.values()])
            else:
                found.add([getattr(each, "__self__", None)])
        found.variables += variables
        super().__init__(found)
        self.contents, self.callables = self._take_contents(), found.callables
        self.holds_much = bool(found.computed or self.large_tensors or self.large_arrays)
        """Whether keeping this snapshot for the next call could keep much memory from being freed."""

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undoes what the block does to this state, which must still be current."""
        try:
            with TensorValues(self.small_buffers).rewound():
                yield
        finally:
            if not self.contents.is_current():
                self.contents.restore()


class ModuleState(_Snapshot):
    """A snapshot of modules. It serves call after call, for as long as nothing in it changes."""

    def __init__(self, modules: Iterable[nn.Module], inside_hooks: bool = True) -> None:
        """`inside_hooks` says that it is taken and used in `forward`, where sharded weights are gathered."""
        found, outer_hooks = StateSearch(), set()
        for module in modules:
            found.add_module(module, is_gathered=inside_hooks)
            outer_hooks |= set(map(id, module_hooks(module)))
        super().__init__(found)
        self.large_tensors += [each.detach() for each in found.computed if not is_small(each)]
        self.classes = set(map(type, found.modules))
        self.callables = [each for each in found.callables if id(each) not in outer_hooks]
        """The functions that `forward` may call: attributes, and the hooks of the modules' parts."""
        self.is_lazy = found.is_lazy
        """Whether some weights have yet to be made by a first call."""
        self.shared: ExternalState | None = None
        """The latest snapshot of what these modules' code names, which `NamedVariables` keeps here."""
        self._requires_grad = list(map(_REQUIRES_GRAD, self.weights))
        # With its graph, a result that a layer keeps would chain every step to the one before.
        self._contents = self._take_contents(_Detached.of if found.computed else None)
        self._has_computed = bool(found.computed)

    def is_current(self) -> bool:
        """Whether a new snapshot would be the same, so that this one can serve again."""
        return (
            not self.is_lazy
            and self._contents.is_current()
            and self._requires_grad == list(map(_REQUIRES_GRAD, self.weights))
        )

    def present_contents(self) -> Contents:
        """Returns what this snapshot's containers hold now."""
        return self._contents if self._contents.is_current() else self._take_contents()

    def preserved(self) -> contextlib.AbstractContextManager[None]:
        """Undoes what the block does to these modules' attributes, containers and hooks."""
        return self._undone_afterwards(rewind=False)

    def rewound(self) -> contextlib.AbstractContextManager[None]:
        """Inside the block the modules are as in the snapshot. Afterwards they are as before the block."""
        return self._undone_afterwards(rewind=True)

    @contextlib.contextmanager
    def _undone_afterwards(self, rewind: bool) -> Iterator[None]:
        present = self.present_contents()
        hooks = list(filter(None, map(gradient_hooks_of, self.weights)))
        snapshots = (present, Contents(hooks)) if hooks else (present,)
        requires_grad = list(map(_REQUIRES_GRAD, self.weights))
        try:
            if rewind and present is not self._contents:
                self._contents.restore(_Detached.revive if self._has_computed else None)
            if rewind and requires_grad != self._requires_grad:
                _set_requires_grad(self.weights, self._requires_grad)
            yield
        finally:
            for contents in snapshots:
                if not contents.is_current():
                    contents.restore()
            _set_requires_grad(self.weights, requires_grad)


def _is_worth_copying(buffer: Tensor) -> bool:
    """Nearly every small buffer is, since BatchNorm's statistics change with no version bump."""
    is_mask = buffer.dtype is torch.bool and buffer.dim() > 1
    return is_small(buffer) and not is_mask and source_of(buffer.untyped_storage()) is None


class _Detached(NamedTuple):
    """Stands in a snapshot for a tensor that has a graph."""

    values: Tensor
    is_copy: bool

    @staticmethod
    def of(item: Any) -> Any:
        if not issubclass(type(item), Tensor) or item.is_leaf:
            return item
        return _Detached(item.detach().clone(), True) if is_small(item) else _Detached(item.detach(), False)

    @staticmethod
    def revive(item: Any) -> Any:
        """Returns a tensor that requires a gradient, so that a second run saves what the first did."""
        if type(item) is not _Detached:
            return item
        with torch.enable_grad():
            leaf = item.values.detach().requires_grad_()
            return leaf.clone() if item.is_copy else leaf[...]


def _set_requires_grad(weights: list[Tensor], flags: list[bool]) -> None:
    if list(map(_REQUIRES_GRAD, weights)) == flags:
        return
    for weight, flag in zip(weights, flags, strict=True):
        weight.requires_grad_(flag)
