"""Trains several variants with progress shown, and presents the results as tables or as JSON."""

from collections.abc import Mapping, Sequence

from offload.benchmark.rounds import Estimate, caption, summarize
from offload.benchmark.trainer import Setup
from offload.benchmark.training import VariantResult, compare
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
) -> list[VariantResult]:
    """Runs `compare` and shows its progress. A variant out of memory raises, unless `may_run_out`."""
    with progress(title, len(variants) * (setup.warm_up_steps + rounds)) as advance:
        runs = compare(setup, variants, rounds, advance, environment)
    for run in runs:
        if run.failure is not None and not may_run_out:
            raise run.failure
    return runs


class Comparison:
    """The results of all variants. Ratios are to the first variant that finished."""

    def __init__(self, runs: Sequence[VariantResult]) -> None:
        self._runs = runs
        self.finished = [run for run in runs if run.failure is None]
        if not self.finished:
            raise OffloadError(f"no variant finished: {runs[0].failure}")
        self._baseline = self.finished[0]
        self._uses_ram = any(run.traffic_per_step.bytes_to_ram for run in self.finished)

    def print(self) -> None:
        headers = [
            "",
            "Peak",
            "Growth",
            "Ratio",
            "Written",
            "Read",
            *["To RAM"] * self._uses_ram,
            "Gradients",
        ]
        print_table(headers, map(self._memory_row, self.finished))
        if rounds := len(self._baseline.seconds):
            print_table(["", "Step time ms", "Ratio", "Stall"], map(self._time_row, self.finished))
            say(f"Bytes are per step. Times are {caption(rounds)}.")
        if "GLIBC_TUNABLES" in self._baseline.environment:
            say("Every variant ran with glibc set to reuse freed blocks. GLIBC_TUNABLES= turns that off.")
        for run in self._runs:
            if run.failure is not None:
                say(f"{run.variant} did not finish: {run.failure}", style="yellow")
            elif _wrote_nothing_unexpectedly(run):
                say(
                    f"{run.variant} wrote nothing, so its figures say nothing about the drive.",
                    style="yellow",
                )

    def as_json(self) -> dict[str, object]:
        return {"baseline": self._baseline.variant, "results": [self._as_json(run) for run in self._runs]}

    def check(self) -> None:
        """Raises if offloading changed a gradient. What the alternatives do to them is only reported."""
        for run in self.finished:
            if variant_named(run.variant).uses_offload and self._has_equal_gradients(run) is False:
                reference = self._reference_for(run).variant
                raise OffloadError(f"the gradients of {run.variant} differ from those of {reference}")

    def _reference_for(self, run: VariantResult) -> VariantResult:
        """Recomputing can round differently, so a checkpointed variant is compared with checkpointing."""
        variant = variant_named(run.variant)
        twin = "checkpoint" if variant.checkpointed and run.variant != "checkpoint" else "plain"
        return next((other for other in self.finished if other.variant == twin), self._baseline)

    def _has_equal_gradients(self, run: VariantResult) -> bool | None:
        """Returns `None` if there is nothing to compare with. Tiles round differently from untiled runs."""
        reference = self._reference_for(run)
        return (
            None
            if reference is run or _tile_of(run) != _tile_of(reference)
            else run.has_gradients_of(reference)
        )

    def _memory_row(self, run: VariantResult) -> list[str]:
        growth, traffic = self._baseline.growth_bytes, run.traffic_per_step
        return [
            run.variant,
            format_size(run.peak_bytes),
            format_size(run.growth_bytes),
            f"{run.growth_bytes / growth:.2f}" if growth > 0 else "-",
            format_size(traffic.bytes_written),
            format_size(traffic.bytes_read),
            *[format_size(traffic.bytes_to_ram)] * self._uses_ram,
            {None: "-", True: "equal", False: "DIFFERENT"}[self._has_equal_gradients(run)],
        ]

    def _time_row(self, run: VariantResult) -> list[str]:
        stall = run.traffic_per_step.stall_seconds
        return [
            run.variant,
            Estimate.of(run.seconds).format(".1f", unit=1e-3),
            "1.00" if run is self._baseline else run.time_over(self._baseline).format(),
            "-" if stall is None else format_seconds(stall),
        ]

    def _as_json(self, run: VariantResult) -> dict[str, object]:
        if run.failure is not None:
            return {"variant": run.variant, "error": str(run.failure)}
        return {
            "variant": run.variant,
            "error": None,
            "peak_bytes": run.peak_bytes,
            "growth_bytes": run.growth_bytes,
            "step_seconds": summarize(run.seconds),
            "step_ratio": run.time_over(self._baseline)._asdict(),
            **run.traffic_per_step._asdict(),
            "gradients_equal": self._has_equal_gradients(run),
        }


def _wrote_nothing_unexpectedly(run: VariantResult) -> bool:
    variant, traffic = variant_named(run.variant), run.traffic_per_step
    has_moved = traffic.bytes_written or traffic.bytes_to_ram
    return variant.uses_disk and not variant.has_memory_target and not has_moved


def _tile_of(run: VariantResult) -> tuple[object, object]:
    options = variant_named(run.variant).model_options(run.setup.config)
    return options.tile, options.tile_layers
