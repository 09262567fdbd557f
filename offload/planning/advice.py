"""Chooses the row that a plan recommends, and explains it in words and in code."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from offload.planning.estimates import AUTO, ROWS, Estimate
from offload.planning.hardware import Hardware
from offload.planning.savings import describe_tiles
from offload.planning.trace import Trace
from offload.sizes import format_size

# A row that writes more to the drive, or is less simple, must save this share of the step's time.
_LEAST_GAIN = 0.05
# Rows that write up to this many times the least count as writing the same.
_SAME_WEAR = 1.1
_NOTABLE_THREAD_WAIT = 0.05
_PREFERENCE = ("plain", "checkpoint", "checkpoint+ram", "offload", "checkpoint+offload")
_NOTABLE_STALL = 0.02
# `auto=True` needs no tuning, so it is recommended even if it writes up to this many times the least.
_WEAR_FOR_AUTO = 2
# In a search, the rows that reach this share of the largest size compete.
_NEARLY_LARGEST = 0.97
_WITHOUT_OFFLOAD = ("plain", "checkpoint")
_WAYS = {
    "checkpoint": "with checkpointing alone",
    "checkpoint+ram": "with checkpointing and to_ssd",
    "checkpoint+offload": "with checkpointing and to_ssd",
    "offload": "with to_ssd",
}
_FORWARD = "loss = model(batch)"


@dataclass(frozen=True)
class Recommendation:
    name: str | None
    """The name of the recommended row, or `None` if nothing fits."""
    reason: str
    """The answer in a few sentences: whether the step fits, and at what cost."""
    code: str | None
    yaml: str | None = None
    """The same settings, for a trainer's configuration."""
    short_code: str | None = None
    """Only the lines to add to a program, where `code` is a complete one."""


class Question(NamedTuple):
    """What the advice has to know of the user's request, besides the hardware."""

    auto_options: Mapping[str, object] | None = None
    """The keywords of `attach` that give the row for "auto", if they include `auto=True`."""
    chunks_loss: bool = False
    """Whether the rows without tiles assume a loss that is written in chunks."""
    leaves_tiles_open: bool = False
    """Whether the plan itself has decided about tiles, and not the user."""


def recommend(
    estimates: Sequence[Estimate],
    hardware: Hardware,
    checkpoint_code: str | None,
    question: Question,
) -> Recommendation:
    """`checkpoint_code` is the line that turns checkpointing on, or `None` if that is on already."""
    if (best := _choose(estimates, question)) is None:
        return Recommendation(None, _why_nothing_fits(estimates, hardware), None)
    is_unchanged = best is estimates[0]
    lines = [checkpoint_code] if checkpoint_code and best.name.startswith("checkpoint") else []
    if is_unchanged:
        lines = [_FORWARD]
    elif best.recompute:
        lines.append(f"offload.attach(model, {call_arguments(best, hardware, question)})")
    elif best.name != "checkpoint":
        lines.append(f"with offload.to_ssd({call_arguments(best, hardware, question)}): {_FORWARD}")
    return Recommendation(best.name, _answer(best, estimates, hardware, question), "\n".join(lines))


def _choose(estimates: Sequence[Estimate], question: Question) -> Estimate | None:
    """Returns the fastest row that fits, unless one that writes less or is simpler comes close."""
    largest = max(map(_size, estimates))
    fitting = [row for row in estimates if row.fits and _size(row) >= _NEARLY_LARGEST * largest]
    if not fitting or (fitting[0] is estimates[0] and not largest):
        return next(iter(fitting), None)
    if question.leaves_tiles_open and not question.chunks_loss:
        fitting = [row for row in fitting if not row.tile] or fitting
    fastest = min(fitting, key=lambda row: row.slowdown)
    fast_enough = [row for row in fitting if not _gains(fastest, row)]
    least_written = min(row.bytes_written for row in fast_enough)
    best = min(
        (row for row in fast_enough if row.bytes_written <= _SAME_WEAR * least_written), key=_preference
    )
    auto = next((row for row in fast_enough if row.name == AUTO and question.auto_options), None)
    if auto and best.name not in _WITHOUT_OFFLOAD and auto.bytes_written <= _WEAR_FOR_AUTO * least_written:
        return auto
    return best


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


def format_step_time(seconds: float) -> str:
    return f"{seconds:.{1 if seconds >= 10 else 3}f} s"


def format_days(days: float) -> str:
    if days >= 2 * 365:
        return f"{days / 365:.1f} years"
    return f"{days:.0f} days" if days >= 2 else f"{days * 24:.0f} hours"


def _gains(faster: Estimate, slower: Estimate) -> bool:
    return faster.slowdown <= slower.slowdown * (1 - _LEAST_GAIN)


def _thread_share(estimate: Estimate) -> float:
    return estimate.thread_wait_seconds / estimate.step_seconds


def _size(estimate: Estimate) -> int:
    """Returns the largest size that a search has found for the row, or 0 if there was no search."""
    return estimate.seq or estimate.batch or 0


def _preference(estimate: Estimate) -> tuple[int, float, bool]:
    """Orders rows by simplicity, and the levels of `recompute` by speed, with "auto" first among equals."""
    simplicity = _PREFERENCE.index(estimate.name) if estimate.name in _PREFERENCE else len(_PREFERENCE)
    return simplicity, round(estimate.slowdown, 2), estimate.recompute != "auto"


def _answer(best: Estimate, estimates: Sequence[Estimate], hardware: Hardware, question: Question) -> str:
    """Returns what a plan leads with: a line each on the fit, the results, the drive and any remarks."""
    lines = (
        _fit(best, estimates[0], hardware, question),
        _results(best, question),
        _wear(best, estimates, hardware),
        _remarks(best, estimates, question),
    )
    return "\n".join(filter(None, map(" ".join, lines)))


def _fit(best: Estimate, first: Estimate, hardware: Hardware, question: Question) -> Iterator[str]:
    is_auto = best.name == AUTO and question.auto_options
    way = (
        "as it is" if best is first else _WAYS.get(best.name, f"with {'auto=True' if is_auto else best.name}")
    )
    if question.chunks_loss and not (best.tile or (best.recompute and question.leaves_tiles_open)):
        way += ", if the loss is computed in chunks"
    if _size(best):
        yield f"Up to {_size(best):,} {'tokens' if best.seq else 'sequences'} fit {way}."
    else:
        yield f"Yes, the step fits {way}."
    baseline = "plain training" if first.name == "plain" else "the step as it is"
    speed = f", which is {best.slowdown:.2f}x the time of {baseline}" * (best is not first)
    memory = f"{format_size(best.peak_bytes)} of {format_size(hardware.memory)}"
    yield f"It takes {memory}, and {format_step_time(best.step_seconds)} a step{speed}."


def _results(best: Estimate, question: Question) -> Iterator[str]:
    if best.streams_weights:
        yield "It streams the frozen weights."
    if best.tile:
        subject = "Exact settings aren't enough, so it" if question.leaves_tiles_open else "It"
        yield f"{subject} tiles {describe_tiles(best.tile, best.tile_layers)}."
        yield "Results are equal up to rounding."
    elif best.recompute:
        yield "It needs no tiles, so results are the same, bit for bit."


def _wear(best: Estimate, estimates: Sequence[Estimate], hardware: Hardware) -> Iterator[str]:
    if best.host_bytes:
        yield f"It pins {format_size(best.host_bytes)} of RAM."
    if not best.bytes_written:
        yield "A step writes nothing to the drive." if best.streams_weights else "You need no drive."
        return
    yield f"It needs {format_size(best.scratch_bytes)} on the drive, and writes"
    yield f"{format_size(best.bytes_written)} a step, or {best.terabytes_per_day:.1f} TB a day."
    if best.drive_life_days is not None:
        yield f"Nonstop training uses up the rated writes in {format_days(best.drive_life_days)}."
    # The row that is named after the same mode runs the same step without the drive.
    unhindered = next((row for row in estimates if row.name == ROWS[best.name].mode), best)
    drives = hardware.drives.bandwidth
    moving = best.bytes_written * (1 / drives.write_speed + 1 / drives.read_speed)
    if _gains(unhindered, best) and moving > best.step_seconds / 2:
        yield f"More or faster drives would bring the time towards {unhindered.slowdown:.2f}x."


def _remarks(best: Estimate, estimates: Sequence[Estimate], question: Question) -> Iterator[str]:
    if (share := _thread_share(best)) >= _NOTABLE_THREAD_WAIT:
        yield f"The training thread sets the pace: the GPU waits for it in {share:.0%} of the step."
    auto = next((row for row in estimates if row.name == AUTO and row.fits and not _size(row)), best)
    needs_change = best is not estimates[0] or question.chunks_loss
    if question.auto_options and auto is not best and needs_change:
        tiles = ", which adds tiles" * bool(auto.tile)
        yield f"It also fits with auto=True alone{tiles}, at {auto.slowdown:.2f}x the time."


def _why_nothing_fits(estimates: Sequence[Estimate], hardware: Hardware) -> str:
    if cramped := [estimate.scratch_bytes for estimate in estimates if estimate.short_of == "disk"]:
        return (
            f"No, the drives are too small. The step would fit in memory, but needs "
            f"{format_size(min(cramped))} of scratch space, and there is {format_size(hardware.drives.room)}."
        )
    lowest = min(estimate.peak_bytes for estimate in estimates)
    remedies = ["use a smaller batch or shorter sequences"]
    if not any(row.streams_weights for row in estimates):
        remedies += ["train adapters and stream the frozen weights", "keep the optimizer's state in RAM"]
    return (
        f"No, the step doesn't fit. Even with offload it needs {format_size(lowest)}, and there is "
        f"{format_size(hardware.usable_memory)}. You could {', '.join(remedies)}, or shard the model."
    )


def settings_of(best: Estimate, hardware: Hardware, question: Question) -> dict[str, object]:
    """Returns the options that produce this row, with the directories as `dir`."""
    directories = list(hardware.drives.directories)
    settings: dict[str, object] = {"dir": directories[0] if len(directories) == 1 else directories}
    if best.name == AUTO and question.auto_options:
        return settings | dict(question.auto_options)
    if best.recompute:
        settings |= {"memory": whole_mebibytes(hardware.usable_memory), "recompute": best.recompute}
        savings = {"tile": best.tile, "tile_layers": best.tile_layers, "stream_weights": best.streams_weights}
        settings |= {name: value for name, value in savings.items() if value}
    elif best.keep_bytes != 0:
        settings["keep"] = "auto" if best.keep_bytes is None else _exact_size(best.keep_bytes)
    if best.host_bytes:
        settings["host"] = whole_mebibytes(best.host_bytes)
    return settings


def call_arguments(best: Estimate, hardware: Hardware, question: Question) -> str:
    settings = {name: as_python(value) for name, value in settings_of(best, hardware, question).items()}
    return ", ".join([settings.pop("dir"), *(f"{name}={value}" for name, value in settings.items())])


def whole_mebibytes(nbytes: int) -> str:
    """Returns a size as an option takes it, rounded up."""
    return _exact_size(-(-nbytes >> 20) << 20)


def as_python(value: object) -> str:
    """Returns a Python literal, in which a path or a name stays text whatever characters it has."""
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() and not isinstance(value, bool) else repr(value)


def _exact_size(nbytes: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= size and 4 * nbytes % size == 0:
            return f"{Decimal(nbytes) / size}{unit}"
    return f"{nbytes}B"
