"""Checks that transfers hide behind computation. Exits with 1 if the GPU idles for over 3% of a step.

Kernels only keep their stream busy, while the bytes really cross the disk, so this measures the schedule
alone. It runs on the tests' CUDA stand-in, where each copy can be made to take time as a slow drive's would.
Run it from the repository's root:

    python -m benchmarks.overlap [PATTERN...]
"""

import copy
import math
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import offload
from offload._native import CHUNK_BYTES
from offload.benchmark.rounds import Estimate, caption, take_turns
from offload.cli.arguments import run_script, script_parser
from offload.cli.output import print_table, say
from offload.engine.devices import CudaDevice
from offload.engine.machine import require_space
from offload.paths import resolve_directories
from offload.sizes import format_size
from tests.harness import standin
from tests.harness.standin.shell import replace_process
from tests.harness.streams import delay

MIB = 1 << 20
MOST_IDLE = 0.03
SPARE_BANDWIDTH = 1.25
# The target for `memory`, over the peak without one. A target leaves 2% unused.
MEMORY_MARGIN = 1.05


def compute_for(seconds: float) -> None:
    delay(torch.cuda.current_stream(), seconds)


class Kernel(torch.autograd.Function):
    """Keeps the GPU busy, for twice as long in backward, and saves new tensors of the given sizes."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, seconds: float, saved_sizes: Sequence[int]) -> Tensor:
        ctx.seconds = seconds
        ctx.save_for_backward(*(hidden.new_empty(nbytes, dtype=torch.uint8) for nbytes in saved_sizes))
        compute_for(seconds)
        return torch.empty_like(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        _ = ctx.saved_tensors
        compute_for(2 * ctx.seconds)
        return gradient, None, None


class SavingLayer(nn.Module):
    """One kernel, whose saved tensors all go to the drive."""

    options: ClassVar = {}
    hidden_bytes = 4
    scale = 1

    def __init__(self, saved_sizes: Sequence[int], seconds: float) -> None:
        super().__init__()
        self.stored_sizes, self.seconds = saved_sizes, seconds

    def forward(self, hidden: Tensor) -> Any:
        return Kernel.apply(hidden, self.seconds, self.stored_sizes)


class Attention(torch.autograd.Function):
    """Saves what flash attention does. offload knows it for attention by its name, and stores its results."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, seconds: float, output_bytes: int) -> Tensor:
        ctx.seconds = seconds
        output, logsumexp = query.new_empty(output_bytes // 4), query.new_empty(output_bytes // 4 // 64)
        ctx.save_for_backward(query, output, logsumexp)
        compute_for(seconds)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        query, _, _ = ctx.saved_tensors
        compute_for(2 * ctx.seconds)
        return torch.empty_like(query), None, None


class Linear(torch.autograd.Function):
    """Stands for frozen matrix products, as with LoRA, whose backward takes only as long as their forward."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, seconds: float, output_bytes: int, temporary_bytes: int) -> Tensor:
        ctx.seconds, ctx.input_shape, ctx.temporary_bytes = seconds, hidden.shape, temporary_bytes
        # Something small, since the stand-in would spend real time on the checksum of a large tensor.
        ctx.save_for_backward(hidden.new_zeros(1))
        output = hidden.new_empty(output_bytes // 4)
        output[:1].zero_()  # A query of one element must be the same in both runs.
        hidden.new_empty(temporary_bytes, dtype=torch.uint8)
        compute_for(seconds)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        _ = ctx.saved_tensors
        input_gradient = gradient.new_empty(ctx.input_shape)
        gradient.new_empty(ctx.temporary_bytes, dtype=torch.uint8)
        compute_for(ctx.seconds)
        return input_gradient, None, None, None


class LlamaLayer(nn.Module):
    """A layer of Llama 8B in bfloat16. Its tensors and the engine's window are both shrunk by `scale`.

    Its time is split among its parts by their floating-point operations at that many `tokens`.
    """

    options: ClassVar = {"recompute": "all_but_attention", "layers": "LlamaLayer"}
    hidden_bytes = 16 * MIB
    seconds = 0.3

    def __init__(self, tokens: int) -> None:
        super().__init__()
        width, key_value_width, mlp_width = 4096, 1024, 14336
        self.scale = tokens * width * 2 // self.hidden_bytes
        self.stored_sizes = (self.hidden_bytes, self.hidden_bytes, self.hidden_bytes // 64)
        # The projections before attention, causal attention, and the output projection with the MLP.
        work = (width + 2 * key_value_width, tokens, width + 3 * mlp_width)
        self.before, self.attention, self.after = (self.seconds * part / sum(work) for part in work)

    def forward(self, hidden: Tensor) -> Any:
        query = Linear.apply(hidden, self.before, 4, 0)
        attended = Attention.apply(query, self.attention, self.hidden_bytes)
        return Linear.apply(attended, self.after, self.hidden_bytes, 4 * self.hidden_bytes)


class Pattern(NamedTuple):
    layer: SavingLayer | LlamaLayer
    layers: int


# Each saves over twice the GPU's window, whose worth of the newest tensors is never read back.
PATTERNS = {
    "steady": Pattern(SavingLayer([16 * MIB], 0.1), 24),
    "bursts": Pattern(SavingLayer([32 * MIB] * 3, 0.6), 6),
    "small-tensors": Pattern(SavingLayer([MIB // 2] * 10, 0.06), 80),
    "llama-16k": Pattern(LlamaLayer(16 << 10), 12),
    "llama-128k": Pattern(LlamaLayer(128 << 10), 12),
}


class Step(NamedTuple):
    seconds: float
    stall_seconds: float
    peak_bytes: int
    bytes_read: int


class Trainer:
    """A model with the pattern's layers. Each call trains and measures one step."""

    def __init__(self, pattern: Pattern, directory: str, **options: Any) -> None:
        self._layer = layer = pattern.layer
        self._model = nn.Sequential(*(copy.deepcopy(layer) for _ in range(pattern.layers)))
        self._handle = offload.attach(self._model, directory, **layer.options, **options)
        self()  # The first step inspects the layers and measures their memory.

    def __call__(self) -> Step:
        hidden = torch.empty(self._layer.hidden_bytes // 4, device="cuda", requires_grad=True)
        torch.cuda.reset_peak_memory_stats()
        before, began = self._handle.stats, time.perf_counter()
        self._model(hidden).sum().backward()
        torch.cuda.synchronize()
        seconds, after = time.perf_counter() - began, self._handle.stats
        stall, read = after.stall_seconds - before.stall_seconds, after.bytes_read - before.bytes_read
        return Step(seconds, stall, torch.cuda.max_memory_allocated(), read)


def train_in_turns(pattern: Pattern, directory: str, rounds: int) -> dict[int | str | None, list[Step]]:
    """Returns the steps that keep everything, those without `memory`, and for Llama those with it."""
    trainers = {"resident": Trainer(pattern, directory, keep="1TiB"), None: Trainer(pattern, directory)}
    if isinstance(pattern.layer, LlamaLayer):
        memory = int(MEMORY_MARGIN * trainers[None]().peak_bytes)
        trainers[memory] = Trainer(pattern, directory, memory=memory)
    steps = {memory: [] for memory in trainers}
    for memory in take_turns(list(trainers), rounds):
        steps[memory].append(trainers[memory]())
    return steps


def measure(name: str, directory: str, rounds: int) -> Iterator[tuple[list[str], bool]]:
    """Yields each of the pattern's rows of the table, and whether it met the target."""
    pattern = PATTERNS[name]
    layer = pattern.layer
    copies = sum(math.ceil(nbytes / CHUNK_BYTES) for nbytes in layer.stored_sizes)
    standin.slow_down_side_streams(layer.seconds / copies / SPARE_BANDWIDTH)
    # A folder of its own gives the pattern a new engine, and so its own window.
    with (
        tempfile.TemporaryDirectory(dir=directory) as folder,
        mock.patch.object(CudaDevice, "window", CudaDevice.window // layer.scale),
    ):
        runs = train_in_turns(pattern, folder, rounds)
    resident = runs.pop("resident")
    for memory, steps in runs.items():
        idle = Estimate.of(step.stall_seconds / step.seconds for step in steps)
        slowdown = Estimate.of_ratios((step.seconds for step in steps), (step.seconds for step in resident))
        peak = max(step.peak_bytes for step in steps)
        read_back = min(step.bytes_read for step in steps) / (pattern.layers * sum(layer.stored_sizes))
        row = [name, format_size(memory) if memory else "-", format_size(peak), f"{read_back:.0%}"]
        is_hidden = idle.median <= MOST_IDLE and slowdown.median <= 1 + MOST_IDLE
        met = is_hidden and read_back > 0.5 and peak <= (memory or peak)
        yield [*row, idle.format(".1%"), slowdown.format(".3f"), "met" if met else "MISSED"], met


def main() -> int:
    parser = script_parser(__doc__, rounds=3)
    parser.add_argument("names", nargs="*", metavar="PATTERN", help=f"{', '.join(PATTERNS)} (default: all)")
    arguments = parser.parse_args()
    for name in set(arguments.names) - PATTERNS.keys():
        parser.error(f"unknown pattern {name!r}: expected one of {', '.join(PATTERNS)}")
    if not standin.is_loaded():
        replace_process([sys.executable, *sys.orig_argv[1:]])

    names, directory = arguments.names or PATTERNS, resolve_directories(arguments.directories)[0]
    require_space([directory], 2 << 30)
    results = [each for name in names for each in measure(name, directory, arguments.rounds)]
    say(f"The drive is {SPARE_BANDWIDTH} times as fast as forward needs: {caption(arguments.rounds)}")
    headers = ["", "memory", "Peak", "Read back", "GPU idle", "Step over keeping all", ""]
    print_table(headers, [row for row, _ in results])
    return 0 if all(met for _, met in results) else 1


if __name__ == "__main__":
    run_script(main)
