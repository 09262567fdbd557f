"""The planner, which tells before a run what offloading would save and cost. It works in four stages:

- Record one step's trace in each mode: `profile.py` on a real step, or `meta_tracer.py` without weights.
- Decide what is streamed and tiled, in the order of `auto=True` (`savings.py`).
- Replay each trace to the engine's own scheduler, on a simulated device and drive (`replay.py`).
- Turn the results into rows (`estimates.py`), and recommend one (`advice.py`).
"""

from collections.abc import Callable

import torch

from offload.options import File, Layers, Size, Switch, explains_unknown_keywords, given_options
from offload.paths import Directories
from offload.planning.report import Plan

__all__ = ["Plan", "plan"]


@explains_unknown_keywords
def plan(
    step: Callable[[], torch.Tensor],
    path: Directories = None,
    *,
    auto: Switch = None,
    memory: Size = None,
    drive_speed: Size = None,
    tbw: float | None = None,
    recompute: str | None = None,
    tile: Switch | int = None,
    tile_layers: Switch = None,
    layers: Layers = None,
    stream_weights: Switch = None,
    keep: Size = None,
    host: Size = None,
    disk: Size = None,
    min_bytes: Size = None,
    backend: str | None = None,
    checksum: Switch = None,
    max_write_rate: Size = None,
    trace: File = None,
    enabled: Switch = None,
) -> Plan:
    """Estimates memory, time and drive wear for each way of running `step`, and recommends one.

        print(offload.plan(lambda: model(batch).loss, "/mnt/nvme"))

    Gradients, module buffers and random generators are left as they were.

    Args:
        step: Runs a forward on a fixed batch and returns the loss. It is called up to about 50 times, and
            without offloading only if that fits.
        path: As for `to_ssd`.
        memory: What the device has in all. By default, what is free now plus the weights.
        drive_speed: Of each drive, such as "3GB/s". By default it is measured.
        tbw: The terabytes that each drive is rated to write.
        recompute: A level leaves out the other levels.
        auto: By default the plan streams weights and tiles where `auto=True` would. False turns that off.
        tile, tile_layers, layers, stream_weights: As for `attach`. They apply to the rows for `recompute`.
        keep: As for `to_ssd`. By default the plan finds the largest that fits.
        host, disk, min_bytes, backend, checksum, max_write_rate, trace, enabled: As for `to_ssd`.

    Returns:
        An estimate for each way to run the step, and the one that is recommended.

    Raises:
        ConfigError: An option is wrong, or `step` is no function.
        OffloadError: `step` doesn't return a loss, or the drives can't be measured.
    """
    options = given_options(locals() | {"memory": None})  # Here it means all of the device's, not a target.

    from offload.planning.step import plan_step  # It loads much of torch that training never needs.

    return plan_step(step, path, memory, drive_speed, tbw, options)
