"""`python -m tests.harness.standin (SCRIPT | -m MODULE | -c CODE) [ARGUMENTS]` with kernels simulated.

The process must have been started with `standin.environment()`.
"""

import runpy
import sys

from tests.harness import standin


def run(arguments: list[str]) -> None:
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case [script, *_]:
            sys.argv = arguments
            runpy.run_path(script, run_name="__main__")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    standin.simulate_kernels()
    try:
        run(sys.argv[1:])
    finally:
        standin.reset()
