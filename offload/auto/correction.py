"""Learns what a step needs beyond its prediction, as for DPO's second forward or a loss of the program's."""

from offload.auto.needs import StepNeeds

# Work on whole logits may take up to this many times as much as the cross-entropy that is predicted.
_MOST_WITH_LOGITS = 4


class Correction:
    """It grows only after a step that kept nothing, and still went over the target."""

    def __init__(self) -> None:
        self._always = self._with_whole_logits = 0
        self._predicted_peak = self._logits_need = 0

    def added_to(self, needs: StepNeeds) -> StepNeeds:
        return needs._replace(extra=self._always, extra_with_whole_logits=self._with_whole_logits)

    def predicted(self, peak: int, logits_need: int) -> None:
        """Notes a prediction for the running step. `logits_need` is that of whole logits, if it has any."""
        self._predicted_peak = max(self._predicted_peak, peak)
        self._logits_need = max(self._logits_need, logits_need)

    def observed(self, peak: int) -> None:
        """Blames the difference on whole logits if they could explain it, since tiles would then end it."""
        missed = max(0, peak - self._predicted_peak)
        if missed <= _MOST_WITH_LOGITS * self._logits_need:
            self._with_whole_logits += missed
        else:
            self._always += missed
        self._predicted_peak = self._logits_need = 0
