"""Follows the first few training steps, and builds the `Report` from what it sees.

A step's *phase* is forward, loss, backward or optimizer. Under `to_ssd` no module is wrapped, so the phase is
inferred from who saves and uses tensors. In a language model, for example:

    embedding, layer 1 ... layer N | norm, head, loss, and their backward | layer N ... layer 1
               forward             |                 loss                 |      backward
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from offload._torch.modules import calling_modules
from offload.engine.counters import BlockStats
from offload.engine.devices import open_device
from offload.engine.engine import Engine
from offload.model.listener import Technique
from offload.options import ModelConfig
from offload.report.advice import Situation, advise
from offload.report.coverage import Coverage
from offload.report.inventory import Inventory
from offload.report.report import Phase, Report
from offload.report.totals import Totals
from offload.stats import Reason
from offload.storage.free_memory import Usage

BYTES_PER_SAMPLE = 256 << 10

# The first step is not typical: it has no optimizer state, and `memory` makes it frugal.
_STEPS = 3
# A peak during the loss is attributed to it only if the loss adds this share of the step's growth.
_LOSS_SHARE = 0.25
_CPU = torch.device("cpu")


class _Peak(NamedTuple):
    nbytes: int
    phase: Phase
    gradients: int
    optimizer_state: int
    activations: int


@dataclass
class _StepRecord:
    """What is known so far of the step that is being recorded."""

    gradients: int
    phase: Phase = "forward"
    sampled_phase: Phase | None = None
    in_backward: bool = False
    last_layer_order: int = -1
    """The order of the last tensor that a layer saved. Those after it belong to the loss."""
    first_usage: int = 0
    usage_after_layers: int = 0
    activations: int = 0
    peak: _Peak = field(default_factory=lambda: _Peak(0, "forward", 0, 0, 0))
    saver: str = ""
    """The class of the module that is saving a tensor."""
    blocks: dict[BlockStats, str] = field(default_factory=dict)
    unsaved_bytes: defaultdict[Technique, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def working_bytes(self, peak: _Peak) -> int:
        """Returns the part of a peak that is this step's activations and temporaries."""
        return max(0, peak.nbytes - self.first_usage - max(0, peak.gradients - self.gradients))


class Recorder:
    """Records a run's first steps.

    `Run` calls it only while it is `active`, from forward to backward's end.
    """

    def __init__(self, engine: Engine, inventory: Inventory, for_model: ModelConfig | None) -> None:
        self.active = False
        self.notes: dict[str, None] = {}
        self.coverage = Coverage()
        self.tokens: int | None = None
        """The most tokens that a layer has been given."""
        self._engine = engine
        self._inventory = inventory
        self.for_model = for_model
        self._summary: tuple[Report, Situation] | None = None
        self._failed_report: Report | None = None
        self._steps_left = _STEPS
        self._step = _StepRecord(0)
        self._peak = self._step.peak
        self._weight_bytes = self._optimizer_bytes = self._working_bytes = 0

    @property
    def is_finished(self) -> bool:
        return self._steps_left == 0

    @property
    def phase_has_changed(self) -> bool:
        """Whether the phase has changed since the last memory sample."""
        return self._step.phase != self._step.sampled_phase

    @property
    def report(self) -> Report | None:
        """The report on the recorded steps, or else on a first step that ran out of memory."""
        return self._completed(*self._summary, self._peak) if self._summary else self._failed_report

    def device(self) -> torch.device:
        """Returns the device that training runs on: the first GPU in use, or else the CPU."""
        devices = self._engine.schedulers or (weight.device for weight in self._inventory.weights())
        return next((device for device in devices if device.type == "cuda"), _CPU)

    def step_begins(self) -> None:
        if not self.is_finished:
            self._step = _StepRecord(self._inventory.gradient_bytes(self.device()))
            self.coverage, self.active = Coverage(), True

    def tensor_is_saved(self, order: int, caller: FrameType | None) -> None:
        """Finds from the stack which module saves a tensor, and so which phase the step is in."""
        modules, step, in_loss = calling_modules(caller), self._step, _is_in_torchs_loss(caller)
        if modules:
            self._inventory.add_model(modules[-1])
        layers = self._inventory.layers
        if not in_loss and (not layers or any(module in layers for module in modules)):
            self._layer_saves(order)
        elif in_loss or step.usage_after_layers:
            step.phase = "loss"
        # The report names the innermost module that has parts, since "MLP" says more than "Linear".
        owners = [module for module in modules if any(True for _ in module.children())] or modules
        name = type(owners[0]).__name__ if owners else "outside modules"
        step.saver = "the loss" if in_loss else name

    def block_saved(self, block: BlockStats) -> None:
        self._step.blocks.setdefault(block, self._step.saver)

    def tensor_is_used(self, order: int) -> None:
        step = self._step
        is_loss = order > step.last_layer_order and step.phase != "backward"
        step.in_backward, step.phase = True, "loss" if is_loss else "backward"

    def layer_tensor(self, saving: bool) -> None:
        """Notes that a recomputed layer saves a tensor or uses one, which the engine's hooks don't see."""
        if saving:
            self._layer_saves(self._step.last_layer_order)
        else:
            self._step.in_backward, self._step.phase = True, "backward"

    def count_unsaved_bytes(self, technique: Technique, name: str, nbytes: int) -> None:
        self._step.unsaved_bytes[technique][name] += max(0, nbytes)

    def sampled(self, usage: Usage) -> None:
        """Notes a memory sample, and what the memory held if it is the step's highest."""
        step, activations = self._step, self._activation_bytes()
        step.first_usage = step.first_usage or usage.now
        if usage.peak > step.peak.nbytes:
            peak_is_past = usage.peak > usage.now
            gradients = self._inventory.gradient_bytes(self.device()) if step.in_backward else step.gradients
            # What backward used since the last sample has been freed by now.
            at_peak = max(activations, step.activations) if peak_is_past else activations
            step.peak = _Peak(usage.peak, self._phase_of(usage), gradients, self._optimizer_bytes, at_peak)
        if step.phase == "forward" and step.last_layer_order >= 0:
            step.usage_after_layers = usage.now
        step.sampled_phase, step.activations = step.phase, activations

    def backward_ends(self, totals: Totals, is_typical: bool) -> None:
        """Makes this step the one that is reported. If it isn't typical, the next is recorded too."""
        self.active = False
        self._steps_left = max(self._steps_left - 1, 0 if is_typical else 1)
        self._peak = max(self._peak, self._step.peak, key=lambda peak: peak.nbytes)
        self._working_bytes = max(self._working_bytes, self._step.working_bytes(self._step.peak))
        self._summary = self._summarize(totals)

    def out_of_memory(self, totals: Totals, nbytes: int, modules: list[nn.Module], phase: Phase) -> Report:
        """Returns a report on the moment when the step failed for want of `nbytes` in all, inside `modules`.

        The modules or the recorded step may narrow a `phase` of forward or backward down to the loss.
        """
        inventory, step, device = self._inventory, self._step, self.device()
        if modules:
            inventory.add_model(modules[-1])
        if phase == "backward":
            is_in_loss = self.active and step.phase != "backward"
        else:  # The embedding is outside the layers too, but nothing has been saved by then.
            has_saved = bool(self._engine.live_bytes() or totals.bytes_kept)
            is_in_loss = phase == "forward" and has_saved and inventory.layers.isdisjoint(modules)
        gradients, state = inventory.gradient_bytes(device), inventory.optimizer_bytes(device)
        peak = _Peak(
            nbytes,
            "loss" if is_in_loss and inventory.layers else phase,
            gradients,
            state,
            self._activation_bytes(),
        )
        report, situation = self._summarize(totals)
        situation = situation._replace(working_bytes=step.working_bytes(peak), ran_out_of_memory=True)
        self._failed_report = self._completed(report, situation, peak)
        return self._failed_report

    def optimizer_stepped(self, optimizer: Optimizer, usage: Usage, step_seconds: float) -> None:
        assert self._summary is not None
        inventory, device = self._inventory, self.device()
        if not inventory.optimizers:  # Its state is new, so a later step may have a higher peak.
            self._steps_left = max(self._steps_left, _STEPS - 1)
        inventory.optimizers.add(optimizer)
        self._optimizer_bytes = inventory.optimizer_bytes(device)
        self._weight_bytes = inventory.weight_bytes(device)
        if usage.peak > self._peak.nbytes:
            gradients = inventory.gradient_bytes(device)
            self._peak = _Peak(usage.peak, "optimizer", gradients, self._optimizer_bytes, 0)
        self._summary = replace(self._summary[0], step_seconds=step_seconds), self._summary[1]

    def _summarize(self, totals: Totals) -> tuple[Report, Situation]:
        """Returns all that the report says of this step, apart from the peak and the advice."""
        inventory, step, device = self._inventory, self._step, self.device()
        self._weight_bytes, layers = inventory.weight_bytes(device), list(inventory.layers)
        by_reason: defaultdict[Reason | None, Counter[str]] = defaultdict(Counter)
        while step.blocks:
            block, saver = step.blocks.popitem()
            by_reason[block.kept_as][saver] += block.nbytes
        report = Report(
            device=str(device),
            peak_bytes=0,
            peak_phase="forward",
            peak_parts={},
            stored=dict(by_reason[None] + by_reason[Reason.HOST]),
            recomputed=dict(+step.unsaved_bytes["recomputed"]),
            tiled=dict(step.unsaved_bytes["tiled"]),
            held_by_others=dict(by_reason[Reason.IN_USE] + by_reason[Reason.FOREIGN]),
            step_seconds=totals.seconds,
            stall_seconds=totals.stall_seconds,
            bytes_written=totals.bytes_written,
            coverage=str(self.coverage),
            notes=(),
            advice="",
            streamed=inventory.streamed.bytes_by_place(),
            not_streamed=inventory.streamed.bytes_not_streamed(),
            read_seconds_per_token=inventory.streamed.seconds_to_read(),
            tokens_to_hide_reads=inventory.streamed.tokens_to_hide_reads(),
        )
        return report, Situation(
            config=self._engine.config,
            for_model=self.for_model,
            device_bytes=open_device(device).memory().total,
            working_bytes=self._working_bytes,
            tokens=self.tokens,
            has_layers=bool(layers),
            layers_have_mlps=any(sum(each.dim() == 2 for each in layer.parameters()) > 1 for layer in layers),
            has_output_layer=inventory.has_output_layer,
            head_is_tiled=self.coverage.includes("head"),
            streamable_bytes=inventory.streamable_bytes(device),
        )

    def _completed(self, report: Report, situation: Situation, peak: _Peak) -> Report:
        known = {
            "weights": self._weight_bytes,
            "gradients": peak.gradients,
            "optimizer_state": peak.optimizer_state,
            "activations": peak.activations,
        }
        parts, rest = {}, peak.nbytes
        for name, nbytes in known.items():  # The parts were counted at other moments, so they are capped.
            parts[name] = min(nbytes, rest)
            rest -= parts[name]
        parts["rest"] = rest
        report = replace(
            report, peak_bytes=peak.nbytes, peak_phase=peak.phase, peak_parts=parts, notes=tuple(self.notes)
        )
        return replace(report, advice=advise(report, situation))

    def _layer_saves(self, order: int) -> None:
        step = self._step
        step.phase, step.last_layer_order = "forward", max(order, 0)
        if step.peak.phase == "loss" and not step.in_backward:  # That peak was between two layers.
            step.peak = step.peak._replace(phase="forward")

    def _phase_of(self, usage: Usage) -> Phase:
        step = self._step
        peak_is_past = usage.peak > usage.now
        # A loss outside the block has no samples of its own: it lies between forward's and backward's.
        in_loss = step.phase == "loss" or (
            peak_is_past and step.in_backward and step.sampled_phase != "backward"
        )
        before_loss = step.usage_after_layers or step.first_usage
        if in_loss and usage.peak - before_loss >= _LOSS_SHARE * (usage.peak - step.first_usage):
            return "loss"
        return "backward" if step.in_backward else "forward"

    def _activation_bytes(self) -> int:
        scheduler = self._engine.schedulers.get(self.device())
        return scheduler.policy.held_bytes + scheduler.policy.resident_bytes if scheduler else 0


def _is_in_torchs_loss(caller: FrameType | None) -> bool:
    if caller is None or caller.f_globals.get("__name__") != "torch.nn.functional":
        return False
    return any(word in caller.f_code.co_name for word in ("loss", "cross_entropy", "log_softmax", "kl_div"))
