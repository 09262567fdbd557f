"""Runs a layer on a few of its call's tokens, forward and backward, to learn what the whole call will need.

The run leaves no trace. It is watched as a probe for tiles is, so it stops before any operator that would
communicate, write outside the call or index outside the sample. Such a layer gets a rough estimate instead.
"""

import contextlib
import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offload._torch.dispatch import outside_inference_mode
from offload._torch.interception import intercepted_by
from offload._torch.modules import call_attribute
from offload.auto.footprint import Footprint, FootprintRecorder, Size
from offload.layer_tiling.arguments import LayerArguments
from offload.layer_tiling.layout import Extent
from offload.layer_tiling.plan import CallContext, Cut, CutCall, hidden_states_among, second_stream_among
from offload.layer_tiling.runner import obstacle_in_layer
from offload.model.layer_call import LayerCall, current
from offload.model.listener import ModelListener
from offload.model.model_call import ModelCall
from offload.model.side_effects import SideEffects
from offload.model.state import ModuleState
from offload.model.variables import NamedVariables
from offload.model.wrapping import Forward, Wrapping
from offload.options import TileScope, Tiling
from offload.tiling import candidates
from offload.tiling.graphs import gradients_of, saving_in_memory
from offload.tiling.indices import IndexGuard
from offload.tiling.obstacles import DRAWS_NUMBERS, CannotTile
from offload.tiling.rule import TilingRule
from offload.tiling.sampling import leaving_no_trace
from offload.tiling.sizes import SMALLEST_TILE
from offload.tiling.switches import Switches
from offload.tiling.tiler import Tiler
from offload.tiling.tokens import ALIGNMENT, Leeway
from offload.tiling.watcher import OperatorWatcher, without_dropout

# A sample has about this share of the tokens, so that it fits wherever tiles of the call would.
_SHARE = 16
_LONGEST = 1024
_FEWEST_ROWS = 4
# The rough estimate, in multiples of the layer's input. A Llama's layer takes about two thirds of this.
_HIDDEN_STATES = {(True, False): 40, (True, True): 16, (False, False): 14, (False, True): 8}
"""The keys say whether the layer trains, and whether its modules are tiled."""


def size_of(hidden: Tensor) -> Size:
    """An image counts as one token, since it can be cut only from the other images."""
    return Size(len(hidden), hidden.shape[1] if hidden.dim() == 3 else 1)


class LayerSampler:
    """Keeps the footprints of one model's layers. Layers that are built alike share one."""

    def __init__(self, recomputes: bool) -> None:
        self._recomputes = recomputes
        self._structures: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._footprints: dict[Hashable, Footprint] = {}

    def kind_of(self, call: LayerCall, hidden: Tensor) -> Hashable:
        """Returns a key that is equal for calls whose memory differs only by their `Size`."""
        layer = call.layer
        if layer not in self._structures:
            shapes = (each.shape for each in layer.parameters() if not nn.parameter.is_lazy(each))
            self._structures[layer] = hash((*map(type, layer.modules()), *shapes))
        token_shape = hidden.shape[2 if hidden.dim() == 3 else 1 :]
        return self._structures[layer], layer.training, torch.is_grad_enabled(), hidden.dtype, token_shape

    def peak_of(self, call: LayerCall, hidden: Tensor, tiles_modules: bool) -> int:
        """Predicts the most that the call's own tensors take, in the present mode of gradients."""
        size = size_of(hidden)
        # A padded batch has a mask, and a sample of a short row says little about a far longer one.
        length = min(size.length, 2 * SMALLEST_TILE).bit_length()
        key = self.kind_of(call, hidden), len(call.input_tensors()), length, tiles_modules
        if key not in self._footprints:
            if size.tokens <= (SMALLEST_TILE if hidden.dim() == 3 else _FEWEST_ROWS - 1):
                return _rough_estimate(hidden, tiles_modules).peak_for(size)  # A sample would be as large.
            self._footprints[key] = self._measure(call, hidden, tiles_modules)
        return self._footprints[key].peak_for(size)

    def _measure(self, call: LayerCall, hidden: Tensor, tiles_modules: bool) -> Footprint:
        tiling, call.tiling = call.tiling, Tiling()
        try:
            with outside_inference_mode():
                return call.run_with(
                    functools.partial(_measure_sample, call, tiles_modules, self._recomputes)
                )
        except CannotTile:
            return _rough_estimate(hidden, tiles_modules)
        finally:
            call.tiling = tiling


def _rough_estimate(hidden: Tensor, tiles_modules: bool) -> Footprint:
    nbytes = _HIDDEN_STATES[torch.is_grad_enabled(), tiles_modules] * hidden.nbytes
    return Footprint(size_of(hidden), [(0, nbytes, 0)])


def _measure_sample(call: LayerCall, tiles_modules: bool, recomputes: bool, forward: Forward) -> Footprint:
    layer, trains = call.layer, torch.is_grad_enabled()
    if obstacle_in_layer(layer) or candidates.has_hooks(None):
        raise CannotTile("a hook would see the sample, or the layer is sharded or compiled")
    state = ModuleState([layer])
    if state.is_lazy:
        raise CannotTile("its weights aren't made yet")
    whole = _cut_call(call, forward)
    sample = whole.sample(_sample_extent(whole, state.weights))
    hidden, extent = sample.tensors[whole.cut.hidden], sample.extent
    hidden.requires_grad_(trains)
    size = size_of(hidden)
    all_tokens = whole.extent.rows * (sum(whole.extent.lengths) or 1)
    guard = IndexGuard(min(extent.lengths, default=1), all_tokens, [*state.weights, *state.buffers])
    for tensor in (*whole.shared_tensors(), *state.buffers):
        guard.check(tensor)

    # The first run shows that the layer is safe to run. It also lets kernels tune themselves, which takes
    # memory that later calls don't.
    watcher = OperatorWatcher(
        sample.tensors, 1, guard, Switches(), Leeway(is_routed=True, tokens_are_rows=True)
    )
    with _leaving_no_trace(state, trains) as effects:
        with effects.tracing(on_draw=_refuse_draw), watcher.forward():
            total = _total_of(sample)
        with watcher.backward():
            _run_backward(total, hidden)

    with contextlib.ExitStack() as contexts:
        if tiles_modules:
            sample = sample._replace(forward=contexts.enter_context(_in_tiles(layer, forward, size.tokens)))
        contexts.enter_context(_leaving_no_trace(ModuleState([layer]), trains))
        current.in_tile = False  # That context has set it, and restores it.
        recorder = FootprintRecorder(size, sample.tensors, state.weights)
        with recorder.recording(), intercepted_by(without_dropout, plain_only=True):
            with saving_in_memory() if recomputes else recorder.offloading():
                total = _total_of(sample)
            _run_backward(total, hidden)
    return recorder.footprint()


def _cut_call(call: LayerCall, forward: Forward) -> CutCall:
    """Describes the call so that it can be cut. A key-value cache is left out, so that it stays as it is."""
    tensors = LayerArguments.tensors_in(call.args, call.kwargs)
    hidden = hidden_states_among(tensors)
    streams: tuple[int, ...] = (hidden,) if tensors[hidden].dim() == 3 else ()
    cut = Cut.of(tensors, hidden, streams, (0,) if streams else ())
    if streams and (other := second_stream_among(tensors, hidden)) is not None:
        # In a joint attention, a table such as the rotary one is as long as both streams together.
        joint = Cut.of(tensors, hidden, (hidden, other), (1, 0))
        cut = joint if any(len(layout.streams) > 1 for layout in joint.layouts) else cut
    return CutCall(
        call.layer, forward, LayerArguments(call.args, call.kwargs), CallContext(None), cut, tensors
    )


def _sample_extent(call: CutCall, weights: Sequence[Tensor]) -> Extent:
    """Returns one row, of a length that no number of features is a multiple of."""
    rows, lengths = call.extent
    if not lengths:
        return Extent(1, ())
    features = {size for each in weights for size in each.shape}
    longest = min(max(rows * lengths[0] // _SHARE, SMALLEST_TILE), _LONGEST, lengths[0])
    # Kernels for float8 need a multiple of the alignment.
    choices = (*range(longest - longest % ALIGNMENT, ALIGNMENT, -ALIGNMENT), *range(longest, 1, -1))
    length = next((each for each in choices if all(size % each for size in features)), longest)
    return Extent(1, tuple(max(min(each, 2), each * length // lengths[0]) for each in lengths))


@contextlib.contextmanager
def _leaving_no_trace(state: ModuleState, trains: bool) -> Iterator[SideEffects]:
    with leaving_no_trace(state, NamedVariables()) as effects, torch.set_grad_enabled(trains):
        yield effects


@contextlib.contextmanager
def _in_tiles(layer: nn.Module, forward: Forward, tokens: int) -> Iterator[Forward]:
    """Tiles the layer's modules as finely for a sample as a real call's are, and yields the layer's code."""
    tile = max(ALIGNMENT, tokens // _SHARE // ALIGNMENT * ALIGNMENT)
    tiler = Tiler(ModelCall(), ModelListener(), _SampleRule(Tiling(TileScope.MODULES, tile)))
    arounds = tiler.wrappers_for(layer, [layer])
    around_layer = arounds.pop(layer, None)

    def tiled_forward(*args: Any, **kwargs: Any) -> Any:
        return around_layer(layer, forward, args, kwargs) if around_layer else forward(*args, **kwargs)

    with contextlib.ExitStack() as undo:
        for part, around in arounds.items():
            undo.callback(Wrapping(part, around, call_attribute(part)).remove)
        yield tiled_forward


class _SampleRule(TilingRule):
    def now(self) -> Tiling:
        """The call's own tiling is none, which keeps the model's usual wrappers out of the way."""
        return self.in_training


def _total_of(sample: CutCall) -> Tensor:
    """Runs the layer, and returns a sum whose backward gives each output a gradient of its own size."""
    outputs = [each for each in sample.run_whole().leaves if isinstance(each, Tensor) and each.requires_grad]
    return sum((each.neg().sum().float() for each in outputs), torch.zeros(()))


def _run_backward(total: Tensor, hidden: Tensor) -> None:
    if total.requires_grad:
        gradients_of(total, {0: hidden}, torch.ones_like(total))


def _refuse_draw() -> None:
    raise CannotTile(DRAWS_NUMBERS)
