"""Parses and formats sizes in bytes, such as `8GiB`."""

import math
import numbers
import re
from decimal import Decimal

_MAX_BYTES = 1 << 60
# A bare number below this was meant as megabytes or gigabytes.
_LEAST_WITHOUT_UNIT = 100_000

_INFINITE = (math.inf, -math.inf)
_PREFIXES = "kmgtp"
_SIZE = re.compile(
    r"(?P<number>(\d+(_\d+)*(\.\d*)?|\.\d+)(e[+-]?\d{1,2})?)\s*"
    rf"((?P<prefix>[{_PREFIXES}])(?P<suffix>ib?|b)?|b|bytes?)?"
)


def parse_size(value: object) -> int:
    """Returns the bytes in a number, or in text such as `8GiB`, `8 gb`, `1.5G` or `8e9`.

    GB is decimal. GiB is binary, and so is a bare G, as in `du` and Slurm. Raises ValueError with the reason.
    """
    if isinstance(value, str):
        return _parse_text(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value != value or value in _INFINITE:
        raise ValueError("expected a number of bytes, or a size such as '8GiB'")
    if value < 0:
        raise ValueError("a size can't be negative")
    return _whole_bytes(value if isinstance(value, int) else Decimal(float(value)))


def parse_large_size(value: object) -> int:
    """Parses a device's memory or a drive's speed, where a small number means that the unit was forgotten."""
    text = value.strip().lower().removesuffix("/s") if isinstance(value, str) else value
    nbytes = parse_size(text)
    if nbytes == 0:
        raise ValueError("expected more than zero")
    if nbytes < _LEAST_WITHOUT_UNIT and not (isinstance(text, str) and text[-1].isalpha()):
        raise ValueError(
            f"that would be {nbytes} bytes; write it with a unit, as in '{nbytes}MB' or '{nbytes}GB'"
        )
    return nbytes


def format_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(nbytes) < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def _parse_text(text: str) -> int:
    text = text.strip().lower()
    if "," in text:
        raise ValueError("a comma is ambiguous; write 1.5GB or 1500MB")
    if text.startswith("-"):
        raise ValueError("a size can't be negative")
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError("expected a size such as '8GiB', '8 gb', '1.5G' or '8e9'")
    power = _PREFIXES.index(match["prefix"]) + 1 if match["prefix"] else 0
    base = 1000 if match["suffix"] == "b" else 1024
    return _whole_bytes(Decimal(match["number"]) * base**power)


def _whole_bytes(amount: int | Decimal) -> int:
    # Someone who writes 0.5 or 1.5 means a share or gigabytes, not bytes.
    if amount < 1024 and amount != int(amount):
        raise ValueError("that is not a whole number of bytes; add a unit, as in '1.5GiB'")
    if amount > _MAX_BYTES:
        raise ValueError("the largest size is 1024 PiB")
    return int(amount)
