"""The report of a step: what the peak was made of, where the activations went, and what would help."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from offload.sizes import format_size

Phase = Literal["forward", "loss", "backward", "optimizer"]

_SECONDS_A_DAY = 24 * 3600
_NAMED_MODULES = 2
_AUTO = 'recompute="auto"'
_WHEN = {
    "forward": "in forward",
    "loss": "in the loss head",
    "backward": "in backward",
    "optimizer": "in the optimizer",
}


@dataclass(frozen=True, kw_only=True)
class Report:
    """One of the first training steps. Print it, or read its fields. Sizes are in bytes."""

    device: str

    peak_bytes: int
    """The highest of the measured steps: resident size on the CPU, and allocated memory on a GPU."""

    peak_phase: Phase

    peak_parts: Mapping[str, int]
    """`weights`, `gradients`, `optimizer_state`, `activations` and `rest`. They add up to the peak."""

    stored: Mapping[str, int]
    """Activations that went to the drive or the RAM tier, by the class of the module that saved them."""

    recomputed: Mapping[str, int]
    tiled: Mapping[str, int]

    held_by_others: Mapping[str, int]
    """Saved activations that could not leave, because something else held them too."""

    step_seconds: float
    stall_seconds: float
    bytes_written: int

    notes: tuple[str, ...]
    """What could not be recomputed or tiled, and why."""

    advice: str
    """The one change that would help most."""

    @property
    def terabytes_per_day(self) -> float:
        """Written by nonstop training."""
        return self.bytes_written / self.step_seconds * _SECONDS_A_DAY / 1e12

    def as_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        return dataclasses.asdict(self) | {"terabytes_per_day": self.terabytes_per_day}

    def __str__(self) -> str:
        parts = ", ".join(
            f"{name.replace('_', ' ')} {format_size(size)}" for name, size in self.peak_parts.items()
        )
        rows = [
            ("peak", f"{format_size(self.peak_bytes)} on {self.device}, {_WHEN[self.peak_phase]}"),
            ("made of", parts),
            ("stored", _by_module(self.stored)),
            ("recomputed", _by_module(self.recomputed)),
            ("tiled", _by_module(self.tiled)),
            ("held by others", _by_module(self.held_by_others)),
            ("stalled", f"{self.stall_seconds:.3f} s of a {self.step_seconds:.3f} s step"),
            ("drive wear", f"{self.terabytes_per_day:.1f} TB written in a day"),
            *(("note", note) for note in self.notes),
            ("advice", self.advice),
        ]
        return "\n".join(f"{label:<16}{text}" for label, text in rows)


@dataclass(frozen=True)
class Settings:
    """What the advice has to know about the run."""

    has_model: bool = False
    recompute: str = "none"
    tile: bool = False
    has_target: bool = False


def advise(report: Report, settings: Settings, device_bytes: int) -> str:
    """The first rule that applies."""

    def use(option: str) -> str:
        return f"pass {option}" + ("" if settings.has_model else ", with offload.attach(model, path, ...)")

    parts = report.peak_parts
    moved = sum(report.stored.values()) + sum(report.recomputed.values()) + sum(report.tiled.values())
    held = sum(report.held_by_others.values())
    if report.peak_phase == "loss" and not settings.tile:
        return f"The loss head makes the peak: {use('tile=True')}."
    if report.stall_seconds > 0.1 * report.step_seconds and settings.recompute != "auto":
        return f"The drive can't keep up. To store only what it takes, {use(_AUTO)}."
    if held > max(moved, report.peak_bytes / 10):
        return "Most activations are held by your program: pass use_cache=False, and keep no lists of them."
    if report.peak_bytes + moved < 0.8 * device_bytes and not settings.has_target:
        total, available = format_size(report.peak_bytes + moved), format_size(device_bytes)
        return f"Offloading isn't needed: without it the step takes about {total} of {available}."
    if report.peak_phase == "optimizer" or parts["activations"] + parts["rest"] < report.peak_bytes / 4:
        return "Activations don't make the peak. Train fewer weights, use a leaner optimizer, or shard."
    if not settings.has_target:
        return f"To spend spare memory on speed, {use(_AUTO)}."
    if not settings.tile:
        return f"For a lower peak, {use('tile=True')}."
    return "No setting would help much."


def _by_module(sizes: Mapping[str, int]) -> str:
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_NAMED_MODULES]
    names = ", ".join(f"{name} {format_size(sizes[name])}" for name in largest)
    return f"{format_size(sum(sizes.values()))} ({names})" if sizes else "nothing"
