"""`Report`, which says what a step's peak was made of, where its activations went, and what would help."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from offload.sizes import format_size

Phase = Literal["forward", "loss", "backward", "optimizer"]

_SECONDS_A_DAY = 24 * 3600
_NAMED_MODULES = 2
# A memory target leaves a margin free, and room for the activations that are on their way to the drives.
_HEADROOM = 1.1
WHEN = {
    "forward": "in forward",
    "loss": "in the loss head",
    "backward": "in backward",
    "optimizer": "in the optimizer",
}


@dataclass(frozen=True, kw_only=True)
class Report:
    """Describes one of the first training steps. Print it, or read its fields. Sizes are in bytes."""

    device: str

    peak_bytes: int
    """The highest usage in the measured steps: resident size on the CPU, and allocated memory on a GPU."""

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

    coverage: str = ""
    """How many layers were recomputed and how many modules were tiled, in words."""

    notes: tuple[str, ...]
    """What could not be recomputed, tiled or streamed, and why."""

    advice: str
    """The one change that would help most."""

    streamed: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Where streamed weights wait: `drive`, `host` or `device`; or `held_by_others` or `write_failed`."""

    tokens_to_hide_reads: int | None = None
    """About how many tokens a batch needs to hide the reads of streamed weights, if forward
    waited for them.
    """

    not_streamed: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The tensors of a streamed model that stay in memory, by the reason for it."""

    read_seconds_per_token: float = 0.0
    """How long generation would wait for the drives at each token, since each forward reads all weights."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            {"streamed": {}, "not_streamed": {}, **state}
        )  # Earlier releases pickled fewer fields.

    @property
    def terabytes_per_day(self) -> float:
        """The terabytes that nonstop training would write in a day."""
        return self.bytes_written / self.step_seconds * _SECONDS_A_DAY / 1e12

    def as_dict(self) -> dict[str, Any]:
        """Returns the fields in a form that `json.dumps` accepts."""
        return dataclasses.asdict(self) | {"terabytes_per_day": self.terabytes_per_day}

    def __str__(self) -> str:
        rows = [
            ("peak", f"{format_size(self.peak_bytes)} on {self.device}, {WHEN[self.peak_phase]}"),
            ("made of", describe_parts(self.peak_parts)),
            ("stored", _by_module(self.stored)),
            ("recomputed", _by_module(self.recomputed)),
            ("tiled", _by_module(self.tiled)),
            *self._rows_on_streaming(),
            ("held by others", _by_module(self.held_by_others)),
            ("stalled", f"{self.stall_seconds:.3f} s of a {self.step_seconds:.3f} s step"),
            ("drive wear", f"{self.terabytes_per_day:.1f} TB a day, if training goes on like this"),
            *([("covered", self.coverage)] if self.coverage else []),
            *(("note", note) for note in self.notes),
            ("advice", self.advice),
        ]
        return "\n".join(f"{label:<16}{text}" for label, text in rows)

    def _rows_on_streaming(self) -> list[tuple[str, str]]:
        sizes = {"streamed": self.streamed, "not streamed": self.not_streamed}
        rows = [(label, _by_module(each, len(each))) for label, each in sizes.items() if each]
        if on_drives := self.streamed.get("drive"):
            all_waiting = on_drives + self.streamed.get("host", 0)
            cure = f"memory={_rounded_up(_HEADROOM * (self.peak_bytes + all_waiting))!r}"
            cure += "" if self.device == "cpu" else f" or host={_rounded_up(all_waiting)!r}"
            cost = f"{format_size(on_drives)} from the drives, in about {self.read_seconds_per_token:.2g} s"
            rows.append(("generation", f"each token would read {cost}; with {cure} it would read nothing"))
        return rows


def _rounded_up(nbytes: float) -> str:
    """Returns a size that an option accepts."""
    return f"{math.ceil(nbytes / 2**30)}GiB" if nbytes > 8 << 30 else f"{math.ceil(nbytes / 2**20)}MiB"


def describe_parts(parts: Mapping[str, int]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {format_size(size)}" for name, size in parts.items())


def _by_module(sizes: Mapping[str, int], named: int = _NAMED_MODULES) -> str:
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:named]
    names = ", ".join(f"{name} {format_size(sizes[name])}" for name in largest)
    names += " and others" if len(sizes) > named else ""
    return f"{format_size(sum(sizes.values()))} ({names})" if sizes else "nothing"
