"""GPUs by their published specifications, and the time that work takes on them."""

import difflib
import re
from typing import NamedTuple

import torch

from offload.errors import ConfigError
from offload.planning.bandwidth import Bandwidth

# Shares of the published peaks that good kernels reach. They are on the high side, which is the cautious one:
# the faster the GPU, the less time a drive has.
MATH_EFFICIENCY = 0.6
BANDWIDTH_EFFICIENCY = 0.8

_LAUNCH_SECONDS = 5e-6


class Gpu(NamedTuple):
    name: str
    memory_mib: int
    teraflops: float
    """Dense bfloat16 on tensor cores, accumulating in float32."""
    memory_gb_per_second: float
    pcie_gb_per_second: float
    """One way."""

    @property
    def memory(self) -> int:
        return self.memory_mib << 20

    @property
    def bus(self) -> Bandwidth:
        speed = self.pcie_gb_per_second * 1e9 * BANDWIDTH_EFFICIENCY
        return Bandwidth(speed, speed)

    def seconds_for(self, flops: float, nbytes: float) -> float:
        """A kernel is bound by arithmetic, by memory traffic or by its launch."""
        return max(
            flops / (self.teraflops * 1e12 * MATH_EFFICIENCY),
            nbytes / (self.memory_gb_per_second * 1e9 * BANDWIDTH_EFFICIENCY),
            _LAUNCH_SECONDS,
        )


# Memory is in MiB as nvidia-smi reports it, which for some cards is well below what their name says.
GPUS = {
    "a100-40gb": Gpu("A100 SXM 40GB", 40960, 312, 1555, 32),
    "a100": Gpu("A100 SXM 80GB", 81920, 312, 2039, 32),
    "h100": Gpu("H100 SXM", 81559, 989, 3350, 64),
    "h100-pcie": Gpu("H100 PCIe", 81559, 756, 2000, 64),
    "h200": Gpu("H200 SXM", 143771, 989, 4800, 64),
    "b200": Gpu("B200", 183359, 2250, 7700, 64),
    "l4": Gpu("L4", 23034, 121, 300, 32),
    "l40s": Gpu("L40S", 46068, 362, 864, 32),
    "rtx3090": Gpu("RTX 3090", 24576, 71, 936, 32),
    "rtx4090": Gpu("RTX 4090", 24564, 165, 1008, 32),
    "rtx5090": Gpu("RTX 5090", 32607, 209.5, 1792, 64),
}


def gpu_in_this_machine() -> Gpu:
    """With the memory that it really has."""
    known = ", ".join(GPUS)
    if not torch.cuda.is_available():
        raise ConfigError(f"this machine has no GPU, so name one with --gpu: {known}")
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    words = re.split(r"[ -]", properties.name.lower().replace("rtx ", "rtx"))
    matches = [key for key in GPUS if all(part in words for part in key.split("-"))]
    if not matches:
        raise ConfigError(
            f"the speed of {properties.name} isn't known. Give --memory, and the nearest --gpu: {known}"
        )
    return GPUS[max(matches, key=len)]._replace(memory_mib=properties.total_memory >> 20)


def find_gpu(name: str) -> Gpu:
    by_letters = {_letters(key): key for key in GPUS}
    if key := by_letters.get(_letters(name)):
        return GPUS[key]
    close = difflib.get_close_matches(_letters(name), by_letters, n=1, cutoff=0.8)
    guess = f" Did you mean {by_letters[close[0]]}?" if close else ""
    raise ConfigError(
        f"unknown GPU {name!r}.{guess} Known: {', '.join(GPUS)}. "
        "For another, name the nearest and give --memory."
    )


def _letters(name: str) -> str:
    return re.sub(r"nvidia|geforce|[\W_]", "", name.lower())
