"""Looks back at each step, and warns when offloading did less than the user will have assumed."""

import time
from collections import Counter

from offload._torch import after_backward, current_backward, current_node, never_compiled
from offload.engine.counters import Counters
from offload.engine.engine import Engine
from offload.sizes import format_size
from offload.stats import Reason

# Below these, nobody needs telling.
_NOTABLE_BYTES = 32 << 20
_NOTABLE_STALL_SECONDS = 0.25

_COMPILED_NODE = "CompiledFunctionBackward"

# The other reasons are as they should be, or have warnings of their own.
_CAUSES = {
    Reason.IN_USE: "something else still held them, so writing them would have freed nothing. Look for a "
    "list or cache that keeps activations, such as `use_cache=True` or `output_hidden_states=True`.",
    Reason.SMALL: "each was below `min_bytes`. Lower it.",
    Reason.NEEDED_SOON: "backward wanted them before they could be written. Only older activations leave, so "
    "put more of the model inside the `with`, or call `flush()` before backward.",
    Reason.UNSUPPORTED: "they were not plain dense tensors on a CPU or CUDA device. Activation checkpointing "
    "can drop those instead.",
    Reason.PINNED: "they were in pinned memory. Clone them into ordinary memory.",
    Reason.FOREIGN: "torch didn't own their memory (NumPy, shared or mapped memory). Clone them.",
}


class Advisor:
    """Follows one offloader from the start of a forward to the end of the next backward."""

    def __init__(self, engine: Engine, counters: Counters) -> None:
        self._engine = engine
        self._warnings = engine.warnings
        self._counters = counters
        self._writes_before = engine.writes_finished
        self._began: float | None = None
        self._before = counters.snapshot("")
        self._backward = -1
        self._unpacked_bytes = 0
        self._by_compiled_node: Counter[int] = Counter()

    def forward_begins(self) -> None:
        if self._began is None:
            self._began = time.monotonic()

    def unpacked(self, block_bytes: int) -> None:
        backward = current_backward()
        if backward == -1:
            return
        if backward != self._backward:
            self._backward, self._unpacked_bytes = backward, 0
            self._by_compiled_node.clear()
            after_backward(self._backward_ended)
        if block_bytes:
            self._unpacked_bytes += block_bytes
            node = current_node()
            if type(node).__name__ == _COMPILED_NODE:
                self._by_compiled_node[id(node)] += block_bytes

    @never_compiled
    def _backward_ended(self) -> None:
        self._engine.release_finished()
        writes_before, self._writes_before = self._writes_before, self._engine.writes_finished
        before, now = self._before, self._counters.snapshot("")
        began, self._began, self._before = self._began, None, now

        at_once = max(self._by_compiled_node.values(), default=0)
        if at_once >= max(_NOTABLE_BYTES, 0.8 * self._unpacked_bytes):
            self._warnings.add(
                "compiled",
                f"One compiled graph saved {format_size(at_once)} and wanted all of it back at once, so "
                "offloading can't lower the peak. Compile each block of the model by itself instead.",
            )
        elif self._writes_before == writes_before:
            self._explain_nothing_offloaded(Counter(now.bytes_kept) - Counter(before.bytes_kept))
        if began is not None:
            self._explain_stall(now.stall_seconds - before.stall_seconds, time.monotonic() - began)
        self._engine.report()

    def _explain_nothing_offloaded(self, kept: Counter[str]) -> None:
        if any(kept[reason] for reason in (Reason.KEEP, Reason.DISK_FULL, Reason.WRITE_FAILED)):
            return
        total = sum(kept[reason] for reason in _CAUSES)
        if total >= _NOTABLE_BYTES:
            reason = max(_CAUSES, key=kept.__getitem__)
            self._warnings.add(
                "nothing offloaded",
                f"Nothing was offloaded, although {format_size(total)} of activations were saved. "
                f"{format_size(kept[reason])} stayed in memory because {_CAUSES[reason]}",
            )

    def _explain_stall(self, stalled: float, elapsed: float) -> None:
        if stalled >= max(_NOTABLE_STALL_SECONDS, elapsed / 2):
            self._warnings.add(
                "stalled",
                f"A step spent most of its time waiting for the drive: {stalled:.1f} of {elapsed:.1f} s. "
                "Write less, with `keep` or activation checkpointing, or add drives. `offload plan` shows "
                "what helps.",
            )
