"""Leaves room under the target for the gaps in a CPU's heap.

A step that fills its room with tensors needs more than that from the heap. It then stays under the target
only by handing freed pages back to the system. Faulting them in again has cost a fifth of a step's time,
which is far more than keeping fewer activations costs.
"""

# These shares of the spare room are left free in turn, until the heap is no longer trimmed. A hybrid's gaps
# can take more than its tensors. If no share helps, the target is too tight, and the room is used in full.
_SHARES = (0, 1 / 8, 3 / 8, 3 / 4, 0)
# One step with a trim may be chance. From the second in a row on, each moves to the next share.
_STEPS_TO_BE_SURE = 2


class Fragmentation:
    def __init__(self) -> None:
        self._attempt = self._steps_with_trims = 0
        self._was_trimmed = False

    @property
    def share(self) -> float:
        """The share that is to be left free, of the room that the most frugal step doesn't need."""
        return _SHARES[self._attempt]

    def heap_trimmed(self) -> None:
        self._was_trimmed = True

    def step_ended(self) -> bool:
        """Returns whether the share has changed."""
        self._steps_with_trims = self._steps_with_trims + 1 if self._was_trimmed else 0
        self._was_trimmed = False
        moves_on = self._steps_with_trims >= _STEPS_TO_BE_SURE and self._attempt < len(_SHARES) - 1
        self._attempt += moves_on
        return moves_on
