"""Finds out who holds activations that were never offered to the hooks.

It searches the garbage collector's objects, which takes a fraction of a second. So it is called only when a
forward's memory grew by much more than the hooks saw.
"""

import functools
import gc
from collections import Counter, defaultdict
from collections.abc import Iterator
from enum import Enum
from types import FunctionType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from offload._torch import as_dense, without_torch_function
from offload.engine.block import Block

_SEARCH_DEPTH = 6

# A model's outputs, such as its logits, are a few large tensors. Saved activations are many.
_OUTPUTS = 3


class Holder(Enum):
    """The values complete "... stay in memory, because"."""

    CHECKPOINT = (
        "checkpoint() holds keyword and nested tensor arguments itself. Pass them positionally, or use "
        "offload.attach(model, recompute='all')."
    )
    SELECTIVE_CACHE = (
        "selective checkpointing keeps its cache to itself. From torch 2.14, pass "
        "respect_saved_tensors_hooks=True to checkpoint(); or use offload.attach(model, recompute='cheap')."
    )
    CTX = "a custom autograd Function keeps tensors as attributes of ctx. Use ctx.save_for_backward."
    OTHER = (
        "something else holds them. Most likely other saved-tensor hooks inside ours take them first, such "
        "as save_on_cpu or a trainer's own activation offloading. Turn those off."
    )


def unseen_bytes() -> Counter[Holder]:
    """An estimate for each kind of holder. Storages are told apart by their address."""
    holders: defaultdict[int, list[Holder]] = defaultdict(list)
    sizes: dict[int, int] = {}
    weights: dict[int, torch.Size] = {}
    loose: dict[int, torch.Size] = {}

    def note(tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = 0 if Block.of(storage) else storage.nbytes()
        return storage.data_ptr()

    with without_torch_function():
        for found in gc.get_objects():
            kind = type(found)  # Not `isinstance`, which would wake lazy proxies.
            if issubclass(kind, torch.Tensor) and as_dense(found):
                (weights if issubclass(kind, torch.nn.Parameter) else loose)[note(found)] = found.shape
            elif holder := _holder_for(kind):
                for address in set(map(note, _tensors_in(vars(found), _SEARCH_DEPTH))):
                    holders[address].append(holder)

    totals: Counter[Holder] = Counter()
    for address, (holder, *others) in holders.items():
        # What every layer shares, such as an attention mask, has to stay in memory anyway.
        if not others and address not in weights:
            totals[holder] += sizes[address]
    # Optimizer state and copies of weights have the weights' shapes.
    weight_shapes = set(weights.values())
    unexplained = [
        sizes[address]
        for address, shape in loose.items()
        if address not in holders and address not in weights and shape not in weight_shapes
    ]
    totals[Holder.OTHER] = sum(sorted(unexplained)[:-_OUTPUTS])
    return totals


def _holder_for(kind: type) -> Holder | None:
    if issubclass(kind, BackwardCFunction):
        is_checkpoint = "Checkpoint" in kind.__name__ or "NoopSaveInputs" in kind.__name__
        return Holder.CHECKPOINT if is_checkpoint else Holder.CTX
    return {"_CheckpointFrame": Holder.CHECKPOINT, "_VersionWrapper": Holder.SELECTIVE_CACHE}.get(
        kind.__name__
    )


def _tensors_in(value: Any, depth: int) -> Iterator[torch.Tensor]:
    """Through containers and closures, but not into other objects, such as modules."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        if as_dense(value):
            yield value
    elif depth:
        parts: list[Any] = []
        if kind is FunctionType:
            parts = gc.get_referents(*(value.__closure__ or ()))
        elif issubclass(kind, list | tuple | dict | functools.partial):
            parts = gc.get_referents(value)
        for part in parts:
            yield from _tensors_in(part, depth - 1)
