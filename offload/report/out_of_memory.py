"""Adds a note to an out-of-memory error: where the step was, what the memory held, and what would help.

The error stays the same object, so its type and message are what trainers such as accelerate look for when
they retry with a smaller batch. Python prints the note below the traceback.
"""

import contextlib
import re
import traceback

import torch
from torch import nn

from offload._torch.modules import calling_modules
from offload.report.report import WHEN, Report, describe_parts
from offload.sizes import format_size, parse_size

_PREFIX = "offload: The step ran out of memory"
# The CPU's allocator raises a plain RuntimeError.
_CPU_MESSAGE = "DefaultCPUAllocator: can't allocate memory"
_REQUEST = re.compile(r"tried to allocate ([\d.]+ (?:bytes|[KMG]iB))", re.IGNORECASE)


def needs_note(error: BaseException) -> bool:
    """Returns whether this is an out-of-memory error that no run has explained yet."""
    is_out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        type(error) is RuntimeError and _CPU_MESSAGE in str(error)
    )
    return is_out_of_memory and not any(note.startswith(_PREFIX) for note in getattr(error, "__notes__", ()))


def requested_bytes(error: BaseException) -> int:
    """Returns the size of the allocation that failed, or 0 if the message doesn't give it."""
    with contextlib.suppress(ValueError):  # An absurd size must not replace the user's error with ours.
        if request := _REQUEST.search(str(error)):
            return parse_size(request[1])
    return 0


def failing_modules(error: BaseException) -> list[nn.Module]:
    """Returns the modules whose calls led to the error, innermost first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return calling_modules(frames[-1] if frames else None)


def is_in_optimizer(error: BaseException) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__") == torch.optim.Optimizer.__module__ for frame in frames)


def add_note(error: BaseException, report: Report, modules: list[nn.Module]) -> None:
    """`report` describes the moment of the error, with the failed allocation as part of its peak."""
    names = {module: name for name, module in modules[-1].named_modules()} if modules else {}
    inside = f", in {names.get(modules[0]) or type(modules[0]).__name__}" if modules else ""
    error.add_note(
        f"{_PREFIX} {WHEN[report.peak_phase]}{inside}. With the failed allocation it needed "
        f"{format_size(report.peak_bytes)} on {report.device}: {describe_parts(report.peak_parts)}.\n"
        f"offload: {report.advice}"
    )
