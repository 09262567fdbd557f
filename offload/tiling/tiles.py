"""Runs a token-wise call a tile of tokens at a time, in forward and in backward."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offload._torch.autograd import gradient_hooks_of, keeps_graph
from offload._torch.dispatch import never_compiled
from offload._torch.tensors import is_sole_user, version_of
from offload.autograd.saved import modified_in_place
from offload.errors import OffloadError
from offload.model.arguments import Arguments
from offload.model.call_snapshot import CallSnapshot, ObservedSideEffects
from offload.model.checksums import LIKELY_CAUSES, Checksums, expect_same
from offload.model.saving import SavedTensors
from offload.model.wrapping import Forward
from offload.tiling.cut import Cut, GradientSums, JoinedTiles
from offload.tiling.graphs import (
    HOOKS_TENSOR,
    CannotTile,
    End,
    NeedsStandIns,
    TileGraphs,
    gradients_of,
    running_tiles,
    saving_in_memory,
    saving_nothing,
)
from offload.tiling.tokens import TokenCall

NO_ROWS = "it doesn't return one tensor with a row for each token"
NO_DOUBLE_BACKWARD = "Tiles have no double backward. For create_graph=True, train without them."


class Tiling(NamedTuple):
    """How a module's calls are tiled."""

    module: nn.Module
    habits: ObservedSideEffects
    tokens: int
    """In a tile."""
    is_exact: bool
    """Whether two runs give the same bits."""
    stands_in: bool
    """Whether it uses tensors that were computed outside it. See `TileGraphs`."""


class TiledCall:
    """One call, which saves only its arguments. `run` it, and then `connect` the result to the graph."""

    def __init__(self, tiling: Tiling, forward: Forward, call: TokenCall) -> None:
        self._tiling = tiling
        self._forward = forward
        self._stands_in = tiling.stands_in
        self._captured: list[Tensor] = []
        self._numbers: dict[int, list[int]] = {}
        """For each tile, which tensors its graph ends at."""
        self._is_sampled = self._is_released = False
        self.conditions = CallSnapshot(tiling.module, call.call, tiling.habits)
        # Before the computation, so that a recomputed layer's second run can stop short of it.
        self.conditions.save_inputs()

    # Forward

    def run(self, call: TokenCall) -> Tensor:
        """Returns the output, which has no graph yet. Raises CannotTile or NeedsStandIns."""
        return self._run(call, call.tensors, Cut(call.shape, self._tiling.tokens))

    def run_sample(self, call: TokenCall) -> Tensor:
        """Only the first token, for an output that may never be read. It stands for every tile."""
        self._is_sampled = True
        return self._run(call, call.first_token(), Cut([1] * len(call.shape), 1))

    def run_with_stand_ins(self, call: TokenCall) -> Tensor:
        """Repeats the run that has raised NeedsStandIns."""
        self._stands_in = True
        return self.run_sample(call) if self._is_sampled else self.run(call)

    def _run(self, call: TokenCall, tensors: Sequence[Tensor], cut: Cut) -> Tensor:
        graphs, checksums = TileGraphs(self._stands_in), Checksums(self._tiling.is_exact)
        rank, output = len(cut.shape), JoinedTiles(cut)
        with running_tiles(), saving_nothing():
            for index, tile in cut.tiles_of(tensors):
                graph = graphs.build(call.run, self._forward, tile)
                if not has_a_row_for_each(graph.output, tile[0].shape[:rank]):
                    raise CannotTile(NO_ROWS)
                if any(map(gradient_hooks_of, tile)):
                    raise CannotTile(HOOKS_TENSOR)
                self._numbers[index] = graphs.number(graph, tile)
                part = graph.output.detach()
                checksums.add([(index, part)], in_full=True)
                output.add(index, part)
                del graph, part
        self._captured, self._checksums = graphs.captured, checksums.finish()
        return output.take()

    def connect(self, call: TokenCall, output: Tensor) -> Tensor:
        self.conditions.first_run_ended()
        captured, self._captured = self._captured, []
        self._dtypes = [each.dtype for each in captured]
        self._computed = [weakref.ref(each) for each in captured if not each.is_leaf]
        bumped = self._tiling.habits.bumped_versions
        self._versions = [
            (each, version_of(each)) for each in captured if each.is_leaf and id(each) not in bumped
        ]
        used = set().union(*self._numbers.values())
        tokens = [each if number in used else None for number, each in enumerate(call.tensors)]
        result: Tensor = _Tiled.apply(self, [output], *tokens, *captured)
        return result

    # Backward

    def backward(self, gradient: Tensor | None) -> list[Tensor | None] | None:
        if self._is_released:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True."
            )
        if gradient is None:
            self._release()
            return None
        if torch.is_grad_enabled():
            raise OffloadError(NO_DOUBLE_BACKWARD)
        for weight, version in self._versions:
            if version_of(weight) != version:
                raise modified_in_place(f"{weight.type()} {list(weight.shape)}", weight, version)
        inputs = list(map(_without_base, self.conditions.inputs()))
        self._release()
        with self.conditions.restored(), running_tiles(), saving_in_memory():
            run = functools.partial(self._run_again, gradient)
            gradients: list[Tensor | None] = self.conditions.arguments.call(run, inputs)
        return gradients

    def _run_again(self, gradient: Tensor, /, *args: Any, **kwargs: Any) -> list[Tensor | None]:
        call = TokenCall((args, kwargs))
        cut = Cut(call.shape, self._tiling.tokens)
        sums = GradientSums(cut, call.tensors, reusable=list(map(is_sole_user, call.tensors)))
        incoming, checksums = cut.split(gradient), Checksums(self._tiling.is_exact)
        graphs = TileGraphs(self._stands_in, [each for ref in self._computed if (each := ref()) is not None])
        if self._is_sampled:
            sample = self._compute(graphs, call, call.first_token())
            checksums.add([(0, sample)], in_full=True)
            del sample
        known_numbers, known_ends = None, {}
        for index, tile in cut.tiles_of(call.tensors):
            numbers = self._numbers[0 if self._is_sampled else index]
            output = self._compute(graphs, call, tile)
            if not self._is_sampled:
                checksums.add([(index, output)], in_full=True)
            # Tiles that used the same tensors in forward do so again, or their checksums will differ.
            if numbers != known_numbers or self._is_sampled:
                known_numbers, known_ends = numbers, self._numbered_ends(graphs.ends_behind(output), numbers)
            ends = {number: tile[number] if number < len(tile) else end for number, end in known_ends.items()}
            sums.add(index, gradients_of(output, ends, incoming[index]))
            del output
        expect_same(self._checksums, checksums.finish(), functools.partial(_differs, self._name))
        gradients = list(map(sums.take, range(len(call.tensors))))
        for dtype in self._dtypes:
            total = sums.take(len(gradients))
            gradients.append(None if total is None else total.to(dtype))
        return gradients

    def _numbered_ends(self, ends: Sequence[End], numbers: Sequence[int]) -> dict[int, End]:
        if not _correspond(numbers, ends):
            raise self._error("it used other tensors")
        return dict(zip(numbers, ends, strict=True))

    def _compute(self, graphs: TileGraphs, call: TokenCall, tile: list[Tensor]) -> Any:
        try:
            return graphs.compute(call.run, self._forward, tile)
        except (OffloadError, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # The module's own code, which got by the first time.
            raise self._error(f"it raised {type(error).__name__}: {error}") from error

    def _release(self) -> None:
        if not keeps_graph():
            self._is_released = True
            self.conditions.release_inputs()

    @property
    def _name(self) -> str:
        return type(self._tiling.module).__name__

    def _error(self, what: str) -> OffloadError:
        return _differs(self._name, what)


def run_in_tiles(tiling: Tiling, forward: Forward, call: TokenCall) -> Tensor:
    """For a call that is known to be safe."""
    tiled = TiledCall(tiling, forward, call)
    try:
        return tiled.connect(call, tiled.run(call))
    except (CannotTile, NeedsStandIns) as error:
        raise _differs(type(tiling.module).__name__, "it used other tensors") from error


def repeat_for_values(tiling: Tiling, forward: Forward, call: TokenCall) -> Tensor:
    """In a layer's second run. It saves and returns what `TiledCall` did, and prepares no backward."""
    SavedTensors(*Arguments(call.call).tensors)
    cut = Cut(call.shape, tiling.tokens)
    output, requires_grad = JoinedTiles(cut), False
    with running_tiles(), saving_nothing():
        for index, tile in cut.tiles_of(call.tensors):
            part = call.run(forward, tile)
            requires_grad |= part.requires_grad
            output.add(index, part.detach())
            del part
    # What the rest of the layer saves depends on whether this needs a gradient.
    result: Tensor = _Tiled.apply(
        None, [output.take()], torch.empty(0, device="cpu", requires_grad=requires_grad)
    )
    return result


def has_a_row_for_each(output: object, tokens: Sequence[int]) -> bool:
    return type(output) is Tensor and output.is_floating_point() and output.shape[: len(tokens)] == tokens


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiled: TiledCall | None, output: list[Tensor], *_: Tensor | None) -> Tensor:
        ctx.tiled = tiled
        ctx.set_materialize_grads(False)
        return output.pop()  # As an argument, it would come back as a view.

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *(ctx.tiled.backward(gradient) or [None] * (len(ctx.needs_input_grad) - 2))


def _correspond(numbers: Sequence[int], ends: Sequence[End]) -> bool:
    """Whether the graph ends at one tensor wherever forward's did.

    They needn't be the same objects: an argument has been saved and read back, for one.
    """
    keys = [id(end) if isinstance(end, Tensor) else (end.node, end.output_nr) for end in ends]
    pairs = set(zip(numbers, keys, strict=False))
    return len(keys) == len(numbers) and len(pairs) == len(set(keys)) == len(set(numbers))


def _without_base(tensor: Tensor) -> Tensor:
    """Unlike a view, it doesn't hold the saved tensor, so it can be the sole user of their memory."""
    return tensor.data.requires_grad_(tensor.requires_grad) if type(tensor) is Tensor else tensor


def _differs(name: str, what: str = "it computed other values") -> OffloadError:
    return OffloadError(
        f"{name} ran differently when its tiles ran again for backward: {what}. {LIKELY_CAUSES} Keep that as "
        "it is until backward, or train with tile=False. This step's gradients are wrong, so discard them."
    )
