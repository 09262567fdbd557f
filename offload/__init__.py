"""Move PyTorch's saved activations to NVMe and back, with the same gradients bit for bit."""

from offload.attach import Attachment, attach
from offload.autograd.report import Report
from offload.errors import OffloadError, OffloadWarning
from offload.offloader import Offloader, to_ssd
from offload.planning import Plan, plan
from offload.stats import Stats
from offload.verify import Verification, verify

__all__ = [
    "Attachment",
    "OffloadError",
    "OffloadWarning",
    "Offloader",
    "Plan",
    "Report",
    "Stats",
    "Verification",
    "attach",
    "plan",
    "to_ssd",
    "verify",
]
