"""Trains a small model of each family with LoRA, against its own checkpointing, and writes the docs' table.

python -m scripts.supported_models [--write docs/models.md] [NAME ...]

It fails if a gradient differs, a layer is not recomputed, or we need more memory than checkpointing.
"""

import argparse
import contextlib
import copy
import logging
import math
import re
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import offload
from offload.model.contents import leaves_of
from scripts.small_models import FAMILIES, SmallModel
from tests.harness.float64 import gradients_in_float64

TILE = 96
# A third of a language model's row, so that attention and recurrent states have to cross from tile to tile.
LAYER_TILE = 32
# Counters and checksums take a few kilobytes, which shows in models this small.
MOST_MEMORY = 1.02
MOST_DISTANCE = 1e-3
TABLE_BEGINS = "<!-- The rest is written by scripts/supported_models.py. -->\n"


class Unbuildable(Exception):
    """The model doesn't train at this size even without us."""


class LiveBytes(TorchDispatchMode):
    """Counts the storages that operators make, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        for storage in _storages_in(result) - _storages_in((args, kwargs)):
            if storage not in self._known:
                self._known.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, nbytes: int) -> None:
        self.now += nbytes
        self.peak = max(self.peak, self.now)


def _storages_in(value: object) -> set[torch.UntypedStorage]:
    return {each.untyped_storage() for each in leaves_of(value) if type(each) in (Tensor, nn.Parameter)}


class Step(NamedTuple):
    gradients: list[Tensor]
    saved_bytes: int
    peak_bytes: int
    handle: Any


class Result(NamedTuple):
    is_exact: bool
    coverage: str
    memory: float | None
    """The peak over that of its own checkpointing, if it has any, without attention's output."""
    tiled: str
    tiles_distance: float
    whole_layers: int
    """How many layers `tile_layers` runs in tiles."""
    refusals: tuple[str, ...]
    """The reasons that the report gives for the other layers."""
    whole_layers_agree: bool

    @property
    def faults(self) -> list[str]:
        recomputed, layers = re.findall(r"\d+", self.coverage)[:2]
        checks = {
            "gradients differ": self.is_exact,
            "not all recomputed": recomputed == layers,
            "more memory": (self.memory or 0) <= MOST_MEMORY,
            "tiles differ": self.tiles_distance <= MOST_DISTANCE,
            "whole layers differ": self.whole_layers_agree,
        }
        return [fault for fault, passed in checks.items() if not passed]

    def cells(self) -> list[str]:
        recomputed, layers, attention = re.findall(r"\d+", self.coverage)[:3]
        memory = "no checkpointing" if self.memory is None else f"{self.memory:.2f}"
        why = f": {'; '.join(self.refusals)}" if self.refusals else ""
        return [
            f"{recomputed} of {layers}",
            attention,
            memory,
            self.tiled,
            f"{self.whole_layers} of {layers}{why}",
            ", ".join(self.faults) or "passes",
        ]


def step(small: SmallModel, directory: str | None = None, counts_bytes: bool = False, **options: Any) -> Step:
    """On a copy of the model. With a `directory`, that is attached."""
    model, live = copy.deepcopy(small.model), LiveBytes()
    handle = offload.attach(model, directory, min_bytes=0, **options) if directory else None
    torch.manual_seed(0)
    with live if counts_bytes else contextlib.nullcontext():
        loss = small.loss_of(model)
        saved = live.now
        if handle and "keep" not in options:
            handle._offloader.flush()
        loss.backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return Step(gradients, saved, live.peak, handle)


def check(build: Callable[[], SmallModel], directory: str) -> Result:
    try:
        torch.manual_seed(0)
        small = build()
        without_checkpointing = copy.deepcopy(small.model)
        if small.turn_on_checkpointing:
            small.turn_on_checkpointing(small.model)
        own = step(small, counts_bytes=True)
        if not all(gradient.isfinite().all() for gradient in own.gradients):
            raise ValueError("its gradients are not finite")
    except Exception as error:
        raise Unbuildable(f"{type(error).__name__}: {error}") from error

    ours = step(small, directory, recompute="all_but_attention")
    is_exact = ours.handle.stats.bytes_read > 0 and _are_equal(ours, own)
    memory = None
    if small.turn_on_checkpointing:  # With everything in memory, so that the drive hides nothing.
        kept, frugal = (
            step(small, directory, counts_bytes=True, recompute=level, keep="1GiB")
            for level in ("all_but_attention", "all")
        )
        memory = (kept.peak_bytes - (kept.saved_bytes - frugal.saved_bytes)) / own.peak_bytes
    for part in (*small.model.modules(), *without_checkpointing.modules()):  # A tile draws another mask.
        for name, value in vars(part).items():
            if isinstance(value, float) and (name == "p" or "drop" in name):
                setattr(part, name, 0.0)
    untiled = step(small)
    tiled = step(small, directory, recompute="all", tile=TILE)
    whole = step(small, directory, recompute="all_but_attention", tile=LAYER_TILE, tile_layers=True)
    return Result(
        is_exact=is_exact,
        coverage=ours.handle.report.coverage,
        memory=memory,
        tiled=tiled.handle.report.coverage.partition("tiled ")[2] or "nothing",
        tiles_distance=_distance(tiled.gradients, untiled.gradients),
        whole_layers=sum(map(int, re.findall(r"(\d+) whole layer", whole.handle.report.coverage))),
        refusals=_refusals_in(whole.handle.report.notes),
        whole_layers_agree=_is_within_rounding(whole, untiled, small._replace(model=without_checkpointing)),
    )


def _refusals_in(notes: Iterable[str]) -> tuple[str, ...]:
    reasons = (note.partition("not tiled as a whole, because ")[2].rstrip(".") for note in notes)
    return tuple(dict.fromkeys(filter(None, reasons)))


def _are_equal(ours: Step, reference: Step) -> bool:
    same_count = len(ours.gradients) == len(reference.gradients)
    return same_count and all(map(torch.equal, ours.gradients, reference.gradients))


def _is_within_rounding(ours: Step, untiled: Step, small: SmallModel) -> bool:
    """A few recurrent models magnify rounding, so that even untiled training is far from the exact result."""
    if _distance(ours.gradients, untiled.gradients) <= MOST_DISTANCE:
        return True
    exact = gradients_in_float64(small.model, small.loss_of)
    return _distance(ours.gradients, exact) <= 2 * _distance(untiled.gradients, exact) < math.inf


def _distance(ours: list[Tensor], reference: list[Tensor]) -> float:
    got, wanted = (torch.cat([each.flatten() for each in gradients]) for gradients in (ours, reference))
    return float((got - wanted).norm() / wanted.norm()) if got.shape == wanted.shape else math.inf


def table(rows: Iterable[list[str]]) -> str:
    header = [
        "Model",
        "Layers recomputed",
        "With attention stored",
        "Peak over checkpointing",
        "Tiled",
        "Whole layers in tiles",
        "Result",
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these models (default: all)")
    parser.add_argument(
        "--write", type=Path, metavar="PAGE", help="replace the tables at the end of this page"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {name for models in FAMILIES.values() for name in models}:
        parser.error(f"there is no model named {', '.join(sorted(unknown))}")
    # Read now, so that a wrong path doesn't cost the whole run.
    introduction = arguments.write.read_text().partition(TABLE_BEGINS)[0] if arguments.write else ""
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")

    text, has_failed = "", False
    for library, models in FAMILIES.items():
        rows, unbuilt = [], []
        for name in (name for name in models if name in arguments.names or not arguments.names):
            try:
                with tempfile.TemporaryDirectory() as directory:
                    cells = check(models[name], directory).cells()
            except Unbuildable as error:
                unbuilt.append(name)
                print(f"{name}: can't be built small: {str(error)[:100]!r}", flush=True)
                continue
            except Exception as error:  # One model's failure shouldn't hide the rest.
                cells = ["", "", "", "", "", f"raises {type(error).__name__}"]
                print(f"{name}: {error}")
            print(f"{name}: {' | '.join(cells)}", flush=True)
            has_failed |= cells[-1] != "passes"
            rows.append([name, *cells])
        text += f"\n## {library}\n\n{table(rows)}"
        text += (
            f"\nNot tried, since they don't train at this size even without us: {', '.join(unbuilt)}.\n"
            * bool(unbuilt)
        )
    if arguments.write:
        arguments.write.write_text(introduction + TABLE_BEGINS + text)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
