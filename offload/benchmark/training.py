"""Trains several variants side by side. Each has its own process, and they take turns, a step at a time."""

import contextlib
import functools
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from offload._native import heap_hoards_freed_memory
from offload.benchmark.rounds import Estimate, take_turns
from offload.benchmark.trainer import Setup, StepResult, Trainer
from offload.benchmark.variants import Traffic
from offload.benchmark.worker import OutOfMemory, Worker

# Deterministic matrix products on a GPU need a fixed workspace.
_ENVIRONMENT = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}

# glibc's caches of small blocks keep torch's aligned blocks from being reused, so the heap grows far beyond
# what tensors take. Without them, and with freed memory kept, it behaves much as a GPU's allocator does.
REUSING_ALLOCATOR = (
    "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
    ":glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=4294967296"
)

_TARGET_MARGIN = 1.03


@dataclass
class VariantResult:
    """The steps that one variant has trained."""

    variant: str
    setup: Setup
    steps: list[StepResult] = field(default_factory=list)
    failure: OutOfMemory | None = None
    """Running out of memory is a result, and the other variants carry on."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """The variables that chose its allocator."""

    @property
    def timed_steps(self) -> list[StepResult]:
        return self.steps[self.setup.warm_up_steps :]

    @property
    def _steps_for_memory(self) -> list[StepResult]:
        # A GPU warms up on other kernels, which have other workspaces. On the CPU every step counts.
        return self.timed_steps if self.setup.device.type == "cuda" else self.steps

    @property
    def seconds(self) -> list[float]:
        return [step.seconds for step in self.timed_steps]

    @property
    def peak_bytes(self) -> int:
        return max(step.peak_bytes for step in self._steps_for_memory)

    @property
    def growth_bytes(self) -> int:
        return max(step.growth_bytes for step in self._steps_for_memory)

    @property
    def traffic_per_step(self) -> Traffic:
        """The median of each count."""
        counts = zip(*(step.traffic for step in self.timed_steps or self.steps), strict=True)
        return Traffic._make(None if None in each else statistics.median_low(each) for each in counts)

    def time_over(self, baseline: "VariantResult") -> Estimate:
        return Estimate.of_ratios(self.seconds, baseline.seconds)

    def has_gradients_of(self, baseline: "VariantResult") -> bool:
        pairs = zip(self.steps, baseline.steps, strict=True)
        return all(ours.gradient_digest == theirs.gradient_digest for ours, theirs in pairs)

    def gradient_error(self, baseline: "VariantResult") -> float:
        """Returns the largest relative error of any weight's gradient in the first step."""
        ours, theirs = self.steps[0].gradient_values, baseline.steps[0].gradient_values
        assert ours is not None
        assert theirs is not None
        if len(ours) != len(theirs):
            return np.inf
        pairs = zip(ours, theirs, strict=True)
        return float(np.max([np.linalg.norm(got - exact) / np.linalg.norm(exact) for got, exact in pairs]))


def allocator_settings(setup: Setup) -> dict[str, str]:
    """Returns the variables that make glibc reuse freed blocks, unless the user has chosen an allocator."""
    is_chosen = "GLIBC_TUNABLES" in os.environ or not heap_hoards_freed_memory()
    return {} if is_chosen or setup.device.type != "cpu" else {"GLIBC_TUNABLES": REUSING_ALLOCATOR}


def compare(
    setup: Setup,
    variants: Sequence[str],
    rounds: int,
    advance: Callable[[str], None],
    environment: Mapping[str, str] | None = None,
) -> list[VariantResult]:
    """Calls `advance` after each step. If `environment` is given, it replaces the `allocator_settings`."""
    environment = allocator_settings(setup) if environment is None else environment
    runs = [VariantResult(variant, setup, environment=environment) for variant in variants]
    with contextlib.ExitStack() as stack:
        workers: dict[str, Worker[StepResult]] = {}
        for variant in variants:
            build = functools.partial(Trainer, setup, variant)
            workers[variant] = stack.enter_context(Worker(variant, build, _ENVIRONMENT | dict(environment)))
        for worker in workers.values():
            worker.wait_until_built()
        for run in take_turns(runs, setup.warm_up_steps + rounds):
            advance(f"{run.variant}: {_train_one_step(run, workers[run.variant])}")
    return runs


def _train_one_step(run: VariantResult, worker: Worker[StepResult]) -> str:
    if run.failure is None:
        try:
            run.steps.append(worker())
        except OutOfMemory as error:
            run.failure = error
            worker.close()
    return "out of memory" if run.failure else f"step {len(run.steps)}, loss {run.steps[-1].loss:.4f}"


def targets_between(lowest: int, highest: int, count: int = 5) -> list[str]:
    """Returns evenly spaced values for `memory`, with a margin for the noise between processes' peaks."""
    lowest, highest = sorted(int(_TARGET_MARGIN * nbytes) for nbytes in (lowest, highest))
    sizes = (lowest + (highest - lowest) * index // (count - 1) for index in range(count))
    return list(dict.fromkeys(f"{(size >> 20) + 1}MiB" for size in sizes))
