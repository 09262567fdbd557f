"""Move PyTorch's saved activations to NVMe and back, with the same gradients bit for bit."""

from offload import migrations
from offload.api.attachment import Attachment, attach
from offload.api.loading import load_to_ssd
from offload.api.loss import ordinary_logits, tiled_loss
from offload.api.offloader import Offloader, to_ssd
from offload.api.verification import Verification, verify
from offload.errors import ConfigError, OffloadError, OffloadWarning
from offload.planning import Plan, plan
from offload.report.report import Report
from offload.stats import Stats

migrations.register_format_1_names()

__all__ = [
    "Attachment",
    "ConfigError",
    "OffloadError",
    "OffloadWarning",
    "Offloader",
    "Plan",
    "Report",
    "Stats",
    "Verification",
    "attach",
    "load_to_ssd",
    "ordinary_logits",
    "plan",
    "tiled_loss",
    "to_ssd",
    "verify",
]
