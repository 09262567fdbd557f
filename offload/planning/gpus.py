"""The published specifications of GPUs, and the time that a kernel takes on each."""

import difflib
import re
from typing import NamedTuple

import torch

from offload.errors import ConfigError
from offload.planning.bandwidth import Bandwidth

# Kernels reach these shares of the published peaks. They are fitted to benchmarks/published_runs.py.
_PRODUCT_EFFICIENCY = 0.75
# A GeForce card's peak is halved when it accumulates in float32, so it comes closer to that peak.
_GEFORCE_PRODUCT_EFFICIENCY = 0.95
_ATTENTION_OVER_PRODUCTS = 0.8
_BANDWIDTH_EFFICIENCY = 0.9
_PCIE_EFFICIENCY = 0.8

_SHORTEST_KERNEL_SECONDS = 2e-6
# These typical figures stand in for a card of which only the memory and the TFLOP/s are given.
_USUAL_GB_PER_TERAFLOP = 6
_USUAL_PCIE_GB_PER_SECOND = 32


class Gpu(NamedTuple):
    name: str
    memory_mib: int
    teraflops: float
    """The speed of dense bfloat16 products on tensor cores, accumulating in float32."""
    memory_gb_per_second: float
    pcie_gb_per_second: float
    """The speed of PCIe in each direction."""
    efficiency: float = _PRODUCT_EFFICIENCY

    @property
    def memory(self) -> int:
        return self.memory_mib << 20

    @property
    def bus(self) -> Bandwidth:
        speed = self.pcie_gb_per_second * 1e9 * _PCIE_EFFICIENCY
        return Bandwidth(speed, speed)

    def seconds_for(self, product_flops: float, attention_flops: float, nbytes: float) -> float:
        """Returns a kernel's time, which is bound either by arithmetic or by memory traffic."""
        flops = product_flops + attention_flops / _ATTENTION_OVER_PRODUCTS
        return max(
            flops / (self.teraflops * 1e12 * self.efficiency),
            nbytes / (self.memory_gb_per_second * 1e9 * _BANDWIDTH_EFFICIENCY),
            _SHORTEST_KERNEL_SECONDS,
        )

    def describe(self) -> str:
        return (
            f"Products reach {self.efficiency:.0%} of its {self.teraflops:g} TFLOP/s, attention "
            f"{self.efficiency * _ATTENTION_OVER_PRODUCTS:.0%}, and copies {_BANDWIDTH_EFFICIENCY:.0%} of "
            f"{self.memory_gb_per_second:g} GB/s in memory and {_PCIE_EFFICIENCY:.0%} of "
            f"{self.pcie_gb_per_second:g} GB/s over PCIe."
        )


def _geforce(name: str, memory_mib: int, teraflops: float, bandwidth: float, pcie: float) -> Gpu:
    return Gpu(name, memory_mib, teraflops, bandwidth, pcie, _GEFORCE_PRODUCT_EFFICIENCY)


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
    "rtxa4000": Gpu("RTX A4000", 16376, 76.7, 448, 32),
    "rtxa6000": Gpu("RTX A6000", 49140, 154.8, 768, 32),
    "rtx3090": _geforce("RTX 3090", 24576, 71, 936, 32),
    "rtx4080": _geforce("RTX 4080", 16376, 97.5, 717, 32),
    "rtx4090": _geforce("RTX 4090", 24564, 165, 1008, 32),
    "rtx5070-ti": _geforce("RTX 5070 Ti", 16303, 87.9, 896, 64),
    "rtx5080": _geforce("RTX 5080", 16303, 112.6, 960, 64),
    "rtx5090": _geforce("RTX 5090", 32607, 209.5, 1792, 64),
}


def choose_gpu(name: str | None, memory: int | None, teraflops: float | None, bandwidth: float | None) -> Gpu:
    """Returns the named card, or else this machine's, with the given figures in place of its own."""
    if name:
        gpu = _find_gpu(name)
    elif teraflops and (memory := memory or _memory_in_this_machine()):
        gpu = Gpu(
            "GPU", memory >> 20, teraflops, _USUAL_GB_PER_TERAFLOP * teraflops, _USUAL_PCIE_GB_PER_SECOND
        )
    else:
        gpu = _gpu_in_this_machine()
    return gpu._replace(
        teraflops=teraflops or gpu.teraflops,
        memory_gb_per_second=bandwidth / 1e9 if bandwidth else gpu.memory_gb_per_second,
    )


def parse_teraflops(text: str) -> float:
    """Parses text such as `165` or `165 TFLOPS`. Raises ValueError with the reason."""
    number = re.fullmatch(r"(\d{1,5}(\.\d*)?) ?(tf(lops?(/s)?)?)?", text.strip().lower())
    if not number or float(number[1]) < 1:
        raise ValueError("expected the card's dense TFLOP/s in bfloat16, such as 165")
    return float(number[1])


def _memory_in_this_machine() -> int | None:
    return torch.cuda.get_device_properties(None).total_memory if torch.cuda.is_available() else None


def _gpu_in_this_machine() -> Gpu:
    """Looks this machine's card up by its name, and gives it the memory that torch reports."""
    known = ", ".join(GPUS)
    if not (memory := _memory_in_this_machine()):
        raise ConfigError(
            f"this machine has no GPU, so give --memory and --tflops, or name one with --gpu: {known}"
        )
    name = torch.cuda.get_device_name()
    words = re.split(r"[ -]", name.lower().replace("rtx ", "rtx"))
    matches = [key for key in GPUS if all(part in words for part in key.split("-"))]
    if not matches or "laptop" in words:
        raise ConfigError(f"the speed of {name} isn't known. Give --tflops, or name another --gpu: {known}")
    return GPUS[max(matches, key=len)]._replace(memory_mib=memory >> 20)


def _find_gpu(name: str) -> Gpu:
    by_letters = {_letters(key): key for key in GPUS}
    if key := by_letters.get(_letters(name)):
        return GPUS[key]
    close = difflib.get_close_matches(_letters(name), by_letters, n=1, cutoff=0.8)
    guess = f" Did you mean {by_letters[close[0]]}?" if close else ""
    raise ConfigError(
        f"unknown GPU {name!r}.{guess} Known: {', '.join(GPUS)}. For another card, give --memory and "
        "--tflops in place of --gpu."
    )


def _letters(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|[\W_]", "", name.lower())
