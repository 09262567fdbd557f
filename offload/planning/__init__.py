"""Tells what offloading would save and cost, before the run."""

from collections.abc import Callable

import torch

from offload.paths import Directories
from offload.planning.report import Plan

__all__ = ["Plan", "plan"]


def plan(
    step: Callable[[], torch.Tensor],
    path: Directories = None,
    *,
    memory: int | str | None = None,
    drive_speed: int | str | None = None,
    tbw: float | None = None,
    **options: object,
) -> Plan:
    """Estimates memory, time and drive wear for each way of running `step`, and recommends one.

        print(offload.plan(lambda: model(batch).loss, "/mnt/nvme"))

    `step()` runs a forward on a fixed batch and returns the loss. It is called up to 11 times, and without
    offloading only if that fits. Gradients, module buffers and random generators are left as they were.

    `memory` is what the device has in all, by default what is free now plus the weights. `drive_speed` is in
    bytes a second for each drive, and by default measured. `tbw` is the terabytes that each is rated for.
    `path` and `options` are those of `to_ssd`. Without a `keep`, the plan finds the largest that fits.
    """
    from offload.planning.step import plan_step  # It loads much of torch that training never needs.

    return plan_step(step, path, memory, drive_speed, tbw, options)
