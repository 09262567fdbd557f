"""What the process still holds of the engine's: blocks, scratch space and hooks."""

import contextlib
import gc
import os
import weakref
from unittest import mock

import torch

from offload.engine.block import Block
from offload.storage.scratch import Lease


def scratch_files(directory):
    """Paths that lead to this process's unlinked files in `directory`."""
    paths = [f"/proc/self/fd/{descriptor}" for descriptor in os.listdir("/proc/self/fd")]
    return [path for path in paths if os.path.exists(path) and os.readlink(path).startswith(f"{directory}/")]


def scratch_bytes(directory):
    return sum(os.stat(path).st_size for path in scratch_files(directory))


def hooks_are_installed():
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def untangle(error):
    """From Python 3.12, an error that a `contextmanager` swallows forms a cycle with its frames."""
    error.__traceback__ = None


@contextlib.contextmanager
def nothing_left_behind():
    """Every block and lease made inside is gone at the end, with no help from the garbage collector."""
    made = []

    def tracked(cls):
        initialize = cls.__init__

        def initialize_and_track(self, *args, **kwargs):
            made.append(weakref.ref(self))
            initialize(self, *args, **kwargs)

        return mock.patch.object(cls, "__init__", initialize_and_track)

    gc.disable()
    try:
        with tracked(Block), tracked(Lease):
            yield
        if any(reference() for reference in made):
            _clear_autograd_queues()
        assert not (alive := [reference() for reference in made if reference()]), alive
        assert not hooks_are_installed()
    finally:
        gc.enable()


def _clear_autograd_queues():
    """Autograd keeps the last node that it ran, and those that a failed pass left, until the next pass."""
    for device in ["cpu", "cuda"] if torch.cuda.is_initialized() else ["cpu"]:
        torch.ones((), device=device, requires_grad=True).neg().backward()
