"""Every option, in two frozen dataclasses: those of `to_ssd`, and those that need the model."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, Literal, TypeVar

from offload.errors import ConfigError, UnknownOptionError
from offload.paths import Directories, resolve_directories, resolve_path
from offload.sizes import parse_large_size, parse_size

BACKENDS = ("auto", "native", "kvikio", "dali")

_ON = ("true", "yes", "on", "1")
_OFF = ("false", "no", "off", "0")

# Tokens in a tile. More would not lower any peak, and is likelier to be a slip.
_MAX_TILE = 1 << 24

_Value = TypeVar("_Value")


class Level(StrEnum):
    """What a layer computes again in backward, from the least to the most."""

    NONE = "none"
    CHEAP = "cheap"
    ALL_BUT_ATTENTION = "all_but_attention"
    ALL = "all"


RECOMPUTE_CHOICES = (*(level.value for level in Level), "auto")


def parse_switch(value: object) -> bool:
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


def parse_memory(value: object) -> int | str:
    """Bytes, `"auto"`, or a share such as `"90%"`. Raises ValueError with the reason."""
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


def _parse_recompute(value: object) -> str:
    name = re.sub(r"[- ]", "_", str(value).strip().lower())
    if name in _OFF:
        return Level.NONE.value
    if name not in RECOMPUTE_CHOICES:
        raise ValueError(f"expected one of {', '.join(RECOMPUTE_CHOICES)}")
    return name


def _parse_tile(value: object) -> bool | int:
    word = quote(value) if isinstance(value, int) else str(value).strip().lower()
    # 1 is a switch as in other options: tiles of one token are of no use.
    if word.lower() in (*_ON, *_OFF, "none"):
        return word.lower() in _ON
    if not re.fullmatch(r"\d{1,9}k?", word) or not 0 < parse_size(word) <= _MAX_TILE:
        raise ValueError(f"expected true, false, or the tokens in a tile, up to {_MAX_TILE:,}")
    return parse_size(word)


def _parse_layers(value: object) -> tuple[object, ...]:
    """Modules, classes or the names of classes. Text can list several, with commas."""
    if isinstance(value, str):
        value = re.findall(r"[\w.]+", value)
    # A ModuleList is a list too.
    layers = tuple(value) if isinstance(value, Iterable) and not isinstance(value, type) else (value,)
    if not layers:
        raise ValueError("it is empty; expected modules of the model, their classes or the classes' names")
    return layers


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

    checksum: bool | None = _option(None, parse_switch)
    """Verify what comes back. `None` means wherever the bytes pass through the host."""

    max_write_rate: int | None = _option(None, _parse_rate)
    """Cap on the bytes that the whole process writes in a second."""

    trace: str | None = _option(None, _parse_file)
    """A file for a timeline of writes, reads and stalls."""

    enabled: bool = _option(True, parse_switch)
    """`False` makes the block a no-op."""

    memory: int | str | None = _option(None, parse_memory)
    """A target for the peak of the whole step on the training device. It sets `keep`."""

    def __post_init__(self) -> None:
        if self.host and self.backend not in ("auto", "native"):
            raise ConfigError(f"host={self.host} needs the native backend, not backend={self.backend!r}")

    @classmethod
    def parse(cls, path: Directories, options: Mapping[str, object]) -> "Config":
        """An option that is missing or `None` comes from `$OFFLOAD_<NAME>`, else from its default."""
        for name, value in options.items():
            if name in MODEL_OPTIONS and value is not None:
                raise ConfigError(f"{name} needs the model: use offload.attach(model, path, {name}=...)")
            if name not in ALL_OPTIONS:
                raise UnknownOptionError(f"unknown option {name}={quote(value)}: {_suggest(name)}")
        values = _parse_each(OPTIONS, options)
        if "memory" in values and "keep" in values:
            raise ConfigError("memory sets keep, so give only one of them, here or as an $OFFLOAD_ variable")
        return cls(resolve_directories(path), **values)


@dataclass(frozen=True)
class ModelConfig:
    """The settings that only `attach`, the trainers and `offload run` can take."""

    recompute: str = _option("none", _parse_recompute)
    """A `Level` for all of the repeated layers, or `"auto"` for the fastest mix within `memory`."""

    tile: bool | int = field(default=False, metadata={"parse": _parse_tile})
    """Runs token-wise modules and the loss head this many tokens at a time. `True` chooses how many."""

    layers: tuple[object, ...] | None = _option(None, _parse_layers)
    """The repeated layers, where the search for them finds none or the wrong ones."""

    @property
    def changes_model(self) -> bool:
        return self.recompute != Level.NONE or bool(self.tile)


def _parsers_of(settings: Any) -> Mapping[str, Callable[[object], Any]]:
    return {option.name: option.metadata["parse"] for option in fields(settings) if option.metadata}


OPTIONS = _parsers_of(Config)
MODEL_OPTIONS = _parsers_of(ModelConfig)
ALL_OPTIONS = {**OPTIONS, **MODEL_OPTIONS}


def parse_with_model(path: Directories, options: Mapping[str, object]) -> tuple[Config, ModelConfig]:
    """Like `Config.parse`, for all the options of `attach`."""
    for_model = ModelConfig(**_parse_each(MODEL_OPTIONS, options))
    if for_model.layers is not None and not for_model.changes_model:
        raise ConfigError("layers has no effect without recompute or tile")
    rest = {name: value for name, value in options.items() if name not in MODEL_OPTIONS}
    if for_model.recompute == "auto" and "memory" not in _parse_each(OPTIONS, rest):
        if "keep" in _parse_each(OPTIONS, rest):
            raise ConfigError("recompute='auto' sets keep; give memory instead")
        rest["memory"] = "auto"
    return Config.parse(path, rest), for_model


def _parse_each(
    parsers: Mapping[str, Callable[[object], Any]], options: Mapping[str, object]
) -> dict[str, Any]:
    values = {}
    for name, parse in parsers.items():
        source, value = name, options.get(name)
        if value is None:
            source = f"OFFLOAD_{name.upper()}"
            value = os.environ.get(source) or None
        if value is not None:
            try:
                values[name] = parse(value)
            except ValueError as error:
                raise ConfigError(f"{source}={quote(value)}: {error}") from None
    return values


def misspelt_variables() -> Iterator[str]:
    """A message for each near miss. Other software has variables that begin with OFFLOAD_ too."""
    known = ["DIR", *map(str.upper, ALL_OPTIONS)]
    for variable in os.environ:
        name = variable.removeprefix("OFFLOAD_")
        if name not in (variable, *known) and (close := difflib.get_close_matches(name, known, 1, 0.7)):
            yield f"${variable} is not a setting: did you mean OFFLOAD_{close[0]}?"


def quote(value: object) -> str:
    """For a message. Python refuses to print an integer of thousands of digits."""
    return "a huge number" if isinstance(value, int) and value.bit_length() > 128 else repr(value)


def _suggest(name: str) -> str:
    close = difflib.get_close_matches(name, ALL_OPTIONS, n=1)
    return f"did you mean {close[0]}?" if close else f"the options are {', '.join(ALL_OPTIONS)}"
