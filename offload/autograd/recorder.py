"""Measures the first few steps for the report. After those it costs the hooks one attribute lookup."""

import functools
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from offload._torch import calling_modules, local_part_of, never_compiled
from offload.autograd.report import Phase, Report, Settings, advise
from offload.engine.counters import BlockStats, Counters
from offload.engine.devices import PeakWatch, open_device
from offload.engine.engine import Engine
from offload.engine.scheduler import DeviceScheduler
from offload.stats import Reason

# The first step is not typical: it has no optimizer state, and `memory` makes it frugal.
_STEPS = 3
_CPU = torch.device("cpu")
# A look takes tens of microseconds, so small tensors share one.
_BYTES_PER_LOOK = 256 << 10


class _Peak(NamedTuple):
    nbytes: int
    phase: Phase
    gradients: int
    optimizer_state: int
    activations: int


class StepRecorder:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.active = False
        self.notes: list[str] = []
        self._engine = weakref.ref(engine)  # Or `_shared` would keep it alive.
        self._settings = settings
        self._report: Report | None = None
        self._steps_left = _STEPS
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._watches: dict[torch.device, PeakWatch] = {}
        self._peak = _Peak(0, "forward", 0, 0, 0)
        self._optimizer_bytes = 0

    @property
    def is_finished(self) -> bool:
        return self._steps_left == 0

    @property
    def report(self) -> Report | None:
        if self._report is None:
            return None
        peak, device = self._peak, torch.device(self._report.device)
        parts, rest = {}, peak.nbytes
        known = self._weight_bytes, peak.gradients, peak.optimizer_state, peak.activations
        for name, nbytes in zip(
            ("weights", "gradients", "optimizer_state", "activations"), known, strict=True
        ):
            parts[name] = min(nbytes, rest)
            rest -= parts[name]
        report = replace(
            self._report,
            peak_bytes=peak.nbytes,
            peak_phase=peak.phase,
            peak_parts=parts | {"rest": rest},
            notes=tuple(self.notes),
        )
        return replace(report, advice=advise(report, self._settings, open_device(device).memory().total))

    def add_model(self, model: nn.Module) -> None:
        self._models.add(model)

    def forward_begins(self, counters: Counters) -> None:
        if self.is_finished or (self.active and self._activation_bytes(in_memory=False)):
            return
        _watch_optimizers()
        gpus = [torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_initialized() else []
        self._watches = {device: PeakWatch(open_device(device)) for device in (_CPU, *gpus)}
        self._counters, self._before = counters, counters.snapshot("")
        self._began = time.monotonic()
        self._blocks: dict[BlockStats, str] = {}
        self._counted: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._phase: Phase = "forward"
        self._loss_orders = range(0)
        self._unlooked_bytes = self._activations = 0
        self._gradients = self._gradient_bytes()
        self.active = True

    def saved(self, stats: BlockStats, view_bytes: int, order: int, caller: FrameType | None) -> None:
        modules = calling_modules(caller)
        self._models.update(modules[-1:])
        if _is_loss(caller):
            self._loss_orders = range(self._loss_orders.start or order, order + 1)
        # A Linear says less than the MLP that it is in.
        owners = [module for module in modules if any(True for _ in module.children())] or modules
        name = type(owners[0]).__name__ if owners else "outside modules"
        self._blocks.setdefault(stats, "the loss" if order in self._loss_orders else name)
        self.look(view_bytes, True, order)

    def count(self, what: str, module: str, nbytes: int) -> None:
        self._counted[what][module] += nbytes

    def look(self, nbytes: int, saving: bool, order: int = -1) -> None:
        """A tensor of `nbytes` is being saved, or is about to be used by backward."""
        phase: Phase = "loss" if order in self._loss_orders else "forward" if saving else "backward"
        self._unlooked_bytes += nbytes
        if self._unlooked_bytes >= _BYTES_PER_LOOK or phase != self._phase:
            self._look(phase)

    def backward_ends(self) -> None:
        if not self.active:
            return
        self._look("backward")  # This also collects the writes that have finished.
        self.active = False
        self._steps_left -= 1
        _awaiting_optimizer.add(self)
        by_reason: defaultdict[Reason | None, Counter[str]] = defaultdict(Counter)
        for stats, module in self._blocks.items():
            by_reason[stats.kept_as][module] += stats.nbytes
        self._blocks = {}
        now = self._counters.snapshot("")
        self._weight_bytes = _bytes_on(self._device(), self._weights(buffers_too=True))
        self._report = Report(
            device=str(self._device()),
            peak_bytes=0,
            peak_phase="forward",
            peak_parts={},
            stored=dict(by_reason[None] + by_reason[Reason.HOST]),
            recomputed=dict(+self._counted["recomputed"]),
            tiled=dict(self._counted["tiled"]),
            held_by_others=dict(by_reason[Reason.IN_USE] + by_reason[Reason.FOREIGN]),
            step_seconds=time.monotonic() - self._began,
            stall_seconds=now.stall_seconds - self._before.stall_seconds,
            bytes_written=now.bytes_written - self._before.bytes_written,
            notes=(),
            advice="",
        )

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        if self.active or self._report is None:
            return
        if not self._optimizers:  # With gradient accumulation, its state may be the first news for a while.
            self._steps_left = max(self._steps_left, _STEPS - 1)
        self._optimizers.add(optimizer)
        states = (state for each in self._optimizers for state in each.state.values())
        tensors = (value for state in states if isinstance(state, dict) for value in state.values())
        self._optimizer_bytes = _bytes_on(self._device(), tensors)
        self._weight_bytes = _bytes_on(self._device(), self._weights(buffers_too=True))
        self._phase, self._activations = "optimizer", 0
        self._look("optimizer")
        self._report = replace(self._report, step_seconds=time.monotonic() - self._began)

    def _look(self, phase: Phase) -> None:
        """The peak that it finds lies between the last look and this one."""
        device = self._device()
        watch = self._watches.get(device) or self._watches.setdefault(device, PeakWatch(open_device(device)))
        now, peak = watch.look()
        activations = self._activation_bytes(in_memory=True)
        if peak > self._peak.nbytes:
            if phase != "forward":
                self._gradients = self._gradient_bytes()
            when: Phase = "loss" if self._phase == "loss" and peak > now else phase
            # What backward used in between has been freed by now.
            at_peak = max(activations, self._activations) if peak > now else activations
            self._peak = _Peak(peak, when, self._gradients, self._optimizer_bytes, at_peak)
        self._phase, self._activations, self._unlooked_bytes = phase, activations, 0

    def _schedulers(self) -> Mapping[torch.device, DeviceScheduler]:
        engine = self._engine()
        return engine.schedulers if engine else {}

    def _device(self) -> torch.device:
        on_gpu = (weight.device for weight in self._weights() if weight.is_cuda)
        schedulers = self._schedulers()
        return (
            next((device for device in schedulers if device != _CPU), _CPU)
            if schedulers
            else next(on_gpu, _CPU)
        )

    def _activation_bytes(self, in_memory: bool) -> int:
        scheduler = self._schedulers().get(self._device())
        if scheduler is None:
            return 0
        scheduler.release_finished()
        policy = scheduler.policy
        return int(policy.held_bytes + policy.resident_bytes if in_memory else policy.live_bytes)

    def _weights(self, buffers_too: bool = False) -> Iterable[Tensor]:
        for model in self._models:
            yield from model.parameters()
            yield from model.buffers() if buffers_too else ()
        for optimizer in self._optimizers:
            yield from (weight for group in optimizer.param_groups for weight in group["params"])

    def _gradient_bytes(self) -> int:
        return _bytes_on(self._device(), (weight.grad for weight in self._weights() if weight.is_leaf))


def _is_loss(caller: FrameType | None) -> bool:
    if caller is None or caller.f_globals.get("__name__") != "torch.nn.functional":
        return False
    return any(word in caller.f_code.co_name for word in ("loss", "cross_entropy", "log_softmax", "kl_div"))


def _bytes_on(device: torch.device, values: Iterable[object]) -> int:
    tensors = {id(value): local_part_of(value) for value in values if isinstance(value, Tensor)}
    return sum(
        tensor.nbytes
        for tensor in tensors.values()
        if not nn.parameter.is_lazy(tensor) and tensor.device == device and tensor.layout is torch.strided
    )


def recorder_of(engine: Engine) -> StepRecorder:
    """The one that all of an engine's `to_ssd` blocks share."""
    if engine not in _shared:
        _shared[engine] = StepRecorder(engine, Settings(has_target=engine.config.memory is not None))
    return _shared[engine]


_shared: weakref.WeakKeyDictionary[Engine, StepRecorder] = weakref.WeakKeyDictionary()
_awaiting_optimizer: weakref.WeakSet[StepRecorder] = weakref.WeakSet()


@functools.cache
def _watch_optimizers() -> None:
    @never_compiled
    def after_step(optimizer: Optimizer, *_: object) -> None:
        while _awaiting_optimizer:
            _awaiting_optimizer.pop().optimizer_stepped(optimizer)

    register_optimizer_step_post_hook(after_step)
