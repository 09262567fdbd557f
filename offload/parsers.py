"""Converts the value of one option, as a user typed or passed it. `options.py` declares which takes which.

A parser raises ValueError with the reason, and `parse_named` adds the option's name and value to that.
"""

import os
import re
from collections.abc import Callable, Iterable
from typing import Literal, TypeVar

from offload.errors import ConfigError
from offload.paths import resolve_path
from offload.sizes import parse_large_size, parse_size

BACKENDS = ("auto", "native", "kvikio", "dali")

_ON_WORDS = ("true", "yes", "on", "1")
OFF_WORDS = ("false", "no", "off", "0")

# A tile of more tokens than this would not lower any peak, and is probably a mistake.
_MAX_TILE = 1 << 24
_QUOTED_LENGTH = 200

_Value = TypeVar("_Value")


def parse_switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _ON_WORDS + OFF_WORDS:
        raise ValueError("expected true or false")
    return word in _ON_WORDS


def parse_backend(value: object) -> str:
    name = str(value).strip().lower()
    if name not in BACKENDS:
        raise ValueError(f"expected one of {', '.join(BACKENDS)}")
    return name


def or_auto(parse: Callable[[object], _Value]) -> Callable[[object], _Value | Literal["auto"]]:
    """Returns a parser that also accepts "auto"."""

    def parse_or_auto(value: object) -> _Value | Literal["auto"]:
        try:
            return "auto" if isinstance(value, str) and value.strip().lower() == "auto" else parse(value)
        except ValueError as error:
            raise ValueError(f"{error}. It also takes 'auto'") from None

    return parse_or_auto


def parse_memory(value: object) -> int | str:
    """Returns bytes, `"auto"`, or a share such as `"90%"`. Raises ValueError with the reason."""
    text = str(value).strip().lower() if isinstance(value, str | float) else ""
    if text == "auto":
        return "auto"
    if share := re.fullmatch(r"(-?\d+(?:\.\d*)?)\s*%", text):
        if not 1 <= float(share[1]) <= 100:
            raise ValueError("expected a share from 1% to 100%")
        return f"{float(share[1]):g}%"
    try:
        return parse_large_size(value)
    except ValueError as error:
        raise ValueError(
            f"{error}. It takes a size such as '20GiB', a share such as '90%', or 'auto'"
        ) from None


def parse_tile(value: object) -> bool | int | Literal["head"]:
    word = quote(value) if isinstance(value, int) else str(value).strip().lower()
    if word == "head":
        return "head"
    # 1 means true, as in other options, since tiles of one token are of no use.
    if word.lower() in (*_ON_WORDS, *OFF_WORDS, "none"):
        return word.lower() in _ON_WORDS
    if not re.fullmatch(r"\d{1,9}k?", word) or not 0 < parse_size(word) <= _MAX_TILE:
        raise ValueError(f"expected true, false, head, or the tokens in a tile, up to {_MAX_TILE:,}")
    return parse_size(word)


def parse_layers(value: object) -> tuple[object, ...]:
    """Returns modules, classes or the names of classes. A string can list several names, with commas."""
    if isinstance(value, str):
        value = re.findall(r"[\w.]+", value)
    # A ModuleList is a list too.
    layers = tuple(value) if isinstance(value, Iterable) and not isinstance(value, type) else (value,)
    if not layers:
        raise ValueError("it is empty; expected modules of the model, their classes or the classes' names")
    return layers


def parse_file(value: object) -> str | None:
    word = str(value).strip().lower()
    if word in (*OFF_WORDS, "none", "null"):
        return None
    if word in _ON_WORDS:
        raise ValueError("expected the name of a file, such as 'trace.json'")
    path = resolve_path(value)
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError("expected the name of a file")
    return path


def parse_rate(value: object) -> int:
    if str(value).strip() == "0":
        raise ValueError("a rate must be above zero; leave it out for no cap")
    return parse_large_size(value)


def parse_named(name: str, value: object, parse: Callable[[object], _Value]) -> _Value | None:
    """Parses a value, unless it is `None`. The parser's ValueError becomes a ConfigError that names it."""
    try:
        return None if value is None else parse(value)
    except ValueError as error:
        raise ConfigError(f"{name}={quote(value)}: {error}") from None


def quote(value: object) -> str:
    """Formats a value for an error message, cut short."""
    # Python refuses to print an integer of thousands of digits.
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    return repr(
        value[:_QUOTED_LENGTH] + "..." if isinstance(value, str) and len(value) > _QUOTED_LENGTH else value
    )
