"""What the wrappers of one model share: the current call, and the way to the engine and the report."""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from offload.autograd.hooks import Hooks
from offload.config import Level
from offload.errors import OffloadWarning
from offload.sizes import format_size


class ModelContext(threading.local):
    """Each thread has its own current call."""

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[nn.Module],
        hooks: Callable[[], Hooks | None],
        skipped: dict[str, None],
    ) -> None:
        self.hooks = hooks
        self.skipped = skipped
        """Sentences on what could not be recomputed or tiled."""
        self.depth = 0
        self.inside_transformers = False
        self.has_labels = False
        self.discards_cache = False
        self.unfilled_caches: list[Any] = []
        self._model = model
        self._layer_count = len(layers)
        self._saved_at_layer: list[int] = []

    def skip(self, verb: str, module: nn.Module, why: str, warn: bool = False) -> None:
        sentence = f"{type(module).__name__} is not {verb}, because {why}."
        if sentence not in self.skipped:
            self.skipped[sentence] = None
            if hooks := self.hooks():
                hooks.recorder.notes.append(sentence)
            if warn:
                warnings.warn(sentence, OffloadWarning, stacklevel=2)

    def note_recomputed(self, layer: nn.Module, level: Level, nbytes: int) -> None:
        if (hooks := self.hooks()) and hooks.recorder.active:
            hooks.recorder.count("recomputed", f"{type(layer).__name__} ({level})", max(0, nbytes))

    def note_tiled(self, module: nn.Module, nbytes: int) -> None:
        if (hooks := self.hooks()) and hooks.recorder.active:
            hooks.recorder.count("tiled", type(module).__name__, nbytes)

    def describe_weights(self) -> str:
        weights = format_size(sum(weight.nbytes for weight in self._model.parameters()))
        return f"{weights} of weights, any optimizer state, and the program itself"

    def layer_begins(self) -> None:
        """Warns early in the first forward if its layers won't all fit on the drives."""
        if len(self._saved_at_layer) > 2 or (hooks := self.hooks()) is None:
            return
        engine, config = hooks.engine, hooks.engine.config
        engine.release_finished()
        self._saved_at_layer.append(sum(each.policy.live_bytes for each in engine.schedulers.values()))
        if len(self._saved_at_layer) == 1:
            self._room = engine.disk_room()
            return
        if config.keep == "auto":
            return
        per_layer = self._saved_at_layer[-1] - self._saved_at_layer[-2]
        needed = per_layer * self._layer_count - config.keep - config.host
        # The first layer's figure includes what all layers share, such as a mask, so it must be clear-cut.
        if needed > self._room * (2 if len(self._saved_at_layer) == 2 else 1):
            engine.warnings.add(
                "space",
                f"A step needs about {format_size(needed)} of scratch space, and "
                f"{', '.join(config.directories)} has room for {format_size(self._room)}. The rest will stay "
                "in memory. Free some space, add a drive, or store less with recompute='all'.",
            )
            engine.warnings.emit()
