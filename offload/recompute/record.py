"""What the two runs of a layer's call share."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from offload._torch.autograd import innermost_hooks
from offload._torch.modules import is_compiled
from offload.model.arguments import Call
from offload.model.checksums import Checksums
from offload.model.conditions import Conditions
from offload.model.wrapping import Forward
from offload.options import Level
from offload.recompute.check import RunCheck
from offload.recompute.layer import Findings, run_as_layer
from offload.recompute.saved import Placeholder
from offload.recompute.stored_results import StoredResults, stays_in_memory
from offload.recompute.watch import OperatorWatch


class CallRecord:
    """Make it just before the call. The first run fills it in, and every later one reads it."""

    def __init__(
        self,
        layer: nn.Module,
        name: str,
        forward: Forward,
        call: Call,
        level: Level,
        findings: Findings,
        is_timed: bool,
    ) -> None:
        self.layer, self.name, self.level, self.findings = layer, name, level, findings
        self.is_timed, self.is_inspected = is_timed, is_timed or findings.calls == 0
        self.conditions = Conditions(layer, call, findings.habits)
        self.watch = OperatorWatch(findings, self.is_inspected or level is Level.CHEAP)
        self.check = RunCheck(findings, is_on_cpu=not self.conditions.gpus)
        # Compiled code reuses its buffers as it likes.
        self.results = StoredResults(
            level, innermost_hooks() or stays_in_memory(), is_compiled(layer), self.check.first
        )
        self.placeholders: dict[int, weakref.ref[Placeholder]] = {}
        """Those that the graph needed when the first run ended, by their index."""
        self.let_go: list[int] = []
        """The indices of those whose tensors the first run didn't hold until it ended."""
        self._forward = forward
        self._dissolves_checkpoint = not findings.has_several_checkpoints

    def run_layer(self, /, *args: Any, **kwargs: Any) -> Any:
        return run_as_layer(self._forward, self.findings, self._dissolves_checkpoint, *args, **kwargs)

    def live_placeholders(self) -> Iterator[Placeholder]:
        """Those that the graph still needs."""
        return (placeholder for reference in self.placeholders.values() if (placeholder := reference()))

    def saw_freed_activation(self, checksums: Checksums) -> bool:
        """The layer's hooks would fill the first run's again, and never the second's.

        What needs no gradient may be a sharded weight's data, which both runs share.
        """
        freed = (self.placeholders[key]() for key in checksums.freed if isinstance(key, int))
        return any(placeholder and placeholder.requires_grad for placeholder in freed)
