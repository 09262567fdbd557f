"""Ctrl-C, the garbage collector and signal handlers strike at every line that the hooks run."""

import collections
import linecache
import os
import random
import sys

import pytest
import torch

import offload
from offload.api.offloader import Offloader
from offload.engine.devices import CudaDevice, Device
from tests.harness.leaks import nothing_left_behind
from tests.harness.steps import SAVED, Step

PACKAGE = os.path.dirname(offload.__file__)
ROUNDS = int(os.environ.get("INTERRUPT_ROUNDS", "1"))


class Tracer:
    """Counts the visits to each line of the package, and calls `strike` before one of them."""

    def __init__(self, line=None, visit=None, strike=None):
        self.visits = collections.Counter()
        self._target, self._strike = (line, visit), strike

    def __enter__(self):
        self._previous = sys.gettrace()
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *_):
        sys.settrace(self._previous)

    def _on_call(self, frame, event, argument):
        # No `with` statement can protect the edges of a context manager that is written in Python.
        edges = (Offloader.__enter__.__code__, Offloader.__exit__.__code__)
        return (
            self._on_line
            if frame.f_code.co_filename.startswith(PACKAGE) and frame.f_code not in edges
            else None
        )

    def _on_line(self, frame, event, argument):
        line = frame.f_code.co_filename, frame.f_lineno
        # Python comes back to a `with` line to leave the block, and takes no signal on the way.
        if event == "line" and not linecache.getline(*line).lstrip().startswith("with "):
            self.visits[line] += 1
            if (line, self.visits[line]) == self._target:
                self._strike()
        return self._on_line


@pytest.fixture
def ssd(tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "window", 0)
    monkeypatch.setattr(CudaDevice, "window", 0)
    # Otherwise a GPU's unpack hooks would run on a thread that isn't traced.
    with torch.autograd.set_multithreading_enabled(False):
        yield offload.to_ssd(tmp_path, min_bytes=0)


def busy_step(step, ssd, losses):
    """Waits, flushes, reads, writes again what was read, recalls writes, and drops a graph."""
    losses.append(step.forward(ssd))
    step.backward(losses[-1], retain_graph=True)
    with ssd:
        shared = step.x.exp()
        dropped = shared * shared * step.x
    del shared, dropped
    step.backward(step.forward(ssd, flush=False))


def targets(step, ssd, count=None):
    """One random visit to each line of a busy step, or to `count` of its lines."""
    for _ in range(3):  # Past the first steps, which run lines that no later one does.
        busy_step(step, ssd, [])
    with Tracer() as tracer:
        busy_step(step, ssd, [])
    assert len(tracer.visits) > 200
    rng = random.Random(0)
    chosen = [(line, rng.randint(1, visits)) for line, visits in sorted(tracer.visits.items()) * ROUNDS]
    return rng.sample(chosen, count * ROUNDS) if count else chosen


def press_ctrl_c():
    raise KeyboardInterrupt


def interrupt_and_recover(step, ssd, line, visit):
    """Returns whether that visit happened."""
    print("interrupting", line, visit)
    interrupted = False
    with nothing_left_behind():
        losses = [step.forward(ssd)]
        try:
            with Tracer(line, visit, press_ctrl_c):
                busy_step(step, ssd, losses)
        except KeyboardInterrupt:
            interrupted = True
        ssd.flush()
        while losses:
            step.backward(losses.pop())
    return interrupted


def check_ctrl_c(step, ssd, count=None):
    chosen = targets(step, ssd, count)
    # The drive's timing decides whether some visits happen.
    interrupted = sum(
        interrupt_and_recover(step, ssd, line, visit) or interrupt_and_recover(step, ssd, line, 1)
        for line, visit in chosen
    )
    assert interrupted > 0.7 * len(chosen)
    assert step.run(ssd) == SAVED


@pytest.mark.slow
def test_ctrl_c_at_any_line_spoils_no_graph(ssd):
    check_ctrl_c(Step(), ssd)


def test_ctrl_c_at_any_line_spoils_no_graph_on_cuda(plain_cuda, ssd):
    check_ctrl_c(Step(plain_cuda), ssd, count=25)


@pytest.mark.slow
def test_a_graph_can_die_and_stats_can_be_read_at_any_line(ssd):
    step, doomed = Step(), []

    def strike():
        doomed.clear()
        assert ssd.stats.bytes_written > 0

    for line, visit in targets(step, ssd, count=100):
        doomed += [step.forward(ssd), step.forward(ssd, flush=False)]
        with Tracer(line, visit, strike):
            busy_step(step, ssd, [])
        doomed.clear()
    assert step.run(ssd) == SAVED
