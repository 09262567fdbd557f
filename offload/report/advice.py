"""Chooses the report's last line: the one change that would help most.

Advice must be true, so a rule names an option only if it is off, applies to this model, and reaches memory
that is a notable part of the peak.
"""

from typing import NamedTuple

from offload.options import Config, Level, ModelConfig, TileScope
from offload.report.report import Report
from offload.sizes import format_size
from offload.tiling.logits.head import READS_WHOLE_LOGITS
from offload.tiling.sizes import SMALLEST_TILE

_RELEASE_ACTIVATIONS = (
    "Most activations are held by your program: pass use_cache=False, and keep no lists of them."
)
_NOTHING_TO_CHANGE = "Nothing needs changing: auto=True turns on whatever else a larger step needs."
_MOVE_OPTIMIZER = (
    "Train fewer weights, or move it off the GPU with torchao's CPUOffloadOptimizer or FSDP2's "
    "CPUOffloadPolicy."
)


class Situation(NamedTuple):
    """The facts about the run that the advice needs besides the report."""

    config: Config
    for_model: ModelConfig | None
    """The settings of `attach`, or `None` under `to_ssd`."""
    device_bytes: int
    working_bytes: int
    """The most that a step added in activations and temporaries. On a CPU, `rest` has the libraries too."""
    tokens: int | None
    """The tokens in a layer's input. They are known only if the layers are wrapped."""
    has_layers: bool
    layers_have_mlps: bool
    has_output_layer: bool
    head_is_tiled: bool
    streamable_bytes: int
    ran_out_of_memory: bool = False


def advise(report: Report, situation: Situation) -> str:
    """Returns the advice of the first rule that applies. After running out of memory, speed is no concern."""
    settings, config, parts = situation.for_model or ModelConfig(), situation.config, report.peak_parts
    fits, has_target = not situation.ran_out_of_memory, config.memory is not None
    limit = config.memory if isinstance(config.memory, int) else situation.device_bytes
    is_solved = fits and settings.auto and report.peak_bytes <= limit

    def use(option: str) -> str:
        return f"pass {option}" + ("" if situation.for_model else ", with offload.attach(model, path, ...)")

    # `auto=True` leaves a level that is given as it is, and refuses `keep`.
    rivals = ["recompute"] * (settings.recompute not in (Level.NONE, "auto")) + ["keep"] * bool(config.keep)
    auto = "auto=True" + (f" in place of {' and '.join(rivals)}" if rivals else "")
    use_auto = use(auto) if situation.has_layers else 'pass memory="auto"'
    scope = settings.least_tiling.scope
    spared = (report.streamed, report.stored, report.recomputed, report.tiled)
    moved = sum(sum(sizes.values()) for sizes in spared)
    is_long = situation.tokens is None or situation.tokens >= 2 * SMALLEST_TILE
    if fits and report.tokens_to_hide_reads:
        return (
            "The step is too short to hide the reads of the weights. That takes about "
            f"{report.tokens_to_hide_reads:,} tokens in a batch, or fewer with more drives or memory."
        )
    if report.peak_phase == "loss" and is_long and situation.working_bytes > report.peak_bytes / 10:
        if any(READS_WHOLE_LOGITS in note for note in report.notes):
            return "The whole logits make the peak. A note names the line that reads them."
        if situation.head_is_tiled:
            # Some trainers run a chunked loss of their own beside the head, which no tile size changes.
            return (
                "The loss makes the peak although the head is tiled. If your trainer chunks its own loss, "
                "make those chunks smaller. Otherwise, pass fewer tokens as `tile`."
            )
        if situation.has_output_layer and not scope:
            return f"The loss head makes the peak: {use('tile=True')}."
        # A model whose output layer is never called has a loss in chunks, which is often a trainer's own.
        if not situation.has_output_layer:
            return (
                "The loss makes the peak, where tiles don't reach it. Compute it with offload.tiled_loss, or "
                "give that a smaller tile."
            )
    if fits and report.stall_seconds > 0.1 * report.step_seconds and settings.recompute != "auto":
        return f"The drive can't keep up. To store less, {use_auto}."
    # In an unfinished step, `held_by_others` also has tensors that would soon have been free.
    if fits and sum(report.held_by_others.values()) > max(moved, report.peak_bytes / 10):
        return _RELEASE_ACTIVATIONS
    if fits and report.peak_bytes + moved < 0.8 * situation.device_bytes and not has_target:
        total, available = format_size(report.peak_bytes + moved), format_size(situation.device_bytes)
        return f"Offloading isn't needed: without it the step takes about {total} of {available}."
    if situation.streamable_bytes > report.peak_bytes / 2 and not (
        settings.stream_weights or report.streamed
    ):
        return f"Frozen weights make the peak: {use('stream_weights=True')}."
    if report.peak_phase == "optimizer" or situation.working_bytes < report.peak_bytes / 4:
        # An optimizer that fails in its first step hasn't been seen yet, and so has no state in the report.
        if parts["optimizer_state"] > report.peak_bytes / 4 or (
            report.peak_phase == "optimizer" and not fits
        ):
            return f"Activations don't make the peak, but the optimizer's state does. {_MOVE_OPTIMIZER}"
        if is_solved:
            return _NOTHING_TO_CHANGE
        if (others := parts["rest"] - situation.working_bytes) > report.peak_bytes / 2:
            return (
                f"Activations don't make the peak. Python, libraries and your own data take "
                f"{format_size(others)} of it, which no setting can move."
            )
        return "Activations don't make the peak. Train fewer weights, use a leaner optimizer, or shard."
    if fits and not has_target:
        return f"To spend spare memory on speed, {use_auto}."
    if not fits and parts["activations"] > report.peak_bytes / 4:
        if has_target or config.keep:
            return f"Saved activations fill the memory: lower `{'memory' if has_target else 'keep'}`."
        return _RELEASE_ACTIVATIONS
    if is_solved:
        return _NOTHING_TO_CHANGE
    if situation.layers_have_mlps and is_long and scope < TileScope.MODULES:
        return f"For a lower peak, {use('tile=True')}."
    if not fits and situation.has_layers and settings.recompute not in (Level.ALL, "auto"):
        return f"For a lower peak, {use_auto}."
    if not fits and situation.layers_have_mlps and is_long and scope is TileScope.MODULES:
        return f"For a lower peak, {use('tile_layers=True')}."
    return "No setting would help much." + ("" if fits else " Use a smaller batch or shorter sequences.")
