"""Predicts how much memory a step needs under each setting, and picks the one that costs the user least.

Every need is that of the most frugal step, which keeps no activations and recomputes what it may. It counts
what a layer or the head adds to the memory that is in use when it is called.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from offload.options import TileScope, Tiling
from offload.tiling.sizes import (
    SMALLEST_TILE,
    least_tile_bytes,
    longest_measured,
    tile_by_bytes,
    tokens_in_layer_tile,
)

# Real peaks are up to this many times a sample's, on a Llama, a mixture of experts, a hybrid and Wan.
_SAFETY, _SAFETY_IN_TILES, _SAFETY_IN_PROOF = 1.04, 1.16, 1.3
# These are in hidden states. Besides its own tensors, a layer has an input that was read back for it, and
# another that is on its way to or from the drives.
_AROUND_LAYER = 2
# A layer in tiles holds its output or a gradient, and the keys and values with their gradients.
_LAYER_IN_TILES = 8
# The last layer's output, its norm's, and their gradients surround the head.
_AROUND_HEAD = 4
# Where nothing fits, a setting is as good as the most frugal one if it needs at most this much more.
_AS_GOOD = 1.1


class LayerNeeds(NamedTuple):
    tokens: int
    hidden_bytes: int
    device: torch.device
    gradient_bytes: int
    peak: Callable[[bool], int]
    """Returns the peak of the layer's own tensors, with its modules in tiles or without."""
    rows: int = 1

    def under(self, tiling: Tiling) -> int:
        whole = int(_SAFETY * self.peak(False))
        if tiling.scope < TileScope.MODULES or self.tokens <= (tiling.tokens or SMALLEST_TILE):
            return whole + _AROUND_LAYER * self.hidden_bytes
        # A light module's tiles are made large enough to be worth their launches.
        own = min(
            whole,
            int(_SAFETY_IN_TILES * self.peak(True)) + (0 if tiling.tokens else least_tile_bytes(self.device)),
        )
        if tiling.scope is TileScope.LAYERS:
            tile = tiling.tokens or tokens_in_layer_tile(self.tokens, self.device)
            # The weights' gradients are summed over the tiles, and each tile's are there beside the sum.
            fixed = _LAYER_IN_TILES * self.hidden_bytes + 2 * self.gradient_bytes
            in_tiles = fixed + whole * tile // self.tokens
            in_proof = int(_SAFETY_IN_PROOF * whole) * self._tokens_in_proof(tile) // self.tokens
            own = max(min(own, in_tiles), in_proof if self.tokens > tile else 0)
        return own + _AROUND_LAYER * self.hidden_bytes

    def _tokens_in_proof(self, tile: int) -> int:
        """A layer's first call runs a sample of two rows untiled, which can be more than a tile."""
        length = self.tokens // self.rows
        return min(self.rows, 2) * (length if length <= tile else min(tile, longest_measured(self.device)))


class HeadNeeds(NamedTuple):
    """The needs of an output layer and of a cross-entropy on all of its logits."""

    tokens: int
    hidden_bytes: int
    device: torch.device
    vocabulary: int
    logit_bytes: int
    loss_bytes: int
    """What the loss takes for each logit, besides the logit itself."""
    trains: bool

    def under(self, tiling: Tiling) -> int:
        around = (_AROUND_HEAD if self.trains else 2) * self.hidden_bytes
        return self._tokens_at_once(tiling) * self._bytes_per_token + around

    def left_behind(self, tiling: Tiling) -> int:
        """Returns the bytes of whole logits, which a program often holds through the layers' backward."""
        is_held = self.trains and self._tokens_at_once(tiling) == self.tokens
        return self.tokens * self.vocabulary * self.logit_bytes if is_held else 0

    @property
    def _bytes_per_token(self) -> int:
        return self.vocabulary * (self.logit_bytes + self.loss_bytes)

    def _tokens_at_once(self, tiling: Tiling) -> int:
        if tiling.scope is TileScope.NONE:
            return self.tokens
        weight_bytes = self.vocabulary * self.hidden_bytes // self.tokens
        tile = tiling.tokens or tile_by_bytes(self.tokens, self._bytes_per_token, weight_bytes, self.device)
        return min(self.tokens, tile)


class StepNeeds(NamedTuple):
    layers: Sequence[LayerNeeds]
    head: HeadNeeds | None
    extra: int = 0
    """What earlier steps have needed for work outside the model."""
    extra_with_whole_logits: int = 0

    def under(self, tiling: Tiling) -> int:
        need = max((each.under(tiling) for each in self.layers), default=0)
        if self.head:
            need = max(self.head.under(tiling), need + self.head.left_behind(tiling))
        return need + self.extra + (0 if tiling.scope else self.extra_with_whole_logits)

    def tilings_from(self, present: Tiling, widest: TileScope, may_shrink: bool) -> Iterator[Tiling]:
        """Yields the present tiling and the more frugal ones, in the order of their cost to the user."""
        yield from (present._replace(scope=scope) for scope in TileScope if present.scope <= scope <= widest)
        if may_shrink and widest is TileScope.LAYERS and self.layers:
            usual = max(tokens_in_layer_tile(each.tokens, each.device) for each in self.layers)
            tokens = present.tokens or usual
            while (tokens := tokens // 2) >= SMALLEST_TILE:
                yield Tiling(widest, tokens)


class Choice(NamedTuple):
    tiling: Tiling
    streams: bool
    """Whether the weights have to be streamed too."""
    spare_bytes: int
    """The room that is then left, which is negative if the step doesn't fit."""


def choose(needs: StepNeeds, tilings: Sequence[Tiling], room: int, freed_by_streaming: int) -> Choice:
    """Returns the first of the tilings that fits in `room`, if need be with streamed weights.

    Streaming changes no bit, so it comes before any tiles. If nothing fits, the step gets what needs least.
    """
    need_of = functools.cache(needs.under)
    limit = room + freed_by_streaming
    if not any(need_of(tiling) <= limit for tiling in tilings):
        limit = int(_AS_GOOD * min(map(need_of, tilings)))
    tiling = next(tiling for tiling in tilings if need_of(tiling) <= limit)
    streams = freed_by_streaming > 0 and need_of(tiling) > room
    return Choice(tiling, streams, room + freed_by_streaming * streams - need_of(tiling))
