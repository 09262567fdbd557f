"""Remembers one call of the output layer, so that it can be computed later as it would have been then."""

import contextlib
import functools
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from offload._torch.dispatch import never_compiled
from offload._torch.runtime import function_modes, set_function_modes
from offload._torch.tensors import is_plain, version_of
from offload.errors import OffloadError
from offload.model.call_snapshot import CallSnapshot
from offload.model.checksums import Checksums, expect_same
from offload.model.contents import Contents, items_in
from offload.model.listener import ModelListener
from offload.model.model_call import ModelCall
from offload.model.wrapping import Forward
from offload.sizes import format_size
from offload.tiling.candidates import without_adapters
from offload.tiling.graphs import ReplacingTensors, UsesOuterGraph, running_tiles, saving_nothing
from offload.tiling.obstacles import NO_ROWS, CannotTile
from offload.tiling.tiled_call import TiledCall, TilePlan
from offload.tiling.tokens import TokenCall

READS_WHOLE_LOGITS = "reads its whole logits"
ASK_FOR_ORDINARY = "To get ordinary logits, call the model inside `with offload.ordinary_logits():`."


class Head:
    """One call of the output layer. It lives for as long as lazy logits need it."""

    def __init__(
        self, plan: TilePlan, forward: Forward, model_call: ModelCall, listener: ModelListener
    ) -> None:
        self.plan = plan
        self.listener = listener
        self._forward = forward
        self._model_call = model_call
        self._copies: dict[int, Tensor] = {}
        """Copies that take the place of weights which are about to change, by the weights' `id`s."""

    def call(self, call: TokenCall, placeholder: Callable[[Tensor], Tensor]) -> Tensor:
        """Computes the logits of one token, and returns `placeholder` of those as a part of the graph."""
        tiled = TiledCall(self.plan, self._forward, call)
        sample = run_or_retry(tiled, tiled.run_sample, call)
        if sample.dim() != call.tensors[0].dim():
            raise CannotTile(NO_ROWS)
        self.vocabulary = sample.shape[-1]
        self._snapshot, self._rank = tiled.snapshot, call.tensors[0].dim()
        self._first_token = call.first_token()[0]
        self._checksums = self._checksums_of(sample)
        # The snapshot cuts computed weights, such as FSDP1's views, off from the graph, so we keep our own.
        state = self._snapshot.state
        self._attributes = state.present_contents()
        found = {id(each): each for container in state.containers for each in items_in(container)}
        restored = set(map(id, state.small_buffers))
        self._weights = [
            each for key, each in found.items() if isinstance(each, Tensor) and key not in restored
        ]
        self._versions = list(map(version_of, self._weights))
        self._requires_grad = [each.requires_grad for each in self._weights]
        logits = tiled.connect(call, placeholder(sample))
        if not logits.requires_grad:  # No backward will free them, and a student's graph may hold them.
            self._snapshot.release_inputs()
        _copy_weights_before_optimizer_steps()
        _live_heads.add(self)
        return logits

    def function(self) -> Callable[[Tensor], Tensor]:
        """Returns the function from hidden states to logits, both with a row for each token.

        It doesn't refer to this object, so a graph that holds it causes no copies of the weights.
        """
        # The model's own loss needs no copies, and its graph would hold them until backward.
        copies = self._copies if self._model_call.depth == 0 or self._changed_weights() else {}
        return functools.partial(_logits, self._forward, self._snapshot, self._attributes, self._rank, copies)

    def trains_the_same_weights(self) -> bool:
        """Whether no weight has been frozen or unfrozen since the call, as PEFT does to switch adapters."""
        return self._requires_grad == [each.requires_grad for each in self._weights]

    def check_unchanged(self) -> None:
        """Raises OffloadError if the layer would now give other logits than at its call."""
        if not all(id(weight) in self._copies for weight in self._changed_weights()):
            raise changed_error()
        # One token's logits show what no version counter does: a write through `.data`, or a global.
        # The model's own loss follows the call at once, and needn't wait for that.
        if self._model_call.depth == 0:
            with running_tiles(), saving_nothing():  # As at the call, so that the same kernel runs.
                sample = self.function()(self._first_token)
            expect_same(self._checksums, self._checksums_of(sample), changed_error)

    def copy_weights(self, frozen_too: bool, shared: dict[int, Tensor]) -> int:
        """Copies the weights before they change, and returns the bytes that this has taken.

        Heads that pass the same `shared` dict use the same copies.
        """
        if self._copies or self._changed_weights():
            return 0
        wanted = [each for each in self._weights if frozen_too or each.requires_grad]
        with torch.inference_mode(False), torch.enable_grad():
            new = {id(each): each.clone() for each in wanted if id(each) not in shared}
        shared |= new
        self._copies = {id(each): shared[id(each)] for each in wanted}
        self.listener.weights_copied(new.values())
        return sum(each.nbytes for each in new.values())

    def note_whole_logits(self) -> None:
        """Tells the report which line of the program has needed them."""
        self.listener.skipped(
            "tiled", without_adapters(self.plan.module), f"{_calling_line()} {READS_WHOLE_LOGITS}"
        )

    def _changed_weights(self) -> list[Tensor]:
        """Returns the weights that have been written to, or whose memory FSDP has freed."""
        return [
            weight
            for weight, version in zip(self._weights, self._versions, strict=True)
            if version_of(weight) != version
            or (is_plain(weight) and weight.numel() and not weight.untyped_storage().nbytes())
        ]

    def _checksums_of(self, sample: Tensor) -> Checksums:
        checksums = Checksums(self.plan.is_exact)
        checksums.add([(0, sample.detach().reshape(1, -1))], in_full=True)
        return checksums.finish()


def run_or_retry(tiled: TiledCall, run: Callable[[TokenCall], Tensor], call: TokenCall) -> Tensor:
    """Runs the tiles, and runs them again in the slower way if they use a tensor from the outer graph."""
    try:
        return run(call)
    except UsesOuterGraph:
        return tiled.run_cut_from_outer_graph(call)


@contextlib.contextmanager
def tile_under(settings: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """Puts back the settings of an earlier moment, such as autocast, for a part of the present tile."""
    modes, builds_graph = function_modes(), torch.is_grad_enabled()
    with settings:
        set_function_modes(modes)  # One of them may cut the tile from the outer graph.
        with running_tiles(), torch.set_grad_enabled(builds_graph):
            yield


def changed_error() -> OffloadError:
    return OffloadError(
        "With `tile`, logits are computed when they are first read, and the output layer has changed since "
        f"that forward, or a tensor that they are made from has. Read them earlier. {ASK_FOR_ORDINARY}"
    )


def _logits(
    forward: Forward,
    snapshot: CallSnapshot,
    attributes: Contents,
    rank: int,
    copies: dict[int, Tensor],
    rows: Tensor,
) -> Tensor:
    with (
        tile_under(snapshot.restored()),
        ReplacingTensors(lambda each: copies.get(id(each), each)) if copies else contextlib.nullcontext(),
    ):
        if not attributes.is_current():
            attributes.restore()
        # The layer gets the rank that it was proven for, however the tokens have been reshaped since.
        logits: Tensor = forward(rows[(None,) * (rank - rows.dim())])
    return logits.flatten(0, -2)


def _calling_line() -> str:
    """Names the innermost line outside torch. If that is a library's, it adds the user's line behind it."""
    ignored = {*sys.stdlib_module_names, "torch", "offload"}
    lines = [
        f"{frame.f_code.co_filename}:{number}"
        for frame, number in traceback.walk_stack(sys._getframe())
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ignored
    ]
    own = [line for line in lines if not re.search("(site|dist)-packages", line)]
    shown = list(dict.fromkeys(lines[:1] + own[:1]))
    return f"{shown[0]}, called from {shown[1]}," if len(shown) > 1 else "".join(shown) or "backward"


_live_heads: weakref.WeakSet[Head] = weakref.WeakSet()


@functools.cache
def _copy_weights_before_optimizer_steps() -> None:
    """Logits that are first read after the optimizer's step must still be those of their forward."""

    @never_compiled
    def copy_weights(*_: object) -> None:
        shared: dict[int, Tensor] = {}
        for head in list(_live_heads):
            if nbytes := head.copy_weights(frozen_too=False, shared=shared):
                head.listener.note(
                    f"The weights include a copy of the output layer, of {format_size(nbytes)}, because the "
                    "model's output is still alive at the optimizer's step. Delete it before to save that."
                )

    register_optimizer_step_pre_hook(copy_weights)
