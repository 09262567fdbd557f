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

    Gradients, module buffers and random generators are left as they were.

    Args:
        step: Runs a forward on a fixed batch and returns the loss. It is called up to about 35 times, and
            without offloading only if that fits.
        path: As for `to_ssd`.
        memory: What the device has in all. By default, what is free now plus the weights.
        drive_speed: Of each drive, such as "3GB/s". By default it is measured.
        tbw: The terabytes that each drive is rated to write.
        **options: Those of `attach`. Without a `keep`, the plan finds the largest that fits. A level for
            `recompute` leaves out the other levels, and `tile` applies to the rows for `recompute`.
    """
    from offload.planning.step import plan_step  # It loads much of torch that training never needs.

    return plan_step(step, path, memory, drive_speed, tbw, options)
