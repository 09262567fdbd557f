"""Move PyTorch's saved activations to NVMe and back, with the same gradients bit for bit."""

from offload.errors import OffloadError, OffloadWarning
from offload.offloader import Offloader, to_ssd
from offload.stats import Stats

__all__ = ["OffloadError", "OffloadWarning", "Offloader", "Stats", "to_ssd"]
