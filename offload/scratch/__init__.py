"""Scratch space: unlinked files, the extents inside them, and the choice among drives."""

from offload.scratch.drive import Drive, Lease
from offload.scratch.folder import FileLease
from offload.scratch.mounts import ram_backed_warning
from offload.scratch.space import Scratch, Space

__all__ = ["Drive", "FileLease", "Lease", "Scratch", "Space", "ram_backed_warning"]
