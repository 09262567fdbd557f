"""Checks that transfers hide behind computation. Exits with 1 if a step takes over 1.03 times the plain one.

Kernels only keep their stream busy, while the bytes really cross the disk, so this measures the schedule
alone. Without a GPU it runs on the tests' CUDA stand-in. Run it from the repository's root:

    python -m benchmarks.overlap
"""

import contextlib
import sys
import time
from typing import Any, NamedTuple

import torch

import offload
from offload.benchmark.rounds import Estimate, caption, take_turns
from offload.cli.arguments import run_script, script_parser
from offload.cli.output import print_table, say
from tests.harness.standin.shell import replace_process
from tests.harness.streams import delay

MIB = 1 << 20
MOST_SLOWDOWN = 1.03
SPARE_BANDWIDTH = 1.25


class Pattern(NamedTuple):
    name: str
    layers: int
    tensors_per_layer: int
    tensor_bytes: int
    forward_seconds: float
    """Of one layer. Its backward takes twice as long."""

    @property
    def total_bytes(self) -> int:
        return self.layers * self.tensors_per_layer * self.tensor_bytes

    @property
    def average_rate(self) -> float:
        return self.total_bytes / (self.layers * self.forward_seconds)


# Each saves over twice the GPU's window, whose worth of the newest tensors is never read back.
PATTERNS = (
    Pattern("steady layers", 24, 1, 16 * MIB, 0.05),
    Pattern("bursts of large tensors", 5, 3, 32 * MIB, 0.3),
    Pattern("many small tensors", 80, 10, MIB // 2, 0.03),
)


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: torch.Tensor, pattern: Pattern) -> torch.Tensor:
        ctx.seconds = 2 * pattern.forward_seconds
        saved = range(pattern.tensors_per_layer)
        ctx.save_for_backward(*(link.new_empty(pattern.tensor_bytes, dtype=torch.uint8) for _ in saved))
        delay(torch.cuda.current_stream(), pattern.forward_seconds)
        return torch.empty_like(link)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        _ = ctx.saved_tensors
        delay(torch.cuda.current_stream(), ctx.seconds)
        return gradient, None


def time_step(pattern: Pattern, ssd: offload.Offloader | None) -> float:
    link = torch.empty((), device="cuda", requires_grad=True)
    torch.cuda.synchronize()
    began = time.perf_counter()
    with ssd or contextlib.nullcontext():
        for _ in range(pattern.layers):
            link = Layer.apply(link, pattern)
    link.backward(torch.empty_like(link))
    torch.cuda.synchronize()
    return time.perf_counter() - began


def measure(pattern: Pattern, ssd: offload.Offloader, rounds: int) -> tuple[Estimate, float]:
    """The step over the plain one, and the share of the saved bytes that came back from the disk."""
    seconds: dict[offload.Offloader | None, list[float]] = {None: [], ssd: []}
    for offloader in take_turns(list(seconds), 1 + rounds):
        seconds[offloader].append(time_step(pattern, offloader))
    share = ssd.stats.bytes_read / ((1 + rounds) * pattern.total_bytes)
    return Estimate.of_ratios(seconds[ssd][1:], seconds[None][1:]), share


def main() -> int:
    parser = script_parser(__doc__, rounds=3)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        replace_process([sys.executable, *sys.orig_argv[1:]])

    rows, passed = [], True
    for pattern in PATTERNS:
        for rate in (None, int(SPARE_BANDWIDTH * pattern.average_rate)):
            ssd = offload.to_ssd(arguments.directories, max_write_rate=rate)
            ratio, share = measure(pattern, ssd, arguments.rounds)
            passed &= ratio.median <= MOST_SLOWDOWN and share > 0.5
            drive = f"{rate / 1e6:.0f} MB/s" if rate else "full speed"
            rows.append([pattern.name, drive, f"{share:.0%}", ratio.format(".3f")])
    say(f"{torch.cuda.get_device_name()}: {caption(arguments.rounds)}")
    print_table(["", "Drive", "Read back", "Step over plain"], rows, labels=2)
    return 0 if passed else 1


if __name__ == "__main__":
    run_script(main)
