"""One call of the output layer that hasn't been computed yet, and how to compute it later."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from offload._torch.tensors import is_plain, version_of
from offload.errors import OffloadError
from offload.model.checksums import Checksums, expect_same
from offload.model.model_call import ModelCall
from offload.model.side_effects import SideEffects
from offload.model.variables import NamedVariables
from offload.model.wrapping import Forward
from offload.tiling.graphs import ReplacingTensors, UsesOuterGraph, running_tiles, saving_nothing
from offload.tiling.split import JoinedTiles, TokenSplit
from offload.tiling.tiled_call import TiledCall, TilePlan, run_in_tiles
from offload.tiling.tokens import TokenCall

Step = Callable[[Tensor], Tensor]


class Head:
    def __init__(
        self,
        tiling: TilePlan,
        forward: Forward,
        variables: NamedVariables,
        model_call: ModelCall,
        on_whole: Callable[[], None],
    ) -> None:
        self._tiling = tiling
        self._forward = forward
        self._variables = variables
        self._model_call = model_call
        self._on_whole = on_whole
        self._weights_before_step: dict[int, Tensor] | None = None

    def call(self, call: TokenCall, placeholder: Callable[[Tensor], Tensor]) -> Tensor:
        """Computes the logits of one token, and returns `placeholder` of those as a part of the graph."""
        tiled = TiledCall(self._tiling, self._forward, call)
        self._conditions, (self._hidden,) = tiled.snapshot, call.tensors
        try:
            sample = tiled.run_sample(call)
        except UsesOuterGraph:
            self._tiling = self._tiling._replace(uses_outer_graph=True)
            sample = tiled.run_cut_from_outer_graph(call)
        self._checksums = self._checksums_of(sample)
        self._effects = SideEffects(self._conditions.state, self._variables)
        self._weights = self._conditions.state.large_tensors
        self._flags = [each.requires_grad for each in self._weights]
        self._versions, self._hidden_version = self._weight_versions(), version_of(self._hidden)
        return tiled.connect(call, placeholder(sample))

    def is_as_at_its_call(self) -> bool:
        """Whether calling the layer now would give the same logits, and the same graph."""
        if self._effects.any() or self._flags != [each.requires_grad for each in self._weights]:
            return False
        if not self._is_intact() or version_of(self._hidden) != self._hidden_version:
            return False
        if self._model_call.depth == 0:  # The model's own loss follows at once, and needn't wait for this.
            with self._conditions.thread.entered():
                self._check_sample()
        return True

    def values(self, hidden: Tensor, steps: Sequence[Step]) -> Tensor:
        """The whole logits as that call would have made them. Raises OffloadError if they can't be had."""
        before = self._weights_before_step
        if (before is None and not self._is_intact()) or version_of(self._hidden) != self._hidden_version:
            raise _changed()
        self._on_whole()
        cut = TokenSplit(hidden.shape[:-1], self._tiling.tokens)
        output = JoinedTiles(cut)
        with (
            self._conditions.restored(),
            ReplacingTensors(lambda each: before.get(id(each), each)) if before else contextlib.nullcontext(),
        ):
            self._check_sample()
            with running_tiles(), torch.no_grad():
                for index, tile in cut.tiles_of([hidden.detach()]):
                    output.add(index, _logits(self._forward, self._hidden.dim(), steps, *tile))
        return output.take()

    def losses(self, hidden: Tensor, steps: Sequence[Step], target: Tensor, **options: Any) -> Tensor:
        """Each token's cross-entropy, in float32 or better."""
        # Through `self`, the graph would keep the hidden states in memory.
        logits_of = functools.partial(_logits, self._forward, self._hidden.dim(), steps)

        def compute(hidden: Tensor, target: Tensor) -> Tensor:
            logits = logits_of(hidden)
            precise = logits.to(torch.promote_types(logits.dtype, torch.float32))
            return functional.cross_entropy(precise, target, reduction="none", **options)

        # Backward reads the target, and the caller may reuse its buffer.
        call = TokenCall(((hidden, target.clone()), {}))
        with self._conditions.thread.entered():
            return run_in_tiles(self._tiling, compute, call)

    def copy_weights(self) -> None:
        if self._weights_before_step is None and self._is_intact():
            trained = (each for each in self._weights if each.requires_grad)
            self._weights_before_step = {id(each): each.detach().clone().requires_grad_() for each in trained}

    def _check_sample(self) -> None:
        """It shows what no picture does: a write through `.data`, or a global."""
        (first,) = TokenCall(((self._hidden,), {})).first_token()
        with running_tiles(), saving_nothing():
            sample = self._forward(first)
        expect_same(self._checksums, self._checksums_of(sample), _changed)

    def _checksums_of(self, sample: Tensor) -> Checksums:
        checksums = Checksums(self._tiling.is_exact)
        checksums.add([(0, sample)], in_full=True)
        return checksums.finish()

    def _is_intact(self) -> bool:
        """Whether the weights are unchanged, and haven't been sharded again."""
        has_memory = all(
            each.untyped_storage().nbytes() for each in filter(is_plain, self._weights) if each.numel()
        )
        return has_memory and self._versions == self._weight_versions()

    def _weight_versions(self) -> list[int]:
        return list(map(version_of, self._weights))


class Recipe(NamedTuple):
    """Logits: the output layer on `hidden`, and then `steps`."""

    head: Head
    hidden: Tensor
    steps: tuple[Step, ...] = ()

    def values(self) -> Tensor:
        return self.head.values(self.hidden, self.steps)


def _logits(forward: Forward, rank: int, steps: Sequence[Step], hidden: Tensor) -> Tensor:
    """The layer gets the rank that it was proven for, however the tokens have been reshaped since."""
    batch = hidden.reshape(*[1] * (rank - 2), -1, hidden.shape[-1])
    logits: Tensor = forward(batch).reshape(*hidden.shape[:-1], -1)
    for step in steps:
        logits = step(logits)
    return logits


def _changed() -> OffloadError:
    return OffloadError(
        "With `tile`, logits are computed when they are first read, and the output layer has changed since "
        "that forward, or its input has. Read them before backward, or call the model without labels."
    )
