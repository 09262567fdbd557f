"""Times each feature through each way in, beside checkpointing. It runs on the CPU:

    python -m benchmarks.ways_in small
    python -m benchmarks.ways_in large

Each combination has a process, and they take turns, a step at a time. `attach` and `offload run` are
compared with checkpointing in the same loop, and the trainer's flags with checkpointing in the same trainer.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from offload.benchmark.rounds import Estimate, caption, take_turns
from offload.benchmark.training import REUSING_ALLOCATOR
from offload.cli.arguments import run_script, script_parser
from offload.cli.output import print_table, say
from offload.errors import OffloadError
from offload.paths import resolve_directories
from offload.sizes import format_size

PROGRAM = str(Path(__file__).with_name("ways_in_program.py"))
SIZES = {
    "small": {"batch": 3, "length": 200, "layers": 6, "width": 320, "vocabulary": 3000},
    "large": {"batch": 1, "length": 3500, "layers": 3, "width": 320, "vocabulary": 5000},
}
WAYS = ("attach", "trainer", "offload run")
STORED = {"recompute": "all_but_attention"}
FEATURES: dict[str, dict[str, object]] = {
    "auto": {"auto": True},
    "recompute": STORED,
    "tile": STORED | {"tile": True},
    "tile_layers": STORED | {"tile_layers": True},
    "stream_weights": STORED | {"stream_weights": True},
}
WARM_UP_STEPS = 4  # The report watches the first steps.


def command_for(way: str, options: Mapping[str, object], size: str, directory: str) -> list[str]:
    """Without options, the program uses checkpointing."""
    settings = SIZES[size] | {"trainer": way == "trainer", "checkpointing": not options, "dir": directory}
    if way != "offload run":
        return [sys.executable, PROGRAM, json.dumps(settings | {"options": options})]
    flags = [
        f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in options.items()
    ]
    runner = [sys.executable, "-m", "offload", "run", "--no-report", "--dir", directory, *flags]
    return [*runner, PROGRAM, json.dumps(settings | {"options": {}})]


def one_step(process: "subprocess.Popen[str]") -> tuple[float, int]:
    """Returns the step's seconds, and the growth of the peak."""
    assert process.stdin
    assert process.stdout
    print(file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise OffloadError(f"{process.args!r} ended with status {process.wait()}")
    seconds, growth = json.loads(line)
    return seconds, growth


def compare(options: Mapping[str, object], size: str, directory: str, rounds: int) -> list[str]:
    """Returns the step time and the growth of the peak through each way in, over checkpointing's."""
    commands = {way: command_for(way, options, size, directory) for way in WAYS}
    commands |= {f"{way}, checkpointing": command_for(way, {}, size, directory) for way in WAYS[:2]}
    steps: dict[str, list[tuple[float, int]]] = {name: [] for name in commands}
    environment = {"GLIBC_TUNABLES": REUSING_ALLOCATOR} | os.environ
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, command in commands.items():
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
            )
            processes[name] = stack.enter_context(process)
            stack.callback(process.kill)
        for name in take_turns(list(commands), WARM_UP_STEPS + rounds):
            steps[name].append(one_step(processes[name]))

    def cell(way: str) -> str:
        ours, theirs = steps[way], steps.get(f"{way}, checkpointing", steps["attach, checkpointing"])
        times = ([seconds for seconds, _ in each[WARM_UP_STEPS:]] for each in (ours, theirs))
        growth, their_growth = (max(nbytes for _, nbytes in each) for each in (ours, theirs))
        return f"{Estimate.of_ratios(*times).format()}, {growth / their_growth:.2f}"

    seconds, growth = steps["attach, checkpointing"][-1]
    return [*map(cell, WAYS), f"{seconds:.2f} s, {format_size(growth)}"]


def main() -> None:
    parser = script_parser(__doc__, rounds=7)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("--feature", action="append", choices=FEATURES)
    arguments = parser.parse_args()
    directory = resolve_directories(arguments.directories)[0]
    rows = [
        [name, *compare(FEATURES[name], arguments.size, directory, arguments.rounds)]
        for name in arguments.feature or FEATURES
    ]
    say(f"Step time and growth of the peak, over checkpointing's: {caption(arguments.rounds)}")
    print_table(["", *WAYS, "Checkpointing"], rows)


if __name__ == "__main__":
    run_script(main)
