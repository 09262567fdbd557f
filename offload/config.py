"""Every option, in one frozen dataclass."""

import difflib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from offload.errors import ConfigError, UnknownOptionError
from offload.paths import Directories, resolve_directories, resolve_path
from offload.sizes import parse_large_size, parse_size

BACKENDS = ("auto", "native", "kvikio", "dali")

_ON = ("true", "yes", "on", "1")
_OFF = ("false", "no", "off", "0")

_Value = TypeVar("_Value")


def _parse_switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _ON + _OFF:
        raise ValueError("expected true or false")
    return word in _ON


def _parse_backend(value: object) -> str:
    name = str(value).strip().lower()
    if name not in BACKENDS:
        raise ValueError(f"expected one of {', '.join(BACKENDS)}")
    return name


def _parse_keep(value: object) -> int | Literal["auto"]:
    return "auto" if isinstance(value, str) and value.strip().lower() == "auto" else parse_size(value)


def _parse_file(value: object) -> str | None:
    word = str(value).strip().lower()
    if word in (*_OFF, "none", "null"):
        return None
    if word in _ON:
        raise ValueError("expected the name of a file, such as 'trace.json'")
    path = resolve_path(value)
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError("expected the name of a file")
    return path


def _parse_rate(value: object) -> int:
    if str(value).strip() == "0":
        raise ValueError("a rate must be above zero; leave it out for no cap")
    return parse_large_size(value)


def _option(default: _Value, parse: Callable[[object], _Value]) -> _Value:
    return field(default=default, metadata={"parse": parse})


@dataclass(frozen=True)
class Config:
    """The settings of `to_ssd`, parsed and checked."""

    directories: tuple[str, ...]
    """Where scratch files go: one absolute path per drive."""

    min_bytes: int = _option(256 << 10, parse_size)
    """Smaller storages stay in memory."""

    keep: int | Literal["auto"] = _option(0, _parse_keep)
    """Bytes of saved activations that may stay on each device. Transfers in flight come on top.

    `"auto"` keeps what the device's free memory allows.
    """

    host: int = _option(0, parse_size)
    """Pinned RAM for the process. It takes the newest of what leaves a GPU, and the disk takes the rest."""

    disk: int | None = _option(None, parse_size)
    """Cap on the scratch space of the whole process. What doesn't fit stays in memory."""

    backend: str = _option("auto", _parse_backend)
    """What carries the bytes."""

    checksum: bool | None = _option(None, _parse_switch)
    """Verify what comes back. `None` means wherever the bytes pass through the host."""

    max_write_rate: int | None = _option(None, _parse_rate)
    """Cap on the bytes that the whole process writes in a second."""

    trace: str | None = _option(None, _parse_file)
    """A file for a timeline of writes, reads and stalls."""

    enabled: bool = _option(True, _parse_switch)
    """`False` makes the block a no-op."""

    def __post_init__(self) -> None:
        if self.host and self.backend not in ("auto", "native"):
            raise ConfigError(f"host={self.host} needs the native backend, not backend={self.backend!r}")

    @classmethod
    def parse(cls, path: Directories, options: Mapping[str, object]) -> "Config":
        """An option that is missing or `None` comes from `$OFFLOAD_<NAME>`, else from its default."""
        for name in options:
            if name not in OPTIONS:
                raise UnknownOptionError(f"unknown option {name}={options[name]!r}: {_suggest(name)}")
        values = {}
        for name, parse in OPTIONS.items():
            source, value = name, options.get(name)
            if value is None:
                source = f"OFFLOAD_{name.upper()}"
                value = os.environ.get(source) or None
            if value is not None:
                try:
                    values[name] = parse(value)
                except ValueError as error:
                    raise ConfigError(f"{source}={quote(value)}: {error}") from None
        return cls(resolve_directories(path), **values)


OPTIONS: Mapping[str, Callable[[object], Any]] = {
    option.name: option.metadata["parse"] for option in fields(Config) if option.metadata
}


def misspelt_variables() -> Iterator[str]:
    """A message for each near miss. Other software has variables that begin with OFFLOAD_ too."""
    known = ["DIR", *map(str.upper, OPTIONS)]
    for variable in os.environ:
        name = variable.removeprefix("OFFLOAD_")
        if name not in (variable, *known) and (close := difflib.get_close_matches(name, known, 1, 0.7)):
            yield f"${variable} is not a setting: did you mean OFFLOAD_{close[0]}?"


def quote(value: object) -> str:
    """For a message. Python refuses to print an integer of thousands of digits."""
    return "a huge number" if isinstance(value, int) and value.bit_length() > 128 else repr(value)


def _suggest(name: str) -> str:
    close = difflib.get_close_matches(name, OPTIONS, n=1)
    return f"did you mean {close[0]}?" if close else f"the options are {', '.join(OPTIONS)}"
