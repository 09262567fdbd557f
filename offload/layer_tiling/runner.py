"""The runner that decides, at each call, whether a whole layer runs in tiles, and how they are cut."""

import contextlib
import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from offload._torch.autograd import is_in_custom_forward
from offload._torch.dispatch import never_compiled
from offload._torch.runtime import is_function_transform_active
from offload.layer_tiling.arguments import LayerArguments, lists_in_context
from offload.layer_tiling.costs import costs_in_tiles
from offload.layer_tiling.layout import Extent, tiles_in_row
from offload.layer_tiling.passes import LayerPasses
from offload.layer_tiling.plan import (
    CallContext,
    Cut,
    CutCall,
    LayerPlan,
    Recurrence,
    hidden_states_among,
    second_stream_among,
)
from offload.layer_tiling.proof import SHORTEST_PROOF, TILES_IN_SAMPLE, prove
from offload.layer_tiling.recurrence import CACHE_KEYWORDS
from offload.layer_tiling.seam import _flash_attention, _Seam
from offload.layer_tiling.tiled_layer import TiledLayer
from offload.model.caches import empty_new_entries
from offload.model.contents import leaves_of
from offload.model.hugging_face import is_cache, is_pretrained_model
from offload.model.layer_call import LayerCall, Runner, run_plainly
from offload.model.listener import ModelListener
from offload.model.model_call import ModelCall
from offload.model.wrapping import Forward
from offload.options import Level, TileScope
from offload.recompute.checkpoints import is_in_shared_checkpoint_rerun, outside_checkpoints
from offload.recompute.measurement import Stopwatch
from offload.tiling import candidates
from offload.tiling.obstacles import MIXES, NEEDS_ONE_SHAPE, TOO_SHORT, CannotTile
from offload.tiling.probe import ProbeResult
from offload.tiling.profile import ModuleProfile
from offload.tiling.sizes import longest_measured, tokens_in_layer_tile
from offload.tiling.tiler import Tiler

# A tile of one long row holds all of the layer's temporaries, so with fewer rows module tiles take less.
_FEWEST_LONG_ROWS = 4
# Transformers leaves these hooks on a model's parts. They append to lists in a context variable.
_COLLECTING_HOOKS = ("offload.", "transformers.utils.output_capturing")

# The graph of a compiled layer breaks at its attention call, which depends on the other tiles.
never_compiled(_Seam.answer)
never_compiled(_flash_attention)


class LayerTiler:
    """Serves all layers of one model. A call that can't run in tiles goes to the `fallback` runner."""

    def __init__(
        self,
        model: nn.Module,
        level: Level,
        model_call: ModelCall,
        listener: ModelListener,
        tiler: Tiler,
        fallback: Runner,
    ) -> None:
        """`level` applies to the calls for which no listener chooses one."""
        self._level = level
        self._model_call, self._listener, self._tiler, self._fallback = model_call, listener, tiler, fallback
        self._profiles: weakref.WeakKeyDictionary[nn.Module, ModuleProfile] = weakref.WeakKeyDictionary()
        # Inner models come later, so each module gets the configuration of the model nearest to it.
        self._configs: dict[nn.Module, object] = dict.fromkeys(model.modules())
        for each in filter(is_pretrained_model, model.modules()):
            self._configs |= dict.fromkeys(each.modules(), each.config)

    def run(self, call: LayerCall) -> Any:
        if not self._may_tile(call):
            return self._fallback(call)
        try:
            return call.run_with(functools.partial(self._run_in_tiles, call))
        except CannotTile as obstacle:
            why = str(obstacle)
        if why == TOO_SHORT:
            self._tiler.skip(call.layer, why)
        else:
            self._listener.skipped("tiled as a whole", call.layer, why, warn=True)
        return self._fallback(call)

    def evaluate(self, call: LayerCall) -> Any:
        """Runs a call under `no_grad`. Refusals are usual there, as for a prefill, and aren't reported."""
        # A reentrant checkpoint's second run gets module tiles, and must draw the same dropout masks.
        if self._may_tile(call) and not is_in_custom_forward():
            with contextlib.suppress(CannotTile):
                return call.run_with(functools.partial(self._run_in_tiles, call))
        return run_plainly(call)

    def _may_tile(self, call: LayerCall) -> bool:
        is_wanted = (call.tiling or self._tiler.rule.now()).scope is TileScope.LAYERS
        return is_wanted and self._tiler.may_tile() and not (call.is_nested or is_function_transform_active())

    def _run_in_tiles(self, call: LayerCall, forward: Forward) -> Any:
        layer, tensors = call.layer, LayerArguments.tensors_in(call.args, call.kwargs)
        hidden = hidden_states_among(tensors)
        tokens = tensors[hidden].shape[:-1].numel()
        size = self._tiler.rule.now().tokens or tokens_in_layer_tile(tokens, tensors[hidden].device)
        if tokens <= size:
            raise CannotTile(TOO_SHORT)
        arguments, cache = LayerArguments(call.args, call.kwargs), self._unwanted_cache(call)
        profile = self._profiles.get(layer) or self._profiles.setdefault(
            layer, ModuleProfile(obstacle_in_layer)
        )
        # A deep copy of the model shares our wrappers, and its snapshot would keep it alive.
        if layer not in self._configs and call.cleanup:
            call.cleanup.callback(profile.forget_state)
        context = CallContext(cache)
        cuts = self._cuts(call, tensors, hidden, size)
        cut_calls = (CutCall(layer, forward, arguments, context, cut, tensors) for cut in cuts)
        cut_call, plan, result = self._first_proven(cut_calls, profile, size)

        profile.side_effects.bumped_versions |= result.bumped_versions
        extent = cut_call.extent
        tiles = extent.tiles(max(1, size * extent.rows // tokens), tiles_in_row(extent.lengths, size))
        stores_attention = (call.level or self._level) is not Level.ALL
        passes = LayerPasses(cut_call, plan, stores_attention)
        stopwatch = Stopwatch(tensors[hidden].device) if call.on_measured else None
        with _taking_over_checkpoint(layer):
            output = TiledLayer(call, passes).run(cut_call, tiles, profile, result)
        call.runs_in_tiles = True
        if call.on_measured and stopwatch:
            call.on_measured(costs_in_tiles(cut_call, plan, stopwatch.stop()))
        last_cache, passes.last_cache = passes.last_cache, None
        if cache is not None:  # If it stayed empty, generating from it would silently ignore the prompt.
            empty_new_entries(last_cache, context.tensors)
            vars(cache).update(vars(last_cache))
        if torch.is_grad_enabled():
            self._report(layer, plan, stores_attention, tokens * result.saved_per_token)
        return output.handed_over()

    def _unwanted_cache(self, call: LayerCall) -> object:
        caches = list(filter(is_cache, leaves_of((call.args, call.kwargs))))
        if len(caches) > 1 or (
            caches and not (self._model_call.discards_cache or is_in_shared_checkpoint_rerun(call.layer))
        ):
            raise CannotTile("the model is asked to fill a key-value cache")
        return caches[0] if caches else None

    def _cuts(self, call: LayerCall, tensors: Sequence[Tensor], hidden: int, size: int) -> Iterator[Cut]:
        """Yields the ways to cut the call that are worth trying, with the best first."""
        shape = tensors[hidden].shape
        is_long = shape[1:-1].numel() > size
        cut = functools.partial(Cut.of, tensors, hidden)
        if len(shape) == 3:
            yield cut((hidden,), (0,))
        if len(shape) == 3 and is_long:
            config = self._configs.get(call.layer)
            for keyword in call.kwargs.keys() & CACHE_KEYWORDS if config is not None else ():
                yield cut((hidden,), (0,))._replace(recurrence=Recurrence(keyword, config))
            if (other := second_stream_among(tensors, hidden)) is not None:
                yield from (cut((hidden, other), order) for order in ((1, 0), (0, 1)))
        if shape[0] >= (_FEWEST_LONG_ROWS if is_long else 2):
            yield cut((), ())

    def _first_proven(
        self, calls: Iterator[CutCall], profile: ModuleProfile, size: int
    ) -> tuple[CutCall, LayerPlan, ProbeResult]:
        """Raises CannotTile with the most telling reason if no cut can be proven."""
        if candidates.has_hooks(None):
            raise CannotTile("there are hooks on every module, which must see the whole input")
        reasons = []
        for call in calls:
            state, device = profile.current_state(call.layer), call.tensors[call.cut.hidden].device
            try:
                tokens = _sample_tokens(call.extent, size, device)
                key = profile.situation(state, device, call.shared_tensors()), tokens, _kind_of(call)
                proof = functools.partial(prove, call, tokens, state, profile.side_effects.variables)
                return call, *profile.remembered(key, proof)
            except CannotTile as obstacle:
                reasons.append(str(obstacle))
        telling = (each for each in reasons if each not in (MIXES, NEEDS_ONE_SHAPE))
        raise CannotTile(next(telling, reasons[0] if reasons else "its batch has too few rows"))

    def _report(self, layer: nn.Module, plan: LayerPlan, stores_attention: bool, spared_bytes: float) -> None:
        stores_attention &= plan.seam is not None
        for role in ("offered", "layer", *(["attention"] if stores_attention else [])):
            self._listener.count_module("recomputed", layer, role)
        self._tiler.count(layer, "whole layer", spared_bytes)
        if not plan.cut.streams:
            self._listener.note(
                f"{type(layer).__name__} is tiled by whole rows, and any attention in it runs again."
            )


@contextlib.contextmanager
def _taking_over_checkpoint(layer: nn.Module) -> Iterator[None]:
    if is_in_shared_checkpoint_rerun(layer):
        # The model's checkpoint covers other work too, which must get the same values as in forward.
        with saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
            yield
        return
    with outside_checkpoints(layer) as is_ours:
        if not is_ours:
            raise CannotTile("the model checkpoints it already, reentrantly or selectively")
        yield


def obstacle_in_layer(layer: nn.Module) -> str | None:
    return candidates.obstacle_in(layer, harmless_hooks=_COLLECTING_HOOKS)


def _kind_of(call: CutCall) -> Hashable:
    """Returns a key that is equal for the calls that one proof holds for."""
    kinds: list[Hashable] = [
        call.arguments.kind(),
        call.cut._replace(recurrence=None),
        bool(call.cut.recurrence),
    ]
    for tensor, layout in zip(call.tensors, call.cut.layouts, strict=True):
        cut_dims = layout.row_dim, layout.token_dim, tensor.dim() - 1 if layout.has_key_dim else None
        # A text for cross-attention may have another length in each step, so sizes count only roughly.
        sizes = (size.bit_length() for dim, size in enumerate(tensor.shape) if dim not in cut_dims)
        kinds.append((tensor.dtype, tensor.device, *sizes))
    return *kinds, call.extent.rows > 1, len(lists_in_context()), torch.is_inference_mode_enabled()


def _sample_tokens(extent: Extent, size: int, device: torch.device) -> int:
    """Returns the tokens that a proof takes from the last stream. It takes twice as many from one before."""
    if not extent.lengths:
        return 0
    wanted = max(SHORTEST_PROOF, min(size, longest_measured(device)))
    fitting = min(min(length, wanted) // factor for factor, length in enumerate(reversed(extent.lengths), 1))
    if fitting < 2 * TILES_IN_SAMPLE:
        raise CannotTile("its rows have too few tokens")
    return fitting - fitting % (SHORTEST_PROOF if fitting >= SHORTEST_PROOF else TILES_IN_SAMPLE)
