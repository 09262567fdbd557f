"""Tries GPUDirect Storage on the scratch directory, and says why if it can't be had.

Where it can't, cuFile is still tried, copying through the host. The exit status is 0 if GPUDirect gave
plain PyTorch's gradient, 3 if it can't be had, and 1 if anything that ran gave another gradient.
"""

import os
import sys

import torch

import offload
from offload.paths import resolve_directories
from offload.storage.kvikio import gpudirect

UNAVAILABLE = 3


def main() -> int:
    os.environ["KVIKIO_COMPAT_MODE"] = "OFF"  # Or kvikio would do without cuFile.
    device, directory = torch.device("cuda", 0), resolve_directories(None)[0]
    os.makedirs(directory, exist_ok=True)
    obstacles = gpudirect.obstacles(device, directory)
    for cause, remedy in obstacles:
        print(f"No GPUDirect: {cause}. {remedy}")

    # More than one request, and not whole pages.
    x = torch.linspace(0, 1, (4 << 20) + 1, device=device, requires_grad=True)
    try:
        report = offload.verify(lambda: (x + 1).sin().sin().sum(), directory, backend="kvikio")
    except offload.OffloadError as error:
        print(f"No cuFile: {error}")
        return UNAVAILABLE if obstacles else 1
    print(f"{report.stats.backend}: {report}")
    if not report:
        return 1
    return UNAVAILABLE if obstacles else 0


if __name__ == "__main__":
    sys.exit(main())
