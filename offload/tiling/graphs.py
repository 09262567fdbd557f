"""Builds a tile's graph, finds every tensor that it leads to, and takes their gradients.

Autograd does the finding, so it doesn't matter how a module came by a tensor. The model keeps its own weights
throughout.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from offload._torch.autograd import (
    gradient_hooks_of,
    innermost_hooks,
    next_sequence_number,
    run_backward,
    sequence_number_of,
)
from offload._torch.runtime import is_any_autocast_enabled
from offload.errors import OffloadError
from offload.model.layer_call import current

End = Tensor | GradientEdge
"""Where a tile's graph ends: at a leaf, or at a tensor that was computed outside the tile."""

# The sequence number of the nodes that accumulate a leaf's gradient.
_LEAF = 2**64 - 1
# How many nodes are searched behind a tensor from outside.
_LONGEST_SEARCH = 200


HOOKS_TENSOR = "it puts a hook on a tensor, which must see the whole gradient"


class CannotTile(Exception):
    """Its message completes "not tiled, because"."""


class NeedsStandIns(Exception):
    """The tile has used a tensor that was computed outside it, and only `StandIns` can tell which."""


class TileGraph(NamedTuple):
    output: Any
    ends: list[End]
    """Once for each use. Equal computations give them in the same order."""


class StandIns(TorchFunctionMode):
    """Hands each torch function `replace(tensor)` in place of a tensor."""

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        self._replace = replace

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        keywords = {name: self._in(value) for name, value in kwargs.items()} if kwargs else {}
        return func(*map(self._in, args), **keywords)

    def _in(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._replace(value)
        return type(value)(map(self._in, value)) if type(value) in (list, tuple) else value


class TileGraphs:
    """For one pass over a call's tiles.

    With `stands_in`, a tile gets a leaf in place of each tensor that was computed outside it, such as a
    conditioning vector, so that its backward ends there. That takes time for each operator, so it is only for
    the modules that have such tensors.
    """

    def __init__(self, stands_in: bool, known: Iterable[Tensor] = ()) -> None:
        """`known` are from outside. Each thread numbers its own nodes, so those numbers can mislead."""
        self.captured: list[Tensor] = []
        """What the tiles given to `number` have used, besides their tokens."""
        self._mode = StandIns(self._stand_in_for) if stands_in else None
        self._known = {tensor.grad_fn for tensor in known}
        self._began = self._tile_began = next_sequence_number()
        self._numbers: dict[int, int] = {}
        self._stand_ins: dict[int, Tensor] = {}
        self._originals: dict[Any, Tensor] = {}
        """By the `id` of the stand-in, and by the original's edge."""

    def build(self, function: Callable[..., Any], *args: Any) -> TileGraph:
        output = self.compute(function, *args)
        return TileGraph(output, self.ends_behind(output))

    def compute(self, function: Callable[..., Any], *args: Any) -> Any:
        """Begins a tile."""
        self._tile_began = next_sequence_number()
        if self._mode is None:
            return function(*args)
        with self._mode:
            return function(*args)

    def number(self, graph: TileGraph, tile: Sequence[Tensor]) -> list[int]:
        """For each end, its place among the tile's tensors followed by the captured ones."""
        own = {id(tensor): number for number, tensor in enumerate(tile)}
        numbers = []
        for end in graph.ends:
            if (number := own.get(id(end))) is None:
                number = len(tile) + self._capture(end, graph)
            numbers.append(number)
        return numbers

    def _capture(self, end: End, graph: TileGraph) -> int:
        if isinstance(end, Tensor):
            tensor = self._originals.get(id(end), end)
        else:
            tensor = self._reached_directly(end, graph)
        if id(tensor) not in self._numbers:
            if tensor.grad_fn and self._began <= sequence_number_of(tensor.grad_fn) < self._tile_began:
                raise CannotTile("it keeps a result from one call for the next")
            self._numbers[id(tensor)] = len(self.captured)
            self.captured.append(tensor)
        return self._numbers[id(tensor)]

    def _reached_directly(self, end: GradientEdge, graph: TileGraph) -> Tensor:
        """A custom autograd function takes its arguments unseen by any mode, as Liger's do FSDP1's views."""
        if self._mode is None:
            raise NeedsStandIns
        tensor = self._originals.get((end.node, end.output_nr))
        if tensor is None or tensor.retains_grad or gradient_hooks_of(tensor) or _leads_to_others(end, graph):
            raise CannotTile("it gives a custom autograd function a tensor that was computed outside it")
        return tensor

    def _is_from_outside(self, node: Any) -> bool:
        return (
            node in self._known or not self._tile_began <= sequence_number_of(node) < next_sequence_number()
        )

    def _stand_in_for(self, tensor: Tensor) -> Tensor:
        if tensor.grad_fn is None or not self._is_from_outside(tensor.grad_fn):
            return tensor
        if id(tensor) not in self._stand_ins:
            stand_in = self._stand_ins[id(tensor)] = tensor.detach().requires_grad_()
            self._originals[id(stand_in)] = self._originals[tensor.grad_fn, tensor.output_nr] = tensor
        return self._stand_ins[id(tensor)]

    def ends_behind(self, output: Any) -> list[End]:
        """Of the latest tile."""
        if not (isinstance(output, Tensor) and output.requires_grad):
            return []
        if output.grad_fn is None:
            return [output]
        ends: list[End] = []
        seen: set[Node | None] = {None}
        edges: list[tuple[Any, int]] = [(output.grad_fn, output.output_nr)]
        inside = range(self._tile_began, next_sequence_number())
        for node, output_nr in edges:
            if node in seen:
                continue
            if (number := sequence_number_of(node)) == _LEAF:
                ends.append(node.variable)
            elif number in inside and node not in self._known:
                seen.add(node)
                edges += node.next_functions
            else:
                ends.append(GradientEdge(node, output_nr))
        return ends


def _leads_to_others(end: GradientEdge, graph: TileGraph) -> bool:
    """Then each tile's backward would go on through it, and the other end would get that gradient twice."""
    leaves = {id(each) for each in graph.ends}
    others = {each.node for each in graph.ends if not isinstance(each, Tensor)}
    behind: list[Any] = [end.node]
    for node in behind:
        for earlier, _ in node.next_functions:
            is_leaf = earlier is not None and sequence_number_of(earlier) == _LEAF
            if earlier in others or (is_leaf and id(earlier.variable) in leaves):
                return True
            if earlier is not None and earlier not in behind:
                behind.append(earlier)
        if len(behind) > _LONGEST_SEARCH:
            return True
    return False


@contextlib.contextmanager
def running_tiles() -> Iterator[None]:
    """Tiles have a graph in forward too, so that they take the same path both times."""
    was_in_tile, caches_casts = current.in_tile, torch.is_autocast_cache_enabled()
    try:
        current.in_tile = True
        # Autocast's cached copy of a weight would join one tile's graph to the next.
        torch.set_autocast_cache_enabled(False)
        # On a GPU's own autograd thread, a tile's backward would pass for the program's.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        current.in_tile = was_in_tile
        torch.set_autocast_cache_enabled(caches_casts)


def saving_nothing() -> contextlib.AbstractContextManager[None]:
    """For forward, where a tile's graph only shows what the tile has used."""

    def refuse(_: int) -> Tensor:
        raise OffloadError(
            "Backward has reached a tensor from one tile of a tiled module, which has let it out, or runs a "
            "backward pass inside its forward. Train with tile=False."
        )

    return saved_tensors_hooks(id, refuse)  # A built-in function is the quickest to call.


def saving_in_memory() -> contextlib.AbstractContextManager[None]:
    """A tile's backward follows at once, so the offloader or a checkpoint has no use for its tensors."""
    if innermost_hooks() is None:
        return contextlib.nullcontext()
    return saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def gradients_of(output: Tensor, ends: Mapping[int, End], gradient: Tensor) -> dict[int, Tensor]:
    """By the numbers of the ends. Nothing is accumulated, and no hook on a weight fires."""
    if not ends:
        return {}
    for end in ends.values():
        if isinstance(end, Tensor) and gradient_hooks_of(end):
            _keep_hooks_from_tiles(end)
    if is_any_autocast_enabled() and not gradient.is_meta:
        with torch.autocast(gradient.device.type, enabled=False):
            parts = run_backward(output, tuple(ends.values()), gradient)
    else:
        parts = run_backward(output, tuple(ends.values()), gradient)
    return {number: part for number, part in zip(ends, parts, strict=True) if part is not None}


_guarded_hooks: weakref.WeakSet[Any] = weakref.WeakSet()


def _keep_hooks_from_tiles(weight: Tensor) -> None:
    """The guard stays, since other threads may be in a tile. Outside of tiles it changes nothing."""

    def guarded(hook: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        @functools.wraps(hook)
        def guard(gradient: Tensor) -> Any:
            return None if current.in_tile else hook(gradient)

        _guarded_hooks.add(guard)
        return guard

    hooks = gradient_hooks_of(weight) or {}
    for key, hook in list(hooks.items()):
        if not (isinstance(hook, FunctionType) and hook in _guarded_hooks):
            hooks[key] = guarded(hook)
