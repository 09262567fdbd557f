"""Traces a layer that runs in hundreds of tiles quickly, by running only three of them.

The first and the last tile run as they are. The middle one attends to the mean number of keys, so it stands
for all the others. They appear in the trace as a few groups, each of which takes its tiles' time and saves
their bytes. The drive then gets its work as steadily as in a real run.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from offload.layer_tiling import passes
from offload.layer_tiling.tiles import TileOrder
from offload.model.patching import patched
from offload.model.saving import SavedTensors
from offload.options import Config
from offload.planning.simulated_gpu import SimulatedGpu

_TILES_THAT_RUN = 3
# A group's bytes are in memory all at once, so fewer groups would overstate the peak. More take longer.
_MOST_GROUPS = 16


@contextlib.contextmanager
def sampling_layer_tiles(gpu: SimulatedGpu) -> Iterator[None]:
    """Within the block, a tiled layer runs only a sample of its tiles, and `gpu` is charged for all."""
    saved: Counter[str] = Counter()

    def counting(initialize: Callable[..., None]) -> Callable[..., None]:
        def save(self: SavedTensors, *tensors: Tensor) -> None:
            for each in tensors:
                saved["movable" if each.nbytes >= Config.min_bytes else "small"] += each.nbytes
            initialize(self, *tensors)

        return save

    with (
        patched(SavedTensors, "__init__", counting),
        patched(passes, "TileOrder", lambda _: functools.partial(_SampledOrder, gpu, saved)),
    ):
        yield


class _SampledOrder(TileOrder):
    def __init__(self, gpu: SimulatedGpu, saved: Counter[str], count: int) -> None:
        """`saved` counts the bytes that all tiles have saved: those that can move, and the small ones."""
        super().__init__(count)
        self._gpu, self._saved = gpu, saved
        self._skipped = max(0, count - _TILES_THAT_RUN)
        self._running = [0, count // 2, count - 1] if self._skipped else list(range(count))
        self._groups = min(self._skipped, _MOST_GROUPS)
        self._records: dict[int, tuple[SavedTensors, Tensor]] = {}

    def computing(self) -> Iterator[int]:
        return self._visit(self._running, lambda group, saved: None)

    def saving(self) -> Iterator[int]:
        def save(group: int, saved: dict[str, int]) -> None:
            self._saved["small"] += saved["small"]
            self._records[group] = SavedTensors(_of_size(saved["movable"])), _of_size(saved["small"])

        return self._visit(self._running, save)

    def loading(self, *, reverse: bool = False, is_last: bool = False) -> Iterator[int]:
        def load(group: int, saved: dict[str, int]) -> None:
            group = self._groups - 1 - group if reverse else group
            if record := self._records.pop(group, None) if is_last else self._records.get(group):
                record[0].get()

        return self._visit(self._running[::-1] if reverse else self._running, load)

    def _visit(self, tiles: list[int], for_group: Callable[[int, dict[str, int]], Any]) -> Iterator[int]:
        """Yields the tiles, and calls `for_group` with the number and the saved bytes of each group."""
        if not self._skipped:
            yield from tiles
            return
        yield tiles[0]
        began, saved_before = self._gpu.total, self._saved.copy()
        yield tiles[1]
        share = self._skipped / self._groups
        times = [share * (now - before) for now, before in zip(self._gpu.total, began, strict=True)]
        saved = {kind: int(share * (self._saved[kind] - saved_before[kind])) for kind in ("movable", "small")}
        for group in range(self._groups):
            for_group(group, saved)
            self._gpu.spend(*times)
        yield tiles[2]


def _of_size(nbytes: int) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="meta")
