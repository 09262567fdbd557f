"""Simulates kernels in every Python process that `tests.harness.standin.shell` leads to."""

import ctypes

if hasattr(ctypes.CDLL(None), "standin_launch"):
    from tests.harness import standin

    standin.simulate_kernels()
