"""Trains a small language model plainly, with checkpointing and with offload, and compares the results."""

import argparse
import math
import statistics
from collections.abc import Mapping

from offload.benchmark.trainer import Setup
from offload.benchmark.training import VariantResult, allocator_settings
from offload.benchmark.workloads import BuiltInTransformer
from offload.cli.arguments import DIRECTORY_HELP, add_rounds
from offload.cli.comparison import train
from offload.cli.output import format_seconds, print_table, say
from offload.cli.plots import add_plot, check_plot, plot_demo
from offload.engine.machine import best_device, describe_device, require_space
from offload.errors import OffloadError
from offload.options import Config
from offload.sizes import format_size

# The vocabulary and the context are both 32 times the hidden size, about as in Llama 3.1 8B.
_WORKLOAD = BuiltInTransformer(batch=1, length=4096, layers=4, width=128, words=4096)
_PLAIN, _CHECKPOINTING, _EXACT, _AUTO = (
    "plain training",
    "checkpointing",
    "offload, exact",
    "offload, auto=True",
)
# What `auto=True` may add to the process's memory. The logits alone take 64 MiB, and a loss three times that.
_ROOM = 160 << 20
_VARIANTS = {
    _PLAIN: "plain",
    _CHECKPOINTING: "checkpoint",
    _EXACT: "recompute=all_but_attention",
    _AUTO: f"auto=true,memory=+{_ROOM >> 20}MiB",
}
_IDENTICAL, _ROUNDED, _DIFFERENT = "identical", "equal to rounding", "DIFFERENT"
_TOLERANCE = 1e-4
# Training amplifies any difference in rounding, so later losses drift apart.
_STEPS_WITHIN_TOLERANCE = 6
_SCRATCH_BYTES = 1 << 30
_BAR_WIDTH = 30


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", nargs="?", metavar="DIR", help=DIRECTORY_HELP)
    add_rounds(parser, default=3)
    add_plot(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.plot:
        check_plot(arguments.plot)
    config = Config.parse(arguments.directory, {})
    setup = Setup(_WORKLOAD, config, best_device(), learning_rate=2e-3, keeps_first_gradients=True)
    require_space(config.directories, _SCRATCH_BYTES)
    subject = (
        f"A {_WORKLOAD.layers}-layer transformer with {_WORKLOAD.words:,} words, "
        f"on {_WORKLOAD.length:,} tokens at a time, on {describe_device(setup.device)}"
    )
    _introduce(subject, setup)
    runs = dict(zip(_VARIANTS, train(setup, list(_VARIANTS.values()), arguments.rounds), strict=True))

    results = {name: _compare(run, runs[_PLAIN]) for name, run in runs.items() if name != _PLAIN}
    headers = ["", "Results", "Last loss", "Memory", "Step time", "To the drive"]
    print_table(headers, ([name, results.get(name, ""), *_figures(runs[name])] for name in runs), labels=2)
    _check(runs, results)
    _conclude(runs, results)
    if arguments.plot:
        labels = {f"{name}\n({results[name]})" if name in results else name: runs[name] for name in runs}
        plot_demo(labels, f"{subject}. Medians of {arguments.rounds} steps.", arguments.plot)
    return 0


def _introduce(subject: str, setup: Setup) -> None:
    say(f"{subject}.")
    say("It learns Python's language reference in four ways, which take turns. Two of them are ours:")
    call = f"offload.attach(model, {setup.config.directories[0]!r}"
    say(f"  {_EXACT:<20}{call}, recompute='all_but_attention')")
    say(f"  {_AUTO:<20}{call}, auto=True, memory=...), with {format_size(_ROOM)} to train in")
    if allocator_settings(setup):
        say("In all four, glibc is set to reuse freed blocks.")


def _figures(run: VariantResult) -> list[str]:
    return [
        f"{run.steps[-1].loss:.7f}",
        format_size(run.growth_bytes),
        format_seconds(statistics.median(run.seconds)),
        format_size(run.traffic_per_step.bytes_written),
    ]


def _compare(run: VariantResult, plain: VariantResult) -> str:
    losses = [(step.loss, exact.loss) for step, exact in zip(run.steps, plain.steps, strict=True)]
    if run.has_gradients_of(plain) and all(loss == exact for loss, exact in losses):
        return _IDENTICAL
    is_close = all(math.isclose(*pair, rel_tol=_TOLERANCE) for pair in losses[:_STEPS_WITHIN_TOLERANCE])
    return _ROUNDED if is_close and run.gradient_error(plain) <= _TOLERANCE else _DIFFERENT


def _check(runs: Mapping[str, VariantResult], results: Mapping[str, str]) -> None:
    if results[_EXACT] != _IDENTICAL:
        raise OffloadError(f"the losses or gradients of {_EXACT!r} are not those of plain training")
    if results[_AUTO] == _DIFFERENT:
        raise OffloadError(f"the losses or gradients of {_AUTO!r} differ by more than rounding")
    # After its first step, `auto=True` writes only what doesn't fit.
    moved = runs[_EXACT].traffic_per_step, runs[_AUTO].steps[0].traffic
    if not all((each.bytes_written and each.bytes_read) or each.bytes_to_ram for each in moved):
        raise OffloadError("nothing was offloaded: see any warning above, and check the OFFLOAD_* variables")


def _conclude(runs: Mapping[str, VariantResult], results: Mapping[str, str]) -> None:
    plain, checkpointed = runs[_PLAIN], runs[_CHECKPOINTING]
    memory = {name: run.growth_bytes / checkpointed.growth_bytes for name, run in runs.items()}
    time = {name: run.time_over(checkpointed).median for name, run in runs.items()}
    _draw("Peak memory for training", memory)
    _draw("Step time", time)
    evidence = {
        _IDENTICAL: f"Its losses and gradients are identical, bit for bit, in all {len(plain.steps)} steps.",
        _ROUNDED: f"Its first gradients differ by {runs[_AUTO].gradient_error(plain):.0e} of their norm.",
    }
    for name in _EXACT, _AUTO:
        verdict = (
            f"{name} took {memory[name]:.0%} of checkpointing's memory and {time[name]:.0%} of its time."
        )
        say(f"{verdict}\n  {evidence[results[name]]}", style="green")
    verdicts = (
        f"{name} {'fits' if runs[name].growth_bytes <= _ROOM else 'does not fit'}"
        for name in (_CHECKPOINTING, _AUTO)
    )
    say(f"In {format_size(_ROOM)}, {', and '.join(verdicts)}.", style="bold")
    if results[_AUTO] == _ROUNDED:
        say("The logits make the peak, and only tiles shrink them. That is why auto=True turned tiles on.")
    if plain.setup.device.type == "cuda":
        say("On so small a model a GPU outruns any drive. See `offload plan` for a large one.")


def _draw(title: str, ratios: Mapping[str, float]) -> None:
    """Prints a bar chart as text, which needs no plotting library."""
    say(f"{title}, over checkpointing's", style="bold")
    for name, ratio in ratios.items():
        bar = "#" * round(_BAR_WIDTH * ratio / max(ratios.values()))
        say(f"  {name:<20}{bar:<{_BAR_WIDTH}} {ratio:.2f}")
    say()
