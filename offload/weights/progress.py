"""The progress bar for writing weights."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator

from offload.paths import is_first_rank


@contextlib.contextmanager
def progress_bar(total: int, is_shown: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. Only the first rank shows it."""
    if not (is_shown and is_first_rank()):
        yield lambda _: None
        return
    # Importing rich is slow, and draws from Python's generator, which would change a seeded shuffle.
    state = random.getstate()
    from rich.console import Console
    from rich.progress import Progress

    random.setstate(state)
    with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
        yield functools.partial(bar.advance, bar.add_task("offload: writing weights", total=total))
