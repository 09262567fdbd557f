"""Trains for thousands of steps of varying shapes, and checks that the process doesn't grow.

Some steps retain their graph, drop it, keep it past the next forward, or fail. Every 50th is compared with
plain PyTorch. Exits with status 1 if RSS, descriptors, threads or scratch are higher in the last fifth of
the run than in the second; the first is warm-up.
"""

import argparse
import contextlib
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import offload
from offload.sizes import format_size

WIDTH = 64
MOST_ROWS = 1024
PERIODS = 5

# The heap's own ups and downs. Over the default run, a leak of 3 KiB a step would exceed it.
RSS_TOLERANCE = 8 << 20


class Usage(NamedTuple):
    rss: int
    descriptors: int
    threads: int
    scratch: int

    @classmethod
    def now(cls, directory: str) -> "Usage":
        descriptors = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
        scratch = sum(path.stat().st_size for path in descriptors if os.readlink(path).startswith(directory))
        rss = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return cls(rss, len(descriptors), len(os.listdir("/proc/self/task")), scratch)


class Training:
    def __init__(self, directory: str, device: str) -> None:
        layers = [
            module
            for _ in range(3)
            for module in (nn.Linear(WIDTH, WIDTH), nn.Softplus(), nn.LayerNorm(WIDTH))
        ]
        self.bytes_read = 0
        self._model = nn.Sequential(*layers).to(device)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=1e-3)
        self._directory, self._device = directory, device
        self._random = random.Random(0)

    def step(self, compare: bool) -> None:
        batch = torch.randn(self._random.randint(1, MOST_ROWS), WIDTH, device=self._device)
        ssd = offload.to_ssd(self._directory, min_bytes="2KiB")
        self._optimizer.zero_grad()
        loss = self._forward(batch, ssd)
        match self._random.randrange(10):
            case 0:
                loss.backward(retain_graph=True)
                self._optimizer.zero_grad()
            case 1:
                self._forward(batch[::2], ssd)
            case 2:
                with contextlib.suppress(RuntimeError), ssd:
                    self._model(batch) @ torch.ones(WIDTH + 1, device=self._device)
        loss.backward()
        self.bytes_read += ssd.stats.bytes_read

        if compare:
            weights = list(self._model.parameters())
            plain = torch.autograd.grad(self._forward(batch, offload.to_ssd(enabled=False)), weights)
            if not all(
                w.grad is not None and w.grad.equal(grad) for w, grad in zip(weights, plain, strict=True)
            ):
                sys.exit("A gradient differs from plain PyTorch's.")
        self._optimizer.step()

    def _forward(self, batch: torch.Tensor, ssd: offload.Offloader) -> torch.Tensor:
        with ssd:
            loss: torch.Tensor = (self._model(batch) - batch).square().mean()
        if self._random.random() < 0.7:
            ssd.flush()
        return loss


def soak(directory: str, steps: int, device: str) -> bool:
    training, peaks, began = Training(directory, device), [], time.monotonic()
    print(f"{'steps':>8}{'RSS':>12}{'descriptors':>13}{'threads':>9}{'scratch':>12}{'read back':>12}")
    for period in range(PERIODS):
        peak = Usage(0, 0, 0, 0)
        for step in range(steps * period // PERIODS, steps * (period + 1) // PERIODS):
            training.step(compare=step % 50 == 0)
            peak = Usage(*map(max, peak, Usage.now(directory)))
        peaks.append(peak)
        print(
            f"{step + 1:>8}{peak.rss / 2**20:>8.1f} MiB{peak.descriptors:>13}{peak.threads:>9}"
            f"{format_size(peak.scratch):>12}{format_size(training.bytes_read):>12}",
            flush=True,
        )

    allowed = peaks[1]._replace(rss=peaks[1].rss + RSS_TOLERANCE)
    grown = [
        name for name, last, limit in zip(Usage._fields, peaks[-1], allowed, strict=True) if last > limit
    ]
    verdict = (
        f"Grew: {', '.join(grown)}" if grown else "Flat" if training.bytes_read else "Nothing was offloaded"
    )
    print(
        f"{verdict}, after {time.monotonic() - began:.0f} s. Each row holds the peaks since the row before."
    )
    return verdict == "Flat"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--dir", help="where scratch goes (default: the temporary directory)")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.steps < PERIODS:
        parser.error(f"--steps must be at least {PERIODS}")

    torch.manual_seed(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=options.dir) as directory:
        return 0 if soak(os.path.realpath(directory), options.steps, options.device) else 1


if __name__ == "__main__":
    sys.exit(main())
