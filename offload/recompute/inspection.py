"""Watches a layer's first run closely: can it be repeated, and what would each level cost?"""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offload._torch import Operator, is_mutating, is_plain, written_arguments
from offload.autograd.rules import is_weight
from offload.model.arguments import flatten
from offload.model.hugging_face import is_cache, tensors_in_cache
from offload.model.operators import Kind, kind_of
from offload.model.side_effects import fingerprint, has_changed, is_copied
from offload.options import Level
from offload.recompute.levels import Cost, LayerCosts


class Stopwatch:
    """Times work on a device without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._began = self._ended = self._now()

    def stop(self) -> "Stopwatch":
        self._ended = self._now()
        return self

    def seconds(self) -> float:
        if self._stream is None:
            return float(self._ended - self._began)
        self._ended.synchronize()
        return float(self._began.elapsed_time(self._ended)) / 1000

    def _now(self) -> Any:
        return (
            self._stream.record_event(torch.cuda.Event(enable_timing=True))
            if self._stream
            else time.perf_counter()
        )


class Inspection:
    def __init__(self, layer: nn.Module, inputs: Sequence[Tensor], other_arguments: Sequence[Any]) -> None:
        self.communicates = False
        self._obstacle: str | None = None
        self._device = inputs[0].device if inputs else torch.device("cpu")
        self._timed: list[tuple[Kind, Stopwatch]] = []
        self._needed_operators = 0
        self._saved: dict[int, int] = {}
        self._saved_weights: dict[int, torch.UntypedStorage] = {}
        self._cast_weight_bytes = 0
        self._layer = layer
        self._input_storages = _storages_of(inputs)
        large_buffers = [buffer for buffer in layer.buffers() if not is_copied(buffer)]
        self._state_storages = _storages_of([*layer.parameters(), *large_buffers])
        self._cache_storages = _storages_of(tensors_in_cache(list(filter(is_cache, other_arguments))))
        objects = (
            value
            for value in other_arguments
            if hasattr(value, "__dict__") and not (is_cache(value) or isinstance(value, nn.Module | type))
        )
        self._objects = [(value, fingerprint(value)) for value in objects]

    def run(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, Stopwatch]:
        self.communicates |= kind_of(operator) is Kind.COLLECTIVE
        if is_mutating(operator):
            self._check_writes(_storages_of(flatten(written_arguments(operator, args, kwargs))[0]))
        stopwatch = Stopwatch(self._device)
        result = operator(*args, **kwargs)
        self._timed.append((kind_of(operator), stopwatch.stop()))
        return result, stopwatch

    def tensor_saved(self, tensor: Tensor) -> None:
        """The caller holds it until the run ends, so no two storages get the same id."""
        self._needed_operators = len(self._timed)
        if is_plain(tensor) and is_weight(tensor):
            self._saved_weights |= _storages_of([tensor])
        elif is_plain(tensor):
            storage = tensor.untyped_storage()
            if id(storage) not in self._input_storages and id(storage) not in self._state_storages:
                self._saved[id(storage)] = storage.nbytes()

    def obstacle(self) -> str | None:
        """Why a second run would not be like the first. It completes "not recomputed, because"."""
        for value, before in self._objects:
            if has_changed(value, before):
                return f"it changes the {type(value).__name__} that it is given"
        return self._obstacle

    def first_run_ended(self) -> None:
        present = _storages_of(self._layer.parameters()) | self._input_storages
        self._cast_weight_bytes = sum(
            s.nbytes() for key, s in self._saved_weights.items() if key not in present
        )
        self._saved_weights = {}
        del self._layer
        self._input_storages = self._state_storages = self._cache_storages = {}
        self._objects = []

    def costs(self, costly: Sequence[tuple[Kind, int, Stopwatch]]) -> LayerCosts:
        """Bytes are beyond the layer's inputs, which every level saves."""
        seconds = [stopwatch.seconds() for _, stopwatch in self._timed]
        everything = sum(seconds[: self._needed_operators])

        def storing(results: Sequence[tuple[Kind, int, Stopwatch]]) -> Cost:
            spared = sum(stopwatch.seconds() for _, _, stopwatch in results)
            return Cost(sum(nbytes for _, nbytes, _ in results), max(0.0, everything - spared))

        levels = {
            Level.ALL: storing([]),
            Level.ALL_BUT_ATTENTION: storing([result for result in costly if result[0] is Kind.ATTENTION]),
            Level.CHEAP: storing(costly),
            Level.NONE: Cost(self.saved_bytes, 0.0, self._cast_weight_bytes),
        }
        return LayerCosts(sum(seconds), levels)

    @property
    def saved_bytes(self) -> int:
        return sum(self._saved.values())

    def _check_writes(self, written: Mapping[int, object]) -> None:
        for storages, obstacle in (
            (self._input_storages, "it changes its input in place"),
            (self._state_storages, "it changes a weight or a large buffer"),
            (self._cache_storages, "it changes a key-value cache in place"),
        ):
            if written.keys() & storages.keys():
                self._obstacle = obstacle


def _storages_of(values: Iterable[object]) -> dict[int, torch.UntypedStorage]:
    storages = (value.untyped_storage() for value in values if isinstance(value, Tensor) and is_plain(value))
    return {id(storage): storage for storage in storages}
