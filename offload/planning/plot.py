"""Memory over the step, as a picture."""

from pathlib import Path
from typing import TYPE_CHECKING

from offload.errors import OffloadError
from offload.planning.estimates import Estimate
from offload.planning.report import Plan

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GIB = 1 << 30
_HEADROOM = 1.3


def plot_memory(plan: Plan, path: Path) -> None:
    """One panel for each way of training, all on the same axes."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.8 + 1.2 * len(plan.estimates)), dpi=120, layout="constrained")
    panels = figure.subplots(len(plan.estimates), sharex=True, sharey=True, squeeze=False)[:, 0]
    for axes, estimate in zip(panels, plan.estimates.values(), strict=True):
        _draw(axes, estimate, plan)
    figure.suptitle(f"Estimated memory for {plan.subject}", fontsize="medium", parse_math=False, wrap=True)
    figure.supxlabel("Seconds into the step. The dashed line is what fits.", fontsize="medium")
    figure.supylabel("GiB on the device", fontsize="medium")
    try:
        figure.savefig(path)
    except OSError as error:
        raise OffloadError(f"--plot {path}: {error.strerror}") from error


def _draw(axes: "Axes", estimate: Estimate, plan: Plan) -> None:
    seconds = estimate._memory.seconds
    gibibytes = [nbytes / _GIB for nbytes in estimate._memory.nbytes]
    colour = "C0" if estimate.fits else "C7"
    axes.fill_between(seconds, gibibytes, step="post", color=colour, alpha=0.3, linewidth=0)
    axes.step(seconds, gibibytes, where="post", color=colour, linewidth=0.7)
    axes.axhline(plan.memory_bytes / _GIB, color="C3", linestyle="--", linewidth=1)
    # What doesn't fit can be ten times larger or slower, and would squeeze the rest flat.
    rows = [row for row in plan.estimates.values() if row.fits] or list(plan.estimates.values())
    top = max(plan.memory_bytes, *(row.peak_bytes for row in rows)) / _GIB * _HEADROOM
    axes.set(xlim=(0, max(row.step_seconds for row in rows)), ylim=(0, top))
    verdict = "fits" if estimate.fits else f"too little {estimate.short_of}".replace("ram", "RAM")
    chosen = ", recommended" if estimate.name == plan.recommendation.name else ""
    axes.set_title(
        f"{estimate.name}: {estimate.slowdown:.2f}x, {verdict}{chosen}", loc="left", fontsize="medium"
    )
