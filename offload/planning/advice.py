"""Chooses the row that a plan recommends, and explains it in words and in code."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from offload.planning.estimates import ROWS, Estimate
from offload.planning.hardware import Hardware
from offload.planning.trace import Trace
from offload.sizes import format_size

# A row that writes more to the drive, or is less simple, must save this share of the step's time.
_LEAST_GAIN = 0.05
# Rows that write up to this many times the least count as writing the same.
_SAME_WEAR = 1.1
_NOTABLE_THREAD_WAIT = 0.05
_PREFERENCE = ("plain", "checkpoint", "checkpoint+ram", "offload", "checkpoint+offload")
_NOTABLE_STALL = 0.02
_SHORT_LIFE_DAYS = 365
_FORWARD = "loss = model(batch)"


@dataclass(frozen=True)
class Recommendation:
    name: str | None
    """The name of the recommended row, or `None` if nothing fits."""
    reason: str
    code: str | None
    yaml: str | None = None
    """The same settings, for a trainer's configuration."""


def recommend(
    estimates: Sequence[Estimate], hardware: Hardware, checkpoint_code: str | None, tile: bool | int = False
) -> Recommendation:
    """Recommends the fastest row that fits, unless one that writes less or is simpler comes close.

    `checkpoint_code` is the line that turns checkpointing on, or `None` for a step that checkpoints already.
    """
    if estimates[0].fits and not (estimates[0].seq or estimates[0].batch):
        reason = f"Don't use the disk: the step fits as it is, in {format_size(estimates[0].peak_bytes)}."
        return Recommendation(estimates[0].name, reason + _if_bound_by_thread(estimates[0]), _FORWARD)
    fitting = [estimate for estimate in estimates if estimate.fits]
    if not fitting:
        return Recommendation(None, _why_nothing_fits(estimates, hardware), None)
    fastest = min(fitting, key=lambda row: row.slowdown)
    fast_enough = [row for row in fitting if not _gains(fastest, row)]
    least_written = min(row.bytes_written for row in fast_enough)
    best = min(
        (row for row in fast_enough if row.bytes_written <= _SAME_WEAR * least_written), key=_preference
    )
    lines = [checkpoint_code] if checkpoint_code and best.name.startswith("checkpoint") else []
    if best.recompute:
        lines.append(f"offload.attach(model, {call_arguments(best, hardware, tile)})")
    elif best.name != "checkpoint":
        lines.append(f"with offload.to_ssd({call_arguments(best, hardware)}): {_FORWARD}")
    return Recommendation(
        best.name, _why(best, estimates, hardware) + _if_bound_by_thread(best), "\n".join(lines)
    )


def describe_thread(estimates: Sequence[Estimate]) -> list[str]:
    """Returns a sentence on the rows in which the GPU waits for Python, if there are any."""
    bound = [
        f"{row.name} ({_thread_share(row):.0%})"
        for row in estimates
        if _thread_share(row) >= _NOTABLE_THREAD_WAIT
    ]
    if not bound:
        return []
    return [
        f"Bound by the training thread, with the share of the step that the GPU waits for Python: "
        f"{', '.join(bound)}. That is with a server's CPU. More tokens in a step, or larger tiles, hide it."
    ]


def describe_streaming(
    trace: Trace, estimates: Sequence[Estimate], hardware: Hardware, tokens: int | None = None
) -> list[str]:
    """Returns a sentence on the cost of streaming, if the trace streams. `tokens` are those in its batch."""
    if not trace.streamed:
        return []
    text = f"The rows for recompute stream {format_size(sum(trace.streamed))} of frozen weights."
    rows = [row for row in estimates if row.recompute]
    best = min(rows, key=lambda row: (not row.fits, row.step_seconds))
    # Forward is the bottleneck: it reads as much as backward, in less time.
    reading = best.weight_bytes_read / 2 / hardware.path_to_disk.read_speed
    shortfall = reading / sum(seconds for _, seconds in trace.by_layer())
    if best.seq or best.batch:
        return [text]
    if best.weight_stall_seconds <= _NOTABLE_STALL * best.step_seconds:
        return [f"{text} The reads hide behind computation."]
    if shortfall <= 1:
        return [f"{text} Their reads share the drive with activations, and don't quite hide."]
    enough = f"{math.ceil(tokens * shortfall):,} tokens" if tokens else f"{shortfall:.1f} times the tokens"
    return [
        f"{text} The step is too short to hide the reads, and waits {best.weight_stall_seconds:.1f} s for "
        f"them. That takes up to {enough} in a batch, or fewer with more drives or RAM."
    ]


def format_days(days: float) -> str:
    if days >= 2 * 365:
        return f"{days / 365:.1f} years"
    return f"{days:.0f} days" if days >= 2 else f"{days * 24:.0f} hours"


def _gains(faster: Estimate, slower: Estimate) -> bool:
    return faster.slowdown <= slower.slowdown * (1 - _LEAST_GAIN)


def _thread_share(estimate: Estimate) -> float:
    return estimate.thread_wait_seconds / estimate.step_seconds


def _if_bound_by_thread(best: Estimate) -> str:
    if (share := _thread_share(best)) < _NOTABLE_THREAD_WAIT:
        return ""
    return f" The training thread sets the pace: the GPU waits for it in {share:.0%} of the step."


def _preference(estimate: Estimate) -> tuple[int, float, bool]:
    """Orders rows by simplicity, and the levels of `recompute` by speed, with "auto" first among equals."""
    simplicity = _PREFERENCE.index(estimate.name) if estimate.name in _PREFERENCE else len(_PREFERENCE)
    return simplicity, round(estimate.slowdown, 2), estimate.recompute != "auto"


def _why(best: Estimate, estimates: Sequence[Estimate], hardware: Hardware) -> str:
    cost = f"{format_size(best.peak_bytes)}, at {best.slowdown:.2f}x the time"
    if best.name in ("plain", "checkpoint"):
        what = "checkpointing alone" if best.name == "checkpoint" else "the step"
        return f"Don't use the disk: {what} fits in {cost}."
    if best.name == "checkpoint+ram" or (best.recompute and not (best.bytes_written or best.streams_weights)):
        what = best.name if best.recompute else "checkpointing"
        ram = f" with {format_size(best.host_bytes)} of pinned RAM" * bool(best.host_bytes)
        return f"Don't use the disk: {what}{ram} fits in {cost}."

    way = {"offload": "Offload", "checkpoint+offload": "Checkpoint and offload"}.get(
        best.name, f"Use {best.name}"
    )
    sentences = [f"{way}: it fits in {cost}, and writes {format_size(best.bytes_written)} a step."]
    # The row that is named after the same mode runs the same step without the drive.
    unhindered = next((row for row in estimates if row.name == ROWS[best.name].mode), best)
    drives = hardware.drives.bandwidth
    moving = best.bytes_written * (1 / drives.write_speed + 1 / drives.read_speed)
    if _gains(unhindered, best) and moving > best.step_seconds / 2:
        sentences.append(f"More or faster drives would bring that towards {unhindered.slowdown:.2f}x.")
    if best.drive_life_days is not None and best.drive_life_days < _SHORT_LIFE_DAYS:
        sentences.append(f"Nonstop training uses up the rated writes in {format_days(best.drive_life_days)}.")
    return " ".join(sentences)


def _why_nothing_fits(estimates: Sequence[Estimate], hardware: Hardware) -> str:
    if cramped := [estimate.scratch_bytes for estimate in estimates if estimate.short_of == "disk"]:
        return (
            f"Don't use the disk as it is: offloading would fit in memory, but needs "
            f"{format_size(min(cramped))} of scratch space, and there is {format_size(hardware.drives.room)}."
        )
    lowest = min(estimate.peak_bytes for estimate in estimates)
    return (
        f"Don't use the disk: even with it the step needs {format_size(lowest)}, and there is "
        f"{format_size(hardware.usable_memory)}. Use a smaller batch or shorter sequences, try tiles, "
        "train fewer weights, stream the frozen ones, or shard the model."
    )


def settings_of(best: Estimate, hardware: Hardware, tile: bool | int = False) -> dict[str, object]:
    """Returns the options that produce this row, with the directories as `dir`."""
    directories = list(hardware.drives.directories)
    settings: dict[str, object] = {"dir": directories[0] if len(directories) == 1 else directories}
    if best.recompute:
        settings |= {
            "memory": _exact_size(-(-hardware.usable_memory >> 20) << 20),
            "recompute": best.recompute,
        }
        settings |= {"tile": tile} if tile else {}
        settings |= {"stream_weights": True} if best.streams_weights else {}
    elif best.keep_bytes != 0:
        settings["keep"] = "auto" if best.keep_bytes is None else _exact_size(best.keep_bytes)
    if best.host_bytes:
        settings["host"] = _exact_size(-(-best.host_bytes >> 20) << 20)
    return settings


def call_arguments(best: Estimate, hardware: Hardware, tile: bool | int = False) -> str:
    settings = {name: as_python(value) for name, value in settings_of(best, hardware, tile).items()}
    return ", ".join([settings.pop("dir"), *(f"{name}={value}" for name, value in settings.items())])


def as_python(value: object) -> str:
    """Returns a Python literal, in which a path or a name stays text whatever characters it has."""
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() and not isinstance(value, bool) else repr(value)


def _exact_size(nbytes: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= size and 4 * nbytes % size == 0:
            return f"{Decimal(nbytes) / size}{unit}"
    return f"{nbytes}B"
