"""A model of what carries the bytes: drives, or the bus to pinned RAM."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    write_speed: float
    """Bytes a second, over all drives. Reads and writes take turns."""
    read_speed: float
    toll: float = 0.0
    """Seconds that computation loses for each byte moved, to page faults and to sharing its cores."""


@dataclass(eq=False)
class Transfer:
    seconds_left: float


class Queue:
    """Serves transfers as the engine's threads do: urgent reads first, then other reads, then writes.

    Real transfers move in small chunks, so here one can overtake another at any moment.
    """

    def __init__(self, link: Link) -> None:
        self.now = 0.0
        self._link = link
        self._reads: list[Transfer] = []
        self._writes: list[Transfer] = []

    def write(self, nbytes: int) -> Transfer:
        return self._start(self._writes, nbytes, self._link.write_speed)

    def read(self, nbytes: int) -> Transfer:
        return self._start(self._reads, nbytes, self._link.read_speed)

    def cancel(self, transfer: Transfer) -> None:
        for line in (self._reads, self._writes):
            if transfer in line:
                line.remove(transfer)

    def hurry(self, read: Transfer) -> None:
        if read.seconds_left:
            self._reads.remove(read)
            self._reads.insert(0, read)

    def wait(self, transfer: Transfer) -> None:
        while transfer.seconds_left:
            self.elapse((self._reads or self._writes)[0].seconds_left)

    def elapse(self, seconds: float) -> None:
        self.now += seconds
        while line := self._reads or self._writes:
            served = min(seconds, line[0].seconds_left)
            line[0].seconds_left -= served
            seconds -= served
            if line[0].seconds_left:
                return
            del line[0]

    def _start(self, line: list[Transfer], nbytes: int, speed: float) -> Transfer:
        transfer = Transfer(nbytes / speed)
        line.append(transfer)
        self.elapse(nbytes * self._link.toll)
        return transfer
