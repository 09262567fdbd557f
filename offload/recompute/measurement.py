"""Times a layer's call, and works out what each level of recomputation would cost it."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from offload.model.operators import Kind
from offload.options import Level
from offload.recompute.levels import Cost, LayerCosts

# Products are timed in the first run, where they can outlast the whole rehearsal. A second run still takes at
# least this share of the time. If it seemed free, layers would be recomputed although everything fits.
_LEAST_RECOMPUTED = 0.05


class Stopwatch:
    """Times work on a device without waiting for it. It starts when it is made."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._began = self._ended = self._now()

    def stop(self) -> "Stopwatch":
        """It may be stopped again later, and then counts up to there."""
        self._ended = self._now()
        return self

    def seconds(self) -> float:
        if self._stream is None:
            return float(self._ended - self._began)
        self._ended.synchronize()
        return float(self._began.elapsed_time(self._ended)) / 1000

    def _now(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))


class CostlyResult(NamedTuple):
    """The result of a product or an attention, which some level would store."""

    kind: Kind
    nbytes: int
    stopwatch: Stopwatch


class Measurement:
    """The times and sizes of one call. It holds no tensor and no module.

    A layer's very first run also compiles, tunes kernels and probes for tiles. So the rehearsal starts the
    stopwatches again, and its times are the ones that count.
    """

    until_last_save: Stopwatch
    """A second run stops at the last tensor that the layer saves."""
    after_last_save: Stopwatch

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.costly: Sequence[CostlyResult] = ()
        self.saved_bytes = self.cast_weight_bytes = 0

    def start(self) -> None:
        self.until_last_save, self.after_last_save = Stopwatch(self.device), Stopwatch(self.device)

    def restart_after_save(self) -> None:
        self.after_last_save = Stopwatch(self.device)

    def stop(self) -> None:
        self.after_last_save.stop()

    def costs(self) -> LayerCosts:
        """Waits for the device. The bytes are those beyond the layer's inputs, which every level saves."""
        everything = self.until_last_save.seconds()

        def storing(results: Sequence[CostlyResult]) -> Cost:
            spared = sum(result.stopwatch.seconds() for result in results)
            seconds = max(_LEAST_RECOMPUTED * everything, everything - spared)
            return Cost(sum(result.nbytes for result in results), seconds)

        levels = {
            Level.ALL: storing([]),
            Level.ALL_BUT_ATTENTION: storing([each for each in self.costly if each.kind is Kind.ATTENTION]),
            Level.CHEAP: storing(self.costly),
            Level.NONE: Cost(self.saved_bytes, 0.0, self.cast_weight_bytes),
        }
        return LayerCosts(everything + self.after_last_save.seconds(), levels)
