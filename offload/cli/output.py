"""Prints the commands' results to standard output, and their progress to standard error."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

Advance = Callable[[str], None]
"""Marks one unit of work as done, with a note on it."""

_PROGRESS_LINES = 10
_UNLIMITED_WIDTH = 1000


def say(text: str = "", style: str | None = None) -> None:
    """Prints `text` as it is: brackets in a path are not markup."""
    _console().print(text, style=style, soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> None:
    """Prints a table with its first `labels` columns aligned left, and the figures after them right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < labels else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    _console().print(table)


def print_json(schema: int, document: Mapping[str, object]) -> None:
    """Prints a JSON document. `schema` must go up when a field is removed or changes its meaning."""
    print(json.dumps({"schema": schema, **document}, indent=2, allow_nan=False))


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Advance]:
    """Shows progress as a bar on a terminal, and as about ten plain lines anywhere else."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield _progress_in_lines(title, total)
        return
    note = TextColumn("{task.fields[note]}", markup=False)
    columns = TextColumn(title, markup=False), BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), note
    # Drawing takes CPU time from whatever is being measured, so it is rare.
    with Progress(*columns, console=console, transient=True, refresh_per_second=1) as bar:
        task = bar.add_task(title, total=total, note="starting")
        yield lambda text: bar.update(task, advance=1, note=text)


def format_seconds(seconds: float) -> str:
    if seconds < 0.9995e-3:
        return f"{seconds * 1e6:.3g} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def _progress_in_lines(title: str, total: int) -> Advance:
    done = 0

    def advance(note: str) -> None:
        nonlocal done
        done += 1
        if done * _PROGRESS_LINES // total > (done - 1) * _PROGRESS_LINES // total:
            print(f"  {done}/{total}  {note}", file=sys.stderr, flush=True)

    print(title, file=sys.stderr, flush=True)
    return advance


def _console() -> Console:
    # A file or a pipe has no right edge to fold a table at.
    width = None if sys.stdout.isatty() else _UNLIMITED_WIDTH
    return Console(width=width, markup=False, highlight=False, emoji=False)
