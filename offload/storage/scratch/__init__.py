"""Scratch space: unlinked files, the extents inside them, and the choice among drives."""

from offload.storage.scratch.drive import Drive, Lease
from offload.storage.scratch.folder import FileLease
from offload.storage.scratch.mounts import location_warning
from offload.storage.scratch.space import Scratch, Space

__all__ = ["Drive", "FileLease", "Lease", "Scratch", "Space", "location_warning"]
