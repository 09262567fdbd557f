"""`verify` checks on a user's own training step that offloading leaves the loss and gradients unchanged.

It runs the step plainly and then offloaded, from the same state, and compares digests of the results. Tiles
reorder sums, so they are compared with untiled training separately, within a tolerance.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch.autograd.graph import Node

from offload._torch.autograd import gradient_dtypes_of, sequence_number_of
from offload._torch.interception import intercepted_by
from offload._torch.tensors import local_part_of
from offload.api.offloader import Offloader, open_offloader
from offload.api.patch import patching
from offload.errors import ConfigError, OffloadError
from offload.model.reachable import Reachable
from offload.options import (
    File,
    Layers,
    ModelConfig,
    Size,
    Switch,
    explains_unknown_keywords,
    given_options,
    parse_with_model,
)
from offload.paths import Directories
from offload.sizes import format_size
from offload.stats import Stats
from offload.tiling.watcher import without_dropout

StepFunction = Callable[[], torch.Tensor]
"""A function that runs a training step's forward pass on a fixed batch, and returns the loss."""

Outcome = Literal["equal", "different", "nondeterministic", "nothing_offloaded", "tiles_differ"]

# Offloading is blamed for a difference only if this many further plain runs give the same result.
_REPEATS = 3

# Each pair has the largest difference that rounding explains, relative to a result's norm, and a floor for
# that norm, as a share of the largest gradient's. The floor is for a gradient that should be zero, such as
# that of a key's bias, which consists of rounding errors alone.
_ROUNDING, _ROUNDING_IN_HALF = (1e-3, 1e-3), (0.1, 0.03)


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The result of `verify`. It is true only if bytes came back from disk and all gradients were equal."""

    outcome: Outcome
    """`"different"` is a fault of offloading, and `"nondeterministic"` means that plain runs already differ.

    `"tiles_differ"` means that tiles lose a gradient, or move one further than rounding explains.
    """

    first_difference: str | None
    """`"the loss"`, or the name of the parameter nearest to the loss whose gradient differs."""

    gradients: int
    """The number of gradients that were compared."""

    stats: Stats
    """The counters of the offloaded run."""

    distance_from_untiled: float | None = None
    """With `tile`: the largest difference in the loss or a gradient, relative to its norm.

    It is infinite if only one of the two runs has some gradient.
    """

    def __bool__(self) -> bool:
        return self.outcome == "equal"

    def __str__(self) -> str:
        moved = (
            f"{format_size(self.stats.bytes_read + self.stats.weight_bytes_written)} went to disk and back"
        )
        match self.outcome:
            case "equal":
                text = f"Equal: the loss and all gradients ({self.gradients}) match bit for bit; {moved}."
                if self.distance_from_untiled is not None:
                    text += f" Tiles move them by at most {self.distance_from_untiled:.1e} of their norm."
                return text
            case "different":
                return (
                    f"Different: offloading changes the result, first at {self.first_difference}; {moved}. "
                    "Without offloading, the step repeats itself exactly. If a raw pointer writes to a "
                    "saved tensor, hold the tensor until backward. Otherwise, please report this."
                )
            case "tiles_differ":
                distance = self.distance_from_untiled or 0
                how = (
                    "is missing or not finite"
                    if math.isinf(distance)
                    else f"moves by {distance:.1e} of its norm"
                )
                return (
                    f"Tiles differ: against untiled training, the result for {self.first_difference} {how}, "
                    "which rounding doesn't explain. Train with tile=False, and please report this."
                )
            case "nondeterministic":
                return (
                    "Not deterministic: two runs without offloading already differ, first at "
                    f"{self.first_difference}. Give the step a fixed batch, and try "
                    "torch.use_deterministic_algorithms(True)."
                )
            case "nothing_offloaded":
                kept = ", ".join(f"{why} {format_size(size)}" for why, size in self.stats.bytes_kept.items())
                cause = f"Kept in memory: {kept}." if kept else "Offloading is off, or saw no saved tensor."
                return f"Nothing offloaded: no bytes came back from the disk, so nothing is shown. {cause}"


@explains_unknown_keywords
def verify(
    step: StepFunction,
    path: Directories = None,
    *,
    auto: Switch = None,
    memory: Size = None,
    recompute: str | None = None,
    tile: Switch | int = None,
    tile_layers: Switch = None,
    layers: Layers = None,
    stream_weights: Switch = None,
    keep: Size = None,
    host: Size = None,
    disk: Size = None,
    min_bytes: Size = 0,
    backend: str | None = None,
    checksum: Switch = None,
    max_write_rate: Size = None,
    trace: File = None,
    enabled: Switch = None,
) -> Verification:
    """Runs `step` and its backward with and without offloading, and compares the results bit for bit.

        report = offload.verify(lambda: model(batch).loss, "/mnt/nvme")
        assert report, str(report)

    `step()` runs a forward on a fixed batch and returns the loss. It is called twice, or up to five times
    if results differ, and must fit in memory without offloading. Every run starts from the gradients, modules
    and random generators as they are now, and that is how they are left.

    To test as much as possible, `min_bytes` defaults to 0, and everything that may leave memory does so
    before backward. With `tile`, both runs use the same tiles, and one more must show that they are
    within rounding of untiled training. If it doesn't, two more compare them with dropout switched off.

    Args:
        step: Runs a forward and returns the loss. It must not use `attach` or `to_ssd` itself.
        path: As for `to_ssd`.
        auto, memory, recompute, tile, tile_layers, layers, stream_weights: As for `attach`. They apply to
            the models that `step` refers to.
        keep, host, disk, min_bytes, backend, checksum, max_write_rate, trace, enabled: As for `to_ssd`.

    Returns:
        What was found. It is true only if all results were equal and bytes came back from the disk.

    Raises:
        ConfigError: An option is wrong, or `step` refers to no model that it could apply to.
        OffloadError: `step` doesn't return a loss that leads to gradients.
    """
    config, for_model = parse_with_model(path, given_options(locals()))
    ssd, no_offloading = open_offloader(config, for_model), open_offloader(replace(config, enabled=False))
    reachable = Reachable(step)

    def results(offloader: Offloader, keep_values: bool = False) -> list[_Result]:
        with reachable.undone():
            return _results_of(step, reachable, offloader, keep_values)

    def run(offloader: Offloader, settings: ModelConfig, keep_values: bool = False) -> list[_Result]:
        with patching(reachable.models, settings, offloader._run):
            return results(offloader, keep_values)

    if "auto" in (for_model.tile, for_model.tile_layers):  # Every run needs the tiles that a first step gets.
        first_step = open_offloader(config, for_model)
        with patching(reachable.models, for_model, first_step._run, first_step._counters) as patches:
            results(first_step)
            tilings = [patch.tiling_rule.in_training for patch in patches]
        for_model = for_model.with_tiling(max(tilings, key=lambda tiling: tiling.scope))
    level_for_tiles = for_model.recompute if for_model.tile_layers else "none"
    only_tiles = replace(for_model, recompute=level_for_tiles, stream_weights=False)

    plain = run(no_offloading, only_tiles, keep_values=bool(for_model.tile))
    with patching(reachable.models, for_model, ssd._run, ssd._counters):
        difference = _first_difference(plain, results(ssd))
        if for_model.recompute == "auto":  # The first step only measures.
            difference = difference or _first_difference(plain, results(ssd))

    outcome: Outcome = "equal" if ssd.stats.bytes_read or ssd.stats.weight_bytes_read else "nothing_offloaded"
    if difference:
        outcome = "different"
        for _ in range(_REPEATS):
            if own_difference := _first_difference(plain, run(no_offloading, only_tiles)):
                outcome, difference = "nondeterministic", own_difference
                break
    distance = None
    if for_model.tile:
        # The untiled step is offloaded so that it fits, and has counters of its own to stay out of `stats`.
        largest = _largest_difference(
            run(Offloader(config, ssd._run), ModelConfig(), keep_values=True), plain
        )
        if not largest.is_rounding:  # Dropout draws other masks in tiles, which is no fault.
            with intercepted_by(without_dropout):
                untiled = run(no_offloading, ModelConfig(), keep_values=True)
                largest = _largest_difference(untiled, run(no_offloading, only_tiles, keep_values=True))
        distance = largest.distance
        if not largest.is_rounding and outcome in ("equal", "nothing_offloaded"):
            outcome, difference = "tiles_differ", largest.name
    return Verification(
        outcome=outcome,
        first_difference=difference,
        gradients=len(plain) - 1,
        stats=ssd.stats,
        distance_from_untiled=distance,
    )


class _Result(NamedTuple):
    """The loss or one gradient.

    It is kept as a digest, so that two sets of gradients needn't fit in memory.
    """

    name: str
    digest: bytes
    values: torch.Tensor | None
    """A copy on the CPU, for the comparison with untiled training."""
    is_low_precision: bool = False
    """Whether the step computes anything below float32. Only the loss's result says so."""


def _results_of(step: StepFunction, reachable: Reachable, ssd: Offloader, keep_values: bool) -> list[_Result]:
    """Runs forward and backward.

    Returns the loss, and then the gradients from the last layer to the first.
    """
    nodes: list[Node] = []
    loss: Any
    try:
        with torch.enable_grad(), ssd:
            loss = checked_loss(step())
        nodes = _nodes_behind(loss)
        in_graph = [node.variable for node in nodes if node.name() == "torch::autograd::AccumulateGrad"]  # type: ignore[attr-defined]
        for leaf in in_graph:
            reachable.add_leaf(leaf)
            leaf.grad = None
        ssd.flush()
        loss.backward()

        # Reentrant checkpoints and sharding give gradients to leaves that the graph doesn't show.
        leaves = {id(leaf): leaf for leaf in (*in_graph, *reversed(reachable.leaves))}.values()
        gradients = [
            _result(reachable.name_of(leaf), leaf.grad, keep_values)
            for leaf in leaves
            if leaf.grad is not None
        ]
        if not gradients:
            raise OffloadError("Backward left no gradient to compare. Does a hook consume them?")
        is_low_precision = keep_values and _is_low_precision(nodes, loss)
        return [
            _result("the loss", loss, keep_values)._replace(is_low_precision=is_low_precision),
            *gradients,
        ]
    finally:
        # Nodes that Python has seen free each other recursively, so a long graph must go newest first.
        nodes.sort(key=sequence_number_of)
        loss = None
        while nodes:
            nodes.pop()


def checked_loss(loss: object) -> torch.Tensor:
    """Returns what a step function returned, or raises ConfigError if backward can't start from it."""
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = (
            f"a tensor of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        )
        raise ConfigError(f"step() must return the loss, a tensor with one element, not {found}")
    if not loss.requires_grad:
        raise ConfigError(
            "step() returned a loss that doesn't require a gradient: is the model frozen, or step() under "
            "torch.no_grad()?"
        )
    return loss


def _nodes_behind(loss: torch.Tensor) -> list[Node]:
    """Returns the nodes of the autograd graph, breadth first from the loss."""
    nodes = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def _result(name: str, tensor: torch.Tensor, keep_values: bool) -> _Result:
    tensor = local_part_of(tensor.detach())
    if tensor.layout is not torch.strided:
        tensor = tensor.values() if tensor.is_nested else tensor.to_dense()
    digest = hashlib.sha256(bytes_of(tensor).numpy().data).digest()
    return _Result(name, digest, tensor.to("cpu", copy=True) if keep_values else None)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor's bytes to the CPU. Unlike values, bytes tell -0.0 from 0.0 and make NaN
    equal itself.
    """
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return dense.view(-1).view(torch.uint8)


class _LargestDifference(NamedTuple):
    distance: float
    name: str
    is_rounding: bool


def _largest_difference(untiled: list[_Result], tiled: list[_Result]) -> _LargestDifference:
    """Finds the result that tiles moved furthest, relative to its norm, and whether rounding
    explains that.
    """
    counts = Counter(each.name for each in untiled)
    counts.subtract(each.name for each in tiled)
    if missing := next((name for name, count in counts.items() if count), None):
        return _LargestDifference(math.inf, missing, False)
    tolerance, floor_share = _ROUNDING_IN_HALF if untiled[0].is_low_precision else _ROUNDING
    norm_floor = floor_share * max(_norm(each.values) for each in untiled[1:])
    by_name = defaultdict(list)  # A tensor outside any model is named by its shape, so names can repeat.
    for each in tiled:
        by_name[each.name].append(each.values)
    distance, name = max(
        (
            min(
                _distance(each.values, got, norm_floor * (each is not untiled[0]))
                for got in by_name[each.name]
            ),
            each.name,
        )
        for each in untiled
    )
    return _LargestDifference(distance, name, distance <= tolerance)


def _distance(expected: Any, actual: Any, norm_floor: float) -> float:
    if expected.shape != actual.shape or not torch.equal(expected.isfinite(), actual.isfinite()):
        return math.inf
    return _norm(actual - expected) / max(_norm(expected), norm_floor, 1e-30)


def _norm(values: Any) -> float:
    return float(values.abs().nan_to_num(0, 0, 0).double().norm())


def _is_low_precision(nodes: list[Node], loss: torch.Tensor) -> bool:
    uses_tf32 = loss.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return uses_tf32 or any(gradient_dtypes_of(node) & {torch.bfloat16, torch.float16} for node in nodes)


def _first_difference(expected: list[_Result], actual: list[_Result]) -> str | None:
    """Returns the name of the first result that has no bitwise equal in the other list, if there is one."""
    # Tiles and checkpoints reorder the graph, so results are matched by name and not by position.
    unmatched = Counter((result.name, result.digest) for result in actual)
    for name, digest, *_ in expected:
        if not unmatched[name, digest]:
            return name
        unmatched[name, digest] -= 1
    return next((name for name, _ in +unmatched), None)
