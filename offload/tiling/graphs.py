"""Builds a tile's autograd graph, finds every tensor that it leads to, and takes their gradients.

Besides its tokens, a tile uses *captured* tensors: the module's weights, and whatever else it reaches, such
as an adapter that was patched in or a vector in a closure. Each must be an input of the tiled call's autograd
function, or it would get no gradient. Walking the tile's graph finds them all, however the module came by
them, and the model keeps its own weights throughout.

A captured tensor may belong to the *outer graph*, which the rest of the model has built:

    scale = embedding(timestep)      # It is computed outside the module,
    mlp = lambda x: f(x) * scale     # and each tile uses it.

A tile's backward must stop there, so each tile gets a detached leaf in its place. Swapping it in takes time
for each operator, so that is done only for the modules that need it.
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
from offload._torch.dispatch import never_compiled
from offload._torch.runtime import is_any_autocast_enabled
from offload.errors import OffloadError
from offload.model.compilation import compiling_in_copied_context
from offload.model.layer_call import current
from offload.tiling.obstacles import CannotTile

GraphInput = Tensor | GradientEdge
"""Where a tile's graph ends: at a leaf, or at a node of the outer graph."""

# This is the sequence number of the nodes that accumulate a leaf's gradient.
_LEAF = 2**64 - 1
# At most so many nodes of the outer graph are searched.
_LONGEST_SEARCH = 200


class UsesOuterGraph(Exception):
    """A tile has used a tensor of the outer graph, and must run again with `uses_outer_graph`."""


class TileGraph(NamedTuple):
    output: Any
    inputs: list[GraphInput]
    """There is one for each use. Equal computations give them in the same order."""


class ReplacingTensors(TorchFunctionMode):
    """Hands each torch function `replace(tensor)` in place of a tensor."""

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        self._replace = replace

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        keywords = {name: self._replaced(value) for name, value in kwargs.items()} if kwargs else {}
        return func(*map(self._replaced, args), **keywords)

    def _replaced(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._replace(value)
        return type(value)(map(self._replaced, value)) if type(value) in (list, tuple) else value


class TileGraphs:
    """Builds the graphs for one pass over a call's tiles.

    Autograd numbers its nodes in the order that it makes them, which tells a tile's from the outer graph's.
    """

    def __init__(self, uses_outer_graph: bool, outer_tensors: Iterable[Tensor] = ()) -> None:
        """Each thread has its own numbers, so backward also needs to be told the `outer_tensors`."""
        self.captured: list[Tensor] = []
        """What the tiles that were given to `number` have used, besides their tokens."""
        self._mode = ReplacingTensors(self._leaf_for) if uses_outer_graph else None
        self._outer_nodes = {tensor.grad_fn for tensor in outer_tensors}
        self._pass_began = self._tile_began = next_sequence_number()
        self._positions: dict[int, int] = {}
        """From the `id` of a captured tensor, or of its leaf, to its position in `captured`."""
        self._leaves: dict[int, Tensor] = {}
        self._originals: dict[Any, Tensor] = {}
        """The outer graph's tensors, by the `id` of their leaves and by their edges."""

    def build(self, function: Callable[..., Any], *args: Any) -> TileGraph:
        output = self.compute(function, *args)
        return TileGraph(output, self.inputs_of(output))

    def compute(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs a new tile, and returns its output."""
        self._tile_began = next_sequence_number()
        if self._mode is None:
            return function(*args)
        with self._mode:
            return function(*args)

    def inputs_of(self, *outputs: Any) -> list[GraphInput]:
        """Walks the latest tile's graph back from its outputs."""
        tracked = [each for each in outputs if isinstance(each, Tensor) and each.requires_grad]
        inputs: list[GraphInput] = [each for each in tracked if each.grad_fn is None]
        seen: set[Node | None] = {None}
        edges: list[tuple[Any, int]] = [(each.grad_fn, each.output_nr) for each in tracked]
        first, end = self._tile_began, next_sequence_number()
        for node, output_nr in edges:
            if node in seen:
                continue
            if (number := sequence_number_of(node)) == _LEAF:
                inputs.append(node.variable)
            elif first <= number < end and node not in self._outer_nodes:
                seen.add(node)
                edges += node.next_functions
            else:
                inputs.append(GradientEdge(node, output_nr))
        return inputs

    def number(self, graph: TileGraph, tile: Sequence[Tensor]) -> list[int]:
        """Returns each input's position among the tile's own tensors followed by the captured ones."""
        own, numbers = {id(tensor): number for number, tensor in enumerate(tile)}, []
        for each in graph.inputs:
            if (position := self._positions.get(id(each))) is not None:
                numbers.append(len(tile) + position)
            else:
                numbers.append(own[id(each)] if id(each) in own else len(tile) + self._capture(each, graph))
        return numbers

    def _capture(self, graph_input: GraphInput, graph: TileGraph) -> int:
        if isinstance(graph_input, Tensor):
            tensor = self._originals.get(id(graph_input), graph_input)
        else:
            tensor = self._used_unreplaced(graph_input, graph)
        if id(tensor) not in self._positions:
            if tensor.grad_fn and self._pass_began <= sequence_number_of(tensor.grad_fn) < self._tile_began:
                raise CannotTile("it keeps a result from one call for the next")
            self._positions[id(tensor)] = len(self.captured)
            self.captured.append(tensor)
        return self._positions[id(tensor)]

    def _used_unreplaced(self, edge: GradientEdge, graph: TileGraph) -> Tensor:
        """A custom autograd function takes its arguments unseen by any mode, as Liger's do FSDP1's views."""
        if self._mode is None:
            raise UsesOuterGraph
        tensor = self._originals.get((edge.node, edge.output_nr))
        if (
            tensor is None
            or tensor.retains_grad
            or gradient_hooks_of(tensor)
            or _leads_to_others(edge, graph)
        ):
            raise CannotTile("it gives a custom autograd function a tensor that was computed outside it")
        return tensor

    @never_compiled
    def _leaf_for(self, tensor: Tensor) -> Tensor:
        """Returns the leaf that replaces a tensor of the outer graph, and any other tensor as it is."""
        if (node := tensor.grad_fn) is None or (
            node not in self._outer_nodes
            and self._tile_began <= sequence_number_of(node) < next_sequence_number()
        ):
            return tensor
        if id(tensor) not in self._leaves:
            leaf = self._leaves[id(tensor)] = tensor.detach().requires_grad_()
            self._originals[id(leaf)] = self._originals[node, tensor.output_nr] = tensor
        return self._leaves[id(tensor)]


def _leads_to_others(edge: GradientEdge, graph: TileGraph) -> bool:
    """Whether the outer graph leads from this input to another, which would then get its gradient twice."""
    leaves = {id(each) for each in graph.inputs}
    others = {each.node for each in graph.inputs if not isinstance(each, Tensor)}
    behind: list[Any] = [edge.node]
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
    """Sets the thread up for tiles. They build a graph in forward too, to run alike both times."""
    was_in_tile, caches_casts = current.in_tile, torch.is_autocast_cache_enabled()
    try:
        current.in_tile = True
        # Autocast's cached copy of a weight would join one tile's graph to the next.
        torch.set_autocast_cache_enabled(False)
        # On a GPU's own autograd thread, a tile's backward would pass for the program's.
        with (
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),
            compiling_in_copied_context(),
        ):
            yield
    finally:
        current.in_tile = was_in_tile
        torch.set_autocast_cache_enabled(caches_casts)


def saving_nothing() -> contextlib.AbstractContextManager[None]:
    """Drops what autograd saves. In forward, a tile's graph only serves to show what the tile has used."""

    def refuse(_: int) -> Tensor:
        raise OffloadError(
            "Backward has reached a tensor from one tile of a tiled module, which has let it out, or runs a "
            "backward pass inside its forward. Train with tile=False."
        )

    return saved_tensors_hooks(id, refuse)  # A built-in function is the quickest to call.


def saving_in_memory() -> contextlib.AbstractContextManager[None]:
    """Keeps saved tensors from the offloader or a checkpoint, as a tile's backward follows at once."""
    if innermost_hooks() is None:
        return contextlib.nullcontext()
    return saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def gradients_of(
    output: Tensor | tuple[Tensor, ...],
    inputs: Mapping[int, GraphInput],
    gradient: Tensor | tuple[Tensor, ...],
) -> dict[int, Tensor]:
    """Returns the inputs' gradients by number. Nothing is accumulated, and no hook on a weight fires."""
    if not inputs:
        return {}
    for each in inputs.values():
        if isinstance(each, Tensor) and gradient_hooks_of(each):
            _keep_hooks_from_tiles(each)
    # Forward's autocast has been restored for the tile, but backward runs without it.
    outputs, gradients = (each if isinstance(each, tuple) else (each,) for each in (output, gradient))
    has_autocast = is_any_autocast_enabled() and not outputs[0].is_meta
    with torch.autocast(outputs[0].device.type, enabled=False) if has_autocast else contextlib.nullcontext():
        parts = run_backward(outputs, tuple(inputs.values()), gradients)
    return {number: part for number, part in zip(inputs, parts, strict=True) if part is not None}


_guarded_hooks: weakref.WeakSet[Any] = weakref.WeakSet()


def _keep_hooks_from_tiles(weight: Tensor) -> None:
    """Makes a weight's hooks skip each tile's own backward, so that they fire once, with the whole gradient.

    The guard stays, since other threads may be in a tile. Outside of tiles it changes nothing.
    """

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
