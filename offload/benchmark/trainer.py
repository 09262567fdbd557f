"""The training loop of one variant, which measures each of its steps."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.checkpoint import checkpoint

from offload.benchmark import measurements
from offload.benchmark.variants import Traffic, traffic_of, variant_named
from offload.benchmark.workloads import TrainingTask, Workload
from offload.engine.devices import open_device
from offload.engine.machine import synchronize
from offload.model.layers import find_layers
from offload.options import Config


@dataclass(frozen=True)
class Setup:
    """What all variants of a comparison have in common."""

    workload: Workload
    config: Config
    device: torch.device
    dtype: torch.dtype = torch.float32
    threads: int | None = None
    learning_rate: float | None = None
    """AdamW's learning rate. With `None` there is no optimizer, and a step is forward and backward alone."""
    untimed_steps: int = 1
    frozen: bool = False
    """Whether the layers' matrices are frozen, as under LoRA."""
    keeps_first_gradients: bool = False
    """Whether the first step returns its gradients' values, so that they can be compared up to rounding."""
    evaluates: bool = False
    """Whether each untimed step ends with an evaluation, which counts in its peak."""

    @property
    def warm_up_steps(self) -> int:
        # On a GPU the first step runs other kernels than the rest: see `is_deterministic`.
        return max(self.untimed_steps, 2 if self.device.type == "cuda" else 1)

    def is_deterministic(self, step: int) -> bool:
        """A GPU's deterministic kernels are slower, so they run only in steps whose results are compared."""
        return self.device.type == "cpu" or step == 0 or self.learning_rate is not None

    def build_task(self) -> TrainingTask:
        """Gives the model the same weights every time. It sets process-wide state, so call it in a worker."""
        if self.threads is not None:
            torch.set_num_threads(self.threads)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        torch.manual_seed(0)
        with self.device:
            task = self.workload.build()
        task.model.to(self.device, self.dtype).train()
        for layer in find_layers(task.model) if self.frozen else ():
            for weight in layer.parameters():
                weight.requires_grad_(weight.requires_grad and weight.dim() < 2)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # The float32 weights' memory is of more use to the other variants.
        return task

    def draw_batch(self, task: TrainingTask) -> list[torch.Tensor]:
        return [
            part.to(self.device, self.dtype if part.is_floating_point() else None)
            for part in task.draw_batch()
        ]


@dataclass(frozen=True)
class StepResult:
    loss: float
    gradient_digest: str | None
    """Only a deterministic step has one."""
    seconds: float
    peak_bytes: int
    growth_bytes: int
    """How far the peak is above the memory that was in use before the first step."""
    traffic: Traffic
    disk_traffic: measurements.DiskTraffic
    """What Linux counted, which confirms the variant's own count."""
    gradient_values: list[NDArray[np.float32]] | None = None


class Trainer:
    """Builds the task for one variant. Each call trains and measures one step."""

    def __init__(self, setup: Setup, variant: str) -> None:
        self._setup = setup
        self._variant = variant_named(variant)
        self._steps_done = 0
        self._task = setup.build_task()
        model = self._task.model
        self._variant.apply_checkpointing(model)
        self._optimizer = None
        if setup.learning_rate is not None:
            self._optimizer = torch.optim.AdamW(model.parameters(), setup.learning_rate)
        for parameter in model.parameters():
            parameter.sum()  # Weights that are mapped from a file take memory only once they are read.
        # The first checkpoint imports much of torch, which is no part of what a step needs.
        checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
        device = open_device(setup.device)
        self._attachment = self._variant.attach_to(model, setup.config, in_use=device.usage().now)
        self._memory_before = device.usage().now

    def __call__(self) -> StepResult:
        device, model = self._setup.device, self._task.model
        is_deterministic = self._setup.is_deterministic(self._steps_done)
        if device.type == "cuda":
            torch.use_deterministic_algorithms(is_deterministic)
        keeps_gradients = self._setup.keeps_first_gradients and self._steps_done == 0
        torch.manual_seed(self._steps_done)
        self._steps_done += 1
        batch = self._setup.draw_batch(self._task)
        model.zero_grad()
        measurements.reset_peak_memory(device)
        disk_before = measurements.disk_traffic()

        synchronize(device)
        began = time.perf_counter()
        forward_context = self._variant.forward_context(self._setup.config, model)
        traffic_before = traffic_of(self._attachment)
        with forward_context:
            loss = self._task.loss(*batch)
        torch.autograd.backward(loss)
        if self._optimizer is not None:
            self._optimizer.step()
        synchronize(device)
        seconds = time.perf_counter() - began
        if self._setup.evaluates and self._steps_done <= self._setup.warm_up_steps:
            with torch.no_grad():
                self._task.loss(*batch)

        peak, disk = open_device(device).usage().peak, measurements.disk_traffic()
        return StepResult(
            loss=loss.item(),
            gradient_digest=measurements.gradient_digest(model) if is_deterministic else None,
            seconds=seconds,
            peak_bytes=peak,
            growth_bytes=peak - self._memory_before,
            traffic=traffic_of(self._attachment or forward_context).since(traffic_before),
            disk_traffic=measurements.DiskTraffic(
                disk.written - disk_before.written, disk.read - disk_before.read
            ),
            gradient_values=measurements.gradient_values(model) if keeps_gradients else None,
        )
