"""The result of one check."""

from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    OK = "ok"
    ABSENT = "absent"
    """Something optional is not there."""
    WARNING = "warning"
    """Offloading works, but worse than it could."""
    ERROR = "error"
    """Offloading can't work."""


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    remedy: str | None = None
    """What to do, for any status but OK."""
    value: float | None = None
    """A measured figure, in bytes or bytes a second."""
