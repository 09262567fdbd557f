"""`Run`, which ties together everything that happens in one training run.

It hears from the `with` block, the saved-tensor hooks and the layers. From those events it decides where each
step begins and ends, and when to sample memory. It passes that on to the memory target and its tuner, to the
report's recorder, and to the alerts. Those parts know nothing of one another.
"""

from collections.abc import Hashable, Iterable, Sequence
from types import FrameType

import torch
from torch import nn
from torch.optim import Optimizer

from offload._torch.autograd import after_backward, current_backward, keeps_graph
from offload._torch.dispatch import never_compiled
from offload.autograd.deferred import DeferredTensors
from offload.budget.target import MemoryTarget
from offload.budget.tuner import Tuner
from offload.engine.block import Block
from offload.engine.counters import BlockStats, Counters
from offload.engine.devices import open_device
from offload.engine.engine import Engine, shared_engine
from offload.errors import PendingWarnings
from offload.model.layer_call import LayerCall
from offload.model.listener import ModelListener, Technique
from offload.options import Config, ModelConfig
from offload.report import out_of_memory
from offload.report.alerts import Alerts
from offload.report.inventory import Inventory
from offload.report.recorder import BYTES_PER_SAMPLE, Recorder
from offload.report.report import Phase, Report
from offload.run import watchers
from offload.run.sampler import MemorySampler
from offload.run.step import Step
from offload.weights.streamer import Streamer


class Run(ModelListener):
    """One training run. Its offloaders and autograd graphs keep it alive, and it keeps no model alive."""

    def __init__(self, config: Config, for_model: ModelConfig | None = None) -> None:
        """`for_model` is `None` for `to_ssd`. Raises OffloadError if a directory or backend can't be used."""
        self.warnings = PendingWarnings()
        self.inventory = Inventory()
        self._config = config
        self._for_model = for_model
        self._recompute = (for_model or ModelConfig()).recompute
        self._backward = -1
        self._auto_may_try_again = False
        self._start_engine()

    def _start_engine(self) -> None:
        # A memory target sets its engine's limits, so it can't share that engine with other runs.
        self.engine = shared_engine(self._config) if self._config.memory is None else Engine(self._config)
        self.deferred = DeferredTensors(self.engine)
        self._step = Step()
        self._samplers: dict[torch.device, MemorySampler] = {}
        self._targets: dict[torch.device, MemoryTarget | None] = {}
        self._tuner: Tuner | None = None
        self._recorder = Recorder(self.engine, self.inventory, self._for_model)
        self._alerts = Alerts(self.engine, self.inventory, self.warnings)
        self.watches_tensors = False

    @property
    def report(self) -> Report | None:
        return self._recorder.report

    @property
    def report_is_final(self) -> bool:
        return self._recorder.is_finished

    def flush(self) -> None:
        self.deferred.hand_over()
        self.engine.flush()
        self._between_passes()

    def give_warnings(self) -> None:
        self.warnings.take_over(self.engine.warnings)
        self.warnings.emit()

    def stream_weights(
        self, model: nn.Module, layers: Sequence[nn.Module], counters: Counters, is_optional: bool = False
    ) -> Streamer:
        """Writes the layers' frozen weights, and counts them in the target and the report from now on."""
        streamer = Streamer(model, layers, self.engine, counters, self, is_optional)
        self.inventory.streamed.streamers.add(streamer)
        return streamer

    # For `auto`

    def target_for_call(self, device: torch.device) -> MemoryTarget | None:
        """Returns the target that a layer or a head, which is about to run on this device, has to meet."""
        if torch.is_grad_enabled():
            self._begin_step_if_last_is_over()
        return self._target_on(device)

    def settings_in_force(self, for_model: ModelConfig, may_try_again: bool) -> None:
        """Tells the report what "auto" has come to so far, and whether it would act on a miss."""
        self._recorder.for_model, self._auto_may_try_again = for_model, may_try_again

    def measure_again(self, target: MemoryTarget) -> None:
        """Has the target measure a step with the new settings, unless this step is measuring anyway."""
        if not target.measuring:
            target.measure_again()
            if self._tuner:
                self._tuner.forget_measurements()

    # Steps

    def forward_begins(self, counters: Counters) -> None:
        """Begins a step, unless this forward joins earlier ones that still await their backward."""
        if self.engine.inherited:
            self._start_engine()
        if current_backward() != -1:  # A checkpoint around the block runs it again.
            return
        if self._step.backward_began or not self._step.has_forward or not self._has_graph():
            self._begin_step(Step())
        if self._config.memory:
            # A target must see the memory before the embeddings are computed or the first weights are read.
            for device in self.inventory.streamed.devices() or self._known_devices():
                self._target_on(device)
        self._step.count_in(counters)
        watchers.await_backward(self)
        self._alerts.forward_begins(self._step.totals)
        self._update_watching()

    def forward_ends(self) -> None:
        if current_backward() == -1 and not self._step.backward_began:
            self._alerts.forward_ends(self._step.totals)
            self._update_watching()
            self._watch_the_loss()
        self._between_passes()

    def step_failed(self, error: BaseException, phase: Phase) -> None:
        """Hears of an error in a step, and explains it if memory has run out."""
        watchers.awaiting_backward.discard(self)
        self.engine.release_finished()
        if out_of_memory.needs_note(error):
            modules = out_of_memory.failing_modules(error)
            in_use = open_device(self._recorder.device()).usage().now
            needed = in_use + out_of_memory.requested_bytes(error)
            phase = "backward" if self._step.backward_began and phase == "forward" else phase
            report = self._recorder.out_of_memory(self._step.totals(), needed, modules, phase)
            out_of_memory.add_note(error, report, modules)

    def _begin_step(self, step: Step) -> None:
        last_step, self._step = self._step, step
        if last_step.optimized_weights:  # Otherwise gradients are being accumulated.
            watchers.awaiting_optimizer.discard(self)
        self.deferred.hand_over()
        self._recorder.step_begins()
        if self._recorder.active:
            self._sampler(self._recorder.device()).sample()  # This keeps earlier peaks out of the report.
        for device, target in self._targets.items():
            if target:
                target.step_begins(self._sampler(device).sample())
        if self._tuner:
            totals = last_step.totals()
            self._tuner.step_begins(totals.stall_seconds - totals.weight_stall_seconds)
            # The report needs the engine's record of each tensor, so nothing is deferred until it is done.
            if self._tuner.keeps_everything and self._recorder.is_finished:
                self.deferred.device = self._tuner.device

    def _has_graph(self) -> bool:
        return bool(self.engine.live_bytes()) or self.deferred.are_needed()

    def _begin_step_if_last_is_over(self) -> None:
        """Begins a step within a `with` block that spans several, once the last one's graph is gone."""
        if self._step.backward_began and current_backward() == -1 and not self._has_graph():
            self._begin_step(self._step.next())

    def _backward_begins(self) -> None:
        self._step.backward_began = True
        self.engine.backward_begins(keeps_graph())
        self._alerts.backward_begins()
        for target in filter(None, self._targets.values()):
            target.backward_began()
        after_backward(self._backward_ends)

    @never_compiled
    def _backward_ends(self) -> None:
        watchers.awaiting_backward.discard(self)
        self.engine.release_finished()
        for device in self._watched_devices():
            self._sample(device, 0)
        for target in filter(None, self._targets.values()):
            target.backward_ends()
            is_frugal = target.was_frugal and not self._auto_may_try_again
            self._alerts.check_target(target.target, target.peak, target.baseline, is_frugal)
        totals = self._step.totals()
        if self._recorder.active:
            is_measuring = any(target and target.measuring for target in self._targets.values())
            self._recorder.backward_ends(totals, is_typical=not is_measuring)
            watchers.await_optimizer(self)
        self._update_watching()
        self._alerts.backward_ends(totals)
        self._between_passes()

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        """Records the first optimizer to step, and any other that updates further weights of the model."""
        weights = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        done = self._step.optimized_weights
        if not self._recorder.active and (
            not done or (weights - done) & set(map(id, self.inventory.weights()))
        ):
            done |= weights
            device = self._recorder.device()
            usage = self._sampler(device).sample()
            self._recorder.optimizer_stepped(optimizer, usage, self._step.totals().seconds)
            if target := self._targets.get(device):
                self._alerts.check_target(target.target, usage.peak, target.baseline, is_frugal=True)

    def _between_passes(self) -> None:
        """Does the work that is too slow for a hook: saving the trace, and giving warnings."""
        self.engine.release_finished()
        self.engine.save_trace()
        self.give_warnings()

    # From the hooks

    def before_save(self, storage: torch.UntypedStorage, order: int, caller: FrameType | None) -> None:
        self._begin_step_if_last_is_over()
        nbytes, target = storage.nbytes(), self._target_on(storage.device)
        self._alerts.tensor_is_saved()
        if self._recorder.active:
            self._recorder.tensor_is_saved(order, caller)
        if target and Block.of(storage) is None:
            target.block_is_coming(nbytes)
        self.sample_if_due(storage.device, nbytes)

    def after_save(self, block: BlockStats) -> None:
        if self._recorder.active:
            self._recorder.block_saved(block)

    def before_restore(self, block: Block, order: int) -> None:
        if self._recorder.active:
            self._recorder.tensor_is_used(order)
        for device, scheduler in self.engine.schedulers.items():
            if scheduler is block.owner:
                self.sample_if_due(device, block.nbytes)

    def tensor_unpacked(self, block_bytes: int, caller: FrameType | None) -> None:
        backward = current_backward()
        if backward == -1:
            return
        if backward != self._backward:
            self._backward = backward
            self._backward_begins()
        if block_bytes:
            self._alerts.block_unpacked(block_bytes, caller)

    # From the layers

    def warn(self, topic: Hashable, message: str) -> None:
        self.warnings.add(topic, message)
        self.warnings.emit()

    def skipped(self, technique: Technique, module: nn.Module, why: str, warn: bool = False) -> None:
        sentence = f"{type(module).__name__} is not {technique}, because {why}."
        self.note(sentence)
        if warn:
            self.warn(sentence, sentence)

    def note(self, sentence: str) -> None:
        self._recorder.notes[sentence] = None

    def count_module(self, technique: Technique, module: nn.Module, role: str) -> None:
        if self._recorder.active:
            self._recorder.coverage.add(module, role)

    def count_unsaved_bytes(self, technique: Technique, name: str, nbytes: int) -> None:
        if self._recorder.active:
            self._recorder.count_unsaved_bytes(technique, name, nbytes)

    def weights_copied(self, copies: Iterable[torch.Tensor]) -> None:
        self.inventory.weight_copies.update({id(each): each for each in copies})

    def pre_forward(self, call: LayerCall) -> None:
        if call.is_nested:
            return
        if self.watches_tensors or not self._recorder.is_finished:
            self._begin_step_if_last_is_over()
        if self._recorder.active:
            tokens = (
                tensor.shape[:-1].numel() for tensor in call.input_tensors()[:1] if not tensor.is_nested
            )
            self._recorder.tokens = max([self._recorder.tokens or 0, *tokens]) or None
        self._alerts.layer_begins(len(self.inventory.layers))
        self.warnings.emit()
        if self._config.memory is None:
            return
        device = call.device()
        if self._tuner is None and (target := self._target_on(device)):
            self._tuner = Tuner(self.engine, device, target, self._recompute)
        # Layers on a further GPU keep to that one's target, at the most frugal level.
        if self._tuner and self._tuner.device == device:
            self._tuner.pre_forward(call)
            call.listeners = (*call.listeners, self._tuner)

    def layer_tensor(self, device: torch.device, nbytes: int, saving: bool) -> None:
        if not saving:
            self.tensor_unpacked(0, None)
        if self._recorder.active:
            self._recorder.layer_tensor(saving)
        self.sample_if_due(device, nbytes)

    # Memory

    def _update_watching(self) -> None:
        self.watches_tensors = (
            self._config.memory is not None or not self._recorder.is_finished or self._alerts.examines_forward
        )

    def _watched_devices(self) -> set[torch.device]:
        with_target = {device for device, target in self._targets.items() if target}
        return with_target | {self._recorder.device()} if self._recorder.active else with_target

    def _known_devices(self) -> set[torch.device]:
        """Returns the devices that the first step is sure to run on. Weights in RAM may be for a GPU."""
        devices = set() if self._targets else {weight.device for weight in self.inventory.weights()}
        return {each for each in devices if each.type == "cuda" or not torch.cuda.is_initialized()}

    def _target_on(self, device: torch.device) -> MemoryTarget | None:
        """Returns the device's memory target, if it has one, and creates it at first use."""
        if self._config.memory is None or device.type not in ("cpu", "cuda"):
            return None
        if device not in self._targets:
            target = None
            if device.type == "cuda" or not self._targets:  # In training on a GPU, the target is the GPU's.
                target = MemoryTarget(
                    self.engine.scheduler_for(device), self._config.memory, self.inventory.streamed, device
                )
                target.before_limiting = self.deferred.hand_over
                target.step_begins(self._sampler(device).sample())
            self._targets = {**self._targets, device: target}
        return self._targets[device]

    def _sampler(self, device: torch.device) -> MemorySampler:
        if device not in self._samplers:
            self._samplers[device] = MemorySampler(open_device(device))
        return self._samplers[device]

    def sample_if_due(self, device: torch.device, nbytes: int) -> None:
        """Samples memory if the report or the target needs that before an operator on `nbytes` runs."""
        target = self._targets.get(device)
        if self._recorder.active and device.type in ("cpu", "cuda"):
            interval = 0 if self._recorder.phase_has_changed else BYTES_PER_SAMPLE
        elif target:
            interval = target.bytes_per_sample
        else:
            return
        sampler = self._sampler(device)
        if sampler.is_due(nbytes, min(interval, target.bytes_per_sample) if target else interval) and (
            self._recorder.active or (target and target.measuring) or sampler.may_have_grown()
        ):
            self._sample(device, nbytes)

    def _sample(self, device: torch.device, nbytes: int) -> None:
        """Gives a sample to the report and the target.

        An operator on a tensor of `nbytes` is about to run.
        """
        self.engine.release_finished()
        usage = self._sampler(device).sample()
        if self._recorder.active and device == self._recorder.device():
            self._recorder.sampled(usage)
        if target := self._targets.get(device):
            target.sampled(usage, nbytes, self._sampler(device).peak_bound)

    def _watch_the_loss(self) -> None:
        """Watches memory between the `with` block and backward, where no hook runs and the peak
        may well be.
        """
        for device in self._watched_devices():
            self._sample(device, 0)
            if (target := self._targets.get(device)) and target.measuring:
                self._sampler(device).watch_until_next_sample(self.engine.live_bytes)
