"""Proves on a sample of a call's own tokens that a module treats each token alone."""

import contextlib
import math
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from offload._torch.dispatch import dispatch_modes_off
from offload.model.state import ModuleState, TensorValues
from offload.model.wrapping import Forward
from offload.tiling.effects import DRAWS_NUMBERS, KEEPS_SOMETHING, Effects, Variables, settings_in
from offload.tiling.graphs import CannotTile, TileGraph, TileGraphs, gradients_of, running_tiles
from offload.tiling.indices import INDEXES_TOKENS, IndexGuard, wrapped_around
from offload.tiling.switches import switch_values
from offload.tiling.tiles import NO_ROWS, has_a_row_for_each
from offload.tiling.tokens import TokenCall
from offload.tiling.trial import MIXES, Trial

# Relative to a result's norm: in float32 and above, and in half precision. A gradient gets more, since
# rounding can put a ReLU's input on the other side of zero.
_OUTPUT_TOLERANCE, _GRADIENT_TOLERANCE = (1e-3, 0.03), (1e-2, 0.1)
_OUTLIER = 100.0

INJECTS_GRADIENT = "it adds a gradient of its own in backward, such as that of an auxiliary loss"


_Edit = Callable[[Tensor], object]


class Verdict(NamedTuple):
    obstacle: str | None
    """It completes "not tiled, because"."""
    saved_per_token: float = 0
    """Bytes that the module saves beyond its input and weights."""
    temporaries_per_token: float = 0
    """Bytes that it allocates besides its output."""
    output_per_token: int = 0
    """Elements."""
    has_dropout: bool = False
    is_exact: bool = False
    stands_in: bool = False
    rebound: frozenset[int] = frozenset()
    settings_after: int | None = None
    """If it sets itself up in a first call, whatever the tokens: its settings after that."""
    switches: tuple[weakref.ref[Tensor], ...] = ()
    """The small tensors that it has read, wherever it found them."""
    switch_values: tuple[str, ...] = ()

    def still_holds(self) -> bool:
        """Whether no switch has been changed in place since the probe."""
        alive = [(ref(), values) for ref, values in zip(self.switches, self.switch_values, strict=True)]
        return all(each is None or switch_values([each]) == (values,) for each, values in alive)


def probe(
    forward: Forward,
    call: TokenCall,
    box: Sequence[int],
    state: ModuleState,
    variables: Variables,
    compares: bool,
) -> Verdict:
    """Tries the module on a corner of the tokens that has the shape `box`. It leaves no trace.

    Without `compares` it only watches the operators, which gives the bytes and proves nothing.
    """
    if not all(isinstance(each, torch.Generator) for each in state.generators):
        return Verdict(DRAWS_NUMBERS)
    effects, is_out_of_memory = Effects(state, variables), False
    try:
        # No generator needs rewinding, since a trial lets nothing draw from one.
        with (
            dispatch_modes_off(),  # Whoever counts or times operators shouldn't see these.
            TensorValues(state.small_buffers).rewound(),
            torch.autograd.set_detect_anomaly(False),
            running_tiles(),
        ):
            return _Probe(forward, call, box, state, variables, effects).run(compares)
    except CannotTile as obstacle:
        return Verdict(str(obstacle))
    except Exception as error:  # Any module's code, on a shape that it may never have met.
        is_out_of_memory = _is_out_of_memory(error)
        if is_out_of_memory:
            raise
        return Verdict("it needs inputs of one particular shape")
    finally:
        # The program's own call fails with that error, and a failed call doesn't take back what it did.
        effects.undo(outside=not is_out_of_memory)


class _Result(NamedTuple):
    """Tensors are projected along their last dimension, so that two runs needn't fit in memory together."""

    trial: Trial
    output: Tensor
    """A number for each token."""
    gradients: dict[int, Tensor]
    """The same for the tokens' tensors, and a number for each row of the captured ones."""


class _Probe:
    def __init__(
        self,
        forward: Forward,
        call: TokenCall,
        box: Sequence[int],
        state: ModuleState,
        variables: Variables,
        effects: Effects,
    ) -> None:
        self._forward = forward
        self._call = call
        self._box = tuple(box)
        self._state = state
        self._variables = variables
        self._effects = effects
        self._count = math.prod(box)
        corner = tuple(map(slice, box))
        self._split = self._count // 3 + 1
        shortest = max(1, min(self._split, self._count - self._split))
        self._rows = [
            wrapped_around(each.detach()[corner].flatten(0, len(box) - 1), shortest) for each in call.tensors
        ]
        self._guard = IndexGuard(shortest, call.count, [*state.weights, *state.buffers, self._rows[0][0]])
        self._device = self._rows[0].device
        self._graphs = TileGraphs(stands_in=True)
        self._has_run = False
        self._directions: dict[int, Tensor] = {}
        self._token_weights = self._direction(self._count + 1)[1:].float()

    def run(self, compares: bool) -> Verdict:
        if self._call.has_length_argument():
            raise CannotTile(INDEXES_TOKENS)
        for tensor in (*self._call.shared_tensors(), *self._state.buffers):
            self._guard.check(tensor)
        # A kernel tunes itself at its first launch, so that launch gets the whole sample. Tuning allocates
        # memory, so the first run at each length isn't measured.
        # These runs have no backward: it could free the graph of something that the module has kept.
        split = self._split
        self._run(None, backward=False)
        settings = settings_in(self._state.containers) if self._effects.any() else None
        self._effects.undo()
        self._run(slice(0, split), backward=False)
        if settings is not None and settings != settings_in(self._state.containers):
            raise CannotTile(KEEPS_SOMETHING)
        short = self._run(slice(0, split), backward=False)
        whole = self._run(None, backward=compares)
        self._check_sizes(short.trial, whole.trial)
        if compares:
            later = Effects(self._state, self._variables)
            self._check_zero_gradient()
            self._check_split(whole, split)
            self._check_changed_tokens(whole)
            if later.any():
                raise CannotTile(KEEPS_SOMETHING)
        more, trial = max(1, self._count - split), whole.trial
        return Verdict(
            None,
            saved_per_token=max(0, trial.saved_bytes - short.trial.saved_bytes) / more,
            temporaries_per_token=max(
                0, (trial.made_bytes - short.trial.made_bytes) / more - self._output_bytes
            ),
            output_per_token=self._output_elements,
            has_dropout=trial.has_dropout,
            is_exact=self._is_exact(trial),
            stands_in=not all(each.is_leaf for each in self._graphs.captured),
            rebound=frozenset(trial.rebound),
            settings_after=settings,
            switches=tuple(map(weakref.ref, trial.switches.values())),
            switch_values=switch_values(trial.switches.values()),
        )

    def _check_sizes(self, short: Trial, whole: Trial) -> None:
        """Each result is either of one size, or of one size for each token.

        This sees what no values could: a shift that reaches further than the sample, or positions that
        only matter beyond it.
        """
        if self._call.has_indices:
            return
        scaled = {size * whole.tokens / short.tokens for size in short.sizes}
        if not whole.sizes <= short.sizes | scaled or whole.position_counts != short.position_counts:
            raise CannotTile(MIXES)
        # A mean or a maximum over the tokens counts even while a switch keeps it from the output.
        if not whole.sizes_from_tokens <= {
            size * whole.tokens / short.tokens for size in short.sizes_from_tokens
        }:
            raise CannotTile(MIXES)

    def _check_zero_gradient(self) -> None:
        """A gradient that doesn't come from the output's would be added once for each tile."""
        gradients = self._run(None, edit_gradient=Tensor.zero_).gradients
        if any(each.nan_to_num(0, 0, 0).any() for each in gradients.values()):
            raise CannotTile(INJECTS_GRADIENT)

    def _check_split(self, whole: _Result, split: int) -> None:
        """Gradients too, since a branch that starts at zero hides nothing from them."""
        pieces = [self._run(place) for place in (slice(0, split), slice(split, self._count))]
        self._expect_close(whole.output, torch.cat([each.output for each in pieces]), whole.trial)
        norms = [float(each.nan_to_num(0, 0, 0).norm()) for each in whole.gradients.values()]
        # A gradient that should be zero, such as that of a bias before a softmax, is all rounding.
        noise = 8 * whole.trial.rounding * max(norms, default=0)
        for number in set().union(*(each.gradients for each in (whole, *pieces))):
            parts = [each.gradients[number] for each in pieces if number in each.gradients]
            if number not in whole.gradients or not parts:
                raise CannotTile(MIXES)
            joined = torch.cat(parts) if number < len(self._rows) else torch.stack(parts).sum(0)
            self._expect_close(whole.gradients[number], joined, whole.trial, _GRADIENT_TOLERANCE, noise)

    def _check_changed_tokens(self, whole: _Result) -> None:
        """At the same shape the same kernels run, so changing one token moves no bit of another."""
        middle = self._count // 2
        others = torch.arange(self._count, device=self._device) != middle

        def change(how: Callable[[Tensor], Tensor], backward: bool) -> None:
            def edit(rows: Tensor) -> None:
                if rows.is_floating_point():
                    rows[middle] = how(rows)

            changed = self._run(None, backward, edit, edit)
            pairs = [(whole.output, changed.output)]
            pairs += [
                (whole.gradients[n], each) for n, each in changed.gradients.items() if n < len(self._rows)
            ]
            for position, (before, after) in enumerate(pairs):
                tolerance = _GRADIENT_TOLERANCE if position else _OUTPUT_TOLERANCE
                is_exact = position == 0 and self._is_exact(whole.trial)
                self._expect_close(
                    before[others], after[others], whole.trial, (0, 0) if is_exact else tolerance
                )

        if whole.trial.makes_indices:  # One that is out of range would end a GPU's whole process.
            change(lambda rows: rows[0], backward=False)
        else:
            # A NaN passes through a weight of zero, and an outlier through a comparison.
            change(lambda rows: rows[middle] * math.nan, backward=True)
            change(lambda rows: rows[middle].sign().add(0.5) * rows.abs().max() * _OUTLIER, backward=False)
        if self._call.has_indices:
            # If all tokens go to the same experts, a limit on how many each takes must show.
            same = self._run(None, False, lambda rows: rows.copy_(rows[0].clone())).output
            self._expect_close(same[:1].expand_as(same), same, whole.trial)

    def _expect_close(
        self,
        expected: Tensor,
        actual: Tensor,
        trial: Trial,
        tolerances: tuple[float, float] = _OUTPUT_TOLERANCE,
        noise: float = 0,
    ) -> None:
        # Gradient scaling lets a step with infinities go by. They must only be in the same places.
        if expected.shape != actual.shape or not torch.equal(expected.isfinite(), actual.isfinite()):
            raise CannotTile(MIXES)
        expected, actual = expected.nan_to_num(0, 0, 0), actual.nan_to_num(0, 0, 0)
        tolerance = tolerances[trial.rounding > torch.finfo(torch.float32).eps]
        if not (expected - actual).norm() <= tolerance * expected.norm() + noise:
            raise CannotTile(MIXES)

    def _run(
        self,
        place: slice | None,
        backward: bool = True,
        edit: _Edit | None = None,
        edit_gradient: _Edit | None = None,
    ) -> _Result:
        """A tile of the sample, or for `None` all of it in its own shape."""
        result = self._run_and_let_go(place, backward, edit, edit_gradient)
        if result.trial.let_tensors_out():
            raise CannotTile(KEEPS_SOMETHING)
        return result

    def _run_and_let_go(
        self, place: slice | None, backward: bool, edit: _Edit | None, edit_gradient: _Edit | None
    ) -> _Result:
        rows = [
            each[place or slice(None)].clone(memory_format=torch.contiguous_format) for each in self._rows
        ]
        for each in rows if edit else ():
            edit(each)  # type: ignore[misc]
        tokens, rank = len(rows[0]), len(self._box)
        shape = self._box if place is None else (*[1] * (rank - 1), tokens)
        sample = [
            each.view(*shape, *each.shape[1:]).requires_grad_(each.is_floating_point()) for each in rows
        ]
        trial = Trial(sample, tokens, self._call.has_indices, self._guard)
        graph: TileGraph = trial.forward(lambda: self._graphs.build(self._call_module, sample))
        if not has_a_row_for_each(graph.output, shape):
            raise CannotTile(NO_ROWS)
        ends = dict(zip(self._graphs.number(graph, sample), graph.ends, strict=True))
        output = graph.output.detach()
        self._output_elements, self._output_bytes = output.numel() // tokens, output.nbytes // tokens
        projected = self._project(output.reshape(tokens, -1))
        gradients: dict[int, Tensor] = {}
        if backward:
            weights, direction = (
                self._token_weights[place or slice(None)],
                self._direction(self._output_elements),
            )

            def differentiate() -> dict[int, Tensor]:
                # A new gradient for each run, since Liger's norms write theirs into it.
                gradient = (weights[:, None] * direction).to(output.dtype)
                if edit_gradient:
                    edit_gradient(gradient)
                return gradients_of(graph.output, ends, gradient.view(output.shape))

            # Watching takes time, and one backward shows what it writes to.
            if place is None and not edit_gradient:
                with self._effects.finding_variables():
                    gradients = trial.backward(differentiate)
            else:
                gradients = differentiate()
        for number, part in gradients.items():
            gradients[number] = self._project(part.reshape(tokens, -1) if number < len(sample) else part)
        return _Result(trial, projected, gradients)

    def _call_module(self, sample: Sequence[Tensor]) -> object:
        is_first, self._has_run = not self._has_run, True
        with self._effects.finding_variables() if is_first else contextlib.nullcontext():
            return self._call.run(self._forward, sample)

    def _project(self, tensor: Tensor) -> Tensor:
        matrix: Tensor = torch.atleast_2d(tensor.to_dense().real).flatten(0, -2)
        direction = self._direction(matrix.shape[1])
        if matrix.is_meta:
            return direction
        with torch.autocast(self._device.type, enabled=False):
            return matrix.float() @ direction

    def _direction(self, length: int) -> Tensor:
        if length not in self._directions:
            generator = torch.Generator().manual_seed(length)
            values = torch.randn(length, generator=generator, device="cpu", dtype=torch.float32)
            self._directions[length] = values.to(self._device)
        return self._directions[length]

    def _is_exact(self, trial: Trial) -> bool:
        return self._device.type == "cpu" and not trial.may_round_differently


def _is_out_of_memory(error: Exception) -> bool:
    """The CPU's allocator and cuBLAS raise a bare RuntimeError."""
    words = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        each in str(error) for each in words
    )
