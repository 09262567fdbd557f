"""Decides, at each call, whether one of a model's modules runs in tiles, and tells the report why not."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offload._torch.autograd import current_backward
from offload._torch.dispatch import never_compiled, outside_inference_mode
from offload._torch.runtime import is_function_transform_active, is_jit_tracing
from offload.model.call_snapshot import CallSnapshot
from offload.model.compilation import prepare_to_repeat
from offload.model.layer_call import current
from offload.model.listener import ModelListener
from offload.model.model_call import ModelCall
from offload.model.state import ModuleState
from offload.model.wrapping import Around, Forward, Wrapping
from offload.options import TileScope
from offload.tiling import candidates
from offload.tiling.graphs import UsesOuterGraph
from offload.tiling.logits.output_layer import BYTES_PER_LOGIT, OutputLayers
from offload.tiling.obstacles import ATTENDS, TOO_SHORT, CannotTile
from offload.tiling.probe import ProbeResult, probe, undone_if_unsafe
from offload.tiling.profile import ModuleProfile
from offload.tiling.rule import TilingRule
from offload.tiling.sizes import FULL_SIZE_FROM, SMALLEST_TILE, tile_by_bytes, tokens_to_measure
from offload.tiling.split import TokenSplit
from offload.tiling.switches import Switches
from offload.tiling.tiled_call import TiledCall, TilePlan, repeat_for_values, values_in_tiles
from offload.tiling.tokens import TokenCall, has_objects

# A proof takes at least so many tokens, however small the tiles are.
_SHORTEST_PROOF = 32

_GAINS_NOTHING = "it makes nothing between its input and its output, so tiles would free no memory"


class Tiler:
    """Serves all modules of one model."""

    def __init__(self, call: ModelCall, listener: ModelListener, rule: TilingRule) -> None:
        self.rule = rule
        self._call = call
        self._listener = listener
        self._obstacles: dict[str, None] = {}
        self._profiles: weakref.WeakKeyDictionary[nn.Module, ModuleProfile] = weakref.WeakKeyDictionary()
        self._wrapped: set[nn.Module] = set()
        self._layers: set[nn.Module] = set()
        self._layers_with_inline_mlp: set[type] = set()
        self._is_of_use = False

    def wrappers_for(self, model: nn.Module, layers: Sequence[nn.Module]) -> dict[nn.Module, Around]:
        """Returns what to put around the `forward` of each module that might run in tiles."""
        self._layers = set(layers)
        self._layers_with_inline_mlp = {type(layer) for layer in layers if candidates.has_inline_mlp(layer)}
        arounds: dict[nn.Module, Around] = dict.fromkeys(
            candidates.candidates_in(model, layers), self._around
        )
        arounds |= OutputLayers(self, self._call, self._listener).wrappers(model, layers)
        self._wrapped = set(arounds)
        return arounds

    def let_go_if_copy(self, module: nn.Module) -> None:
        """A deep copy of the model shares our wrappers, and its snapshot would keep it alive."""
        if module not in self._wrapped and (profile := self._profiles.get(module)):
            profile.forget_state()

    # Running a call

    def may_tile(self) -> bool:
        """Whether this thread is outside of tiles, of generation, and of tracing that would record them."""
        # Dynamo can't trace the test for `torch.jit.trace`, and the two never run together.
        is_traced = not torch.compiler.is_compiling() and is_jit_tracing()
        return not (is_traced or current.in_tile or self._call.is_generating)

    def leaves_modules_whole(self) -> bool:
        """Whether the wrappers on MLPs and norms now only pass calls on."""
        return not self.may_tile() or self.rule.now().scope < TileScope.MODULES

    def wrap(self, module: nn.Module, around: Around) -> Wrapping:
        """Installs one of the results of `wrappers_for`."""
        if around != self._around:
            return Wrapping(module, around, is_idle=lambda: not self.may_tile())
        if not candidates.is_attention(module):
            return Wrapping(module, around, is_idle=self.leaves_modules_whole)
        # Attention that takes a cache or rotary tables runs whole, with no note in the report. After a graph
        # break here, Dynamo's frames would hold its result for the rest of the layer.
        return Wrapping(module, around, is_idle=self.leaves_modules_whole, is_idle_for=has_objects)

    def _around(self, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.leaves_modules_whole():
            return forward(*args, **kwargs)
        output = self._try_tiles(module, forward, TokenCall((args, kwargs)))
        return forward(*args, **kwargs) if output is None else output

    @never_compiled
    def _try_tiles(self, module: nn.Module, forward: Forward, call: TokenCall) -> Tensor | None:
        """Returns the output, or `None` if the module has to run whole."""
        if not call.count:
            return None
        try:
            with outside_inference_mode():
                plan, result = self.prove(module, forward, call, is_head=False)
            output = (self._run if torch.is_grad_enabled() else self._evaluate)(plan, result, forward, call)
        except CannotTile as obstacle:
            self._explain(module, call, str(obstacle))
            return None
        finally:
            self.let_go_if_copy(module)
        self.count(module, candidates.role_of(module, call.has_indices), call.count * result.saved_per_token)
        return output

    def _run(self, plan: TilePlan, result: ProbeResult, forward: Forward, call: TokenCall) -> Tensor:
        """Runs a proven call in tiles, as a part of the graph. Raises CannotTile."""
        profile = self._profiles[plan.module]
        if current.in_second_run and not profile.was_undone:
            return repeat_for_values(plan, forward, call)
        tiled = TiledCall(plan, forward, call, undoable=True)
        try:
            with self._undone_if_unsafe(plan, result, tiled.snapshot):
                output = tiled.run(call)
        except UsesOuterGraph:
            profile.uses_outer_graph = True
            output = tiled.run_cut_from_outer_graph(call)
        return tiled.connect(call, output)

    def _evaluate(self, plan: TilePlan, result: ProbeResult, forward: Forward, call: TokenCall) -> Tensor:
        """Does the same under `no_grad`, where there is no backward to prepare."""
        snapshot = CallSnapshot(plan.module, ((), {}), plan.side_effects, undoable=True)
        split = TokenSplit(call.shape, plan.tokens)
        with self._undone_if_unsafe(plan, result, snapshot):
            return values_in_tiles(lambda *tile: call.run(forward, tile), call.tensors, split)[0]

    @contextlib.contextmanager
    def _undone_if_unsafe(
        self, plan: TilePlan, result: ProbeResult, snapshot: CallSnapshot
    ) -> Iterator[None]:
        try:
            with undone_if_unsafe(plan.module, snapshot, result):
                yield
        except (CannotTile, UsesOuterGraph):
            self._profiles[plan.module].was_undone = True
            raise

    # Deciding

    def prove(
        self, module: nn.Module, forward: Forward, call: TokenCall, is_head: bool
    ) -> tuple[TilePlan, ProbeResult]:
        """Plans the call's tiles, or raises CannotTile.

        The decision follows from the module's state, so a layer's second run decides as its first did.
        """
        if is_function_transform_active():
            raise CannotTile("it is called under vmap or jvp")
        if not call.has_only_tensors_and_settings():
            raise CannotTile("it takes other arguments than tensors and numbers")
        tile = self.rule.now().tokens
        if call.count <= (tile or SMALLEST_TILE):
            self._is_of_use = True  # It may be, for a longer input.
            raise CannotTile(TOO_SHORT)
        profile = self._profiles.get(module) or self._profiles.setdefault(
            module, ModuleProfile(candidates.obstacle_in)
        )
        state = profile.current_state(module)
        if candidates.has_hooks(None) and any(True for _ in module.children()):
            raise CannotTile("there are hooks on every module, which must see the whole input")

        # A proof holds for inputs up to twice as long, and for any that have the same tiles and samples.
        longest = max(tile, _SHORTEST_PROOF) if tile else FULL_SIZE_FROM
        lengths = tuple([min(size, longest).bit_length() for size in (call.count, *call.shape)])
        situation = profile.situation(state, call.tensors[0].device, call.shared_tensors())
        run_probes = functools.partial(self._run_probes, module, forward, call, state, is_head, tile)
        tokens, result = profile.remembered((situation, call.kind(), lengths, tile), run_probes)
        self._is_of_use = True
        if call.count <= tokens:
            raise CannotTile(TOO_SHORT)

        prepare_to_repeat(module, forward, call.tensors)
        profile.side_effects.draws_on_cpu |= result.has_dropout and call.tensors[0].is_cpu
        profile.side_effects.bumped_versions |= result.bumped_versions
        uses_outer_graph = result.uses_outer_graph or profile.uses_outer_graph
        return TilePlan(module, profile.side_effects, tokens, result.is_exact, uses_outer_graph), result

    def _run_probes(
        self,
        module: nn.Module,
        forward: Forward,
        call: TokenCall,
        state: ModuleState,
        is_head: bool,
        tile: int | None,
        switches: Switches,
    ) -> tuple[int, ProbeResult]:
        """Returns the number of tokens in a tile, and what the probe has found.

        Long samples come first, since some kernels keep what they were tuned to at their first launch.
        """
        hidden = call.tensors[0]
        probe_on = functools.partial(
            probe, forward, call, state, self._profiles[module].side_effects.variables, switches
        )
        if tile is None:
            result = probe_on(call.long_sample(tokens_to_measure(call.count, hidden.device)), proves=False)
        else:
            result = probe_on(call.long_sample(max(tile, _SHORTEST_PROOF)), proves=not hidden.is_meta)
        tokens = self._tile_size(module, state, call, result, is_head, tile)
        if hidden.is_meta or call.count < tokens:
            return tokens, result
        if tile is None:
            proof = probe_on(call.long_sample(tokens), proves=True)
            result = result._replace(is_exact=result.is_exact and proof.is_exact)
        if call.count > call.shape[-1]:  # A long sample may lie within one row of the batch.
            probe_on(call.sample_across_rows(tokens), proves=True)
        return tokens, result

    def _tile_size(
        self,
        module: nn.Module,
        state: ModuleState,
        call: TokenCall,
        result: ProbeResult,
        is_head: bool,
        tile: int | None,
    ) -> int:
        hidden, temporaries = call.tensors[0], result.temporaries_per_token
        row_bytes = hidden.shape[-1] * hidden.element_size()
        if is_head:
            temporaries += BYTES_PER_LOGIT * result.output_per_token
        elif call.has_indices:  # A sample reaches few experts, and says little about their bytes.
            temporaries = max(temporaries, row_bytes)
        # Input and output stay whole. A fused norm gains only that its gradient can take its input's place.
        elif temporaries < row_bytes / 2 and (tile is None or not candidates.is_norm(module)):
            raise CannotTile(_GAINS_NOTHING)
        if tile:
            return tile
        weight_bytes = sum(each.numel() * each.element_size() for each in state.large_tensors)
        return tile_by_bytes(call.count, temporaries, weight_bytes, hidden.device)

    # Reporting

    def count(self, module: nn.Module, role: str, spared_bytes: float) -> None:
        """Reports a training step's call that ran in tiles, unless it only repeats an earlier one."""
        self._is_of_use = True
        if torch.is_grad_enabled() and current_backward() == -1 and not current.in_second_run:
            self._listener.count_module("tiled", module, role)
            self._listener.count_unsaved_bytes(
                "tiled", type(candidates.without_adapters(module)).__name__, int(spared_bytes)
            )

    def skip(self, module: nn.Module, why: str, warn: bool = False) -> None:
        """Reports a call that runs whole."""
        if why == TOO_SHORT:  # Other calls of the same class may well be tiled.
            self._listener.note("Calls with too few tokens to need tiles run whole.")
            return
        module = candidates.without_adapters(module)
        self._obstacles[f"{type(module).__name__} is not tiled, because {why}."] = None
        self._listener.skipped("tiled", module, why, warn)

    def warn_if_idle(self) -> None:
        if self.rule.in_training.scope and not self._is_of_use:
            reasons = " ".join(self._obstacles) or "No module takes a tensor with a row for each token."
            self._listener.warn("nothing tiled", f"`tile` found nothing to tile. {reasons}")

    def _explain(self, module: nn.Module, call: TokenCall, why: str) -> None:
        """Nobody expects attention, an activation or a layer with attention in it to be tiled."""
        takes_objects = not call.has_only_tensors_and_settings()
        if type(module) in self._layers_with_inline_mlp and (why == ATTENDS or takes_objects):
            self._listener.note(
                f"The MLP of {type(module).__name__} is not tiled, because it is no module of its own: the "
                "layer calls its Linear layers one by one."
            )
        is_expected = candidates.is_attention(module) or why == ATTENDS
        is_expected |= module in self._layers and takes_objects
        is_expected |= why == _GAINS_NOTHING and not candidates.is_norm(module)
        if not is_expected:
            self.skip(module, why)
