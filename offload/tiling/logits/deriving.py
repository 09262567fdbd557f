"""Calls a function on lazy logits without making them whole: it extends their recipe, or runs it in tiles.

The public functions raise NotTokenWise for a function that is not of their kind.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from offload._torch.tensors import is_plain
from offload._torch.trees import tree_flatten, tree_unflatten
from offload.model.thread_state import ThreadState
from offload.tiling.logits.deferred import DeferredTensor
from offload.tiling.logits.head import tile_under
from offload.tiling.logits.nodes import AfterLogits, Derived
from offload.tiling.logits.recipe import Recipe
from offload.tiling.logits.rows import Dims, from_rows, shape_with, to_rows
from offload.tiling.logits.rule import Output, outputs_for_each_token, outputs_of_view, require

# A tensor is wide if it has more than this share of the vocabulary's size for each token.
_WIDE = 1 / 8


def apply_to_each_token(
    function: Callable[..., Any], *tensors: Tensor, is_cross_entropy: bool = False
) -> Any:
    """Returns `function(*tensors)`, for a function that treats each token alone. Some tensors are lazy.

    Wide results and views are lazy. Others are computed now, and are ordinary.
    """
    logits = _lazy_among(tensors)[0]
    tokens, dims = logits.tokens(), [_token_dims_in(each, logits) for each in tensors]
    outputs, structure = outputs_for_each_token(function, tensors, dims, tokens, is_known=is_cross_entropy)
    if outputs[0].is_input:  # As for a cast to its own dtype.
        return tensors[0]
    narrow = max(1, _WIDE * logits.recipe.heads[0].vocabulary)
    tensors = tuple(
        _protected(each, is_wide=bool(at) and each.numel() > narrow * math.prod(tokens))
        for each, at in zip(tensors, dims, strict=True)
    )
    recipe = _recipe_of(function, tensors, dims, tokens, [output.dims for output in outputs])
    values, results = functools.cache(recipe.values), []
    for number, output in enumerate(outputs):
        own_recipe = Recipe.of(operator.itemgetter(number), recipe)
        if output.is_view or output.like.numel() > narrow:
            results.append(_derive(own_recipe, output, _output_of(function, number), tensors))
        elif _joins_graph(output, recipe, tensors):
            # Tiles are sized for cross-entropy. Other backward passes hold more: `logsumexp`'s a third more.
            tile_size = recipe.tile_size() if is_cross_entropy else math.ceil(recipe.tile_size() / 2)
            result = from_rows(own_recipe.differentiable(tile_size), output.dims, tokens).contiguous()
            results.append(AfterLogits.apply(result, *_lazy_among(tensors)))
        else:
            results.append(from_rows(values()[number], output.dims, tokens).contiguous())
    return tree_unflatten(results, structure)


def view_tokens(function: Callable[[Tensor], Any], logits: DeferredTensor) -> Any:
    """Returns `function(logits)` lazily, for a function that slices, splits or reshapes the tokens."""
    require(logits.has_vocabulary_last())
    outputs, structure = outputs_of_view(function, logits)
    if outputs[0][0].is_input:  # As for `contiguous`, where they are so already.
        return logits
    results = [
        _derive(logits.recipe.select(rows), output, _output_of(function, number), [logits])
        for number, (output, rows) in enumerate(outputs)
    ]
    return tree_unflatten(results, structure)


def take_tokens(logits: DeferredTensor, index: tuple[Any, ...]) -> Any:
    """Returns `logits[index]` lazily, for an index with masks or numbers that leaves the vocabulary alone."""
    rows = torch.arange(math.prod(logits.tokens()), device=logits.device).view(logits.tokens())[index]
    require(rows.numel())
    shape = (*rows.shape, logits.shape[-1])
    output = Output(shape, None, tuple(range(-len(shape), -1)), logits, logits.requires_grad)
    recipe = logits.recipe.select(rows.flatten())
    return _derive(recipe, output, lambda whole: whole.reshape(-1, shape[-1])[rows], [logits])


def _token_dims_in(tensor: Tensor, logits: DeferredTensor) -> Dims:
    """Returns where a tensor that is combined with the logits has their tokens, if it varies with them."""
    tokens = logits.tokens()
    if isinstance(tensor, DeferredTensor) and tensor.tokens() == tokens:
        return tensor.token_dims
    require(is_plain(tensor))
    pairs = zip(logits.token_dims, tokens, strict=True)
    sizes = [(tensor.shape[dim], size) for dim, size in pairs if tensor.dim() >= -dim]
    broadcasts = all(own in (1, size) for own, size in sizes)
    varies = any(own > 1 or math.prod(tokens) == 1 for own, _ in sizes)
    return logits.token_dims if broadcasts and varies else ()


def _protected(tensor: Tensor, is_wide: bool) -> Tensor:
    """Copies an operand, since the program may reuse its buffer. A recipe notices a write to a wide one."""
    needs_no_copy = isinstance(tensor, DeferredTensor) or (is_wide and not tensor.is_inference())
    return tensor if needs_no_copy else tensor.clone()


def _recipe_of(
    function: Callable[..., Any],
    tensors: Sequence[Tensor],
    dims: Sequence[Dims],
    tokens: Sequence[int],
    output_dims: Sequence[Dims],
) -> Recipe:
    """Returns the recipe for the list of the outputs of `function(*tensors)`."""
    arguments: list[Recipe | Tensor] = []
    shared, thread = {}, ThreadState()
    for number, (tensor, at) in enumerate(zip(tensors, dims, strict=True)):
        if isinstance(tensor, DeferredTensor):
            arguments.append(tensor.recipe)
        elif at:
            arguments.append(to_rows(tensor.expand(shape_with(tensor.shape, at, tokens)), at))
        else:
            shared[number] = tensor

    def on_tile(*rows: Tensor) -> list[Tensor]:
        tile = iter(rows)
        given = [shared[n] if n in shared else from_rows(next(tile), at) for n, at in enumerate(dims)]
        with tile_under(thread.entered()):
            return list(map(to_rows, tree_flatten(function(*given))[0], output_dims))

    return Recipe.of(on_tile, *arguments)


def _derive(
    recipe: Recipe, output: Output, function: Callable[..., Tensor], tensors: Sequence[Tensor]
) -> Any:
    """Returns `function(*tensors)` as lazy logits."""
    source, joins_graph = _lazy_among(tensors)[0], _joins_graph(output, recipe, tensors)
    if not joins_graph and output.like.is_floating_point() and any(each.requires_grad for each in tensors):
        recipe = recipe.detached()
    logits = source.of(recipe, output.dims, output.like, output.shape, output.strides)
    if output.is_view:
        logits.view_of = source, function
    return Derived.apply([logits], function, *tensors) if joins_graph else logits


def _joins_graph(output: Output, recipe: Recipe, tensors: Sequence[Tensor]) -> bool:
    """Whether the output needs a gradient. If so, that now bypasses the tensors' whole logits."""
    if not (output.requires_grad and torch.is_grad_enabled()):
        return False
    require(all(head.trains_the_same_weights() for head in recipe.heads))
    for each in _lazy_among(tensors):
        each.is_bypassed = True
    return True


def _output_of(function: Callable[..., Any], number: int) -> Callable[..., Any]:
    return lambda *tensors: tree_flatten(function(*tensors))[0][number]


def _lazy_among(tensors: Sequence[Tensor]) -> list[DeferredTensor]:
    return [each for each in tensors if isinstance(each, DeferredTensor)]
