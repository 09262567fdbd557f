"""Frees a first run's large extra outputs, such as attention weights, while the layer is rehearsed.

The rehearsal makes them again, and holding both would take more memory than checkpointing does. Each tensor
keeps its place in the graph and its version counter, and only its data goes and comes back.
"""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from offload._torch.dispatch import never_compiled, swapping_data, unobserved
from offload._torch.tensors import as_dense, holders_of, is_sole_user
from offload.autograd.geometry import Geometry
from offload.model.checkable import is_checkable
from offload.model.checksums import Checksums, differing_keys


class DroppedOutputs:
    """Takes only tensors that nothing but the output holds, since they stay empty if the rehearsal fails."""

    def __init__(self, output: Any) -> None:
        self._tensors = {position: output[position] for position in _positions_to_drop(output)}
        self._geometries = {position: Geometry.of(tensor) for position, tensor in self._tensors.items()}
        self._checksums = _checksums_of(self._tensors)
        self.sizes = [tensor.nbytes for tensor in self._tensors.values()]
        for tensor in self._tensors.values():
            with unobserved():
                nothing = tensor.new_empty(0)
            with swapping_data():
                tensor.data = nothing

    def refill_from(self, rehearsed: Any) -> bool:
        """Gives them the data of the rehearsal's output. Returns False unless that has the same bits."""
        if not self._tensors:
            return True
        outputs = dict(enumerate(rehearsed)) if isinstance(rehearsed, tuple) else {}
        twins = {
            position: twin
            for position, geometry in self._geometries.items()
            if _is_dense(twin := outputs.get(position)) and Geometry.of(twin) == geometry
        }
        if len(twins) < len(self._tensors) or any(differing_keys([(self._checksums, _checksums_of(twins))])):
            return False
        with swapping_data():
            for position, twin in twins.items():
                self._tensors[position].data = twin.detach()
        return True


def unshared(output: Any) -> Any:
    """Returns a copy of a plain tuple, which must take the original's place before outputs are dropped.

    If the layer has kept the original, its tensors then have a second holder, and so are left alone.
    """
    return (*output,) if type(output) is tuple else output


@never_compiled
def _positions_to_drop(output: Any) -> list[int]:
    """Returns where the output has a tensor that is larger than the hidden state, and is nowhere else."""
    if not (type(output) is tuple and len(output) > 1 and _is_dense(output[0])):
        return []
    # No variable here names a tensor, since that would count as one more holder.
    with unobserved():
        held_once = (torch.empty(0, device="cpu"),)
    return [
        position
        for position in range(1, len(output))
        if _is_dense(output[position])
        and output[position].nbytes > output[0].nbytes
        and is_sole_user(output[position])
        and holders_of(output[position]) == holders_of(held_once[0])
    ]


def _is_dense(value: Any) -> TypeGuard[Tensor]:
    return type(value) is Tensor and as_dense(value) is not None and is_checkable(value)


def _checksums_of(tensors: dict[int, Tensor]) -> Checksums:
    checksums = Checksums(exact=True)
    checksums.add(list(tensors.items()), in_full=True)
    return checksums.finish()
