"""Learns from stalls how much of the drives' measured speed the tuner can count on.

A step that waits for the drives lowers the estimate, so that later steps recompute more and write less. The
cause may pass, as when another job was writing a checkpoint, so a few calm steps raise the estimate again.
"""

_BACK_OFF = 0.7
_LEAST_SHARE = 0.01
# The estimate rises after this many calm steps. Each rise that brings the stalls back doubles the wait.
_FEWEST_CALM_STEPS, _MOST_CALM_STEPS = 4, 256


class DriveTrust:
    def __init__(self, measured_speed: float) -> None:
        self._measured_speed, self._share = measured_speed, 1.0
        self._calm_steps, self._patience = 0, _FEWEST_CALM_STEPS
        self._has_risen = False

    @property
    def speed(self) -> float:
        """The bytes a second to count on."""
        return self._measured_speed * self._share

    def step_stalled(self) -> None:
        if self._has_risen:
            self._patience = min(2 * self._patience, _MOST_CALM_STEPS)
        self._share, self._calm_steps, self._has_risen = max(_LEAST_SHARE, self._share * _BACK_OFF), 0, False

    def step_was_calm(self, measured_speed: float) -> None:
        self._calm_steps += 1
        if self._calm_steps < self._patience:
            return
        if self._has_risen:  # The last rise has held.
            self._patience = _FEWEST_CALM_STEPS
        self._share, self._calm_steps, self._has_risen = min(1.0, self._share / _BACK_OFF), 0, True
        self._measured_speed = measured_speed
