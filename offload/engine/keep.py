"""How much a scheduler may hold in memory: a fixed `keep`, or `keep="auto"`."""

from offload.engine.devices import Device
from offload.engine.policy import Policy

# Left free for what can't be foreseen or offloaded: the loss head, gradients, temporaries.
_MARGIN_SHARE = 0.2

# Measuring is too slow for every hook. It is repeated before the margin can be used up, and between steps.
_MEASUREMENTS_PER_MARGIN = 16
_MAX_AGE_SECONDS = 0.1


class Budget:
    """A fixed `keep`. Subclasses change the policy's limits as the step goes on."""

    def __init__(self, keep: int = 0) -> None:
        self.keep = keep

    def adjust(self, policy: Policy, nbytes: int) -> None:
        """A block of `nbytes` is about to be saved, or to be used by backward."""


class AutoKeep(Budget):
    """Follows the device's free memory."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device
        self._bytes_until_stale = 0
        self._stale_at = 0.0

    def adjust(self, policy: Policy, nbytes: int) -> None:
        self._bytes_until_stale -= nbytes
        if self._bytes_until_stale <= 0 or self._device.clock() >= self._stale_at:
            memory = self._device.memory()
            margin = int(memory.total * _MARGIN_SHARE)
            policy.keep = max(0, policy.resident_bytes + memory.free - margin)
            self._bytes_until_stale = margin // _MEASUREMENTS_PER_MARGIN
            self._stale_at = self._device.clock() + _MAX_AGE_SECONDS
