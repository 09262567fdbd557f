"""What this machine offers the CUDA tests, and the environment that gives a process its preloads."""

import functools
import os
from typing import NamedTuple

import pytest
import torch

from tests.harness import faults, standin


class Preloads(NamedTuple):
    standin: bool = False
    faults: bool = False

    def are_loaded(self) -> bool:
        return (standin.is_loaded() or not self.standin) and (faults.is_loaded() or not self.faults)

    def environment(self) -> dict[str, str]:
        environment = dict(os.environ)
        if self.faults:
            environment = faults.environment(environment)
        if self.standin:
            environment = standin.environment(environment)
        return environment


@functools.cache
def has_gpu() -> bool:
    return not standin.is_loaded() and torch.cuda.is_available()


@functools.cache
def uses_standin() -> bool:
    return not has_gpu() and standin.why_unavailable() is None


def require_cuda() -> None:
    """Skip the test if there is neither a GPU nor the stand-in. In CI that would hide too much, so fail."""
    if has_gpu() or uses_standin():
        return
    reason = f"there is no GPU, and {standin.why_unavailable()}"
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"CI must run the CUDA tests, but {reason}", pytrace=False)
    pytest.skip(reason)


def require_standin() -> None:
    if has_gpu():
        pytest.skip("needs the CUDA stand-in's controls, and this run uses a real GPU")
    require_cuda()
