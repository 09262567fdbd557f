"""Lets a probe run a module without leaving a trace, and compare two runs in little memory."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from offload._torch.dispatch import dispatch_modes_off
from offload.model.compilation import uncompiled
from offload.model.side_effects import SideEffects
from offload.model.state import ModuleState
from offload.model.tensor_values import TensorValues
from offload.model.variables import NamedVariables
from offload.tiling.graphs import running_tiles
from offload.tiling.obstacles import DRAWS_NUMBERS, MIXES, NEEDS_ONE_SHAPE, CannotTile

Tolerance = tuple[float, float]
"""A share of a result's norm: one for float32 and above, and one for half precision."""

EXACT: Tolerance = (0, 0)
OUTPUT_TOLERANCE: Tolerance = (1e-3, 0.03)
GRADIENT_TOLERANCE: Tolerance = (1e-2, 0.1)
"""It is wider, since rounding can put a ReLU's input on the other side of zero."""

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "ALLOC_FAILED")


@contextlib.contextmanager
def leaving_no_trace(state: ModuleState, variables: NamedVariables) -> Iterator[SideEffects]:
    """Undoes what the block does to the module's state, and turns the module's errors into CannotTile."""
    if not all(isinstance(each, torch.Generator) for each in state.generators):
        raise CannotTile(DRAWS_NUMBERS)
    effects, is_out_of_memory = SideEffects(state, variables), False
    try:
        # No generator needs rewinding, since `OperatorWatcher` lets nothing draw from one.
        with (
            dispatch_modes_off(),  # Whoever counts or times operators shouldn't see these.
            TensorValues(state.small_buffers).rewound(),
            torch.autograd.set_detect_anomaly(False),
            running_tiles(),
            uncompiled(),
        ):
            yield effects
    except CannotTile:
        raise
    except Exception as error:  # This is any module's code, on a shape that it may never have met.
        # The CPU's allocator and cuBLAS raise a bare RuntimeError.
        is_out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
            each in str(error) for each in _OUT_OF_MEMORY
        )
        if is_out_of_memory:
            raise
        raise CannotTile(NEEDS_ONE_SHAPE) from error
    finally:
        # The program's own call fails with that error, and a failed call doesn't take back what it did.
        effects.undo(outside=not is_out_of_memory)


class Projector:
    """Reduces each row of a tensor to one number, so that two runs needn't fit in memory together."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._directions: dict[int, Tensor] = {}

    def direction(self, length: int) -> Tensor:
        """Returns a random vector, which is always the same for one length."""
        if length not in self._directions:
            generator = torch.Generator().manual_seed(length)
            values = torch.randn(length, generator=generator, device="cpu", dtype=torch.float32)
            self._directions[length] = values.to(self._device)
        return self._directions[length]

    def project(self, tensor: Tensor) -> Tensor:
        matrix: Tensor = torch.atleast_2d(tensor.detach().to_dense().real).flatten(0, -2)
        direction = self.direction(matrix.shape[1])
        if matrix.is_meta:
            return direction
        with torch.autocast(self._device.type, enabled=False):
            return matrix.float() @ direction


def expect_close(
    expected: Tensor, actual: Tensor, tolerance: Tolerance, epsilon: float, noise: float = 0
) -> None:
    """Raises CannotTile if they differ. `epsilon` is that of the coarsest type that they were computed in."""
    # Gradient scaling lets a step with infinities go by. They must only be in the same places.
    if expected.shape != actual.shape or not torch.equal(expected.isfinite(), actual.isfinite()):
        raise CannotTile(MIXES)
    share = tolerance[epsilon > torch.finfo(torch.float32).eps]
    if not finite_norm(finite(expected) - finite(actual)) <= share * finite_norm(expected) + noise:
        raise CannotTile(MIXES)


def finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0)


def finite_norm(tensor: Tensor) -> float:
    return float(finite(tensor).norm())
