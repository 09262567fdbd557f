"""Recognises the weights whose optimizer works on the CPU, before it has taken its first step."""

import inspect
from typing import NamedTuple

from torch import Tensor

# torchao's `CPUOffloadOptimizer` puts this hook on each weight that it serves.
_TORCHAO_HOOK = "CPUOffloadOptimizer.__init__.<locals>.backward_hook"


class KeptOnDevice(NamedTuple):
    """Says what training a weight leaves on the weight's device."""

    gradient: bool = True
    optimizer_state: bool = True


def kept_on_device(weight: Tensor) -> KeptOnDevice:
    """If torchao renames its hook, its weights get the usual answer, which only reserves more memory."""
    for hook in (weight._post_accumulate_grad_hooks or {}).values():
        if getattr(hook, "__qualname__", None) == _TORCHAO_HOOK:
            frees_gradient = inspect.getclosurevars(hook).nonlocals.get("offload_gradients", False)
            return KeptOnDevice(gradient=not frees_gradient, optimizer_state=False)
    return KeptOnDevice()
