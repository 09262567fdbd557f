"""`Plan`, the planner's answer, and its forms as text and as JSON."""

import textwrap
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields

from offload.planning.advice import Recommendation, format_days, format_step_time
from offload.planning.estimates import Estimate
from offload.sizes import format_size

_WIDTH = 100
_NOTHING = "-"
_FITS = {None: "yes", "memory": "no", "ram": "no: RAM", "disk": "no: disk"}

_COLUMNS: Mapping[str, Callable[[Estimate], str]] = {
    "Tokens": lambda row: _NOTHING if row.seq is None else f"{row.seq:,}",
    "Batch": lambda row: _NOTHING if row.batch is None else f"{row.batch:,}",
    "Peak": lambda row: format_size(row.peak_bytes),
    "Fits": lambda row: _FITS[row.short_of],
    "Step": lambda row: format_step_time(row.step_seconds),
    "Slowdown": lambda row: f"{row.slowdown:.2f}x",
    "Keep": lambda row: _NOTHING if row.keep_bytes is None else format_size(row.keep_bytes),
    "RAM": lambda row: format_size(row.host_bytes) if row.host_bytes else _NOTHING,
    "Scratch": lambda row: format_size(row.scratch_bytes) if row.scratch_bytes else _NOTHING,
    "TB/day": lambda row: f"{row.terabytes_per_day:.1f}" if row.bytes_written else _NOTHING,
    "Drive life": lambda row: format_days(row.drive_life_days) if row.drive_life_days else _NOTHING,
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Estimates for one training step. Print it."""

    subject: str
    memory_bytes: int
    """The highest peak that still fits."""
    estimates: Mapping[str, Estimate]
    assumptions: tuple[str, ...]
    recommendation: Recommendation

    def __str__(self) -> str:
        """Leads with the answer and its code. The other rows and the assumptions follow."""
        advice = self.recommendation
        answer = "\n".join(textwrap.fill(line, _WIDTH) for line in advice.reason.splitlines())
        parts = [f"Estimates for {self.subject}", answer]
        parts += [_indented(code)] if (code := advice.short_code or advice.code) else []
        parts += ["All the ways that were tried:", "\n".join(self._table())]
        for row in self.estimates.values():
            if row.mix:
                mix = ", ".join(f"{count} {level}" for level, count in row.mix.items())
                parts.append(f"Layers under {row.name}: {mix}")
        wrapper = textwrap.TextWrapper(_WIDTH, "- ", "  ", break_on_hyphens=False)
        parts.append("\n".join(["Assumptions", *map(wrapper.fill, self.assumptions)]))
        if advice.short_code and advice.code:
            parts += ["A complete program:", _indented(advice.code)]
        if advice.yaml:
            parts += [
                "Or, in a trainer's YAML, for a model that is loaded the same way:",
                _indented(advice.yaml),
            ]
        return "\n\n".join(parts)

    def _table(self) -> list[str]:
        rows = self.estimates.values()
        columns = [[title, *map(cell, rows)] for title, cell in _COLUMNS.items()]
        padded = [[name.ljust(max(map(len, self.estimates))) for name in ("", *self.estimates)]]
        for column in columns:
            if set(column[1:]) != {_NOTHING}:
                padded.append([cell.rjust(max(map(len, column))) for cell in column])
        return ["  ".join(cells) for cells in zip(*padded, strict=True)]


def _indented(code: str) -> str:
    return textwrap.indent(code, "    ")


def as_document(plan: Plan) -> dict[str, object]:
    public = [field.name for field in fields(Estimate) if field.repr]
    return {
        "subject": plan.subject,
        "memory_bytes": plan.memory_bytes,
        "estimates": {
            key: {name: getattr(row, name) for name in public} for key, row in plan.estimates.items()
        },
        "assumptions": plan.assumptions,
        "recommendation": asdict(plan.recommendation),
    }
