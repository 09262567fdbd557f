"""How fast the drives deliver streamed weights."""


class ReadSpeed:
    """Measures the drives while they read weights. Time in which reads overlap counts once."""

    def __init__(self) -> None:
        self._nbytes, self._seconds, self._last_end = 0, 0.0, 0.0

    def add(self, nbytes: int, began: float, ended: float) -> None:
        self._nbytes += nbytes
        self._seconds += max(0.0, ended - max(began, self._last_end))
        self._last_end = max(self._last_end, ended)

    def seconds_for(self, nbytes: int) -> float:
        return nbytes * self._seconds / max(1, self._nbytes)
