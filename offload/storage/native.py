"""What the backends that use the extension's I/O queue share."""

from typing import NamedTuple

from offload._native import Layout
from offload.storage.scratch import Scratch, Space


class Record(NamedTuple):
    space: Space
    layout: Layout


def reserve(scratch: Scratch, lead: int, nbytes: int, checksum: bool) -> Record:
    """Room for `nbytes` that begin `lead` bytes into a page."""
    space = scratch.reserve(lead + nbytes)
    extents = [(lease.drive.queue, offset, length) for lease in space for offset, length in lease.extents]
    return Record(space, Layout(extents, lead, nbytes, checksum))
