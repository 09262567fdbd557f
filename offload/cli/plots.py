"""Draws the plots of `demo`, `bench` and `plan`. matplotlib is optional, so it is imported only to draw."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from offload.benchmark.rounds import Estimate, caption
from offload.benchmark.throughput import Measurement
from offload.benchmark.training import VariantResult
from offload.benchmark.variants import variant_named
from offload.cli.arguments import Flags
from offload.errors import ConfigError, OffloadError
from offload.planning import Plan
from offload.sizes import format_size

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARKERS = "osD^vPX*<>"
_GIB = 1 << 30
_HEADROOM = 1.3


def add_plot(parser: Flags) -> None:
    text = "draw a .png, .svg or .pdf too; needs matplotlib"
    parser.add_argument("--plot", type=lambda name: Path(os.path.expanduser(name)), metavar="FILE", help=text)


def check_plot(path: Path) -> None:
    """Raises ConfigError if the plot couldn't be saved, so that a long measurement isn't made in vain."""
    formats = _figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ConfigError(f"--plot {path}: expected a name that ends in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ConfigError(f"--plot {path}: there is no folder {path.parent}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"--plot {path}: can't write a file there")


def plot_demo(runs: Mapping[str, VariantResult], title: str, path: Path) -> None:
    """Draws a bar for each variant's memory, and one for its step time. The keys are the labels."""
    figure = _figure(9, 3.2)
    memory, time = figure.subplots(1, 2, sharey=True)
    colours = ["C0" if variant_named(run.variant).uses_offload else "0.65" for run in runs.values()]
    mebibytes = [run.growth_bytes / 2**20 for run in runs.values()]
    seconds = [Estimate.of(run.seconds).median for run in runs.values()]
    for axes, heading, values, form in (
        (memory, "Peak memory for training", mebibytes, "{:.0f} MiB"),
        (time, "Time for a step", seconds, "{:.2f} s"),
    ):
        axes.bar_label(axes.barh(list(runs), values, color=colours, height=0.65), fmt=form, padding=4)
        axes.set_title(heading, loc="left", fontweight="bold")
        axes.set(xlim=(0, max(values) * _HEADROOM), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(left=False)
    memory.invert_yaxis()
    figure.supxlabel(title, fontsize="small", color="0.35", parse_math=False)
    _save(figure, path)


def plot_training(runs: Sequence[VariantResult], title: str, path: Path) -> None:
    """Plots step time against memory.

    Variants that differ only in `memory` or `checkpoint=N` form a curve.
    """
    figure = _figure(9, 4.5)
    axes = figure.subplots()
    lines: defaultdict[str, list[VariantResult]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.growth_bytes, reverse=True):
        lines[re.sub(r"(memory|checkpoint)=[^,]+", r"\1=…", run.variant)].append(run)
    baseline = runs[0]
    for index, (label, line) in enumerate(lines.items()):
        ratios = [run.time_over(baseline) for run in line]
        growth, medians = [run.growth_bytes / 2**20 for run in line], [ratio.median for ratio in ratios]
        style = _MARKERS[index % len(_MARKERS)] + "-"
        axes.errorbar(growth, medians, _bars(ratios), fmt=style, ms=8, capsize=3, label=label)
    axes.set(xlabel="Growth in peak memory (MiB)", xlim=(0, None))
    axes.set(ylabel=f"Step time over {baseline.variant}\n{caption(len(baseline.seconds))}")
    _finish(figure, axes, title, path)


def plot_throughput(measurements: Sequence[Measurement], title: str, path: Path) -> None:
    figure = _figure(12, 7)
    (write_rate, read_rate), (write_latency, read_latency) = figure.subplots(2, 2, sharex=True, sharey="row")
    colors: dict[object, int] = {}
    for io_setup in dict.fromkeys(measurement.io_setup for measurement in measurements):
        line = sorted(
            (each for each in measurements if each.io_setup == io_setup), key=lambda each: each.size
        )
        color = colors.setdefault((io_setup.timer.name, io_setup.device, io_setup.drives), len(colors))
        style = f"C{color % 10}o{'-' if io_setup.checksum else '--'}"
        for axes, unit, samples in (
            (write_rate, 1e9, [each.write_rates for each in line]),
            (read_rate, 1e9, [each.read_rates for each in line]),
            (write_latency, 1e-3, [each.write_latencies for each in line]),
            (read_latency, 1e-3, [each.read_latencies for each in line]),
        ):
            points = [Estimate.of(sample / unit for sample in point) for point in samples]
            sizes, medians = [each.size for each in line], [point.median for point in points]
            axes.errorbar(sizes, medians, _bars(points), fmt=style, ms=4, capsize=3, label=str(io_setup))
    write_rate.set(title="Write", ylabel="Throughput (GB/s)", ylim=(0, None))
    read_rate.set(title="Read")
    write_latency.set(ylabel="Latency of one tensor (ms)", yscale="log")
    sizes = sorted({measurement.size for measurement in measurements})
    for axes in write_latency, read_latency:
        axes.set(xlabel="Tensor size", xscale="log")
        axes.set_xticks(sizes, [format_size(size) for size in sizes])
        axes.set_xticks([], minor=True)
    _finish(figure, write_rate, title, path)


def plot_memory(plan: Plan, path: Path) -> None:
    """Plots memory over the step, with one panel for each row of the plan, all on the same axes."""
    figure = _figure(9, 0.8 + 1.2 * len(plan.estimates))
    panels = figure.subplots(len(plan.estimates), sharex=True, sharey=True, squeeze=False)[:, 0]
    for axes, name in zip(panels, plan.estimates, strict=True):
        _draw_memory(axes, plan, name)
    figure.suptitle(f"Estimated memory for {plan.subject}", fontsize="medium", parse_math=False, wrap=True)
    figure.supxlabel("Seconds into the step. The dashed line is what fits.", fontsize="medium")
    figure.supylabel("GiB on the device", fontsize="medium")
    _save(figure, path)


def _draw_memory(axes: "Axes", plan: Plan, name: str) -> None:
    estimate = plan.estimates[name]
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
    chosen = ", recommended" if name == plan.recommendation.name else ""
    axes.set_title(f"{name}: {estimate.slowdown:.2f}x, {verdict}{chosen}", loc="left", fontsize="medium")


def _figure(width: float = 1, height: float = 1) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise OffloadError(f"--plot needs matplotlib ({error}): pip install matplotlib") from error
    return Figure(figsize=(width, height), dpi=120, layout="constrained")


def _bars(estimates: Iterable[Estimate]) -> list[tuple[float, ...]]:
    return list(zip(*((median - low, high - median) for median, low, high in estimates), strict=True))


def _finish(figure: "Figure", labelled: "Axes", title: str, path: Path) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.suptitle(title, fontsize="medium", parse_math=False)
    figure.legend(*labelled.get_legend_handles_labels(), loc="outside right center", frameon=False)
    _save(figure, path)


def _save(figure: "Figure", path: Path) -> None:
    try:
        figure.savefig(path)
    except OSError as error:
        raise OffloadError(f"--plot {path}: {error.strerror}") from error
