"""Arguments that the commands and the benchmark scripts share."""

import argparse
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from offload.errors import OffloadError
from offload.options import ALL_OPTIONS
from offload.sizes import parse_size

DIRECTORY_HELP = "a folder on the SSD (default: $OFFLOAD_DIR, else one in the user's cache)"
_MOST_ROUNDS = 10_000


def script_parser(description: str | None, rounds: int | None = None) -> argparse.ArgumentParser:
    """For a script in `benchmarks/`. It has `--dir`, and `--rounds` if that is given a default."""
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


def add_directories(parser: argparse.ArgumentParser) -> None:
    """`--dir`, which may be repeated, as `directories`."""
    text = f"{DIRECTORY_HELP}; repeat it for more drives"
    parser.add_argument("--dir", dest="directories", action="append", metavar="DIR", help=text)


def add_rounds(parser: argparse.ArgumentParser, default: int) -> None:
    text = f"how often to measure, after warming up (default: {default})"
    parser.add_argument("--rounds", type=count_up_to(_MOST_ROUNDS), default=default, metavar="N", help=text)


def positive_count(text: str) -> int:
    if not text.isdecimal() or not text.strip("0"):
        raise argparse.ArgumentTypeError(f"{text!r}: expected a whole number above zero")
    return int(text)


def count_up_to(limit: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if (count := positive_count(text)) > limit:
            raise argparse.ArgumentTypeError(f"{text!r}: the limit is {limit:,}")
        return count

    return parse


def positive_size(text: str) -> int:
    try:
        nbytes = parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None
    if nbytes == 0:
        raise argparse.ArgumentTypeError(f"{text!r}: expected a size above zero")
    return nbytes


def available_device(text: str) -> torch.device:
    kind, colon, index = text.partition(":")
    if text == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r}: expected cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"{text!r}: torch sees {torch.cuda.device_count()} GPUs here")
    return torch.device("cuda", int(index or 0))


def help_for(option: str) -> str:
    """In the style of argparse, which also takes `%` for a placeholder."""
    text = ALL_OPTIONS[option].help
    return (text[0].lower() + text[1:]).removesuffix(".").replace("%", "%%")


def add_options(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """A flag for each of these options of `attach`."""
    for name in names:
        flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        bare: dict[str, Any] = {"nargs": "?", "const": "true"} if name == "tile" else {}
        parser.add_argument(*flags, help=help_for(name), **bare)
