"""What the runs of one recomputed call share."""

import weakref
from collections.abc import Iterator
from typing import Any

from offload._torch.autograd import innermost_hooks
from offload.model.call_snapshot import CallSnapshot
from offload.model.layer_call import LayerCall
from offload.options import Level
from offload.recompute.check import RunCheck, RunChecksums
from offload.recompute.profile import LayerProfile, Repeatability, run_layer
from offload.recompute.saved import Placeholder
from offload.recompute.stored_results import StoredResults, stays_in_memory
from offload.recompute.watch import OperatorWatch


class CallRecord:
    """Make this just before the call. The first run fills it in, and every later run reads it."""

    def __init__(self, call: LayerCall, level: Level, profile: LayerProfile) -> None:
        self.call, self.level, self.profile = call, level, profile
        self.is_timed = call.on_measured is not None
        """Whether a listener wants to know what each level would cost."""
        if profile.repeatability is None and call.device().type == "meta":
            profile.repeatability = Repeatability(saved_count=0)  # The planner's tensors have no values.
        self.will_rehearse = profile.repeatability is None and (profile.calls == 0 or _needs_gradients(call))
        """Whether the layer runs again straight after its first run. See rehearsal.py."""
        self.is_inspected = self.is_timed or self.will_rehearse or profile.calls == 0
        """Whether every operator of the first run is looked at. See inspection.py."""
        arguments = call.args, call.kwargs
        self.snapshot = CallSnapshot(call.layer, arguments, profile.side_effects, self.will_rehearse)
        self.watch = OperatorWatch(profile, self.is_inspected or level is Level.CHEAP)
        self.check = RunCheck(profile, is_on_cpu=not self.snapshot.gpus)
        # Compiled code reuses its buffers as it likes, so each of its results has to be copied.
        hooks, copies_results = innermost_hooks() or stays_in_memory(), call.is_compiled
        self.results = StoredResults(level, hooks, copies_results, self.check)
        self.placeholders: dict[int, weakref.ref[Placeholder]] = {}
        """The placeholders that the graph needed when the first run ended, by their index."""
        self.storage_sizes: list[int] = []
        """The sizes of the activations that the first run has dropped, if it is rehearsed."""
        self._dissolves_checkpoint = not profile.has_several_checkpoints

    def run_layer(self, /, *args: Any, **kwargs: Any) -> Any:
        return run_layer(self.call, self.profile, self._dissolves_checkpoint, *args, **kwargs)

    def live_placeholders(self) -> Iterator[Placeholder]:
        """Yields the placeholders that the graph still needs."""
        return (placeholder for reference in self.placeholders.values() if (placeholder := reference()))

    def saw_freed_activation(self, checksums: RunChecksums) -> bool:
        """Whether the layer has resized a saved activation's storage to nothing, as Megatron's do.

        Its hooks would fill the first run's storage again, and never the second's. A tensor that needs no
        gradient doesn't count: it may be a sharded weight's data, which both runs share.
        """
        freed = (self.placeholders.get(key) for key in checksums.freed() if isinstance(key, int))
        return any(reference and (each := reference()) and each.requires_grad for reference in freed)


def _needs_gradients(call: LayerCall) -> bool:
    """A frozen layer that comes before any trained one saves nothing, so there is nothing to rehearse yet."""
    return any(each.requires_grad for each in (*call.input_tensors(), *call.layer.parameters()))
