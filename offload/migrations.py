"""Opens what earlier releases stored. tests/stored has a sample of each kind."""

import sys
from types import ModuleType

from offload.api.offloader import shared_offloader
from offload.api.verification import Verification
from offload.options import Config
from offload.report.report import Report

# A pickle names the module that each class was in when it was written.
_FORMAT_1_NAMES: dict[str, dict[str, object]] = {
    "offload.autograd.report": {"Report": Report},
    "offload.config": {"Config": Config},
    "offload.offloader": {"Offloader": shared_offloader},
    "offload.verify": {"Verification": Verification},
}

# Its first pickles have neither.
LIGHTNING_CALLBACK_FORMAT_1_DEFAULTS: dict[str, object] = {"_prints_report": True, "_session": None}


def register_format_1_names() -> None:
    """Lets pickle find the classes that have moved since format 1."""
    for module, names in _FORMAT_1_NAMES.items():
        vars(sys.modules.setdefault(module, ModuleType(module))).update(names)
