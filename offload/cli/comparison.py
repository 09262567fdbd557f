"""Training several variants, and the outcome as a table or as JSON."""

from collections.abc import Mapping, Sequence

from offload.benchmark.rounds import Estimate, caption, summarize
from offload.benchmark.trainer import Setup
from offload.benchmark.training import Run, allocator_settings, compare
from offload.benchmark.variants import variant_named
from offload.cli.output import format_seconds, print_table, progress, say
from offload.errors import OffloadError
from offload.sizes import format_size


def train(
    setup: Setup,
    variants: Sequence[str],
    rounds: int,
    title: str = "Training",
    environment: Mapping[str, str] | None = None,
    may_run_out: bool = False,
) -> list[Run]:
    """`compare`, with progress shown. A variant that runs out of memory raises, unless `may_run_out`."""
    with progress(title, len(variants) * (setup.warm_up_steps + rounds)) as advance:
        runs = compare(setup, variants, rounds, advance, environment)
    for run in runs:
        if run.failure is not None and not may_run_out:
            raise run.failure
    return runs


class Comparison:
    """Ratios are to the first variant that finished."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        self.finished = [run for run in runs if run.failure is None]
        if not self.finished:
            raise OffloadError(f"no variant finished: {runs[0].failure}")
        self._baseline = self.finished[0]

    def print(self) -> None:
        headers = ["", "Peak", "Growth", "Ratio", "Written", "Read", "Gradients"]
        print_table(headers, map(self._memory_row, self.finished))
        print_table(["", "Step time ms", "Ratio", "Stall"], map(self._time_row, self.finished))
        say(f"Bytes are per step. Times are {caption(len(self._baseline.seconds))}.")
        if allocator_settings(self._baseline.setup):
            say("Every variant ran with glibc set to reuse freed blocks. GLIBC_TUNABLES= turns that off.")
        for run in self._runs:
            if run.failure is not None:
                say(f"{run.variant} did not finish: {run.failure}", style="yellow")
            elif _should_write(run) and not run.bytes_written_per_step:
                say(
                    f"{run.variant} wrote nothing, so its figures say nothing about the drive.",
                    style="yellow",
                )

    def as_json(self) -> dict[str, object]:
        return {"baseline": self._baseline.variant, "results": [self._as_json(run) for run in self._runs]}

    def check(self) -> None:
        """Raises if offloading changed a gradient. What the alternatives do to them is only reported."""
        for run in self.finished:
            if variant_named(run.variant).is_ours and self._has_equal_gradients(run) is False:
                reference = self._reference_for(run).variant
                raise OffloadError(f"the gradients of {run.variant} differ from those of {reference}")

    def _reference_for(self, run: Run) -> Run:
        """Recomputing can round differently, so a variant that adds to checkpointing answers to that."""
        variant = variant_named(run.variant)
        twin = "checkpoint" if variant.checkpointed and run.variant != "checkpoint" else "plain"
        return next((other for other in self.finished if other.variant == twin), self._baseline)

    def _has_equal_gradients(self, run: Run) -> bool | None:
        """`None` if there is nothing to compare with. Tiles sum in another order, and round differently."""
        reference = self._reference_for(run)
        return (
            None
            if reference is run or _tile_of(run) != _tile_of(reference)
            else run.has_gradients_of(reference)
        )

    def _memory_row(self, run: Run) -> list[str]:
        growth = self._baseline.growth_bytes
        return [
            run.variant,
            format_size(run.peak_bytes),
            format_size(run.growth_bytes),
            f"{run.growth_bytes / growth:.2f}" if growth > 0 else "-",
            format_size(run.bytes_written_per_step),
            format_size(run.bytes_read_per_step),
            {None: "-", True: "equal", False: "DIFFERENT"}[self._has_equal_gradients(run)],
        ]

    def _time_row(self, run: Run) -> list[str]:
        stall = run.stall_seconds_per_step
        return [
            run.variant,
            Estimate.of(run.seconds).format(".1f", unit=1e-3),
            "1.00" if run is self._baseline else run.time_over(self._baseline).format(),
            "-" if stall is None else format_seconds(stall),
        ]

    def _as_json(self, run: Run) -> dict[str, object]:
        if run.failure is not None:
            return {"variant": run.variant, "error": str(run.failure)}
        return {
            "variant": run.variant,
            "error": None,
            "peak_bytes": run.peak_bytes,
            "growth_bytes": run.growth_bytes,
            "step_seconds": summarize(run.seconds),
            "step_ratio": run.time_over(self._baseline)._asdict(),
            "stall_seconds": run.stall_seconds_per_step,
            "bytes_written": run.bytes_written_per_step,
            "bytes_read": run.bytes_read_per_step,
            "gradients_equal": self._has_equal_gradients(run),
        }


def _should_write(run: Run) -> bool:
    variant = variant_named(run.variant)
    return variant.uses_disk and not variant.has_target


def _tile_of(run: Run) -> bool | int:
    return variant_named(run.variant).for_model(run.setup.config).tile
