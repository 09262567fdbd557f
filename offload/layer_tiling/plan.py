"""Describes a layer's call and one way to cut it into tiles."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from offload.layer_tiling.arguments import UNCUT, LayerArguments, LayerOutput
from offload.layer_tiling.layout import Extent, Layout, layout_of_argument
from offload.layer_tiling.recurrence import carrying_state
from offload.model.arguments import Arguments
from offload.model.wrapping import Forward
from offload.tiling.obstacles import CannotTile


class Recurrence(NamedTuple):
    keyword: str
    """The layer takes its cache by this name."""
    config: object
    """The configuration of the transformers model, which says what its cache holds."""


class Cut(NamedTuple):
    """One way to cut a call. It follows from the call's shapes alone."""

    hidden: int
    """The number of the tensor that is the hidden states."""
    layouts: tuple[Layout, ...]
    """There is one for each tensor among the arguments."""
    streams: tuple[int, ...]
    """The numbers of the tensors that are each stream's hidden states. It is empty if only rows are cut."""
    order: tuple[int, ...] = ()
    """The order of the streams where the layer concatenates them."""
    recurrence: Recurrence | None = None

    @staticmethod
    def of(tensors: Sequence[Tensor], hidden: int, streams: tuple[int, ...], order: tuple[int, ...]) -> "Cut":
        """Returns the cut along these streams, with a guess at the layout of each other tensor."""
        shape = tensors[hidden].shape
        extent = Extent(shape[0], tuple(tensors[each].shape[1] for each in streams))
        layouts = [layout_of_argument(each, extent, order, shape[-1]) for each in tensors]
        for stream, number in enumerate(streams):
            layouts[number] = Layout(0, 1, (stream,))
        return Cut(hidden, tuple(layouts), streams, order)


def hidden_states_among(tensors: Sequence[Tensor]) -> int:
    """Returns the number of the tensor that is a layer's hidden states, or raises CannotTile."""
    for number, tensor in enumerate(tensors):
        if tensor.is_floating_point() and tensor.dim() > 2:
            return number
    raise CannotTile("it takes no tensor with rows, tokens and features")


def second_stream_among(tensors: Sequence[Tensor], hidden: int) -> int | None:
    """Returns the number of a later tensor with the hidden states' rows and width, such as a text's."""
    shape = tensors[hidden].shape
    others = (at for at, each in enumerate(tensors) if at > hidden and each.shape[::2] == shape[::2])
    other = next(others, None)
    return other if other is not None and tensors[other].dim() == 3 else None


class LayerPlan(NamedTuple):
    """A cut, with what its proof has found."""

    cut: Cut
    output_layouts: tuple[Layout | None, ...]
    """There is one for each leaf of the output, and `None` for one that is no tensor."""
    seam: int | None
    """Which of the layer's attention calls is the seam, if any is."""
    has_dropout: bool
    is_exact: bool
    """Whether two runs give the same bits."""


class CallContext:
    """The cache and the context variables that a tile starts with. Each run gets its own copies of them."""

    def __init__(self, cache: object) -> None:
        self._snapshot = Arguments(((cache,), {}))
        self.tensors, self._snapshot.tensors = self._snapshot.tensors, []
        """The tensors in the cache."""

    def take_tensors(self) -> list[Tensor]:
        """Hands over a recurrent state, so that it can be saved as an activation is."""
        tensors, self.tensors = self.tensors, []
        return tensors

    def call(
        self, function: Callable[[Any], LayerOutput], tensors: Sequence[Tensor] | None
    ) -> tuple[LayerOutput, Any]:
        """Calls `function` with a copy of the cache, and returns both. `tensors` replace those in it."""
        result: tuple[LayerOutput, Any] = self._snapshot.call(
            lambda cache: (function(cache), cache), tensors or self.tensors
        )
        return result


class CutCall(NamedTuple):
    """A layer's call, a sample of it or a tile, together with the way to cut it."""

    layer: nn.Module
    forward: Forward
    arguments: LayerArguments
    context: CallContext
    cut: Cut
    tensors: list[Tensor]

    @property
    def extent(self) -> Extent:
        lengths = tuple(self.tensors[each].shape[1] for each in self.cut.streams)
        return Extent(len(self.tensors[self.cut.hidden]), lengths)

    def shared_tensors(self) -> list[Tensor]:
        """Returns the arguments that every tile gets whole."""
        return [
            each for each, layout in zip(self.tensors, self.cut.layouts, strict=True) if layout == Layout()
        ]

    def sample(self, extent: Extent) -> "CutCall":
        """Returns a copy of the first rows and tokens, cut off from the graph."""
        tensors = []
        for tensor, layout in zip(self.tensors, self.cut.layouts, strict=True):
            part = layout.part(tensor.detach(), self.extent, extent.whole)
            tensors.append((part[..., : part.shape[-2]] if layout.has_key_dim else part).clone())
        return self._replace(arguments=self.arguments.for_first_tokens(sum(extent.lengths)), tensors=tensors)

    def run_whole(self) -> LayerOutput:
        """Runs the layer as it would run without tiles."""
        return self.context.call(functools.partial(self.arguments.call, self.forward, self.tensors), None)[0]

    def run_tile(self, state: Sequence[Tensor] | None = None) -> tuple[LayerOutput, Any]:
        """Runs the layer as a tile that starts from this recurrent state. Also returns the new cache."""
        recurrence = self.cut.recurrence
        # Only the seam may learn where packed documents begin. The layer's own code would take the start of
        # the tile for the start of a document.
        withheld = [
            *UNCUT,
            *(["seq_idx"] if self.cut.streams else []),
            *(["position_ids"] if recurrence else []),
        ]

        def run_with(cache: object) -> LayerOutput:
            keywords = {recurrence.keyword: cache} if recurrence else {}
            with carrying_state(self.layer, cache) if recurrence else contextlib.nullcontext():
                return self.arguments.call(self.forward, self.tensors, cache, withheld, keywords)

        return self.context.call(run_with, state)
