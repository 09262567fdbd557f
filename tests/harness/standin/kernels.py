"""Replaces torch's CUDA kernels with simulated ones.

They are registered with the dispatcher, where the real ones were. Unlike a dispatch mode, that covers
every thread and leaves CPU operators, decompositions and autograd's own choices as they are on a GPU.
"""

import atexit
import functools
import warnings

import torch

from tests.harness.standin.atomics import ATOMIC_OPERATORS, AtomicKernel
from tests.harness.standin.attention import ATTENTION_KERNELS
from tests.harness.standin.library import controls
from tests.harness.standin.simulation import SimulatedKernel, below_autograd

aten = torch.ops.aten

# Their CUDA versions only allocate, copy or edit metadata, which works on the stand-in. So do views.
_LAUNCH_NO_KERNEL = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "empty",
    "empty_strided",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}

# These have no CUDA entry of their own, and yet would reach CUDA code without passing the dispatcher.
_BYPASS_THE_DISPATCHER = [aten.convolution.default, aten.convolution_backward.default]


@functools.cache
def simulate_kernels() -> torch.library.Library:
    """Make CUDA operators compute, for the rest of this process's life."""
    # cuDNN's convolutions, norms and RNNs have no CPU version. Its attention has a switch of its own.
    torch.backends.cudnn.enabled = False

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for operator in {*_operators_with_cuda_kernels(), *_BYPASS_THE_DISPATCHER}:
            library.impl(operator, _as_kernel(_kernel_for(operator)), "CUDA")
        library.impl(aten.copy_.default, _as_kernel(_make_copy_kernel()), "CUDA", with_keyset=True)

    atexit.register(controls().standin_reset)  # A queued kernel can't run once Python has gone.
    return library  # The cache keeps it alive, and the registrations with it.


def _operators_with_cuda_kernels():
    for qualified_name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        namespace, _, full_name = qualified_name.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace == "aten" and name not in _LAUNCH_NO_KERNEL:
            operator = getattr(getattr(aten, name), overload or "default")
            if not operator.is_view:
                yield operator


def _as_kernel(function):
    """A real kernel runs no Python. Under this name, what it does isn't taken for the layer's own code."""

    def __torch_dispatch__(*args, **kwargs):
        return function(*args, **kwargs)

    return __torch_dispatch__


def _kernel_for(operator):
    if operator in ATTENTION_KERNELS:
        return below_autograd()(ATTENTION_KERNELS[operator])
    return AtomicKernel(operator) if operator in ATOMIC_OPERATORS else SimulatedKernel(operator)


def _make_copy_kernel():
    simulated = SimulatedKernel(aten.copy_.default)
    real = torch.library.get_kernel(aten.copy_.default, "CUDA")

    def copy_(keyset, destination, source, non_blocking=False):
        if not isinstance(source, torch.Tensor) or source.device == destination.device:
            return simulated(destination, source)
        # Between devices torch calls cudaMemcpyAsync, and comes back here to convert or rearrange.
        return real.call_boxed(keyset, destination, source, non_blocking)

    return copy_
