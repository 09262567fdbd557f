"""Warns when offloading does less than the user will have assumed, and says why.

Most warnings come from the engine's counters. Activations that never reach our hooks aren't counted there, so
they are found by comparing how much memory a forward pass allocated with how much the hooks saw.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType

import torch

from offload._torch.autograd import compiled_graph_of, function_contexts
from offload._torch.runtime import pinned_bytes
from offload._torch.tensors import is_plain
from offload.autograd.rules import is_weight
from offload.engine.engine import Engine
from offload.errors import PendingWarnings
from offload.model.contents import leaves_of
from offload.options import Config, misspelt_variables
from offload.report.inventory import Inventory
from offload.report.totals import Totals
from offload.sizes import format_size
from offload.stats import Reason
from offload.storage.free_memory import allocated_bytes
from offload.storage.scratch import location_warning

# Smaller amounts than these get no warning.
_NOTABLE_BYTES = 32 << 20
_NOTABLE_STALL_SECONDS = 0.25

# This share of a step's activations may stay in memory without a warning.
_NOTABLE_SHARE = 0.4
_NOTABLE_OVERSHOOT = 0.01
# A loss saves about as much as the logits that the program keeps, so hidden bytes must clearly exceed that.
_HIDDEN_OVER_SAVED = 1.5
# Counting allocated bytes walks the heap. After each count, one save is skipped for every so many before it.
_SAVES_PER_SKIPPED = 32

# The reasons that are missing here are expected, or have warnings of their own.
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

_HIDING_PLACES = (
    "Look for one of these. (1) other saved-tensor hooks inside ours, such as save_on_cpu or a trainer's own "
    "activation offloading: turn them off. (2) checkpoint() with keyword or nested tensor arguments: pass "
    "them positionally, or use offload.attach(model, recompute='all'). (3) Selective checkpointing: from "
    "torch 2.14, pass respect_saved_tensors_hooks=True. (4) Tensors kept as attributes of ctx: use "
    "ctx.save_for_backward. (5) A list or cache that keeps activations."
)


class Alerts:
    """Queues the warnings of one run."""

    def __init__(self, engine: Engine, inventory: Inventory, warnings: PendingWarnings) -> None:
        self._engine = engine
        self._inventory = inventory
        self._warnings = warnings
        self._writes_before = engine.writes_finished
        self._forwards = self._growth = self._unseen = self._unpacked_bytes = 0
        self._at_start: tuple[int, Totals] | None = None
        self._allocated_at_last_save = self._saves = self._next_sampled_save = 0
        self._by_compiled_graph: Counter[int] = Counter()
        self._saved_at_layer: list[int] = []
        self._disk_room = 0.0
        for message in _warnings_about(engine.config):
            warnings.add(message, message)

    @property
    def examines_forward(self) -> bool:
        """Whether `tensor_is_saved` is to be called in this forward pass."""
        return self._at_start is not None

    def forward_begins(self, totals: Callable[[], Totals]) -> None:
        # Only forwards 1, 2, 4, 8 and so on are examined, so that the cost fades.
        self._forwards += 1
        self._at_start = None
        self._allocated_at_last_save = self._saves = self._next_sampled_save = 0
        if self._forwards.bit_count() == 1:
            self._at_start = self._program_bytes(), totals()

    def tensor_is_saved(self) -> None:
        if self._at_start:
            self._saves += 1
            if self._saves > self._next_sampled_save:
                self._allocated_at_last_save = allocated_bytes()
                self._next_sampled_save = self._saves + self._saves // _SAVES_PER_SKIPPED

    def forward_ends(self, totals: Callable[[], Totals]) -> None:
        """Warns if the forward pass allocated far more than it offered to the hooks."""
        start, self._at_start = self._at_start, None
        if start is None:
            return
        (bytes_before, before), now = start, totals()
        kept = now.bytes_kept - before.bytes_kept
        seen = kept.total() - kept[Reason.PARAMETER] - kept[Reason.HOST]
        offered = seen + kept[Reason.HOST] + now.bytes_written - before.bytes_written
        self._growth = self._program_bytes() - bytes_before
        # Weights count as seen here, since those that were cast for the call are part of the growth.
        unseen = self._growth - seen - kept[Reason.PARAMETER]
        if self._allocated_at_last_save:
            # What comes after the last saved tensor is the forward's result, such as logits.
            unseen -= max(0, allocated_bytes() - self._allocated_at_last_save)
        # Libraries allocate much at their first use, so only growth that repeats itself is reported.
        has_repeated, self._unseen = self._unseen >= unseen / 2, unseen
        notable = max(_NOTABLE_BYTES, _HIDDEN_OVER_SAVED * offered)
        if unseen >= notable and not has_repeated:
            # Attributes of `ctx` outlive backward, and the next forward may free as many as it makes.
            unseen = min(unseen, _bytes_on_contexts())
        if unseen >= notable:
            self._warnings.add(
                "never offered",
                f"About {format_size(unseen)} of activations were never offered to offload, and stay in "
                f"memory. {_HIDING_PLACES}",
            )

    def layer_begins(self, layer_count: int) -> None:
        """Warns early in the first forward if its layers won't all fit on the drives."""
        saved, config = self._saved_at_layer, self._engine.config
        if len(saved) > 2:
            return
        saved.append(self._engine.live_bytes())
        if len(saved) == 1:
            self._disk_room = self._engine.disk_room()
        elif config.keep != "auto":
            needed = (saved[-1] - saved[-2]) * layer_count - config.keep - self._engine.host_bytes
            # The first layer also saves what all layers share, such as a mask, so it must overflow by far.
            if needed > self._disk_room * (2 if len(saved) == 2 else 1):
                self._warnings.add(
                    "space",
                    f"A step needs about {format_size(needed)} of scratch space, and "
                    f"{', '.join(config.directories)} has room for {format_size(self._disk_room)}. The rest "
                    "will stay in memory. Free some space, add a drive, or store less with recompute='all'.",
                )

    def backward_begins(self) -> None:
        self._unpacked_bytes = 0
        self._by_compiled_graph.clear()

    def block_unpacked(self, nbytes: int, caller: FrameType | None) -> None:
        self._unpacked_bytes += nbytes
        if graph := compiled_graph_of(caller):
            self._by_compiled_graph[graph] += nbytes

    def backward_ends(self, totals: Totals) -> None:
        writes_before, self._writes_before = self._writes_before, self._engine.writes_finished
        at_once = max(self._by_compiled_graph.values(), default=0)
        if at_once >= max(_NOTABLE_BYTES, 0.8 * self._unpacked_bytes):
            self._warnings.add(
                "compiled",
                f"One compiled graph saved {format_size(at_once)} and wanted all of it back at once, so "
                "offloading can't lower the peak. Compile each block of the model by itself instead, or use "
                "offload.attach(model, auto=True), which does that.",
            )
        elif self._writes_before == writes_before and not totals.bytes_written:
            self._explain_nothing_offloaded(totals.bytes_kept)
        else:
            self._explain_little_offloaded(totals.bytes_kept, totals.bytes_written)
        self._growth = 0
        self._explain_stall(totals.stall_seconds, totals.seconds)

    def check_target(self, target: int, peak: int, baseline: int, is_frugal: bool) -> None:
        """Warns of a peak above the target: as unreachable if the step kept nothing, and else as an
        overshoot.
        """
        if is_frugal and peak > target:
            weights = format_size(min(self._inventory.weight_bytes(), baseline))  # Streamed ones come later.
            self._warnings.add(
                "unreachable",
                f"memory={format_size(target)!r} can't be reached. Training goes on as frugally as it can, "
                f"and the lowest peak was {format_size(peak)}: {format_size(baseline)} before the step "
                f"({weights} of weights, any optimizer state, and the program itself), and "
                f"{format_size(peak - baseline)} of gradients, temporaries and activations in use. Raise "
                "`memory`, or follow the advice in the report.",
            )
        elif peak > target * (1 + _NOTABLE_OVERSHOOT):
            self._warnings.add(
                "overshot",
                f"A step went {format_size(peak - target)} over memory={format_size(target)!r}, because it "
                "needed more than the steps before it. Later steps leave room for that. Where this could run "
                "out of memory, make the first step the most demanding.",
            )

    def _program_bytes(self) -> int:
        """Returns the allocated bytes, without I/O buffers and without weights, which FSDP gathers in
        forward.
        """
        allocated = allocated_bytes() + pinned_bytes()
        return allocated - self._engine.library_buffer_bytes - self._inventory.weight_bytes()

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

    def _explain_stall(self, stalled: float, elapsed: float) -> None:
        if stalled >= max(_NOTABLE_STALL_SECONDS, elapsed / 2):
            remedy = "Write less, with offload.attach(model, auto=True), or add drives."
            if tokens := self._inventory.streamed.tokens_to_hide_reads():
                remedy = f"Hiding the reads of the weights takes about {tokens:,} tokens in a batch."
            self._warnings.add(
                "stalled",
                f"A step spent most of its time waiting for the drive: {stalled:.1f} of {elapsed:.1f} s. "
                f"{remedy} `offload plan` shows what helps.",
            )


def _bytes_on_contexts() -> int:
    """Returns the bytes that custom autograd functions keep as attributes of `ctx`, apart from weights."""
    leaves = leaves_of([vars(context) for context in function_contexts()])
    tensors = [
        leaf for leaf in leaves if type(leaf) is torch.Tensor and is_plain(leaf) and not is_weight(leaf)
    ]
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})


def _warnings_about(config: Config) -> Iterator[str]:
    yield from misspelt_variables()
    yield from filter(None, map(location_warning, config.directories))
    if config.host not in (0, "auto") and not torch.cuda.is_available():
        yield "`host` has no effect without a GPU. On a CPU, `memory` or `keep` limits what stays in RAM."
