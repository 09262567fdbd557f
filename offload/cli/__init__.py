"""The `offload` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version

from offload.cli import run
from offload.errors import OffloadError

_COMMANDS = {
    "run": "run an unmodified training script with offloading",
    "demo": "train a small language model plainly, with checkpointing and with offload",
    "doctor": "check whether this machine is ready for offloading",
    "bench": "measure the drives, or training against its alternatives",
    "plan": "estimate what offloading would save and cost for a model",
}

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="offload", description="Offload PyTorch's saved activations to SSD."
    )
    parser.add_argument("--version", action="version", version=f"offload {version('offload')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        module = importlib.import_module(f"offload.cli.{name}")
        subparser = commands.add_parser(name, help=summary, description=module.__doc__)
        subparser.set_defaults(run=module.run)
        module.configure(subparser)

    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] != ["run"]:
            arguments = parser.parse_args(words)
            return int(arguments.run(arguments))
        ours, command = run.split_command(words[1:])
        arguments = parser.parse_args(["run", *ours])
        arguments.command = command
        run.prepare(arguments)
    except OffloadError as error:
        print(f"offload: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    # The user's script runs outside the `try`, so its exceptions and Ctrl-C end the process as usual.
    return run.run(arguments)
