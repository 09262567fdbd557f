"""The `offload` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version

from offload.cli import run
from offload.cli.help import add_command, add_examples
from offload.errors import OffloadError

_COMMANDS = {
    "run": "run an unmodified training script with offloading",
    "plan": "tell whether a model and a length fit on a GPU, and at what cost",
    "demo": "train a small language model plainly, with checkpointing and with offload",
    "doctor": "check whether this machine is ready for offloading",
    "bench": "measure the drives, or training against its alternatives",
}

_INTERRUPTED = 130


def make_parser() -> argparse.ArgumentParser:
    description = "Fits PyTorch training into less memory, with an SSD, recomputation and tiles."
    parser = argparse.ArgumentParser(prog="offload", description=description)
    add_examples(parser)
    parser.add_argument("--version", action="version", version=f"offload {version('offload')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        module = importlib.import_module(f"offload.cli.{name}")
        subparser = add_command(commands, name, summary, module.__doc__)
        subparser.set_defaults(run=module.run)
        module.configure(subparser)
    return parser


def parse_command_line(words: Sequence[str]) -> argparse.Namespace:
    if list(words[:1]) != ["run"]:
        return make_parser().parse_args(words)
    ours, command = run.split_command(words[1:])
    arguments = make_parser().parse_args(["run", *ours])
    arguments.command = command
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = parse_command_line(sys.argv[1:] if argv is None else argv)
        if "command" not in arguments:  # Only `run` has one.
            return int(arguments.run(arguments))
        run.prepare(arguments)
    except OffloadError as error:
        print(f"offload: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    # The user's script runs outside the `try`, so its exceptions and Ctrl-C end the process as usual.
    return run.run(arguments)
