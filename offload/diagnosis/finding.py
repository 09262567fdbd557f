"""The result of one of `offload doctor`'s checks."""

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
    """What the user can do about it. Every status but OK has a remedy."""
    value: float | None = None
    """A measured figure, in bytes or bytes a second."""
