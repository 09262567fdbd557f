"""Decides, at each call, whether one of a model's modules runs in tiles."""

import functools
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from offload._torch.autograd import current_backward
from offload._torch.dispatch import never_compiled
from offload._torch.modules import is_compiled
from offload._torch.runtime import is_function_transform_active
from offload.errors import OffloadError
from offload.model.call_snapshot import ObservedSideEffects
from offload.model.generators import RandomState, torch_generators
from offload.model.layer_call import current
from offload.model.listener import ModelListener
from offload.model.model_call import ModelCall
from offload.model.state import ModuleState
from offload.model.wrapping import Around, Forward
from offload.tiling import candidates
from offload.tiling.effects import KEEPS_SOMETHING, Effects, Variables, settings_in, settings_outside
from offload.tiling.graphs import CannotTile, NeedsStandIns
from offload.tiling.logits.output_layer import BYTES_PER_LOGIT, OutputLayers
from offload.tiling.probe import Verdict, probe
from offload.tiling.sizes import SMALLEST_TILE, tile_by_bytes, tokens_to_measure
from offload.tiling.switches import switch_values
from offload.tiling.tiles import TiledCall, Tiling, repeat_for_values
from offload.tiling.tokens import TokenCall
from offload.tiling.trial import ATTENDS

# A proof takes at least so many tokens, however small the tiles are.
_SHORTEST_PROOF = 32
# For each module. A setting that follows a schedule asks for a new verdict in every step.
_REMEMBERED_VERDICTS = 64

_TOO_SHORT = "it has too few tokens"
_GAINS_NOTHING = "it makes nothing between its input and its output, so tiles would save nothing"


@dataclass
class _Findings:
    """What is known of one module."""

    habits: ObservedSideEffects = field(
        default_factory=lambda: ObservedSideEffects(uses_python_generators=False)
    )
    variables: Variables = field(default_factory=dict)
    verdicts: dict[Hashable, Verdict] = field(default_factory=dict)
    stands_in: bool = False
    was_undone: bool = False
    """Whether a call has ever had to give up tiles after it had begun them."""
    # These follow from `state`.
    state: ModuleState | None = None
    settings: int = 0
    obstacle: str | None = None


class Tiler:
    def __init__(self, call: ModelCall, listener: ModelListener, tile: bool | int) -> None:
        self._call = call
        self._listener = listener
        self._tile = tile
        self._obstacles: dict[str, None] = {}
        self._findings: weakref.WeakKeyDictionary[nn.Module, _Findings] = weakref.WeakKeyDictionary()
        self._wrapped: set[nn.Module] = set()
        self._layers: set[nn.Module] = set()
        self._inline_mlps: set[type] = set()
        self._is_of_use = False

    def wrappers_for(self, model: nn.Module, layers: Sequence[nn.Module]) -> dict[nn.Module, Around]:
        """Returns what to put around the `forward` of each module that might run in tiles."""
        self._layers = set(layers)
        self._inline_mlps = {type(layer) for layer in layers if candidates.has_inline_mlp(layer)}
        arounds: dict[nn.Module, Around] = dict.fromkeys(
            candidates.candidates_in(model, layers), self._around
        )
        arounds |= OutputLayers(self, self._call, self._listener).wrappers(model, layers)
        for module in filter(is_compiled, list(arounds)):
            self.skip(module, "it is compiled", warn=module in self._layers)
            del arounds[module]
        self._wrapped = set(arounds)
        return arounds

    def warn_if_idle(self) -> None:
        if not self._is_of_use:
            reasons = " ".join(self._obstacles) or "No module takes a tensor with a row for each token."
            self._listener.warn("nothing tiled", f"`tile` found nothing to tile. {reasons}")

    def skip(self, module: nn.Module, why: str, warn: bool = False) -> None:
        if why == _TOO_SHORT:  # Other calls of the same class may well be tiled.
            self._listener.note("Calls with too few tokens to need tiles run whole.")
            return
        module = candidates.base_of(module)
        self._obstacles[f"{type(module).__name__} is not tiled, because {why}."] = None
        self._listener.skipped("tiled", module, why, warn)

    def let_go_if_copy(self, module: nn.Module) -> None:
        """A deep copy shares our wrappers, and its picture would keep it alive."""
        if module not in self._wrapped and (findings := self._findings.get(module)):
            findings.state = findings.habits.state = findings.habits.state_with_no_draws = None

    def variables_of(self, module: nn.Module) -> Variables:
        """Returns the globals and closures that the code of a proven module names."""
        return self._findings[module].variables

    # Parts of layers

    def _around(self, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or current.in_tile or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        output = self._try_tiles(module, forward, TokenCall((args, kwargs)))
        return forward(*args, **kwargs) if output is None else output

    @never_compiled
    def _try_tiles(self, module: nn.Module, forward: Forward, call: TokenCall) -> Tensor | None:
        if not call.count:
            return None
        try:
            tiling, verdict = self.prove(module, forward, call, is_head=False)
            output = self._run(tiling, verdict, forward, call)
        except CannotTile as obstacle:
            self._explain(module, call, str(obstacle))
            return None
        finally:
            self.let_go_if_copy(module)
        self.count(module, candidates.role_of(module, call.has_indices), call.count * verdict.saved_per_token)
        return output

    def _run(self, tiling: Tiling, verdict: Verdict, forward: Forward, call: TokenCall) -> Tensor:
        """What no sample showed can still turn up. Then the tiles are undone, and CannotTile is raised."""
        findings = self._findings[tiling.module]
        if current.in_second_run and not findings.was_undone:
            return repeat_for_values(tiling, forward, call)
        tiled = TiledCall(tiling, forward, call)
        conditions = tiled.conditions
        effects = Effects(conditions.state, findings.variables)
        draws = RandomState(torch_generators([call.tensors[0].device]) if verdict.has_dropout else ())
        try:
            output = tiled.run(call)
            if conditions.changed_state():
                raise OffloadError(
                    f"{type(tiling.module).__name__} has written to a weight or a large buffer for each of "
                    "its tiles, which it didn't do when it was probed. Train with tile=False."
                )
            if effects.any() and settings_in(conditions.state.containers) != verdict.settings_after:
                raise CannotTile(KEEPS_SOMETHING)
        except (CannotTile, NeedsStandIns) as error:
            effects.undo()
            conditions.values.restore()
            draws.restore()
            findings.was_undone = True
            if isinstance(error, CannotTile):
                raise
            findings.stands_in = True
            output = tiled.run_with_stand_ins(call)
        return tiled.connect(call, output)

    def _explain(self, module: nn.Module, call: TokenCall, why: str) -> None:
        """Nobody expects attention, an activation or a layer with attention in it to be tiled."""
        is_expected = candidates.is_attention(module) or why == ATTENDS
        if type(module) in self._inline_mlps and (why == ATTENDS or not call.has_only_tensors_and_settings()):
            self._listener.note(
                f"The MLP of {type(module).__name__} is not tiled, because it is no module of its own: the "
                "layer calls its Linear layers one by one."
            )
        is_expected |= module in self._layers and not call.has_only_tensors_and_settings()
        is_expected |= why == _GAINS_NOTHING and not candidates.is_norm(module)
        if not is_expected:
            self.skip(module, why)

    def count(self, module: nn.Module, role: str, spared_bytes: float) -> None:
        if current_backward() == -1:
            self._listener.covered("tiled", module, role)
            self._listener.spared("tiled", type(candidates.base_of(module)).__name__, int(spared_bytes))

    # The proof

    def prove(
        self, module: nn.Module, forward: Forward, call: TokenCall, is_head: bool
    ) -> tuple[Tiling, Verdict]:
        """Raises CannotTile. Given the same state it decides the same, as a layer's second run needs."""
        if is_function_transform_active():
            raise CannotTile("it is called under vmap or jvp")
        if not call.has_only_tensors_and_settings():
            raise CannotTile("it takes other arguments than tensors and numbers")
        if call.count <= (SMALLEST_TILE if self._tile is True else self._tile):
            self._is_of_use = True  # It may be, for a longer input.
            raise CannotTile(_TOO_SHORT)
        findings, state = self._look_at(module)
        if findings.obstacle:
            raise CannotTile(findings.obstacle)
        if candidates.has_hooks(None) and any(True for _ in module.children()):
            raise CannotTile("there are hooks on every module, which must see the whole input")
        verdict_on = functools.partial(self._verdict, findings, state, forward, call)
        hidden, has_rows = call.tensors[0], call.count > call.shape[-1]
        # Long samples come first, since some kernels keep what they were tuned to at their first launch.
        if self._tile is True:
            verdict = verdict_on(call.long_box(tokens_to_measure(call.count, hidden.device)), compares=False)
        else:
            verdict = verdict_on(call.long_box(max(self._tile, _SHORTEST_PROOF)), compares=not hidden.is_meta)
        tokens = self._tile_size(module, state, call, verdict, is_head)
        if not hidden.is_meta and call.count > tokens:
            verdict_on(call.long_box(max(tokens, _SHORTEST_PROOF)), compares=True)
            if has_rows:  # A long sample may lie within one row of the batch. The small one crosses rows.
                verdict_on(call.small_box(), compares=True)
        self._is_of_use = True
        if call.count <= tokens:
            raise CannotTile(_TOO_SHORT)
        habits = findings.habits
        habits.state_with_no_draws = None if verdict.has_dropout else state
        habits.bumped_versions |= verdict.rebound
        return Tiling(
            module, habits, tokens, verdict.is_exact, verdict.stands_in or findings.stands_in
        ), verdict

    def _look_at(self, module: nn.Module) -> tuple[_Findings, ModuleState]:
        """Usually one pass of identity checks."""
        findings = self._findings.get(module) or self._findings.setdefault(module, _Findings())
        state = findings.state
        if state is None or not state.is_current():
            state = findings.habits.state = ModuleState([module])
            findings.settings = settings_in(state.containers)
            findings.obstacle = (
                "its weights aren't made yet" if state.is_lazy else candidates.obstacle_in(module)
            )
            findings.state = state
        return findings, state

    def _verdict(
        self,
        findings: _Findings,
        state: ModuleState,
        forward: Forward,
        call: TokenCall,
        box: Sequence[int],
        compares: bool,
    ) -> Verdict:
        device = call.tensors[0].device.type
        autocast = device != "meta" and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        # A proof holds for these settings, and for inputs up to twice as long as its sample.
        flags = [each for each in call.shared_tensors() if each.dtype is torch.bool]
        switches = switch_values([*state.small_buffers, *flags])
        situation = (
            findings.settings,
            switches,
            call.kind(),
            autocast,
            compares,
            *(size.bit_length() for size in box),
        )
        verdict = findings.verdicts.get((situation, settings_outside(findings.variables)))
        if verdict is None or not verdict.still_holds():
            verdict = probe(forward, call, box, state, findings.variables, compares)
            if len(findings.verdicts) >= _REMEMBERED_VERDICTS:
                findings.verdicts.clear()
            findings.verdicts[situation, settings_outside(findings.variables)] = verdict
        if verdict.obstacle:
            raise CannotTile(verdict.obstacle)
        return verdict

    def _tile_size(
        self, module: nn.Module, state: ModuleState, call: TokenCall, verdict: Verdict, is_head: bool
    ) -> int:
        hidden, temporaries = call.tensors[0], verdict.temporaries_per_token
        row_bytes = hidden.shape[-1] * hidden.element_size()
        if is_head:
            temporaries += BYTES_PER_LOGIT * verdict.output_per_token
        elif call.has_indices:  # A small sample reaches few experts, and says little about their bytes.
            temporaries = max(temporaries, row_bytes)
        # Input and output stay whole. A fused norm gains only that its gradient can take its input's place.
        elif temporaries < row_bytes / 2 and (self._tile is True or not candidates.is_norm(module)):
            raise CannotTile(_GAINS_NOTHING)
        if self._tile is not True:
            return self._tile
        weight_bytes = sum(each.numel() * each.element_size() for each in state.large_tensors)
        return tile_by_bytes(call.count, temporaries, weight_bytes, hidden.device)
