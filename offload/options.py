"""Declares every option: those of `to_ssd` in `Config`, and the rest in `ModelConfig`.

The command-line flags and the `$OFFLOAD_*` variables are generated from these declarations. The signatures,
the trainers' fields and the reference are written by hand, and a test checks that they agree.
"""

import difflib
import functools
import inspect
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum, StrEnum
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar, cast

from offload.errors import ConfigError, UnknownOptionError
from offload.parsers import (
    OFF_WORDS,
    or_auto,
    parse_backend,
    parse_file,
    parse_layers,
    parse_memory,
    parse_named,
    parse_rate,
    parse_switch,
    parse_tile,
    quote,
)
from offload.paths import Directories, resolve_directories
from offload.sizes import parse_size

_Value = TypeVar("_Value")
_Parameters = ParamSpec("_Parameters")

# These are the types that users may pass. `None` means that the option is not given.
Size = int | float | str | None
Switch = bool | str | None
File = str | os.PathLike[str] | None
Layers = str | type | Iterable[object] | None


class Level(StrEnum):
    """A level of recomputation, which says what a layer computes again in backward. Later ones recompute
    more.
    """

    NONE = "none"
    CHEAP = "cheap"
    ALL_BUT_ATTENTION = "all_but_attention"
    ALL = "all"


class TileScope(IntEnum):
    """What runs in tiles. Each scope includes the earlier ones."""

    NONE = 0
    HEAD = 1
    MODULES = 2
    LAYERS = 3


class Tiling(NamedTuple):
    """What `tile` and `tile_layers` come to for one call, once any "auto" has been decided."""

    scope: TileScope = TileScope.NONE
    tokens: int | None = None
    """The tokens in a tile, or `None` to choose them by bytes."""


_RECOMPUTE_CHOICES = (*(level.value for level in Level), "auto")


def _parse_recompute(value: object) -> str:
    name = re.sub(r"[- ]", "_", str(value).strip().lower())
    if name in OFF_WORDS:
        return Level.NONE.value
    if name not in _RECOMPUTE_CHOICES:
        raise ValueError(f"expected one of {', '.join(_RECOMPUTE_CHOICES)}")
    return name


class Option(NamedTuple):
    """The parser and the help text of an option, for the flags, the trainers' fields and
    `$OFFLOAD_<NAME>`.
    """

    parse: Callable[[object], Any]
    """Converts what the user gave, or raises ValueError with the reason."""
    help: str


def _option(default: object, parse: Callable[[object], _Value], help: str) -> _Value:
    return cast(_Value, field(default=default, metadata={"option": Option(parse, help)}))


@dataclass(frozen=True)
class Config:
    """The settings of `to_ssd`, parsed and checked."""

    directories: tuple[str, ...]
    """The folders for scratch files, as one absolute path for each drive."""

    min_bytes: int = _option(256 << 10, parse_size, "Smaller storages stay in memory.")
    keep: int | Literal["auto"] = _option(
        0, or_auto(parse_size), "Saved activations that may stay on each device: a size, or auto."
    )
    host: int | Literal["auto"] = _option(
        0, or_auto(parse_size), "Pinned RAM for the newest activations that leave a GPU: a size, or auto."
    )
    disk: int | None = _option(None, parse_size, "Cap on the process's scratch space.")
    backend: str = _option("auto", parse_backend, "What carries the bytes: auto, native, kvikio or dali.")
    checksum: bool | None = _option(None, parse_switch, "Verify what comes back from the drive.")
    max_write_rate: int | None = _option(None, parse_rate, "Cap on the process's writes, such as 500MB/s.")
    trace: str | None = _option(None, parse_file, "File for a timeline that Perfetto opens.")
    enabled: bool = _option(True, parse_switch, "False turns offloading off.")
    memory: int | str | None = _option(
        None, parse_memory, "Target for the step's peak: a size, a share such as 90%, or auto."
    )

    def __post_init__(self) -> None:
        if self.host not in (0, "auto") and not self.can_use_host:
            raise ConfigError(f"host={self.host} needs the native backend, not backend={self.backend!r}")

    @property
    def can_use_host(self) -> bool:
        return self.backend in ("auto", "native")

    @classmethod
    def parse(cls, path: Directories, options: Mapping[str, object]) -> "Config":
        """Checks and converts options. One that is missing or `None` comes from `$OFFLOAD_<NAME>` or its
        default.
        """
        _refuse_unknown(options, OPTIONS)
        values = _parse_each(OPTIONS, options)
        if "memory" in values and "keep" in values:
            raise ConfigError("memory sets keep, so give only one of them, here or as an $OFFLOAD_ variable")
        return cls(resolve_directories(path), **values)


@dataclass(frozen=True)
class ModelConfig:
    """The settings that only `attach`, the trainers and `offload run` can take."""

    auto: bool = _option(
        False, parse_switch, "Choose whatever makes the step fit, and change no bit unless that is needed."
    )
    recompute: str = _option(
        "none", _parse_recompute, "What layers compute again: none, cheap, all_but_attention, all or auto."
    )
    tile: bool | int | Literal["head", "auto"] = _option(
        False,
        or_auto(parse_tile),
        "Run MLPs, norms and the loss head in tiles: true, auto, head, or the tokens in a tile.",
    )
    tile_layers: bool | Literal["auto"] = _option(
        False,
        or_auto(parse_switch),
        "Run whole layers in tiles: true or auto. It needs recompute all_but_attention, all or auto.",
    )
    layers: tuple[object, ...] | None = _option(
        None, parse_layers, "The repeated layers, where the search finds none or the wrong ones."
    )
    stream_weights: bool | Literal["auto"] = _option(
        False, or_auto(parse_switch), "Keep the layers' frozen weights on the drives: true or auto."
    )

    @property
    def changes_model(self) -> bool:
        return self.recompute != Level.NONE or bool(self.tile or self.stream_weights)

    @property
    def needs_layers(self) -> bool:
        """Whether a model without layers is refused. What `auto=True` has chosen applies where it can."""
        settings = {self.recompute, self.tile, self.tile_layers, self.stream_weights} - {Level.NONE, False}
        return self.layers is not None or bool(settings - {"head"} - ({"auto"} if self.auto else set()))

    @property
    def chooses_savings(self) -> bool:
        """Whether tiles or streaming are left to us, to use where the step wouldn't fit without them."""
        return "auto" in (self.tile, self.tile_layers, self.stream_weights)

    @property
    def least_tiling(self) -> Tiling:
        """The tiles that the user has asked for in any case."""
        tokens = self.tile if type(self.tile) is int else None
        if self.tile_layers is True:
            return Tiling(TileScope.LAYERS, tokens)
        scopes: dict[object, TileScope] = {
            False: TileScope.NONE,
            "auto": TileScope.NONE,
            "head": TileScope.HEAD,
        }
        return Tiling(scopes.get(self.tile, TileScope.MODULES), tokens)

    @property
    def widest_scope(self) -> TileScope:
        """The most that may ever run in tiles."""
        if self.tile_layers:
            return TileScope.LAYERS
        return TileScope.MODULES if self.tile == "auto" else self.least_tiling.scope

    def with_tiling(self, tiling: Tiling) -> "ModelConfig":
        """Returns these settings with the explicit `tile` and `tile_layers` that give this tiling."""
        tile = "head" if tiling.scope is TileScope.HEAD else bool(tiling.scope) and (tiling.tokens or True)
        return replace(self, tile=cast(Any, tile), tile_layers=tiling.scope is TileScope.LAYERS)


def _options_of(settings: Any) -> Mapping[str, Option]:
    return {each.name: each.metadata["option"] for each in fields(settings) if each.metadata}


OPTIONS = _options_of(Config)
MODEL_OPTIONS = _options_of(ModelConfig)
ALL_OPTIONS = {**OPTIONS, **MODEL_OPTIONS}


def given_options(arguments: Mapping[str, object]) -> dict[str, object]:
    """Picks the options out of a function's `locals()`, without those left at `None`."""
    return {name: value for name in ALL_OPTIONS if (value := arguments.get(name)) is not None}


def explains_unknown_keywords(function: Callable[_Parameters, _Value]) -> Callable[_Parameters, _Value]:
    """Makes a misspelt keyword raise a ConfigError with a suggestion, instead of Python's bare TypeError."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Value:
        _refuse_unknown(kwargs, known)
        for name in kwargs.keys() - known.keys():  # Options of `attach` that are `None`, and so not given.
            del kwargs[name]
        return function(*args, **kwargs)

    return checked


def _refuse_unknown(options: Mapping[str, object], known: Container[str]) -> None:
    for name, value in options.items():
        if name in MODEL_OPTIONS and name not in known and value is not None:
            raise ConfigError(f"{name} needs the model: use offload.attach(model, path, {name}=...)")
        if name in OPTIONS and name not in known and value is not None:
            raise ConfigError(f"{name} has no effect here: give it to offload.attach")
        if name not in known and name not in ALL_OPTIONS:
            raise UnknownOptionError(f"unknown option {name}={quote(value)}: {_suggest(name)}")


def parse_with_model(path: Directories, options: Mapping[str, object]) -> tuple[Config, ModelConfig]:
    """Parses all the options of `attach`, as `Config.parse` does those of `to_ssd`."""
    given = _parse_each(ALL_OPTIONS, options)
    implied = _implied_by_auto(given) if given.get("auto") else {}
    values = {name: value for name, value in (implied | given).items() if name in MODEL_OPTIONS}
    for_model = ModelConfig(**_with_tiles_for_layers(values))
    if for_model.layers is not None and not for_model.changes_model:
        raise ConfigError("layers has no effect without recompute or tile, or stream_weights")
    rest = {name: value for name, value in options.items() if name not in MODEL_OPTIONS}
    if "host" in implied:
        rest["host"] = "auto"
    if (
        for_model.auto or for_model.recompute == "auto" or for_model.chooses_savings
    ) and "memory" not in given:
        if "keep" in given:
            chosen = (f"{name}='auto'" for name in MODEL_OPTIONS if given.get(name) == "auto")
            raise ConfigError(f"{next(chosen, 'auto=True')} sets keep; give memory instead")
        rest["memory"] = "auto"
    return Config.parse(path, rest), for_model


def is_given(name: str, options: Mapping[str, object]) -> bool:
    """Returns whether an option is among `options` or in its variable, and not left to its default."""
    return bool(_parse_each({name: ALL_OPTIONS[name]}, options))


def _implied_by_auto(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns "auto" for each option that `auto=True` covers, unless it is given or ruled out."""
    names = {"recompute", "tile", "tile_layers", "stream_weights", "host"}
    if given.get("tile") in (False, "head") or given.get("recompute") in (Level.NONE, Level.CHEAP):
        names.remove("tile_layers")
    return dict.fromkeys(names - given.keys(), "auto")


def _with_tiles_for_layers(values: dict[str, Any]) -> dict[str, Any]:
    """`tile_layers` turns `tile` on, and only goes with the levels at which a whole layer runs again."""
    if not values.get("tile_layers"):
        return values
    if values.get("recompute") not in (Level.ALL_BUT_ATTENTION, Level.ALL, "auto"):
        raise ConfigError(
            "tile_layers runs whole layers again, so it needs recompute='all_but_attention' or 'all', or "
            f"'auto', and got recompute={quote(str(values.get('recompute', Level.NONE)))}"
        )
    if values.get("tile") in (False, "head"):
        raise ConfigError(f"tile_layers needs tiles, and got tile={values['tile']!r}")
    if values.get("tile", "auto") == "auto":
        return values | {"tile": values["tile_layers"]}
    return values


def _parse_each(declared: Mapping[str, Option], options: Mapping[str, object]) -> dict[str, Any]:
    values = {}
    for name, option in declared.items():
        source, value = name, options.get(name)
        if value is None:
            source = f"OFFLOAD_{name.upper()}"
            value = os.environ.get(source) or None
        if value is not None:
            values[name] = parse_named(source, value, option.parse)
    return values


def misspelt_variables() -> Iterator[str]:
    """Yields a warning for each `$OFFLOAD_*` variable that is close to one of ours.

    Other software has variables with that prefix too, so the rest are ignored.
    """
    known = ["DIR", *map(str.upper, ALL_OPTIONS)]
    for variable in os.environ:
        name = variable.removeprefix("OFFLOAD_")
        if name not in (variable, *known) and (close := difflib.get_close_matches(name, known, 1, 0.7)):
            yield f"${variable} is not a setting: did you mean OFFLOAD_{close[0]}?"


def _suggest(name: str) -> str:
    close = difflib.get_close_matches(name, ALL_OPTIONS, n=1)
    return f"did you mean {close[0]}?" if close else f"the options are {', '.join(ALL_OPTIONS)}"
