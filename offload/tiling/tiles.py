"""Runs a token-wise computation a tile of tokens at a time, in forward and in backward."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from offload._torch import (
    Operator,
    intercepted_by,
    is_plain,
    is_sole_user,
    keeps_graph,
    own_parameters,
    retyped,
    version_of,
)
from offload.autograd.saved import modified_in_place
from offload.model.calls import in_tile
from offload.model.generators import RandomState, torch_generators
from offload.model.saving import SavedTensors

Compute = Callable[[Tensor, slice], Tensor]
"""From a tile of rows, and their place among all rows, to the result's rows."""

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class ModuleSnapshot:
    """A module's weights, mode and autocast settings, as they are at its call."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._training = {part: part.training for part in module.modules()}
        self._places = [
            (part, name, weight)
            for part in self._training
            for name, weight in own_parameters(part).items()
            if weight is not None
        ]
        self.weights = list({id(weight): weight for _, _, weight in self._places}.values())
        self.trained = [weight for weight in self.weights if weight.requires_grad]
        self._versions = [version_of(weight) for weight in self.trained]
        self._autocast = None
        if device.type != "meta":
            self._autocast = (
                device.type,
                torch.get_autocast_dtype(device.type),
                torch.is_autocast_enabled(device.type),
            )

    @property
    def autocasts(self) -> bool:
        return self._autocast is not None and self._autocast[2]

    def is_intact(self) -> bool:
        """Whether the weights are unchanged, and haven't been sharded again."""
        has_memory = all(weight.untyped_storage().nbytes() for weight in filter(is_plain, self.weights))
        return has_memory and self._versions == [version_of(weight) for weight in self.trained]

    def check_unchanged(self) -> None:
        for weight, version in zip(self.trained, self._versions, strict=True):
            if version_of(weight) != version:
                raise modified_in_place(f"{weight.type()} {list(weight.shape)}", weight, version)

    @contextlib.contextmanager
    def applied(self, values: Sequence[Tensor] | None = None) -> Iterator[list[Tensor]]:
        """Yields stand-ins for the trained weights, so that their hooks fire once, and not for each tile."""
        stand_ins = {}
        for weight, value in zip(self.trained, values or self.trained, strict=True):
            stand_ins[id(weight)] = retyped(value, type(weight)).requires_grad_()
            stand_ins[id(weight)].__dict__ = weight.__dict__
        present = [own_parameters(part)[name] for part, name, _ in self._places]
        modes = {part: part.training for part in self._training}
        was_in_tile, in_tile.active = in_tile.active, True
        try:
            for part, name, weight in self._places:
                own_parameters(part)[name] = stand_ins.get(id(weight), weight)
            for part, training in self._training.items():
                part.training = training
            # Autocast's cache would keep a copy of each weight that is cut off from the graph.
            with (
                torch.autocast(*self._autocast, cache_enabled=False)
                if self._autocast
                else contextlib.nullcontext()
            ):
                yield list(stand_ins.values())
        finally:
            in_tile.active = was_in_tile
            for (part, name, _), weight in zip(self._places, present, strict=True):
                own_parameters(part)[name] = weight
            for part, training in modes.items():
                part.training = training


class TiledComputation:
    """`compute` may use the weights in `module`, and must treat each row alone."""

    def __init__(self, compute: Compute, module: ModuleSnapshot, tile: int) -> None:
        self._compute = compute
        self._module = module
        self._tile = tile
        self._saves_per_tile: int | None = None

    def apply(self, hidden: Tensor, placeholder: Callable[[], Tensor] | None = None) -> Tensor:
        """Saves only `hidden`. With `placeholder`, forward computes nothing, and returns its result."""
        # Before the computation, so that a checkpoint's second run can stop short of it.
        self._saved: SavedTensors | None = SavedTensors(hidden)
        self._random_state = RandomState(torch_generators([hidden.device]))
        result: Tensor = _Tiled.apply(self, placeholder, hidden, *self._module.trained)
        return result

    def forward(self, hidden: Tensor, weights: Sequence[Tensor] | None = None) -> Tensor:
        rows = hidden.detach().reshape(-1, hidden.shape[-1])
        output = None
        with torch.no_grad(), self._module.applied(weights):
            for place in self._places(len(rows)):
                part = self._compute(rows[place], place)
                if output is None:
                    output = part.new_empty(*hidden.shape[:-1], part.shape[-1])
                output.view(len(rows), -1)[place] = part
        assert output is not None
        return output

    def backward(self, gradient: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
        if self._saved is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True."
            )
        self._module.check_unchanged()
        (hidden,) = self._saved.get()
        if not keeps_graph():
            self._saved = None
        shape, gradient = hidden.shape, gradient.reshape(-1, gradient.shape[-1])
        rows = hidden.reshape(-1, shape[-1]).data  # Unlike a view, this doesn't hold `hidden`.
        del hidden
        # Each tile of the input is dead once it has been used, so its gradient can take its place.
        input_gradient = None
        if needed[0]:
            input_gradient = rows.data if is_sole_user(rows) else torch.empty_like(rows)
        sums: dict[int, Tensor] = {}
        with self._random_state.rewound(), self._module.applied() as weights:
            for place in self._places(len(rows)):
                tile = rows[place].requires_grad_(needed[0])
                wanted = {index: each for index, each in enumerate([tile, *weights]) if needed[index]}
                output = self._compute_with_graph(tile, place)
                with (
                    torch.autocast(rows.device.type, enabled=False)
                    if not rows.is_meta
                    else contextlib.nullcontext()
                ):
                    parts = torch.autograd.grad(
                        output, list(wanted.values()), gradient[place], allow_unused=True
                    )
                for index, part in zip(wanted, parts, strict=True):
                    if index == 0 and input_gradient is not None:
                        input_gradient[place] = 0 if part is None else part
                    elif part is not None and index in sums:
                        sums[index] += part
                    elif part is not None:
                        # In bfloat16, a sum over a hundred tiles would lose most of its digits.
                        sums[index] = part.to(torch.promote_types(part.dtype, torch.float32), copy=True)
                del output, parts
        weight_gradients = [
            sums.pop(index).to(weight.dtype) if index in sums else None
            for index, weight in enumerate(weights, 1)
        ]
        return [None if input_gradient is None else input_gradient.view(shape), *weight_gradients]

    def _compute_with_graph(self, tile: Tensor, place: slice) -> Tensor:
        """Backward needs only what is saved, so from the second tile on, later products are skipped."""
        saves, skipped = 0, False

        def count(tensor: Tensor) -> Tensor:
            nonlocal saves
            saves += 1
            return tensor.detach()

        def run(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            nonlocal skipped
            if operator in _PRODUCTS and saves == self._saves_per_tile:
                skipped = True
                return args[-1].new_empty(len(args[-2]), args[-1].shape[1])
            return operator(*args, **kwargs)

        # These hooks also keep a tile's tensors from the offloader's.
        with (
            torch.enable_grad(),
            saved_tensors_hooks(count, lambda tensor: tensor),
            intercepted_by(run, True),
        ):
            output = self._compute(tile, place)
        if skipped and saves != self._saves_per_tile:
            raise RuntimeError(
                "A tiled module saved more for one tile than for another. Train with tile=False."
            )
        self._saves_per_tile = saves
        return output

    def _places(self, rows: int) -> Iterable[slice]:
        return in_tile.visit([slice(start, start + self._tile) for start in range(0, rows, self._tile)])


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, computation: TiledComputation, placeholder: Any, hidden: Tensor, *_: Tensor) -> Any:
        ctx.computation = computation
        return placeholder() if placeholder else computation.forward(hidden)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.computation.backward(gradient, ctx.needs_input_grad[2:])
