"""The flags and argument types that the commands and the benchmark scripts share."""

import argparse
import reprlib
import sys
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any, TypeVar

import torch

from offload.errors import ConfigError, OffloadError
from offload.options import ALL_OPTIONS
from offload.sizes import format_size, parse_size
from offload.storage.free_memory import host_memory

_Value = TypeVar("_Value")

Flags = argparse._ActionsContainer
"""A parser, or one group of its flags."""

DIRECTORY_HELP = "a folder on the SSD (default: $OFFLOAD_DIR, else one in the user's cache)"
_MOST_ROUNDS = 10_000


def script_parser(description: str | None, rounds: int | None = None) -> argparse.ArgumentParser:
    """Returns a parser for a script in `benchmarks/`, with `--dir`, and `--rounds` if that has a default."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_directories(parser)
    if rounds is not None:
        add_rounds(parser, rounds)
    return parser


def run_script(main: Callable[[], int | None]) -> None:
    """Exits with the status that `main` returns, or with its error in one line."""
    try:
        sys.exit(main())
    except OffloadError as error:
        sys.exit(str(error))


def add_directories(parser: Flags) -> None:
    """Adds `--dir`, which may be repeated. Its values are parsed into `directories`."""
    text = f"{DIRECTORY_HELP}; repeat it for more drives"
    parser.add_argument("--dir", dest="directories", action="append", metavar="DIR", help=text)


def add_rounds(parser: Flags, default: int) -> None:
    text = f"how often to measure, after warming up (default: {default})"
    parser.add_argument("--rounds", type=count_up_to(_MOST_ROUNDS), default=default, metavar="N", help=text)


def flag_type(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """Turns a parser into an argparse type, which prints the bad text and the reason in the ValueError."""

    def convert(text: str) -> _Value:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{reprlib.repr(text)}: {error}") from None

    return convert


def count_up_to(limit: int) -> Callable[[str], int]:
    @flag_type
    def parse(text: str) -> int:
        # Python refuses to make an `int` of thousands of digits.
        if not text.isdecimal() or (count := Decimal(text)) == 0:
            raise ValueError("expected a whole number above zero")
        if count > limit:
            raise ValueError(f"the limit is {limit:,}")
        return int(count)

    return parse


positive_count = count_up_to(1 << 24)


@flag_type
def positive_size(text: str) -> int:
    if (nbytes := parse_size(text)) == 0:
        raise ValueError("expected a size above zero")
    return nbytes


@flag_type
def available_device(text: str) -> torch.device:
    kind, colon, index = text.partition(":")
    if text == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise ValueError("expected cpu, cuda or cuda:N")
    if Decimal(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"torch sees {torch.cuda.device_count()} GPUs here")
    return torch.device("cuda", int(index or 0))


def require_memory(device: torch.device, nbytes: int, what: str) -> None:
    """Refuses sizes that can never fit. Trying them would fill the machine's memory first."""
    total = (
        torch.cuda.get_device_properties(device).total_memory
        if device.type == "cuda"
        else host_memory().total
    )
    if nbytes > total:
        raise ConfigError(
            f"{what} needs at least {format_size(nbytes)}, and {device} has {format_size(total)}"
        )


def help_for(option: str) -> str:
    """Returns an option's help in argparse's style: in lower case, and with `%` escaped."""
    text = ALL_OPTIONS[option].help
    return (text[0].lower() + text[1:]).removesuffix(".").replace("%", "%%")


BARE_OPTIONS = ("auto", "tile", "tile_layers", "stream_weights")
"""These flags mean "true" if they are given no value."""


def add_options(parser: Flags, names: Iterable[str]) -> None:
    """Adds a flag for each of these options of `attach`."""
    for name in names:
        bare: dict[str, Any] = {"nargs": "?", "const": "true"} if name in BARE_OPTIONS else {}
        parser.add_argument(f"--{name.replace('_', '-')}", help=help_for(name), metavar="VALUE", **bare)
        if "_" in name:  # The option's own spelling works too.
            parser.add_argument(f"--{name}", help=argparse.SUPPRESS, **bare)
