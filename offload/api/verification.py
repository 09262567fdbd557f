"""`verify` checks on a user's own training step that offloading leaves the loss and gradients unchanged.

It runs the step plainly and then offloaded, from the same state, and compares digests of the results. Tiles
reorder sums, so they are compared with untiled training separately, within a tolerance.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from offload._torch.interception import intercepted_by
from offload.api.differences import first_difference, largest_difference
from offload.api.offloader import Offloader, open_offloader
from offload.api.patch import patching
from offload.api.step_results import Result, StepFunction, results_of
from offload.model.reachable import Reachable
from offload.options import (
    File,
    Layers,
    ModelConfig,
    Size,
    Switch,
    explains_unknown_keywords,
    given_options,
    parse_with_model,
)
from offload.paths import Directories
from offload.sizes import format_size
from offload.stats import Stats
from offload.tiling.watcher import without_dropout

Outcome = Literal["equal", "different", "nondeterministic", "nothing_offloaded", "tiles_differ"]

# Offloading is blamed for a difference only if this many further plain runs give the same result.
_REPEATS = 3


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The result of `verify`. It is true only if bytes came back from disk and all gradients were equal."""

    outcome: Outcome
    """`"different"` is a fault of offloading, and `"nondeterministic"` means that plain runs already differ.

    `"tiles_differ"` means that tiles lose a gradient, or move one further than rounding explains.
    """

    first_difference: str | None
    """`"the loss"`, or the name of the parameter nearest to the loss whose gradient differs."""

    gradients: int
    """The number of gradients that were compared."""

    stats: Stats
    """The counters of the offloaded run."""

    distance_from_untiled: float | None = None
    """With `tile`: the largest difference in the loss or a gradient, relative to its norm.

    It is infinite if only one of the two runs has some gradient.
    """

    def __bool__(self) -> bool:
        return self.outcome == "equal"

    def __str__(self) -> str:
        moved = (
            f"{format_size(self.stats.bytes_read + self.stats.weight_bytes_written)} went to disk and back"
        )
        match self.outcome:
            case "equal":
                text = f"Equal: the loss and all gradients ({self.gradients}) match bit for bit; {moved}."
                if self.distance_from_untiled is not None:
                    text += f" Tiles move them by at most {self.distance_from_untiled:.1e} of their norm."
                return text
            case "different":
                return (
                    f"Different: offloading changes the result, first at {self.first_difference}; {moved}. "
                    "Without offloading, the step repeats itself exactly. If a raw pointer writes to a "
                    "saved tensor, hold the tensor until backward. Otherwise, please report this."
                )
            case "tiles_differ":
                distance = self.distance_from_untiled or 0
                how = (
                    "is missing or not finite"
                    if math.isinf(distance)
                    else f"moves by {distance:.1e} of its norm"
                )
                return (
                    f"Tiles differ: against untiled training, the result for {self.first_difference} {how}, "
                    "which rounding doesn't explain. Train with tile=False, and please report this."
                )
            case "nondeterministic":
                return (
                    "Not deterministic: two runs without offloading already differ, first at "
                    f"{self.first_difference}. Give the step a fixed batch, and try "
                    "torch.use_deterministic_algorithms(True)."
                )
            case "nothing_offloaded":
                kept = ", ".join(f"{why} {format_size(size)}" for why, size in self.stats.bytes_kept.items())
                cause = f"Kept in memory: {kept}." if kept else "Offloading is off, or saw no saved tensor."
                return f"Nothing offloaded: no bytes came back from the disk, so nothing is shown. {cause}"


@explains_unknown_keywords
def verify(
    step: StepFunction,
    path: Directories = None,
    *,
    auto: Switch = None,
    memory: Size = None,
    recompute: str | None = None,
    tile: Switch | int = None,
    tile_layers: Switch = None,
    layers: Layers = None,
    stream_weights: Switch = None,
    keep: Size = None,
    host: Size = None,
    disk: Size = None,
    min_bytes: Size = 0,
    backend: str | None = None,
    checksum: Switch = None,
    max_write_rate: Size = None,
    trace: File = None,
    enabled: Switch = None,
) -> Verification:
    """Runs `step` and its backward with and without offloading, and compares the results bit for bit.

        report = offload.verify(lambda: model(batch).loss, "/mnt/nvme")
        assert report, str(report)

    `step()` runs a forward on a fixed batch and returns the loss. It is called twice, or up to five times
    if results differ, and must fit in memory without offloading. Every run starts from the gradients, modules
    and random generators as they are now, and that is how they are left.

    To test as much as possible, `min_bytes` defaults to 0, and everything that may leave memory does so
    before backward. With `tile`, both runs use the same tiles, and one more must show that they are
    within rounding of untiled training. If it doesn't, two more compare them with dropout switched off.

    Args:
        step: Runs a forward and returns the loss. It must not use `attach` or `to_ssd` itself.
        path: As for `to_ssd`.
        auto, memory, recompute, tile, tile_layers, layers, stream_weights: As for `attach`. They apply to
            the models that `step` refers to.
        keep, host, disk, min_bytes, backend, checksum, max_write_rate, trace, enabled: As for `to_ssd`.

    Returns:
        What was found. It is true only if all results were equal and bytes came back from the disk.

    Raises:
        ConfigError: An option is wrong, or `step` refers to no model that it could apply to.
        OffloadError: `step` doesn't return a loss that leads to gradients.
    """
    config, for_model = parse_with_model(path, given_options(locals()))
    ssd, no_offloading = open_offloader(config, for_model), open_offloader(replace(config, enabled=False))
    reachable = Reachable(step)

    def results(offloader: Offloader, keep_values: bool = False) -> list[Result]:
        with reachable.undone():
            return results_of(step, reachable, offloader, keep_values)

    def run(offloader: Offloader, settings: ModelConfig, keep_values: bool = False) -> list[Result]:
        with patching(reachable.models, settings, offloader._run):
            return results(offloader, keep_values)

    if "auto" in (for_model.tile, for_model.tile_layers):  # Every run needs the tiles that a first step gets.
        first_step = open_offloader(config, for_model)
        with patching(reachable.models, for_model, first_step._run, first_step._counters) as patches:
            results(first_step)
            tilings = [patch.tiling_rule.in_training for patch in patches]
        for_model = for_model.with_tiling(max(tilings, key=lambda tiling: tiling.scope))
    level_for_tiles = for_model.recompute if for_model.tile_layers else "none"
    only_tiles = replace(for_model, recompute=level_for_tiles, stream_weights=False)

    plain = run(no_offloading, only_tiles, keep_values=bool(for_model.tile))
    with patching(reachable.models, for_model, ssd._run, ssd._counters):
        difference = first_difference(plain, results(ssd))
        if for_model.recompute == "auto":  # The first step only measures.
            difference = difference or first_difference(plain, results(ssd))

    outcome: Outcome = "equal" if ssd.stats.bytes_read or ssd.stats.weight_bytes_read else "nothing_offloaded"
    if difference:
        outcome = "different"
        for _ in range(_REPEATS):
            if own_difference := first_difference(plain, run(no_offloading, only_tiles)):
                outcome, difference = "nondeterministic", own_difference
                break
    distance = None
    if for_model.tile:
        # The untiled step is offloaded so that it fits, and has counters of its own to stay out of `stats`.
        largest = largest_difference(run(Offloader(config, ssd._run), ModelConfig(), keep_values=True), plain)
        if not largest.is_rounding:  # Dropout draws other masks in tiles, which is no fault.
            with intercepted_by(without_dropout):
                untiled = run(no_offloading, ModelConfig(), keep_values=True)
                largest = largest_difference(untiled, run(no_offloading, only_tiles, keep_values=True))
        distance = largest.distance
        if not largest.is_rounding and outcome in ("equal", "nothing_offloaded"):
            outcome, difference = "tiles_differ", largest.name
    return Verification(
        outcome=outcome,
        first_difference=difference,
        gradients=len(plain) - 1,
        stats=ssd.stats,
        distance_from_untiled=distance,
    )
