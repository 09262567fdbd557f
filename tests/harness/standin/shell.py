"""`python -m tests.harness.standin.shell COMMAND...` gives a command and its children the stand-in."""

import os
import sys
from pathlib import Path

from tests.harness import standin


def replace_process(command: list[str]) -> None:
    environment = standin.environment()
    environment["PYTHONPATH"] = f"{Path(__file__).parent / 'site'}:{environment['PYTHONPATH']}"
    os.execvpe(command[0], command, environment)


if __name__ == "__main__":
    replace_process(sys.argv[1:])
