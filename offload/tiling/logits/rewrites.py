"""Splits torch functions that do two things at once into steps that `rule` can place.

A loss with `reduction="mean"`, for one, is a loss for each token and then the mean of an ordinary tensor.
Each rewrite raises NotTokenWise for arguments that it doesn't cover.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from offload.tiling.logits.deferred import DeferredTensor
from offload.tiling.logits.deriving import apply_to_each_token, take_tokens, view_tokens
from offload.tiling.logits.rule import require

# Reductions that can go over the vocabulary first and then over the tokens, each with its first stage.
_TOTALS = {name: name for name in ("sum", "mean", "any", "all", "amax", "amin")} | {
    "max": "amax",
    "min": "amin",
}


def _total(func: Any, logits: DeferredTensor, *args: Any, **kwargs: Any) -> Any:
    """Reduces over the vocabulary and the tokens together, as `logits.sum()` does."""
    first_stage, dims = getattr(torch, _TOTALS[func.__name__]), args[0] if args else kwargs.get("dim")
    require(logits.has_vocabulary_last() and kwargs.keys() <= {"dim", "keepdim", "dtype"})
    require(dims is None or (isinstance(dims, tuple | list) and {-1, logits.dim() - 1} & set(dims)))
    # In two stages, equal maxima would share the gradient in other proportions.
    require(
        first_stage not in (torch.amax, torch.amin) or not (logits.requires_grad and torch.is_grad_enabled())
    )
    over_vocabulary = functools.partial(first_stage, **kwargs | {"dim": -1, "keepdim": True})
    return func(apply_to_each_token(over_vocabulary, logits), *args, **kwargs)


def loss(
    func: Any, logits: DeferredTensor, target: Tensor, *args: Any, reduction: str, **options: Any
) -> Any:
    """Computes a loss of `torch.nn.functional` for each token, and then reduces that."""
    has_classes = func in (functional.cross_entropy, functional.nll_loss) and not target.is_floating_point()
    require(reduction in ("none", "sum", "mean") or (reduction == "batchmean" and func is functional.kl_div))
    require(not args and options.get("size_average") is None and options.get("reduce") is None)
    require(isinstance(logits, DeferredTensor) or (isinstance(target, DeferredTensor) and not has_classes))
    weights = [weight] if (weight := options.pop("weight", None)) is not None else []
    if has_classes:
        # The classes are in dimension 1. The target gets that too, so that it lines up with the tokens.
        require(logits.dim() > 1 and {*range(-logits.dim(), 0)} - {*logits.token_dims} == {1 - logits.dim()})

        def loss_of(logits: Tensor, target: Tensor, *weights: Tensor) -> Any:
            return func(logits, target.squeeze(1), *weights, reduction="none", **options)

        each = apply_to_each_token(loss_of, logits, target.unsqueeze(1), *weights, is_cross_entropy=True)
    else:
        require(not weights and not any(isinstance(value, Tensor) for value in options.values()))
        each = apply_to_each_token(functools.partial(func, reduction="none", **options), logits, target)
    if reduction == "none":
        return each
    count = 1 if reduction == "sum" else each.numel() if reduction == "mean" else len(logits)
    if has_classes and reduction == "mean":
        counts = target != options["ignore_index"]
        count = (counts if weight is None else weight[target * counts] * counts).sum()
    return (each.sum(dtype=torch.promote_types(each.dtype, torch.float32)) / count).to(each.dtype)


def _to(_: Any, logits: DeferredTensor, *args: Any, **kwargs: Any) -> Any:
    """Leaves the device out, which a call on meta tensors can't follow. It has to stay the same."""
    before = _empty_like(logits)
    after = before.to(*args, **kwargs)
    require(after.device == before.device and "memory_format" not in kwargs)
    return apply_to_each_token(operator.methodcaller("to", after.dtype, copy=after is not before), logits)


def _index(_: Any, logits: DeferredTensor, index: Any) -> Any:
    """Picks the tokens first, and then indexes the vocabulary."""
    parts = [_plain_index(part, logits) for part in (index if isinstance(index, tuple) else (index,))]
    require(logits.has_vocabulary_last() and parts and parts[-1] is not None)
    is_complete = any(part is ... for part in parts) or sum(map(_dims_indexed, parts)) >= logits.dim()
    words = parts.pop() if is_complete and parts[-1] is not ... else slice(None)
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if isinstance(words, Tensor):
        require(all(each.dtype is torch.int64 for each in (words, *tensors)))
        words = words + (words < 0) * logits.shape[-1]
        if tensors:  # As in `logits[arange(n), labels]`.
            require(len(tensors) == len(parts))
            *parts, words = torch.broadcast_tensors(*parts, words)
            return take_tokens(logits, tuple(parts)).gather(-1, words.unsqueeze(-1)).squeeze(-1)
        require(words.dim() == 1)
    if tensors:
        picked = take_tokens(logits, tuple(parts))
    else:
        picked = view_tokens(operator.itemgetter((*parts, slice(None))), logits)
    if isinstance(words, Tensor):
        return picked.index_select(-1, words)
    return picked if words == slice(None) else apply_to_each_token(operator.itemgetter((..., words)), picked)


def _plain_index(part: Any, logits: Tensor) -> Any:
    """Returns one part of an index as `None`, `...`, an int, a slice of ints, or a tensor on the device."""
    if isinstance(part, slice):
        bounds = part.start, part.stop, part.step
        return slice(*(None if each is None else operator.index(each) for each in bounds))
    if part is None or part is ... or type(part) is int:
        return part
    is_flat_list = isinstance(part, list | range) and {type(each) for each in part} == {int}
    tensor = torch.tensor(part) if is_flat_list else part
    require(
        type(tensor) is Tensor
        and (tensor.dtype is torch.int64 or (tensor.dtype is torch.bool and tensor.dim()))
    )
    return tensor.to(logits.device) if tensor.dim() else int(tensor)


def _dims_indexed(part: Any) -> int:
    return part.dim() if isinstance(part, Tensor) and part.dtype is torch.bool else int(part is not None)


def _new(func: Any, logits: DeferredTensor, *args: Any, **kwargs: Any) -> Any:
    """Makes a new tensor, which takes only its dtype and its device from the logits."""
    return func(_empty_like(logits), *args, **kwargs)


def _empty_like(logits: Tensor) -> Tensor:
    return torch.empty(0, dtype=logits.dtype, device=logits.device)


METHODS: dict[str, Callable[..., Any]] = {"__getitem__": _index, "to": _to}
"""The rewrites for functions whose first argument is lazy, by name. Each takes the function first."""
METHODS |= dict.fromkeys(_TOTALS, _total)
METHODS |= dict.fromkeys(("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"), _new)
