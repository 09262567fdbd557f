"""Proves on a sample of a call's own tokens that a module is token-wise, and measures its memory.

No single check is enough, since real weights and inputs can hide mixing: a branch that starts at zero, or a
shift that reaches further than the sample. So the probe combines checks of values, which are here, with
checks of the operators and their sizes, which are in `watcher.py`.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offload.errors import OffloadError
from offload.model.call_snapshot import CallSnapshot
from offload.model.side_effects import SideEffects
from offload.model.state import ModuleState
from offload.model.variables import NamedVariables
from offload.model.wrapping import Forward
from offload.tiling.graphs import TileGraph, TileGraphs, UsesOuterGraph, gradients_of
from offload.tiling.indices import IndexGuard, wrapped_around
from offload.tiling.obstacles import (
    DRAWS_NUMBERS,
    INDEXES_TOKENS,
    INJECTS_GRADIENT,
    KEEPS_SOMETHING,
    MIXES,
    NO_ROWS,
    CannotTile,
)
from offload.tiling.sampling import (
    EXACT,
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    Projector,
    expect_close,
    finite_norm,
    leaving_no_trace,
)
from offload.tiling.settings import settings_in
from offload.tiling.switches import Switches
from offload.tiling.tokens import ALIGNMENT, TokenCall, has_a_row_for_each
from offload.tiling.watcher import OperatorWatcher

_OUTLIER = 100.0

_Edit = Callable[[Tensor], object]
"""Changes a matrix with a row for each token, in place."""


class ProbeResult(NamedTuple):
    saved_per_token: float
    """The bytes that the module saves for backward, besides its input and weights."""
    temporaries_per_token: float
    """The bytes that it allocates, besides its output."""
    output_per_token: int
    """The elements of its output."""
    has_dropout: bool
    epsilon: float
    """The epsilon of the coarsest type that it computes in."""
    is_exact: bool
    """Whether two runs give the same bits."""
    uses_outer_graph: bool
    bumped_versions: frozenset[int]
    """The `id`s of weights whose version it bumps with no write."""
    settings_after: Hashable
    """If it sets itself up in its first call, whatever the tokens, these are its settings after that."""


def probe(
    forward: Forward,
    call: TokenCall,
    state: ModuleState,
    variables: NamedVariables,
    switches: Switches,
    sample_shape: Sequence[int],
    proves: bool,
) -> ProbeResult:
    """Tries the module on the first tokens along each dimension, and raises CannotTile if it fails.

    Without `proves` it only watches the operators, which is enough to measure the bytes.
    """
    with leaving_no_trace(state, variables) as effects:
        return _Probe(forward, call, sample_shape, state, variables, switches, effects).run(proves)


@contextlib.contextmanager
def undone_if_unsafe(module: nn.Module, snapshot: CallSnapshot, result: ProbeResult) -> Iterator[None]:
    """Goes around a call's real tiles, where what no sample showed can still turn up.

    Then the tiles are undone, and CannotTile or UsesOuterGraph is raised.
    """
    effects = snapshot.effects
    assert effects is not None
    try:
        yield
        if snapshot.changed_state() or snapshot.unversioned_writes() or snapshot.writes.changed_array():
            raise OffloadError(
                f"{type(module).__name__} has written to a weight or a large buffer for each of its tiles, "
                "which it didn't do when it was probed. Train with tile=False."
            )
        # A module may set itself up, as it did in its probe.
        if effects.any() and settings_in(snapshot.state) != result.settings_after:
            raise CannotTile(KEEPS_SOMETHING)
    except (CannotTile, UsesOuterGraph):
        snapshot.undo(effects)
        raise


class _SampleRun(NamedTuple):
    watcher: OperatorWatcher
    output: Tensor
    """It is projected to a number for each token."""
    gradients: dict[int, Tensor]
    """They are projected too, and numbered as by `TileGraphs.number`."""


class _Probe:
    def __init__(
        self,
        forward: Forward,
        call: TokenCall,
        sample_shape: Sequence[int],
        state: ModuleState,
        variables: NamedVariables,
        switches: Switches,
        effects: SideEffects,
    ) -> None:
        self._forward = forward
        self._call = call
        self._shape = tuple(sample_shape)
        self._state = state
        self._variables = variables
        self._switches = switches
        self._effects = effects
        self._count = math.prod(sample_shape)
        split = _first_tile_of(sample_shape)
        self._tiles = slice(0, split), slice(split, self._count)
        shortest = max(1, min(split, self._count - split))
        corners = [each.detach()[tuple(map(slice, sample_shape))] for each in call.tensors]
        self._rows = [each.flatten(0, len(sample_shape) - 1) for each in corners]
        if call.leeway.is_routed:
            self._rows = [wrapped_around(each, shortest) for each in self._rows]
        self._guard = IndexGuard(shortest, call.count, [*state.weights, *state.buffers, self._rows[0][0]])
        self._projector = Projector(self._rows[0].device)
        self._token_weights = self._projector.direction(self._count + 1)[1:]
        self._graphs = TileGraphs(uses_outer_graph=True)
        self._has_run = False

    def run(self, proves: bool) -> ProbeResult:
        if self._call.has_length_argument():
            raise CannotTile(INDEXES_TOKENS)
        named = self._variables.snapshot(self._state).buffers
        for tensor in (*self._call.shared_tensors(), *self._state.buffers, *named):
            self._guard.check(tensor)

        # A kernel tunes itself at its first launch, so that launch gets the whole sample. Tuning allocates
        # memory, so the first run at each length isn't measured. These runs have no backward, which could
        # free the graph of something that the module has kept.
        self._run(None, backward=False)
        settings_after = settings_in(self._state) if self._effects.any() else None
        self._effects.undo()
        first = self._run(self._tiles[0], backward=False)
        if settings_after is not None and settings_after != settings_in(self._state):
            raise CannotTile(KEEPS_SOMETHING)

        short, whole = self._run(self._tiles[0], backward=False), self._run(None, backward=proves)
        whole.watcher.expect_proportional_to(short.watcher)
        is_exact = not whole.watcher.may_round_differently and _are_same_bits(first.output, short.output)
        if proves:
            later_effects = SideEffects(self._state, self._variables)
            self._check_zero_gradient()
            self._check_tiles(whole)
            self._check_changed_token(whole, is_exact)
            if later_effects.any():
                raise CannotTile(KEEPS_SOMETHING)

        # The difference between two lengths leaves out what doesn't grow with the tokens.
        more_tokens = max(1, whole.watcher.tokens - short.watcher.tokens)
        made = (whole.watcher.made_bytes - short.watcher.made_bytes) / more_tokens
        return ProbeResult(
            saved_per_token=max(0, whole.watcher.saved_bytes - short.watcher.saved_bytes) / more_tokens,
            temporaries_per_token=max(0, made - self._output_bytes),
            output_per_token=self._output_elements,
            has_dropout=whole.watcher.has_dropout,
            epsilon=whole.watcher.epsilon,
            is_exact=is_exact,
            uses_outer_graph=not all(each.is_leaf for each in self._graphs.captured),
            bumped_versions=frozenset(whole.watcher.bumped_versions),
            settings_after=settings_after,
        )

    def _check_zero_gradient(self) -> None:
        """A gradient that doesn't come from the output's would be added once for each tile."""
        if any(map(finite_norm, self._run(None, edit_gradient=Tensor.zero_).gradients.values())):
            raise CannotTile(INJECTS_GRADIENT)

    def _check_tiles(self, whole: _SampleRun) -> None:
        """Compares two tiles with the whole sample. Gradients also show a branch that starts at zero."""
        tiles, epsilon = list(map(self._run, self._tiles)), whole.watcher.epsilon
        expect_close(whole.output, torch.cat([each.output for each in tiles]), OUTPUT_TOLERANCE, epsilon)
        # A gradient that should be zero, such as that of a bias before a softmax, is all rounding.
        noise = 8 * epsilon * max(map(finite_norm, whole.gradients.values()), default=0)
        for number in set().union(*(each.gradients for each in (whole, *tiles))):
            parts = [each.gradients[number] for each in tiles if number in each.gradients]
            if number not in whole.gradients or not parts:
                raise CannotTile(MIXES)
            joined = torch.cat(parts) if number < len(self._rows) else torch.stack(parts).sum(0)
            expect_close(whole.gradients[number], joined, GRADIENT_TOLERANCE, epsilon, noise)

    def _check_changed_token(self, whole: _SampleRun, is_exact: bool) -> None:
        """At the same shape the same kernels run, so changing one token moves no bit of another."""
        middle, epsilon = self._count // 2, whole.watcher.epsilon
        others = torch.arange(self._count, device=whole.output.device) != middle

        def change_to(new_row: Callable[[Tensor], Tensor], backward: bool = False) -> None:
            def edit(rows: Tensor) -> None:
                if rows.is_floating_point():
                    rows[middle] = new_row(rows)

            changed = self._run(None, backward, edit, edit)
            tolerance = EXACT if is_exact else OUTPUT_TOLERANCE
            expect_close(whole.output[others], changed.output[others], tolerance, epsilon)
            for number in changed.gradients.keys() & range(len(self._rows)):
                before, after = whole.gradients[number], changed.gradients[number]
                expect_close(before[others], after[others], GRADIENT_TOLERANCE, epsilon)

        if whole.watcher.makes_indices:  # One that is out of range would end a GPU's whole process.
            change_to(lambda rows: rows[0])
        else:
            # A NaN passes through a weight of zero, and an outlier through a comparison.
            change_to(lambda rows: rows[middle] * math.nan, backward=True)
            change_to(lambda rows: _outlier_for(rows[middle], rows))
        if whole.watcher.is_routed:
            # If all tokens go to the same experts, a limit on how many each takes must show.
            same = self._run(None, False, lambda rows: rows.copy_(rows[0].clone())).output
            expect_close(same[:1].expand_as(same), same, OUTPUT_TOLERANCE, epsilon)

    def _run(
        self,
        tile: slice | None,
        backward: bool = True,
        edit_input: _Edit | None = None,
        edit_gradient: _Edit | None = None,
    ) -> _SampleRun:
        """Runs one tile of the sample, or for `None` all of it in its own shape."""
        result = self._run_and_let_go(tile, backward, edit_input, edit_gradient)
        if result.watcher.tensors_escaped():
            raise CannotTile(KEEPS_SOMETHING)
        return result

    def _run_and_let_go(
        self, tile: slice | None, backward: bool, edit_input: _Edit | None, edit_gradient: _Edit | None
    ) -> _SampleRun:
        rows = [each[tile or slice(None)].clone(memory_format=torch.contiguous_format) for each in self._rows]
        if edit_input:
            for each in rows:
                edit_input(each)
        tokens = len(rows[0])
        shape = self._shape if tile is None else (*[1] * (len(self._shape) - 1), tokens)
        sample = [
            each.view(*shape, *each.shape[1:]).requires_grad_(each.is_floating_point()) for each in rows
        ]
        watcher = OperatorWatcher(sample, tokens, self._guard, self._switches, self._call.leeway)
        with watcher.forward():
            graph = self._graphs.build(self._call_module, sample)
        if not has_a_row_for_each(graph.output, shape):
            raise CannotTile(NO_ROWS)
        self._output_elements, self._output_bytes = (
            graph.output.numel() // tokens,
            graph.output.nbytes // tokens,
        )
        output = self._projector.project(graph.output.reshape(tokens, -1))
        inputs = dict(zip(self._graphs.number(graph, sample), graph.inputs, strict=True))
        if not backward:
            return _SampleRun(watcher, output, {})

        with contextlib.ExitStack() as watching:
            if tile is None and not edit_gradient:  # Watching takes time, and one backward shows enough.
                watching.enter_context(self._effects.tracing(on_draw=_refuse_draw))
                watching.enter_context(watcher.backward())
            gradients = gradients_of(graph.output, inputs, self._gradient_for(graph, tile, edit_gradient))
        for number, part in gradients.items():
            gradients[number] = self._projector.project(
                part.reshape(tokens, -1) if number < len(rows) else part
            )
        return _SampleRun(watcher, output, gradients)

    def _gradient_for(self, graph: TileGraph, tile: slice | None, edit: _Edit | None) -> Tensor:
        """Each run gets a new one, since Liger's norms write into the gradient that they are given."""
        direction = self._projector.direction(self._output_elements)
        gradient = (self._token_weights[tile or slice(None), None] * direction).to(graph.output.dtype)
        if edit:
            edit(gradient)
        return gradient.view(graph.output.shape)

    def _call_module(self, sample: Sequence[Tensor]) -> object:
        is_first, self._has_run = not self._has_run, True
        with self._effects.tracing(on_draw=_refuse_draw) if is_first else contextlib.nullcontext():
            return self._call.run(self._forward, sample)


def _first_tile_of(shape: Sequence[int]) -> int:
    """Returns about a third of a sample's tokens. It ends within a row, or positions wouldn't show."""
    count = math.prod(shape)
    aligned = count // 3 // ALIGNMENT * ALIGNMENT
    return aligned if aligned % shape[-1] else count // 3 + 1


def _are_same_bits(first: Tensor, second: Tensor) -> bool:
    return first.is_meta or torch.equal(first.view(torch.int32), second.view(torch.int32))


def _outlier_for(values: Tensor, tensor: Tensor) -> Tensor:
    """Returns values in place of these that are far larger than any in the tensor."""
    return values.sign().add(0.5) * tensor.abs().max() * _OUTLIER


def _refuse_draw() -> None:
    raise CannotTile(DRAWS_NUMBERS)
