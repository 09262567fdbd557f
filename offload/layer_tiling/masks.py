"""Tells which keys a tile's queries may see, so that a block of keys is masked only if it has to be."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from offload.layer_tiling.arguments import PACKING
from offload.layer_tiling.layout import Extent
from offload.layer_tiling.seam import AttentionCall
from offload.tiling.obstacles import CannotTile

UNKNOWN_MASK = "its attention gets a mask that the layer computes itself, or of a kind that tiles don't know"


class Overlap(Enum):
    """Says which of one tile's keys another tile's queries see."""

    NONE = auto()
    ALL = auto()
    TRIANGLE = auto()
    """It is the same tile, and each query sees the keys up to its own."""
    SOME = auto()


class Visibility(Protocol):
    def overlaps(self, queries: slice, key_tiles: Sequence[slice]) -> list[Overlap]: ...

    def mask(self, queries: slice, keys: slice) -> Tensor:
        """Returns a mask as `scaled_dot_product_attention` takes it, with four dimensions."""


class KeyRanges:
    """Each query sees the keys from a first to a last one, except for padding.

    That describes causal attention, windows and packed sequences. The ranges are on the host, so that
    choosing blocks never waits for a GPU.
    """

    def __init__(self, call: AttentionCall, is_real: np.ndarray, document_starts: np.ndarray) -> None:
        """`is_real` is false for padding, and is (rows, tokens). The starts end with the row's length."""
        self._is_real, self._is_causal, self._device = is_real, call.is_causal, call.query.device
        length = is_real.shape[1]
        positions = np.arange(length)
        documents = np.searchsorted(document_starts, positions, "right")
        first = document_starts[documents - 1]
        last = positions if call.is_causal else document_starts[documents] - 1
        if (window := call.options.get("sliding_window")) is not None:
            if type(window) is not int:
                raise CannotTile(UNKNOWN_MASK)
            ranks = is_real.cumsum(1)  # Flash attention removes padding, so a window doesn't count it.
            first = np.maximum(first, [np.searchsorted(row, row - window + 1) for row in ranks])
            last = np.minimum(last, [np.searchsorted(row, row + window) - 1 for row in ranks])
        self._first, self._last = np.where(is_real, first, length), np.where(is_real, last, -1)
        self._padding_before = np.concatenate([[0], (~is_real).any(0).cumsum()])

    def overlaps(self, queries: slice, key_tiles: Sequence[slice]) -> list[Overlap]:
        first, last = self._first[:, queries], self._last[:, queries]
        seen_by_some, seen_by_all = (first.min(), last.max()), (first.max(), last.min())

        def overlap(keys: slice) -> Overlap:
            if keys.stop <= seen_by_some[0] or keys.start > seen_by_some[1]:
                return Overlap.NONE
            if (
                keys.start < seen_by_all[0]
                or self._padding_before[keys.start] < self._padding_before[keys.stop]
            ):
                return Overlap.SOME
            if self._is_causal and keys == queries:
                return Overlap.TRIANGLE
            return Overlap.ALL if keys.stop - 1 <= seen_by_all[1] else Overlap.SOME

        return list(map(overlap, key_tiles))

    def mask(self, queries: slice, keys: slice) -> Tensor:
        parts = (
            self._first[:, None, queries, None],
            self._last[:, None, queries, None],
            self._is_real[:, None, None, keys],
        )
        first, last, is_real = (torch.tensor(each, device=self._device) for each in parts)
        positions = torch.arange(keys.start, keys.stop, device=self._device)
        return (first <= positions) & (positions <= last) & is_real


class DenseMask:
    """The mask of one tile's queries against all keys of the row."""

    def __init__(self, mask: Tensor) -> None:
        self._mask = mask[(None,) * (4 - mask.dim())]

    def overlaps(self, queries: slice, key_tiles: Sequence[slice]) -> list[Overlap]:
        if self._mask.is_meta:  # The planner's mask has no values.
            return [Overlap.SOME] * len(key_tiles)
        mask = self._mask.flatten(0, 2)
        is_visible, is_unbiased = visible_in(mask), mask if mask.dtype is torch.bool else mask == 0
        # With a finite value for "masked", a query that may see nothing sees the mean of everything.
        if mask.is_floating_point() and (~is_visible.any(1) & mask.isfinite().any(1)).any():
            raise CannotTile("its attention mask hides all keys from a query, by a finite value")
        seen, unbiased = torch.stack([is_visible.any(0), is_unbiased.all(0)]).cpu().numpy()
        return [
            Overlap.ALL if unbiased[keys].all() else Overlap.SOME if seen[keys].any() else Overlap.NONE
            for keys in key_tiles
        ]

    def mask(self, queries: slice, keys: slice) -> Tensor:
        return self._mask[..., keys]


def visible_in(mask: Tensor) -> Tensor:
    """An additive mask may use its type's lowest value for minus infinity."""
    return mask if mask.dtype is torch.bool else mask > torch.finfo(mask.dtype).min / 2


def key_ranges_of(
    call: AttentionCall, whole: Extent, rows: slice, whole_of: Callable[[Any], Tensor]
) -> KeyRanges:
    """Reads flash attention's keywords as transformers does. `whole_of` finds an argument from its part."""
    length = sum(whole.lengths)
    is_real, starts = np.ones((rows.stop - rows.start, length), bool), np.array([0, length])
    boundaries, positions = call.options.get("cu_seq_lens_q"), call.options.get("position_ids")
    if call.mask is not None:
        is_real = whole_of(call.mask)[rows].bool().cpu().numpy()
    elif boundaries is not None:
        starts = boundaries.cpu().numpy()
        is_complete = all(call.options.get(name) is not None for name in PACKING)
        if not is_complete or call.options["cu_seq_lens_k"].tolist() != starts.tolist():
            raise CannotTile(UNKNOWN_MASK)
    elif positions is not None and whole.rows == 1:
        positions = whole_of(positions).flatten().cpu().numpy()
        if (np.diff(positions) != 1).any():
            starts = np.append(np.flatnonzero(positions == positions.min()), len(positions))
    if (starts[0], starts[-1]) != (0, length) or is_real.shape != (rows.stop - rows.start, length):
        raise CannotTile(UNKNOWN_MASK)
    return KeyRanges(call, is_real, starts)
