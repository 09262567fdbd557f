"""Prints the harness's libraries for LD_PRELOAD. With all of them loaded, no test is sent to a child."""

import sys

from tests.harness import faults, machine, preload, standin

environment = faults.environment({})
if machine.uses_standin():
    # Its streams and events work through atomics, which TSan sees only in code that was built for it.
    if sys.argv[1:] == ["thread"]:
        preload.COMPILER += ("-fsanitize=thread", "-O0")
    environment = standin.environment(environment)
print(environment["LD_PRELOAD"])
