"""The process-wide hooks through which a run hears of what happens outside its `with` block and its layers.

They are installed once, when they are first needed, and stay. They hold the runs weakly.
"""

import functools
import sys
import weakref
from types import TracebackType
from typing import Protocol

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from offload._torch.autograd import current_backward, observe_backward_errors
from offload._torch.dispatch import never_compiled
from offload.model.layer_call import current
from offload.report import out_of_memory
from offload.report.report import Phase


class WatchedRun(Protocol):
    def step_failed(self, error: BaseException, phase: Phase) -> None: ...

    def optimizer_stepped(self, optimizer: Optimizer) -> None: ...


awaiting_backward: weakref.WeakSet[WatchedRun] = weakref.WeakSet()
"""The run of the latest forward pass, until its backward ends."""
awaiting_optimizer: weakref.WeakSet[WatchedRun] = weakref.WeakSet()
"""The runs whose report still wants to hear of the optimizer's step."""


def await_backward(run: WatchedRun) -> None:
    _watch_errors()
    awaiting_backward.clear()
    awaiting_backward.add(run)


def await_optimizer(run: WatchedRun) -> None:
    _watch_optimizers()
    awaiting_optimizer.add(run)


@functools.cache
def _watch_optimizers() -> None:
    @never_compiled
    def after_step(optimizer: Optimizer, *_: object) -> None:
        for run in list(awaiting_optimizer):
            run.optimizer_stepped(optimizer)

    register_optimizer_step_post_hook(after_step)


@functools.cache
def _watch_errors() -> None:
    """Tells the latest forward's run of an error in backward, or of an uncaught one before or after it."""

    def backward_failed(error: BaseException) -> None:
        # A backward inside a layer or inside another backward leaves the error to the outer pass.
        if current_backward() == -1 and current.layer_call is None:
            for run in list(awaiting_backward):
                run.step_failed(error, "backward")

    def print_uncaught(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        # None of our code is on the stack of an optimizer or of a loss outside the model, so their errors
        # are seen only here.
        if out_of_memory.needs_note(error):
            in_optimizer = out_of_memory.is_in_optimizer(error)
            for run in list(awaiting_optimizer if in_optimizer else awaiting_backward):
                run.step_failed(error, "optimizer" if in_optimizer else "forward")
        previous_hook(kind, error, traceback)

    observe_backward_errors(backward_failed)
    previous_hook, sys.excepthook = sys.excepthook, print_uncaught
