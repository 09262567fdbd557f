"""Arguments that the commands and the benchmark scripts share."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

import torch

from offload.config import BACKENDS, RECOMPUTE_CHOICES
from offload.sizes import parse_size

DIRECTORY_HELP = "a folder on the SSD (default: $OFFLOAD_DIR, else one in the user's cache)"


def add_directories(parser: argparse.ArgumentParser) -> None:
    """`--dir`, which may be repeated, as `directories`."""
    text = f"{DIRECTORY_HELP}; repeat it for more drives"
    parser.add_argument("--dir", dest="directories", action="append", metavar="DIR", help=text)


def add_rounds(parser: argparse.ArgumentParser, default: int) -> None:
    text = f"how often to measure, after warming up (default: {default})"
    parser.add_argument("--rounds", type=positive_count, default=default, metavar="N", help=text)


def positive_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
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


OPTION_HELP = {
    "memory": "a target for the step's peak: a size, a share such as 90%%, or auto",
    "recompute": f"what layers compute again in backward: {', '.join(RECOMPUTE_CHOICES)}",
    "tile": "run MLPs, norms and the loss head in tiles; --tile=N sets the tokens in a tile",
    "layers": "the classes of the repeated layers, with commas (default: found)",
    "keep": "saved activations that may stay on the device: a size, or auto",
    "host": "pinned RAM for the newest activations that leave a GPU",
    "disk": "a cap on scratch space",
    "min_bytes": "smaller storages stay in memory",
    "backend": f"what carries the bytes: {', '.join(BACKENDS)}",
    "checksum": "verify what comes back: true or false",
    "max_write_rate": "a cap on writes, such as 500MB/s",
    "trace": "a file for a timeline that Perfetto opens",
    "enabled": "false turns offloading off",
}


def add_options(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """A flag for each of these options of `attach`."""
    for name in names:
        flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        bare: dict[str, Any] = {"nargs": "?", "const": "true"} if name == "tile" else {}
        parser.add_argument(*flags, help=OPTION_HELP[name], **bare)
