"""Looks back at each step, and warns when offloading did less than the user will have assumed."""

import time
from collections import Counter
from types import FrameType

from offload._torch import (
    after_backward,
    compiled_graph_of,
    current_backward,
    keeps_graph,
    never_compiled,
    next_sequence_number,
)
from offload.autograd.recorder import StepRecorder
from offload.autograd.unseen import Holder, unseen_bytes
from offload.engine.counters import Counters
from offload.engine.engine import Engine
from offload.sizes import format_size
from offload.stats import Reason, Stats
from offload.storage.free_memory import allocated_bytes

# Below these, nobody needs telling.
_NOTABLE_BYTES = 32 << 20
_NOTABLE_STALL_SECONDS = 0.25

# Of a step's activations, the share that may stay in memory unannounced.
_NOTABLE_SHARE = 0.4
_NOTABLE_NODES = 8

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
    Reason.FOREIGN: "their memory can't be freed by us. It belongs to NumPy, a file, shared memory or CUDA "
    "graphs (`mode='reduce-overhead'`), or `.numpy()` was called on them, which pins it for good. Call "
    "`.numpy()` on a clone instead, clone what comes from elsewhere, and turn CUDA graphs off.",
}


class Advisor:
    """Follows one offloader from the start of a forward to the end of the next backward."""

    def __init__(self, engine: Engine, counters: Counters, recorder: StepRecorder) -> None:
        self._recorder = recorder
        self._engine = engine
        self._warnings = engine.warnings
        self._counters = counters
        self._writes_before = engine.writes_finished
        self._began: float | None = None
        self._before = counters.snapshot("")
        self._backward = -1
        self._unpacked_bytes = 0
        self._by_compiled_node: Counter[int] = Counter()
        self._at_start: tuple[int, int, Stats] | None = None
        self._growth = 0

    def forward_begins(self) -> None:
        if self._began is None:
            self._began = time.monotonic()
        self._engine.forward_begins()
        self._recorder.forward_begins(self._counters)
        # Only forwards 1, 2, 4, 8 and so on are looked into, so that the cost fades.
        self._engine.forwards += 1
        if self._engine.forwards.bit_count() == 1:
            self._at_start = self._program_bytes(), next_sequence_number(), self._counters.snapshot("")

    def forward_ends(self) -> None:
        at_start, self._at_start = self._at_start, None
        if at_start is None:
            return
        allocated, first_node, before = at_start
        now = self._counters.snapshot("")
        kept = Counter(now.bytes_kept) - Counter(before.bytes_kept)
        seen = kept.total() - kept[Reason.PARAMETER] - kept[Reason.HOST]
        offered = seen + kept[Reason.HOST] + now.bytes_written - before.bytes_written
        self._growth = self._program_bytes() - allocated
        # Hooks that move activations from a GPU to pinned memory leave no growth behind.
        saw_nothing = not kept and not offered and next_sequence_number() - first_node >= _NOTABLE_NODES
        if saw_nothing or self._growth - seen >= max(_NOTABLE_BYTES, _NOTABLE_SHARE * offered):
            self._explain_unseen(None if saw_nothing else self._growth - seen, offered)

    def unpacked(self, block_bytes: int, caller: FrameType | None) -> None:
        backward = current_backward()
        if backward == -1:
            return
        if backward != self._backward:
            self._backward, self._unpacked_bytes = backward, 0
            self._by_compiled_node.clear()
            self._engine.backward_begins(keeps_graph())
            after_backward(self._backward_ended)
        if block_bytes:
            self._unpacked_bytes += block_bytes
            if graph := compiled_graph_of(caller):
                self._by_compiled_node[graph] += block_bytes

    @never_compiled
    def _backward_ended(self) -> None:
        self._recorder.backward_ends()
        self._engine.backward_ends()
        writes_before, self._writes_before = self._writes_before, self._engine.writes_finished
        before, now = self._before, self._counters.snapshot("")
        began, self._began, self._before = self._began, None, now

        kept = Counter(now.bytes_kept) - Counter(before.bytes_kept)
        at_once = max(self._by_compiled_node.values(), default=0)
        if at_once >= max(_NOTABLE_BYTES, 0.8 * self._unpacked_bytes):
            self._warnings.add(
                "compiled",
                f"One compiled graph saved {format_size(at_once)} and wanted all of it back at once, so "
                "offloading can't lower the peak. Compile each block of the model by itself instead.",
            )
        elif self._writes_before == writes_before:
            self._explain_nothing_offloaded(kept)
        else:
            self._explain_little_offloaded(kept, now.bytes_written - before.bytes_written)
        self._growth = 0
        if began is not None:
            self._explain_stall(now.stall_seconds - before.stall_seconds, time.monotonic() - began)
        self._engine.report()

    def _program_bytes(self) -> int:
        return allocated_bytes() - self._engine.library_buffer_bytes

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

    def _explain_little_offloaded(self, kept: Counter[str], written: int) -> None:
        saved = written + kept.total() - kept[Reason.PARAMETER]
        for reason in (Reason.IN_USE, Reason.FOREIGN, Reason.UNSUPPORTED):
            # What was there before the forward, such as a data set, is no fault of the step's.
            nbytes = min(kept[reason], self._growth)
            if nbytes >= max(_NOTABLE_BYTES, _NOTABLE_SHARE * saved):
                self._warnings.add(
                    "nothing offloaded",
                    f"Of {format_size(saved)} of saved activations, {format_size(kept[reason])} stayed in "
                    f"memory because {_CAUSES[reason]}",
                )

    def _explain_unseen(self, growth: int | None, offered: int) -> None:
        for holder, found in unseen_bytes().most_common():
            nbytes = found if growth is None else min(found, growth)
            # With no holder to name, only a step that we hardly saw at all is suspect.
            share = 0.8 if holder is Holder.OTHER else _NOTABLE_SHARE / 2
            if nbytes >= max(_NOTABLE_BYTES, share * (nbytes + offered)):
                self._warnings.add(
                    holder,
                    f"About {format_size(nbytes)} of activations were never offered to offload, and stay in "
                    f"memory, because {holder.value}",
                )
                return

    def _explain_stall(self, stalled: float, elapsed: float) -> None:
        if stalled >= max(_NOTABLE_STALL_SECONDS, elapsed / 2):
            self._warnings.add(
                "stalled",
                f"A step spent most of its time waiting for the drive: {stalled:.1f} of {elapsed:.1f} s. "
                "Write less, with `keep` or activation checkpointing, or add drives. `offload plan` shows "
                "what helps.",
            )
