"""Sums up a run's streamed weights for the memory target and the report."""

import math
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

from offload.weights.candidates import plain_parts
from offload.weights.stored import StreamedStorage

if TYPE_CHECKING:
    from offload.weights.streamer import Streamer

# Less waiting than this share of a forward is the drive's jitter.
_NOTABLE_STALL = 0.05


class ForwardTiming(NamedTuple):
    tokens: int
    seconds: float
    stall_seconds: float
    """The part of `seconds` that was spent waiting for weights."""

    def tokens_to_hide_reads(self) -> int | None:
        """Returns the tokens that a batch needs to hide the reads, or `None` if they are hidden already.

        Forward is what counts, because it reads as much as backward does, in less time.
        """
        if not self.tokens or self.stall_seconds <= _NOTABLE_STALL * self.seconds:
            return None
        return math.ceil(self.tokens * self.seconds / max(self.seconds - self.stall_seconds, 1e-9))


class StreamedWeights:
    """The streamed weights of all models in a run. It holds the models weakly."""

    def __init__(self) -> None:
        self.streamers: weakref.WeakSet[Streamer] = weakref.WeakSet()

    def has(self, parameter: torch.Tensor) -> bool:
        parts = plain_parts(parameter) if self.streamers else ()
        return any(id(part) in each.pool.weights for part in parts for each in list(self.streamers))

    def bytes_in_memory(self, device: torch.device | None = None) -> int:
        return sum(each.pool.bytes_in_memory(device) for each in list(self.streamers))

    def keep(self, device: torch.device, room: int) -> int:
        """Keeps as many layers on the device as fit in `room`, and returns their bytes."""
        kept = 0
        for streamer in list(self.streamers):
            with streamer.pool.lock:
                kept += streamer.pool.placement.keep(device, room - kept)
                streamer.pool.release_unneeded()
        return kept

    def devices(self) -> set[torch.device]:
        return {
            weight.stored.device for each in list(self.streamers) for weight in each.pool.weights.values()
        }

    def bytes_by_place(self) -> dict[str, int]:
        """Returns where the weights wait while other layers run, as `Report.streamed` has it."""
        places: dict[str, int] = {}
        for place, stored in self._places():
            places[place] = places.get(place, 0) + stored.nbytes
        return places

    def bytes_not_streamed(self) -> dict[str, int]:
        """Returns the size of the tensors that stay in memory, by the reason for it."""
        return dict(
            sum((each.collector.bytes_not_streamed() for each in list(self.streamers)), Counter[str]())
        )

    def seconds_to_read(self) -> float:
        """Returns how long the drives take, at the speed seen so far, to read the weights of one forward."""
        on_drives = (stored for place, stored in self._places() if place == "drive")
        return sum(stored.pool.read_speed.seconds_for(stored.nbytes) for stored in on_drives)

    def tokens_to_hide_reads(self) -> int | None:
        timings = filter(None, (each.timing for each in list(self.streamers)))
        return max(filter(None, (timing.tokens_to_hide_reads() for timing in timings)), default=None)

    def _places(self) -> Iterator[tuple[str, StreamedStorage]]:
        for pool in [each.pool for each in self.streamers]:
            kept = {weight.stored for layer in pool.placement.on_device for weight in pool.layers[layer]}
            for stored in {weight.stored for weight in pool.weights.values()}:
                if stored in kept:
                    yield "device", stored
                elif stored in pool.held_by_others:
                    yield "held_by_others", stored
                elif stored in pool.unwritable:
                    yield "write_failed", stored
                else:
                    yield "host" if stored.is_in_ram_tier else "drive", stored
