"""Chooses the report's last line: the one change that would help most."""

from typing import NamedTuple

from offload.options import ModelConfig
from offload.report.report import Report
from offload.sizes import format_size
from offload.tiling.logits.head import READS_WHOLE_LOGITS


class Situation(NamedTuple):
    """The facts about the run that the advice needs besides the report."""

    for_model: ModelConfig | None
    """The settings of `attach`, or `None` under `to_ssd`."""
    has_target: bool
    device_bytes: int
    has_layers: bool
    layers_have_mlps: bool
    has_output_layer: bool
    streamable_bytes: int


def advise(report: Report, situation: Situation) -> str:
    """Returns the advice of the first rule that applies."""
    settings = situation.for_model or ModelConfig()

    def use(option: str) -> str:
        return f"pass {option}" + ("" if situation.for_model else ", with offload.attach(model, path, ...)")

    use_auto = use('recompute="auto"') if situation.has_layers else 'pass memory="auto"'
    parts = report.peak_parts
    moved = (
        sum(report.streamed.values())
        + sum(report.stored.values())
        + sum(report.recomputed.values())
        + sum(report.tiled.values())
    )
    held = sum(report.held_by_others.values())
    if report.tokens_to_hide_reads:
        return (
            "The step is too short to hide the reads of the weights. That takes about "
            f"{report.tokens_to_hide_reads:,} tokens in a batch, or fewer with more drives or memory."
        )
    if report.peak_phase == "loss" and not situation.has_output_layer:
        return "The loss makes the peak, where tiles don't reach it. Compute it with offload.tiled_loss."
    if report.peak_phase == "loss" and not settings.tile:
        return f"The loss head makes the peak: {use('tile=True')}."
    if report.peak_phase == "loss" and any(READS_WHOLE_LOGITS in note for note in report.notes):
        return "The whole logits make the peak. A note names the line that reads them."
    if report.stall_seconds > 0.1 * report.step_seconds and settings.recompute != "auto":
        return f"The drive can't keep up. To store less, {use_auto}."
    if held > max(moved, report.peak_bytes / 10):
        return "Most activations are held by your program: pass use_cache=False, and keep no lists of them."
    if report.peak_bytes + moved < 0.8 * situation.device_bytes and not situation.has_target:
        total, available = format_size(report.peak_bytes + moved), format_size(situation.device_bytes)
        return f"Offloading isn't needed: without it the step takes about {total} of {available}."
    if situation.streamable_bytes > report.peak_bytes / 2 and not settings.stream_weights:
        return f"Frozen weights make the peak: {use('stream_weights=True')}."
    if report.peak_phase == "optimizer" or parts["activations"] + parts["rest"] < report.peak_bytes / 4:
        return "Activations don't make the peak. Train fewer weights, use a leaner optimizer, or shard."
    if not situation.has_target:
        return f"To spend spare memory on speed, {use_auto}."
    if situation.layers_have_mlps and not settings.tile:
        return f"For a lower peak, {use('tile=True')}."
    return "No setting would help much."
