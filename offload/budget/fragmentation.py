"""Leaves room under the target for the gaps in a CPU's heap.

A step that fills its room with tensors needs more than that from the heap. It then stays under the target
only by handing freed pages back to the system. Faulting them in again has cost a fifth of a step's time,
which is far more than keeping fewer activations costs.
"""

# These shares of the room are left free in turn, until the heap is no longer trimmed. If a quarter doesn't
# help, the target is too tight for any share, and the room is used in full again.
_SHARES = (0, 1 / 8, 1 / 4, 0)
# The heap takes a step to settle after any change.
_STEPS_TO_BE_SURE = 2


class Fragmentation:
    def __init__(self) -> None:
        self._attempt = self._steps_with_trims = 0
        self._was_trimmed = False

    @property
    def share(self) -> float:
        """The share of the room that is to be left free."""
        return _SHARES[self._attempt]

    def heap_trimmed(self) -> None:
        self._was_trimmed = True

    def step_ended(self) -> None:
        self._steps_with_trims = self._steps_with_trims + 1 if self._was_trimmed else 0
        self._was_trimmed = False
        if self._steps_with_trims == _STEPS_TO_BE_SURE:
            self._attempt, self._steps_with_trims = min(self._attempt + 1, len(_SHARES) - 1), 0
