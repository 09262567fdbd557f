"""Decides, as the model runs, whether its weights are streamed and what runs in tiles."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from offload._torch.autograd import current_backward, is_in_custom_forward
from offload._torch.runtime import is_function_transform_active
from offload.auto.correction import Correction
from offload.auto.footprint import Size
from offload.auto.needs import Choice, HeadNeeds, LayerNeeds, StepNeeds, choose
from offload.auto.sample import LayerSampler, size_of
from offload.auto.weights import WeightSizes
from offload.budget.target import MemoryTarget
from offload.model.layer_call import LayerCall, LayerListener, LayerPhase, Runner, current
from offload.model.model_call import ModelCall
from offload.options import Level, ModelConfig, TileScope, Tiling
from offload.run.run import Run
from offload.sizes import format_size
from offload.tiling.candidates import without_adapters
from offload.tiling.logits.output_layer import BYTES_PER_LOGIT, output_layers_of
from offload.tiling.rule import TilingRule
from offload.tiling.sizes import SMALLEST_TILE
from offload.weights.streamer import Streamer

# The head decides again when the memory in use before a step moves by a 128th of the target.
_BASELINE_LEVELS = 128
_IN_TILES = {
    TileScope.HEAD: "the loss head runs",
    TileScope.MODULES: "the loss head, MLPs and norms run",
    TileScope.LAYERS: "whole layers and the loss head run",
}


class Patch(Protocol):
    """What the fitter needs of the wrappers on a model."""

    streamer: Streamer | None

    def start_streaming(self) -> Streamer: ...


class Fitter(TilingRule, LayerListener):
    """Serves one model. What it has turned on stays on, so that later steps compute alike.

    An evaluation gets the tiles of training, and more if it needs them. Those don't carry over to training.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[nn.Module],
        config: ModelConfig,
        model_call: ModelCall,
        run: Run,
        patch: Patch,
    ) -> None:
        super().__init__(config.least_tiling)
        self._config, self._model_call, self._run, self._patch = config, model_call, run, patch
        self._weights = WeightSizes(model, layers, run.engine.config.min_bytes)
        self._sampler = LayerSampler(recomputes=config.recompute != Level.NONE)
        self._correction = Correction()
        self._vocabulary = max(map(_vocabulary_of, output_layers_of(model, layers)), default=0)
        self._in_inference = self.in_training
        self._decided_sizes: dict[Hashable, list[Size]] = {}
        self._layer_need = 0
        """The most that a layer has needed in training, which has to fit beside the logits."""
        self._step = -1
        self._state_to_come = 0, 0
        self._expects_to_fit = True
        self._tell_the_report()

    # The rule for tiles

    def outside_layers(self) -> Tiling:
        return self.in_training if _is_training() else self._in_inference

    def tiles_head(self, head: nn.Module, hidden: Tensor) -> bool:
        is_open = self._config.widest_scope and not self.now().scope
        is_first_run = current.layer_call is None and current_backward() == -1
        if is_open and is_first_run and (target := self._target_for(hidden)):
            needs = _head_needs(hidden, _vocabulary_of(head))
            # The same logits may no longer fit once the layers, or what the program holds, have grown.
            surroundings = self._layer_need, target.baseline * _BASELINE_LEVELS // target.target
            kind = needs.vocabulary, needs.logit_bytes, needs.loss_bytes, needs.trains, *surroundings
            if self._is_undecided(kind, Size(needs.tokens, 1), target):
                self._fit_head(needs, target)
        return super().tiles_head(head, hidden)

    def _fit_head(self, head: HeadNeeds, target: MemoryTarget) -> None:
        layer = LayerNeeds(0, 0, head.device, 0, lambda _: self._layer_need)
        needs = StepNeeds([layer] if _is_training() else [], head)
        choice = self._choose(needs, [Tiling(), Tiling(TileScope.HEAD)], target, freed=0)
        self._use_tiling(choice.tiling, target)
        if _is_training() and not choice.tiling.scope:
            self._correction.predicted(0, head.under(choice.tiling))

    # Calls of layers

    def pre_forward(self, call: LayerCall) -> None:
        if call.is_nested:
            return
        hidden = next(filter(_could_be_hidden_states, call.input_tensors()), None)
        if hidden is not None and (target := self._target_for(hidden)):
            kind = self._sampler.kind_of(call, hidden)
            if self._is_undecided(kind, size_of(hidden), target):
                self._fit(call, hidden, target)
        call.tiling = self.outside_layers()

    def before(self, runner: Runner) -> Runner:
        """Returns a runner for calls under `no_grad`, of which listeners don't hear."""

        def run(call: LayerCall) -> Any:
            if call.phase is LayerPhase.FORWARD and not self._model_call.is_generating:
                self.pre_forward(call)
            return runner(call)

        return run

    def _fit(self, call: LayerCall, hidden: Tensor, target: MemoryTarget) -> None:
        config, present = self._config, self.outside_layers()
        peak = functools.partial(self._sampler.peak_of, call, hidden)
        gradients = sum(
            each.nbytes for each in call.layer.parameters() if each.requires_grad and _is_training()
        )
        tokens, rows = hidden.shape[:-1].numel(), len(hidden)
        layer = LayerNeeds(tokens, hidden.nbytes, hidden.device, gradients, functools.cache(peak), rows)
        # The head decides for itself, but it may need streamed weights, and those have to begin here.
        head = _head_needs(hidden, self._vocabulary) if self._vocabulary and hidden.dim() == 3 else None
        needs = StepNeeds([layer], head)
        tilings = list(needs.tilings_from(present, config.widest_scope, not config.least_tiling.tokens))
        may_stream = config.stream_weights == "auto" and not self._patch.streamer
        freed = self._weights.freed_by_streaming(target.device) if may_stream else 0
        choice = self._choose(needs, tilings, target, freed)
        if _is_training():
            self._layer_need = max(self._layer_need, layer.under(choice.tiling))
        if choice.tiling.scope is not TileScope.HEAD:
            self._use_tiling(choice.tiling, target)
        if choice.streams:
            self._start_streaming(call, target)

    def _start_streaming(self, call: LayerCall, target: MemoryTarget) -> None:
        before = self._run.inventory.weight_bytes(target.device)
        streamer = self._patch.start_streaming()
        passing = streamer.pool.bytes_in_memory(target.device)
        target.weights_left(before - self._run.inventory.weight_bytes(target.device) + passing)
        self._run.measure_again(target)
        self._run.note("The frozen weights are streamed, because the step wouldn't fit beside them.")
        call.listeners = (streamer, *call.listeners)
        streamer.pre_forward(call)

    # Deciding

    def _target_for(self, hidden: Tensor) -> MemoryTarget | None:
        """Returns the target, if there is anything to decide. A step's first call learns from the last."""
        is_slight = not _is_training() and hidden.shape[:-1].numel() <= SMALLEST_TILE
        target = (
            None if is_slight or is_function_transform_active() else self._run.target_for_call(hidden.device)
        )
        if target and target.steps != self._step:
            self._step = target.steps
            if self._expects_to_fit and (peak := target.last_frugal_peak()) > target.target:
                self._correction.observed(peak)
                self._decided_sizes.clear()
            self._weights.forget()
            self._state_to_come = self._run.inventory.state_to_come(target.device)
        return target

    def _is_undecided(self, kind: Hashable, size: Size, target: MemoryTarget) -> bool:
        """Whether no earlier decision covers this call. A new one may take a trim of a CPU's heap."""
        sizes = self._decided_sizes.setdefault(kind, [])
        if not any(size.is_within(each) for each in sizes):
            sizes[:] = [size, *(each for each in sizes if not each.is_within(size))]
            return True
        # A measuring step shows how memory builds up from layer to layer, so each of its calls counts.
        return target.measuring or not _is_training()

    def _choose(
        self, needs: StepNeeds, tilings: Sequence[Tiling], target: MemoryTarget, freed: int
    ) -> Choice:
        """`freed` is what streaming would free, if it may be turned on."""
        needs = self._correction.added_to(needs) if _is_training() else needs
        need = needs.under(tilings[0])  # This may run a sample, which can leave a library's buffers behind.
        if need > (room := self._room(target, freed, is_exact=False)):
            room = self._room(target, freed, is_exact=True)
        choice = choose(needs, tilings, room, freed)
        if _is_training():
            self._correction.predicted(target.target - choice.spare_bytes, 0)
            self._expects_to_fit = choice.spare_bytes >= 0
            self._tell_the_report()
        else:
            target.make_room(needs.under(choice.tiling))
        return choice

    def _room(self, target: MemoryTarget, freed: int, is_exact: bool) -> int:
        room = target.free_bytes(is_exact) - self._weights.yet_to_come(
            target.device, bool(self._patch.streamer)
        )
        if not _is_training():
            return room
        gradients, moments = self._state_to_come
        # Moments that could never fit must be meant for elsewhere, as with an optimizer on the CPU.
        return room - gradients - (moments if gradients + moments < room + freed else 0)

    def _use_tiling(self, tiling: Tiling, target: MemoryTarget) -> None:
        if tiling == self.outside_layers():
            return
        self._in_inference = max(self._in_inference, tiling, key=_frugality)
        if _is_training():
            self.in_training = tiling
            self._run.measure_again(target)
            self._tell_the_report()
        explicit = self._config.with_tiling(tiling)
        message = (
            f"{'The step' if _is_training() else 'An evaluation'} wouldn't fit in "
            f"memory={format_size(target.target)!r} otherwise, so {_IN_TILES[tiling.scope]} in tiles from "
            "now on. That reorders sums, and dropout draws other masks, so results are equal only up to "
            f"rounding. To get the same tiles in any run, pass tile={explicit.tile!r}, "
            f"tile_layers={explicit.tile_layers}. To forbid them, pass tile=False."
        )
        self._run.note(message)
        self._run.warn(("tiles", tiling), message)

    def _tell_the_report(self) -> None:
        # If the prediction is wrong, the next step gets another try, so the target isn't unreachable yet.
        self._run.settings_in_force(self._config.with_tiling(self.in_training), self._expects_to_fit)


def _head_needs(hidden: Tensor, vocabulary: int) -> HeadNeeds:
    # Under autocast, trainers keep a copy of the logits in float32.
    logit_bytes = 4 if torch.is_autocast_enabled(hidden.device.type) else hidden.itemsize
    is_cast = torch.is_autocast_enabled(hidden.device.type) or hidden.itemsize < 4
    # Under `no_grad`, a loss takes only the logits' log-softmax, and perhaps their cast to float32.
    loss_bytes = BYTES_PER_LOGIT if _is_training() else 8 if is_cast else 4
    tokens = hidden.shape[:-1].numel()
    return HeadNeeds(
        tokens, hidden.nbytes, hidden.device, vocabulary, logit_bytes, loss_bytes, _is_training()
    )


def _is_training() -> bool:
    """A reentrant checkpoint's first run has no gradients, but must get the tiles of its second."""
    return torch.is_grad_enabled() or is_in_custom_forward()


def _could_be_hidden_states(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and not tensor.is_nested and tensor.dim() > 1 and tensor.numel() > 0


def _vocabulary_of(head: nn.Module) -> int:
    base = without_adapters(head)
    weights = (each for each in base.parameters() if not nn.parameter.is_lazy(each))
    return int(
        getattr(base, "out_features", max((size for each in weights for size in each.shape), default=0))
    )


def _frugality(tiling: Tiling) -> tuple[int, float]:
    return tiling.scope, -(tiling.tokens or math.inf)
