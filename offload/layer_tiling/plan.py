"""One way to cut a layer's call into tiles, and how to run the layer on one of them."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from offload.layer_tiling.arguments import UNCUT, LayerArguments, LayerOutput
from offload.layer_tiling.layout import Extent, Layout
from offload.layer_tiling.recurrence import carrying_state
from offload.model.arguments import Arguments
from offload.model.wrapping import Forward


class Recurrence(NamedTuple):
    keyword: str
    """The layer takes its cache by this name."""
    config: object
    """The configuration of the transformers model, which says what its cache holds."""


class Cut(NamedTuple):
    """What follows from the call's shapes alone."""

    hidden: int
    """The number of the tensor that is the hidden states."""
    layouts: tuple[Layout, ...]
    """There is one for each tensor among the arguments."""
    streams: tuple[int, ...]
    """The numbers of the tensors that are each stream's hidden states. It is empty if only rows are cut."""
    order: tuple[int, ...] = ()
    """The order of the streams where the layer concatenates them."""
    recurrence: Recurrence | None = None

    def extent_of(self, tensors: Sequence[Tensor]) -> Extent:
        return Extent(len(tensors[self.hidden]), tuple(tensors[each].shape[1] for each in self.streams))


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

    def run(
        self,
        layer: nn.Module,
        forward: Forward,
        arguments: LayerArguments,
        tensors: Sequence[Tensor],
        cut: Cut | None,
        state: Sequence[Tensor] | None = None,
    ) -> tuple[LayerOutput, Any]:
        """Runs one tile, or without a `cut` the layer as it is. Returns the output and the cache after it.

        `state` replaces the tensors in the cache.
        """

        def run_with(cache: object) -> tuple[LayerOutput, Any]:
            # Nothing but the seam may learn where packed documents begin, since a tile's own code would take
            # the start of the tile for the start of a document.
            withheld = [*UNCUT, *(["seq_idx"] if cut.streams else [])] if cut else []
            recurrence = cut.recurrence if cut else None
            keywords = {recurrence.keyword: cache} if recurrence else {}
            withheld += ["position_ids"] if recurrence else []
            with carrying_state(layer, cache) if recurrence else contextlib.nullcontext():
                return arguments.call(forward, tensors, cache, withheld, keywords), cache

        result: tuple[LayerOutput, Any] = self._snapshot.call(
            run_with, self.tensors if state is None else state
        )
        return result
