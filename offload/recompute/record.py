"""What the two runs of a layer's call share."""

import weakref
from collections.abc import Iterator
from typing import Any

from offload._torch.autograd import innermost_hooks
from offload._torch.modules import is_compiled
from offload.model.call_snapshot import CallSnapshot
from offload.model.checksums import Checksums
from offload.model.layer_call import LayerCall
from offload.options import Level
from offload.recompute.check import RunCheck
from offload.recompute.profile import LayerProfile, run_layer
from offload.recompute.saved import Placeholder
from offload.recompute.stored_results import StoredResults, stays_in_memory
from offload.recompute.watch import OperatorWatch


class CallRecord:
    """Make it just before the call. The first run fills it in, and every later one reads it."""

    def __init__(self, call: LayerCall, level: Level, profile: LayerProfile) -> None:
        self.call, self.layer, self.name, self.level, self.profile = (
            call,
            call.layer,
            call.name,
            level,
            profile,
        )
        layer, self.is_timed = call.layer, call.on_measured is not None
        self.is_inspected = self.is_timed or profile.calls == 0
        self.snapshot = CallSnapshot(layer, (call.args, call.kwargs), profile.side_effects)
        self.watch = OperatorWatch(profile, self.is_inspected or level is Level.CHEAP)
        self.check = RunCheck(profile, is_on_cpu=not self.snapshot.gpus)
        # Compiled code reuses its buffers as it likes.
        self.results = StoredResults(
            level, innermost_hooks() or stays_in_memory(), is_compiled(layer), self.check.first
        )
        self.placeholders: dict[int, weakref.ref[Placeholder]] = {}
        """Those that the graph needed when the first run ended, by their index."""
        self.let_go: list[int] = []
        """The indices of those whose tensors the first run didn't hold until it ended."""
        self._dissolves_checkpoint = not profile.has_several_checkpoints

    def run_layer(self, /, *args: Any, **kwargs: Any) -> Any:
        return run_layer(self.call, self.profile, self._dissolves_checkpoint, *args, **kwargs)

    def live_placeholders(self) -> Iterator[Placeholder]:
        """Those that the graph still needs."""
        return (placeholder for reference in self.placeholders.values() if (placeholder := reference()))

    def saw_freed_activation(self, checksums: Checksums) -> bool:
        """The layer's hooks would fill the first run's again, and never the second's.

        What needs no gradient may be a sharded weight's data, which both runs share.
        """
        freed = (self.placeholders[key]() for key in checksums.freed if isinstance(key, int))
        return any(placeholder and placeholder.requires_grad for placeholder in freed)
