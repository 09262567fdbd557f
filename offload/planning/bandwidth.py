"""Simulates transfers over a link of limited speed: the drives, or the bus to pinned RAM."""

import weakref
from dataclasses import dataclass


@dataclass(frozen=True)
class Bandwidth:
    write_speed: float
    """Bytes a second, over all drives. Reads and writes can't use the link at the same time."""
    read_speed: float
    overhead_per_byte: float = 0.0
    """The seconds that computation loses for each byte moved, to page faults and to sharing its cores."""


class Clock:
    """Simulated time. The channels serve their transfers while it passes."""

    def __init__(self) -> None:
        self.now = 0.0
        self.channels: list[Channel] = []

    def elapse(self, seconds: float) -> None:
        self.now += seconds
        for channel in self.channels:
            if channel.reads or channel.writes:
                channel.serve(seconds)


class Channel:
    """Serves transfers as the engine's threads do: urgent reads first, then other reads, then writes.

    Real transfers move in small chunks, so here one can overtake another at any moment.
    """

    def __init__(self, bandwidth: Bandwidth, clock: Clock) -> None:
        self.bandwidth = bandwidth
        self.clock = clock
        # The references are weak, since the engine cancels a transfer by dropping it.
        self.reads: list[weakref.ref[SimulatedTransfer]] = []
        self.writes: list[weakref.ref[SimulatedTransfer]] = []
        clock.channels.append(self)

    def current(self) -> "SimulatedTransfer | None":
        while queue := self.reads or self.writes:
            transfer = queue[0]()
            if transfer is not None and not transfer.done():
                return transfer
            del queue[0]
        return None

    def serve(self, seconds: float) -> None:
        while seconds > 0 and (transfer := self.current()):
            served = min(seconds, transfer.seconds_left)
            transfer.seconds_left -= served
            seconds -= served


class SimulatedTransfer:
    """Implements `storage.protocol.Transfer`, and like a real one keeps `holding` alive."""

    def __init__(self, channel: Channel, nbytes: int, write: bool, holding: object = None) -> None:
        bandwidth = channel.bandwidth
        self.seconds_left = nbytes / (bandwidth.write_speed if write else bandwidth.read_speed)
        self._channel = channel
        self._queue = channel.writes if write else channel.reads
        self._overhead = nbytes * bandwidth.overhead_per_byte
        self._holding = holding

    def start(self, max_rate: float, /) -> None:
        self._queue.append(weakref.ref(self))
        self._channel.clock.elapse(self._overhead)

    def done(self) -> bool:
        return self.seconds_left == 0

    def wait(self, seconds: float, /) -> bool:
        while not self.done() and (current := self._channel.current()):
            self._channel.clock.elapse(current.seconds_left)
        return self.done()

    def cancel(self) -> bool:
        in_time, self.seconds_left = not self.done(), 0
        return in_time

    def hurry(self) -> None:
        self._queue.insert(0, weakref.ref(self))

    def check(self) -> None:
        """Does nothing, since a simulated transfer never fails."""

    def skipped_bytes(self) -> int:
        return 0

    def span(self) -> tuple[float, float]:
        return self._channel.clock.now, self._channel.clock.now
