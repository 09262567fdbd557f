"""Runs an unmodified script with offloading. Most scripts need only --auto and --dir."""

import argparse
import importlib.util
import os
import runpy
import sys
from collections.abc import Sequence

from offload.cli.arguments import BARE_OPTIONS, add_directories, add_options
from offload.errors import ConfigError
from offload.integrations._any_script import ModelFinder
from offload.integrations._session import loading_if_streamed, wants_report
from offload.options import ALL_OPTIONS, MODEL_OPTIONS, OPTIONS, parse_with_model

_MAIN_OPTIONS = ("auto", "memory")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENTS]"
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and its own arguments")
    add_options(parser, _MAIN_OPTIONS)
    add_directories(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    by_hand = parser.add_argument_group("choosing by hand what --auto would choose")
    add_options(by_hand, (name for name in MODEL_OPTIONS if name not in _MAIN_OPTIONS))
    storage = parser.add_argument_group("storage and diagnosis")
    add_options(storage, (name for name in OPTIONS if name not in _MAIN_OPTIONS))
    storage.add_argument(
        "--no-report", dest="report", action="store_const", const=False, help="print no report"
    )


def split_command(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits the command line into our options and the script's command, which argparse must not parse."""
    ours, index = [], 0
    while index < len(words) and words[index].startswith("-"):
        word, index = words[index], index + 1
        if word == "--":
            break
        following = words[index] if index < len(words) else ""
        if word.removeprefix("--").replace("-", "_") in BARE_OPTIONS:
            value = following.lower()
            takes_value = value.removesuffix("k").isdecimal() or value in ("true", "false", "auto", "head")
        else:
            takes_value = "=" not in word and word not in ("-m", "-h", "--help", "--no-report")
        ours += [word, *words[index : index + takes_value]]
        index += takes_value
        if word == "-m":
            break
    return ours, list(words[index:])


def run(arguments: argparse.Namespace) -> int:
    """Runs the script. Whatever it raises passes through, SystemExit included."""
    finder = ModelFinder(arguments.directories, _options_of(arguments), arguments.report)
    name = arguments.command[0]
    sys.argv = list(arguments.command)
    try:
        with loading_if_streamed(arguments.directories, _options_of(arguments)):
            if arguments.is_module:
                runpy.run_module(name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(name, run_name="__main__")
    finally:
        for message in finder.finish():
            print(f"offload: {message}", file=sys.stderr)
    return 0


def prepare(arguments: argparse.Namespace) -> None:
    """Raises ConfigError if the options or the script's name are wrong, and sets `sys.path` as
    Python would.
    """
    parse_with_model(arguments.directories, _options_of(arguments))
    wants_report(arguments.report)
    if not arguments.command:
        raise ConfigError("run needs a script, or -m and a module")
    name = arguments.command[0]
    here = os.getcwd() if arguments.is_module else os.path.dirname(os.path.realpath(name))
    sys.path[0 : 0 if sys.flags.safe_path else 1] = [here]
    if arguments.is_module and importlib.util.find_spec(name.partition(".")[0]) is None:
        raise ConfigError(f"there is no module named {name!r}")
    if not arguments.is_module and not os.path.exists(name):
        hint = (
            ". Leave out the interpreter: offload run train.py"
            if name.startswith(("python", "torchrun"))
            else ""
        )
        raise ConfigError(f"there is no script {name!r}{hint}")


def _options_of(arguments: argparse.Namespace) -> dict[str, object]:
    return {name: getattr(arguments, name) for name in ALL_OPTIONS}
