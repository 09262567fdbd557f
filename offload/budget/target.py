"""Keeps the peak of a whole step under the `memory` target, on one device.

The first step is a *measuring* step. It keeps no activations in memory, and samples how much else is there.
Later steps may hold whatever that leaves, as `headroom.py` explains. They watch the real usage too, and move
activations out at once when it nears the target.

A step with larger inputs is predicted by scaling the samples up. That overestimates, since gradients don't
grow, and at first attention is assumed to be quadratic. So a step is measured again where the prediction
would waste much memory.
"""

import math
from collections.abc import Callable
from typing import Protocol

import torch

from offload.budget.fragmentation import Fragmentation
from offload.budget.headroom import NO_GROWTH, UNLIMITED, Growth, Sample, allowance, tightest
from offload.engine.devices import Device
from offload.engine.keep import Budget
from offload.engine.scheduler import DeviceScheduler
from offload.storage.free_memory import Usage

# "auto" takes this share of what is available, and leaves the rest to fragmentation and other programs.
_AUTO_SHARE = 0.9
# This share of the target is left free for what is allocated between two samples.
_MARGIN_SHARE = 0.02
# A sample takes tens of microseconds, so small tensors share one.
_SAMPLES_PER_TARGET = 256
# Growth of less than this fraction of the margin between two samples is noise.
_SAMPLES_PER_MARGIN = 64
# Before the next sample, an operator is assumed to allocate this many times the tensor that it saves or uses.
_TEMPORARIES = 2
# Streamed weights leave room for this many layers' activations to be on their way to the drive.
_LAYERS_IN_FLIGHT = 4
# Scales are rounded up to a power of this, so that the tuner has few mixes to choose.
_SCALE_UNIT = 1.05
# A CPU's heap is watched for this long after the last sign of a step or an evaluation.
_WATCH_SECONDS = 10
# A step that doesn't fit whole is predicted up to this scale, which is that of sequences 40% longer.
_LARGEST_PREDICTED = 1.4**2
# A prediction that follows two measurements wastes little, so it reaches further.
_LARGEST_CLOSELY_PREDICTED = 16
# A prediction that leaves no room at all is no faster than measuring, which may find some.
_LARGEST_PREDICTED_WITHOUT_ROOM = 1.25


class Weights(Protocol):
    """The part of the streamed weights that a target controls. The planner has its own implementation."""

    def bytes_in_memory(self, device: torch.device) -> int: ...

    def bytes_by_place(self) -> dict[str, int]:
        """Returns the bytes that wait in each place, such as "drive" and "host"."""

    def keep(self, device: torch.device, room: int) -> int:
        """Keeps as many layers on the device as fit in `room`, and returns their bytes."""


class MemoryTarget:
    """Sets the limits of one device's scheduler, from the steps and samples that it is told of."""

    def __init__(
        self, scheduler: DeviceScheduler, memory: int | str, weights: Weights, device: torch.device
    ) -> None:
        self.scheduler = scheduler
        self.weights, self.device, self._kept_weights = weights, device, 0
        self._device, self._policy = scheduler.device, scheduler.policy
        self._device.require_exact_usage()
        scheduler.budget = Budget()
        self.target = resolve_target(memory, self._device)
        self.bytes_per_sample = self.target // _SAMPLES_PER_TARGET
        self.steps = 0
        self.measuring = True
        self.samples: list[Sample] = []
        self.scale = 1.0
        """A bound on how many times the measured steps' memory this step needs."""
        self.layers = 0
        """The number of layer calls whose activations exist now. The tuner keeps it up to date."""
        self.baseline = 0
        """The memory that was in use before this step, with the streamed weights that stay throughout."""
        self.peak = 0
        """The highest usage in this step so far."""
        self.was_frugal = True
        """Whether this step has kept nothing that it could have moved or recomputed."""
        self.is_exhausted = False
        """Whether this step has come so near the target that moving activations is not enough."""
        self.allowance = 0
        """The most saved bytes that the engine may hold in memory."""
        self.before_limiting: Callable[[], None] = lambda: None
        """It is called before an unlimited allowance ends, so that the engine gets the deferred tensors."""
        self._growth = NO_GROWTH
        self._highest = self._frugal_growth = 0
        self._margin = int(self.target * _MARGIN_SHARE)
        self._fragmentation = Fragmentation()
        self._allocated_at_baseline = self._shortfall = 0
        self._after_reclaim = self._last_usage = self._last_resident = 0
        self._saved_so_far: list[int] = []
        self._saved_when_measured = [0]
        self._follows_layers = self._reached_backward = False

    @property
    def room(self) -> int:
        """The bytes by which this step may grow."""
        room = self.target - self._shortfall - self._margin - self.baseline
        if not (share := self._fragmentation.share):
            return room
        return room - int(share * max(0, room + self._kept_weights - self._most_unmovable))

    @property
    def _most_unmovable(self) -> float:
        """The bytes that this step needs even if it keeps nothing."""
        return self.scale * max((sample.unmovable for sample in self.samples), default=0)

    @property
    def _heap_ceiling(self) -> int:
        """The usage at which the heap is trimmed.

        At any lower one, a step that just fits would always trim it.
        """
        return self.target - self._margin // 2

    def step_begins(self, usage: Usage) -> None:
        was_measuring = self.measuring
        is_telling = self.was_frugal and self._reached_backward
        self._frugal_growth = self._highest - self.baseline if is_telling else 0
        self.steps, self._highest = self.steps + 1, 0
        has_new_share = self._reached_backward and self._fragmentation.step_ended()
        if self.measuring and self._reached_backward:
            self.measuring, self._saved_when_measured = False, self._saved_so_far or [0]
        self.samples = tightest(self.samples)
        self._follows_layers = self._reached_backward = self.is_exhausted = False
        self._saved_so_far, self.layers, self._growth, self.scale = [], 0, NO_GROWTH, 1.0
        self.peak = usage.peak  # It may have been in the optimizer's step.
        # A new share starts with a trimmed heap, or it would be blamed for the last step's gaps.
        self._measure_baseline(force=was_measuring or has_new_share)
        self._shortfall = self._find_shortfall()
        self._keep_weights(0 if self.measuring else self._room_for_weights())
        self._last_resident = self._policy.resident_bytes
        self._set_allowance(0 if self.measuring else self._find_allowance())
        self.was_frugal = self.allowance == self._kept_weights == 0

    def expect(self, growth: Growth) -> None:
        """Adjusts the allowance for layers that will save `growth` more than when they were measured."""
        self._follows_layers = True
        if not self.measuring:
            self._growth = growth
            self._set_allowance(self._find_allowance())
            self.was_frugal = not (
                self.allowance or self._kept_weights or growth.movable[-1] or growth.unmovable[-1]
            )

    def step_is_larger(self, scale: float, is_close: bool = False) -> None:
        """Prepares for a step that needs up to `scale` times the measured memory, or measures the rest of it.

        `is_close` says that the scale is likely to be near the truth, and is no mere upper bound.
        """
        if scale < math.inf:
            self.scale = _SCALE_UNIT ** math.ceil(math.log(scale, _SCALE_UNIT))
            if self._find_allowance() == UNLIMITED:
                return
        has_room = self._most_unmovable < self.room + self._kept_weights
        largest = _LARGEST_CLOSELY_PREDICTED if is_close else _LARGEST_PREDICTED
        if scale > (largest if has_room else _LARGEST_PREDICTED_WITHOUT_ROOM):
            # The samples of earlier measuring steps stay valid.
            self.measuring, self._growth, self.scale = True, NO_GROWTH, 1.0
        self._keep_weights(0 if self.measuring else self._room_for_weights())
        self._set_allowance(0 if self.measuring else self._find_allowance())

    def measure_again(self) -> None:
        """Forgets the earlier steps, which ran with other settings, and measures the rest of this one."""
        self.samples, self.measuring, self._growth, self.scale = [], True, NO_GROWTH, 1.0
        self._keep_weights(0)
        self._set_allowance(0)

    def weights_left(self, nbytes: int) -> None:
        """Hears that so many bytes of weights, which were there when the step began, are streamed now."""
        self.baseline -= nbytes
        self._highest = 0

    def free_bytes(self, is_exact: bool) -> int:
        """Returns how much could be allocated now, if all activations and streamed weights left memory.

        The exact figure may be larger, and takes a trim of a CPU's heap.
        """
        self._watch_heap()
        if is_exact:
            self._prepare_to_limit()
        usage = self._reclaim() if is_exact else self._device.usage().now
        movable = self._policy.resident_bytes + self.weights.bytes_in_memory(self.device)
        return self.target - self._shortfall - self._margin - (usage - movable)

    def make_room(self, nbytes: int) -> None:
        """Lets go of kept weights until `nbytes` more fit, for an evaluation between two steps."""
        if self._kept_weights and (room := self.free_bytes(is_exact=False) - nbytes) < self._kept_weights:
            self._keep_weights(room)

    def last_frugal_peak(self) -> int:
        """Returns the peak that the last step would have from today's baseline, or 0 if it kept anything."""
        return self._frugal_growth and self.baseline - self._kept_weights + self._frugal_growth

    def block_is_coming(self, nbytes: int) -> None:
        """Notices from its saved bytes that a step is larger than the measured one, if no layer
        tells that.
        """
        saved, expected = self._saved_so_far, self._saved_when_measured
        saved.append(nbytes + (saved[-1] if saved else 0))
        # The inputs' shapes are unknown, so all growth is taken for length, whose square attention may need.
        scale = (saved[-1] / max(1, expected[min(len(saved), len(expected)) - 1])) ** 2
        if scale > self.scale and not (self.measuring or self._follows_layers):
            self.step_is_larger(scale)

    def backward_began(self) -> None:
        self._reached_backward = True
        if not self.measuring:
            self._follow_device_limit()

    def sampled(self, usage: Usage, nbytes: int, peak_bound: int = 0) -> None:
        """Takes a memory sample, just before an operator on a tensor of `nbytes` runs.

        `usage.peak` is the highest usage since the last sample. If that isn't known, `peak_bound` is an upper
        bound.
        """
        now, peak = usage
        self.peak, self._highest = max(self.peak, peak), max(self._highest, peak)
        self._watch_heap()
        temporaries = _TEMPORARIES * nbytes
        is_settled = self._is_settled(usage)
        if not is_settled and self._should_reclaim(now, now + temporaries > self._heap_ceiling):
            now = self._reclaim()
            if not self.measuring:
                self._fragmentation.heap_trimmed()
        self._after_reclaim, self._last_usage = min(self._after_reclaim, now), now
        excess = max(now + temporaries, peak) - self.target
        if excess > 0 and not is_settled:
            self._prepare_to_limit()
        resident = self._policy.resident_bytes
        # At the peak the engine may have held as little as at either sample.
        resident_at_peak, self._last_resident = min(resident, self._last_resident), resident
        if is_settled:
            return

        if not self.measuring:
            self._follow_device_limit()
        # An overshoot is as good as a measurement: later steps leave room for what caused it.
        if self.measuring or peak > self.target:
            highest = max(peak, peak_bound)
            between_samples = highest - resident_at_peak if highest > usage.now else 0
            self._note_sample(max(now + temporaries - resident, between_samples))
        if not self.measuring and excess > 0:
            self._back_off(excess, resident, is_sampled=peak > self.target)

    def backward_ends(self) -> None:
        self._watch_heap(seconds=0)
        if self.measuring:
            self._reclaim()  # The optimizer's state may be about to appear.

    def _watch_heap(self, seconds: float = _WATCH_SECONDS) -> None:
        if self._device.reclaim_in_background(self._heap_ceiling, seconds) and not self.measuring:
            self._fragmentation.heap_trimmed()

    def _find_allowance(self) -> int:
        """Returns the allowance. Scaling the samples up is the same as scaling the room down."""
        unscaled = allowance(self.samples, int(self.room / self.scale), self._growth)
        return UNLIMITED if unscaled == UNLIMITED else int(unscaled * self.scale)

    def _note_sample(self, unmovable: int) -> None:
        """Adds a sample, converted to what a step of the measured size and levels would have shown."""
        more_unmovable, more_movable = self._growth.after(self.layers)
        movable = max(0, math.ceil(self._policy.movable_bytes / self.scale) - more_movable)
        unmovable = math.ceil((unmovable - self.baseline) / self.scale) - more_unmovable
        self.samples.append(Sample(unmovable, movable, self.layers))

    def _room_for_weights(self) -> int:
        """Returns the room for streamed weights.

        They go first, since a layer that stays spares two reads a step.
        """
        if not self.samples:
            return 0
        unmovable, movable, layers = map(max, zip(*self.samples, strict=True))
        unmovable, movable = unmovable * self.scale, movable * self.scale
        in_flight = min(movable, max(self._device.window, _LAYERS_IN_FLIGHT * movable // max(1, layers)))
        return int(self.room + self._kept_weights - unmovable - in_flight)

    def _keep_weights(self, room: int) -> None:
        kept = self.weights.keep(self.device, room)
        self.baseline += kept - self._kept_weights
        self._kept_weights = kept

    def _find_shortfall(self) -> int:
        """Returns by how much the device falls short of the target, as from fragmentation or
        other programs.
        """
        return max(0, self.target - self._device.usage_limit())

    def _follow_device_limit(self) -> None:
        if self._reached_backward:
            # Prefetches come in bursts, and may take up to twice their size in reserved memory.
            spare = self._device.usage_limit() - self._margin - self._last_usage
            self._limit_policy(max(0, min(self.allowance, self._policy.resident_bytes + spare // 2)))
        elif abs((shortfall := self._find_shortfall()) - self._shortfall) > self._margin // 4:
            self._shortfall = shortfall
            self._set_allowance(self._find_allowance())

    def _back_off(self, excess: int, resident: int, is_sampled: bool) -> None:
        """Frees `excess` bytes by lowering the allowance, and then by evicting streamed weights."""
        self.is_exhausted |= excess > resident
        if excess > resident and self._kept_weights:
            self._keep_weights(self._kept_weights + resident - excess)
        if not is_sampled:
            self._margin += min(excess, resident)
        if resident:
            self._set_allowance(max(0, min(self.allowance, resident) - excess))

    def _measure_baseline(self, force: bool) -> None:
        """Measures the baseline.

        On a CPU that needs a trim of the heap, so it is done only after a change.
        """
        allocated = self._device.allocated_bytes() - self._policy.resident_bytes
        has_moved = abs(allocated - self._allocated_at_baseline) > self._margin // 4
        if force or has_moved or not self._device.hoards_freed_memory():
            passing_weights = self.weights.bytes_in_memory(self.device) - self._kept_weights
            self.baseline = self._reclaim() - self._policy.resident_bytes - passing_weights
            self._allocated_at_baseline = allocated

    def _is_settled(self, usage: Usage) -> bool:
        """Returns whether a CPU's heap has stopped growing below the target, so that it needs
        no attention.
        """
        is_flat = usage.now <= self._last_usage + self._margin // _SAMPLES_PER_MARGIN
        is_safe = usage.peak <= self._heap_ceiling
        return is_flat and is_safe and self._device.hoards_freed_memory() and not self.measuring

    def _should_reclaim(self, now: int, near_ceiling: bool) -> bool:
        """Returns whether to hand freed pages back.

        They must be faulted in again, so it is done only if needed.
        """
        grown = now - self._after_reclaim
        if not self._device.hoards_freed_memory() or grown <= 0:
            return False
        return near_ceiling or (self.measuring and grown > self._margin // 2)

    def _reclaim(self) -> int:
        """Hands freed memory back to the system, and returns the usage afterwards."""
        self.scheduler.route.backend.release_buffers()
        self._device.reclaim_freed_memory()
        self._after_reclaim = self._device.usage().now
        return self._after_reclaim

    def _prepare_to_limit(self) -> None:
        if self.allowance == UNLIMITED:
            self._limit_policy(UNLIMITED)
            resident = self._policy.resident_bytes
            self.before_limiting()
            self._last_resident += self._policy.resident_bytes - resident

    def _set_allowance(self, nbytes: int) -> None:
        if nbytes != UNLIMITED:
            self._prepare_to_limit()
        self.allowance = nbytes
        self._limit_policy(nbytes)

    def _limit_policy(self, nbytes: int) -> None:
        self._policy.window = min(nbytes, self._device.window)
        self._policy.keep = nbytes - self._policy.window
        self._policy.strict = True
        self._policy.prefetches_into_keep = not self._device.hoards_freed_memory()


def resolve_target(memory: int | str, device: Device) -> int:
    """Returns the bytes that the `memory` option stands for on this device."""
    if isinstance(memory, int):
        return memory
    free, total = device.memory()
    if memory == "auto":
        return int(_AUTO_SHARE * (device.usage().now + free))
    return int(total * float(memory.removesuffix("%")) / 100)
