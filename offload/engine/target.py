"""`memory=`: keeps the peak of the whole step under a target.

The first step, and any that is larger than those before, keeps nothing and measures what else takes memory.
Later steps may hold whatever that leaves. All steps watch the real usage too, and back off at once.
"""

from collections.abc import Callable, Sequence

from offload.engine.devices import Device, PeakWatch
from offload.engine.headroom import Moment, allowance, tightest
from offload.engine.keep import Budget
from offload.engine.policy import Policy
from offload.errors import PendingWarnings
from offload.sizes import format_size

# "auto" leaves the rest to fragmentation and to other programs.
_AUTO_SHARE = 0.9
# Of the target, for what happens between two looks.
_MARGIN_SHARE = 0.02
# A look takes tens of microseconds, so small tensors share one.
_LOOKS_PER_TARGET = 256
# Growth of less than this fraction of the margin between two looks is noise.
_LOOKS_PER_MARGIN = 64
# What an operation may allocate before the next look, in units of the tensor that it saves or uses.
_TEMPORARIES = 2


class MemoryTarget(Budget):
    def __init__(self, device: Device, memory: int | str, warnings: PendingWarnings) -> None:
        super().__init__()
        self.target = _resolve(memory, device)
        self.policy = Policy(0, 0)
        """The scheduler's, which sets this."""
        self.release_buffers: Callable[[], None] = lambda: None
        self.steps = 0
        self.measuring = True
        self.moments: list[Moment] = []
        self.layers = 0
        """For `Moment.layers`. Whoever knows the model keeps it current, and watches input sizes."""
        self.describe_baseline: Callable[[], str] = lambda: "weights, optimizer state and the program itself"
        self._device = device
        self._warnings = warnings
        self._watch = PeakWatch(device)
        self._margin = int(self.target * _MARGIN_SHARE)
        self._allowance = 0
        self._baseline = self._allocated_at_baseline = self._peak = 0
        self._after_reclaim = self._at_last_look = self._unlooked_bytes = 0
        self._sizes: list[int] = []
        self._measured_sizes: list[int] = []
        self._follows_layers = False
        self._in_step = self._backward_began = False

    @property
    def room(self) -> int:
        """By how much this step may grow."""
        return self.target - self._margin - self._baseline

    @property
    def _heap_ceiling(self) -> int:
        """Freed memory may fill half the margin, or a step that just fits would always trim the heap."""
        return self.target - self._margin // 2

    def forward_begins(self) -> None:
        """Several forwards before one backward are one step."""
        if self._in_step and not self._backward_began and self.policy.live_bytes:
            return
        is_unsettled = self.measuring
        if self.measuring and self._backward_began:
            self.moments, self._measured_sizes, self.measuring = tightest(self.moments), self._sizes, False
        elif self.measuring:
            self.moments = []
        self.steps += 1
        self._in_step, self._backward_began, self._follows_layers = True, False, False
        self._sizes, self.layers = [], 0
        self._peak = self._watch.look().peak  # The optimizer's, say.
        self._measure_baseline(is_unsettled)
        self._set_allowance(0 if self.measuring else allowance(self.moments, self.room))

    def forward_begins_if_over(self) -> None:
        """For a `with` block that spans several steps."""
        if self._backward_began and not self.policy.live_bytes:
            self.forward_begins()

    def expect(self, extra: Sequence[int]) -> None:
        """The model's layers will save this much more than when they were measured. See `allowance`."""
        self._follows_layers = True
        if not self.measuring:
            self._set_allowance(allowance(self.moments, self.room, extra))

    def measure_again(self) -> None:
        """This step is larger than any before. What is known of those stays valid."""
        self.measuring = True
        self._set_allowance(0)

    def adjust(self, policy: Policy, nbytes: int, saving: bool) -> None:
        if saving:
            self.forward_begins_if_over()
            index = len(self._sizes)
            self._sizes.append(nbytes + (self._sizes[-1] if index else 0))
            expected = (
                self._measured_sizes[min(index, len(self._measured_sizes) - 1)] if self._measured_sizes else 0
            )
            if self._sizes[-1] > expected and not self._follows_layers:
                self.measure_again()
        self.look(nbytes, saving)

    def look(self, nbytes: int, saving: bool, force: bool = False) -> None:
        """An operation on a tensor of `nbytes` is about to run."""
        self._backward_began |= not saving
        self._unlooked_bytes += nbytes
        if self._unlooked_bytes < self.target // _LOOKS_PER_TARGET and not force:
            return
        self._unlooked_bytes = 0
        now, peak = self._watch.look()
        self._peak = max(self._peak, peak)
        temporaries = _TEMPORARIES * nbytes
        hoarded, is_settled = 0, self._is_settled(now, peak)
        if not is_settled and self._should_reclaim(now, now + temporaries > self._heap_ceiling):
            self._reclaim()
            hoarded, now = now - self._after_reclaim, self._after_reclaim
        self._after_reclaim, self._at_last_look = min(self._after_reclaim, now), now
        if is_settled:
            return

        resident = self.policy.resident_bytes
        if self.measuring:
            other = max(peak - hoarded, now + temporaries) - resident - self._baseline
            self.moments.append(Moment(other, self.policy.movable_bytes, self.layers))
        elif (excess := max(now + temporaries - self.target, peak - self.target)) > 0 and resident:
            self._margin += min(excess, resident)
            self._set_allowance(max(0, min(self._allowance, resident) - excess))

    def backward_ends(self) -> None:
        self.look(0, saving=False, force=True)
        if self.measuring:
            self._reclaim()  # The optimizer's state may be about to appear.
        if self._peak > self.target and self._allowance == 0:
            self._warnings.add(
                "memory",
                f"memory={format_size(self.target)!r} can't be reached. Training goes on as frugally as it "
                f"can, and the lowest peak was {format_size(self._peak)}: {format_size(self._baseline)} "
                f"before the step ({self.describe_baseline()}), and "
                f"{format_size(self._peak - self._baseline)} of gradients, temporaries and activations in "
                "use. Raise `memory`, or try a smaller batch or attach's `tile=True`.",
            )

    def _measure_baseline(self, is_unsettled: bool) -> None:
        """Where that takes handing freed memory back, only if something has changed."""
        allocated = self._device.allocated_bytes() - self.policy.resident_bytes
        has_moved = abs(allocated - self._allocated_at_baseline) > self._margin // 4
        if is_unsettled or has_moved or not self._device.hoards_freed_memory():
            self._reclaim()
            self._baseline = self._watch.look().now - self.policy.resident_bytes
            self._allocated_at_baseline = allocated

    def _is_settled(self, now: int, peak: int) -> bool:
        """A heap that has stopped growing below the target serves the step from what it already has."""
        is_flat = now <= self._at_last_look + self._margin // _LOOKS_PER_MARGIN and peak <= self._heap_ceiling
        return is_flat and self._device.hoards_freed_memory() and not self.measuring

    def _should_reclaim(self, now: int, near_ceiling: bool) -> bool:
        """Memory that is handed back must be faulted in again, so only when it matters."""
        grown = now - self._after_reclaim
        if not self._device.hoards_freed_memory() or grown <= 0:
            return False
        return near_ceiling or (self.measuring and grown > self._margin // 2)

    def _reclaim(self) -> None:
        self.release_buffers()
        self._device.reclaim_freed_memory()
        self._after_reclaim = self._device.usage().now

    def _set_allowance(self, nbytes: int) -> None:
        self._allowance = nbytes
        self.policy.window = min(nbytes, self._device.window)
        self.policy.keep = nbytes - self.policy.window
        self.policy.strict = True
        self.policy.prefetches_into_keep = not self._device.hoards_freed_memory()


def _resolve(memory: int | str, device: Device) -> int:
    if isinstance(memory, int):
        return memory
    free, total = device.memory()
    if memory == "auto":
        return int(_AUTO_SHARE * (device.usage().now + free))
    return int(total * float(memory.removesuffix("%")) / 100)
