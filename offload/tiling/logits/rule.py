"""Tells whether a torch function treats each token of lazy logits alone, or only picks among the tokens.

No function is known by its name. We call it on meta tensors, and look at the ATen operators that it uses.
For that call each of the tokens' dimensions gets a *mark*: a size that no other dimension has. Logits of
shape [2, 512, 32000] might become [1011, 1521, 32000]. Then `softmax(-1)` is seen to run along a dimension
with no mark, `softmax(1)` along the tokens, and the result's shape shows where the tokens have gone.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offload._torch.dispatch import dispatch_modes_off
from offload._torch.interception import intercepted_by
from offload._torch.operators import Operator, arguments_by_name, is_random, is_view, name_of
from offload._torch.tensors import version_of
from offload._torch.trees import tree_flatten
from offload.model.contents import leaves_of
from offload.tiling.graphs import saving_nothing
from offload.tiling.logits.rows import Dims, shape_with

# Torch doesn't tag these as pointwise. A stack only adds a dimension.
_ALSO_POINTWISE = {"aten::_to_copy", "aten::masked_fill", "aten::log_sigmoid_forward", "aten::stack"}
# These don't fit the pattern of their kind.
_MISLEADING = {
    "aten::as_strided",  # It is a view that ignores its input's strides.
    "aten::renorm",  # It runs along all but its `dim`, and so does the next.
    "aten::_weight_norm_interface",
    "aten::_local_scalar_dense",  # It reads a tensor that is no operand, such as a slice's end.
}
# A mark exceeds the real size by at least this, so that it is not the `k` of a `topk` by chance.
_MARK_OFFSET = 1009


class NotTokenWise(Exception):
    """The function needs the whole logits, or we can't tell that it doesn't."""


def require(condition: object) -> None:
    """Gives up on lazy logits unless the condition holds."""
    if not condition:
        raise NotTokenWise


class Output(NamedTuple):
    """What one of a function's outputs would be like for the real logits."""

    shape: Sequence[int]
    strides: Sequence[int] | None
    dims: Dims
    like: Tensor
    """It has the dtype and the device."""
    requires_grad: bool
    is_view: bool = False
    is_input: bool = False
    """Whether the function returns its first argument as it is."""


def outputs_for_each_token(
    function: Callable[..., Any],
    tensors: Sequence[Tensor],
    dims: Sequence[Dims],
    tokens: Sequence[int],
    is_known: bool,
) -> tuple[list[Output], Any]:
    """Describes a function's outputs, and how they are nested, if it treats each token alone.

    `dims` says where each of the tensors has the tokens, whose shape is `tokens`. A tensor may have size 1
    there, to be broadcast. An output's `like` is the output for one token. With `is_known`, the
    caller vouches for the function's operators. Raises NotTokenWise.
    """
    marks = _marks_for(tokens, tensors)
    shapes = [list(tensor.shape) for tensor in tensors]
    for shape, at in zip(shapes, dims, strict=True):
        for dim, size, mark in zip(at, tokens, marks, strict=False):
            if len(shape) >= -dim and shape[dim] == size:
                shape[dim] = mark
    marked = _Trace(function, tensors, shapes)
    require(is_known or all(_is_token_wise(*call, marks) for call in marked.operators))
    real, ones = _Trace(function, tensors), [1] * len(tokens)
    # Only tensors on the device show what autocast does. One token also shows a `squeeze` of a tile's batch.
    shapes_of_one = [shape_with(each.shape, at, ones) for each, at in zip(tensors, dims, strict=True)]
    one_token = _Trace(function, tensors, shapes_of_one, on_meta=False)
    require(len(marked.outputs) == len(real.outputs) == len(one_token.outputs))
    outputs = []
    for with_marks, output, like in zip(marked.outputs, real.outputs, one_token.outputs, strict=True):
        require([size for size in with_marks.shape if size in marks] == marks)
        at = tuple(with_marks.shape.index(mark) - with_marks.dim() for mark in marks)
        require(shape_with(output.shape, at, ones) == like.shape and output.dim() == like.dim())
        require(shape_with(like.shape, at, tokens) == output.shape)
        outputs.append(real.describe(output, at, like))
    return outputs, real.structure


def outputs_of_view(
    function: Callable[[Tensor], Any], logits: Tensor
) -> tuple[list[tuple[Output, slice | Tensor]], Any]:
    """Describes a function's outputs, each with the numbers of its tokens, if it only views the tokens.

    The strides that it gives contiguous logits tell which tokens those are. Raises NotTokenWise.
    """
    contiguous = _Trace(function, [logits], [logits.shape])
    require(all(map(contiguous.is_view, contiguous.outputs)))
    real, width, outputs = _Trace(function, [logits]), logits.shape[-1], []
    for view, output in zip(contiguous.outputs, real.outputs, strict=True):
        require(view.dtype == logits.dtype and view.numel() > 0)
        require(view.shape[-1:] == (width,) and view.stride(-1) == 1)
        strides = [view.stride(dim) if view.shape[dim] > 1 else 0 for dim in range(view.dim() - 1)]
        require(not any(each % width for each in (view.storage_offset(), *strides)))
        first = int(view.storage_offset()) // width
        rows: slice | Tensor = slice(first, first + view.numel() // width)
        if not view.is_contiguous():
            numbers = torch.arange(logits.numel() // width, device=logits.device)
            rows = numbers.as_strided(view.shape[:-1], [each // width for each in strides], first).flatten()
        outputs.append((real.describe(output, tuple(range(-view.dim(), -1)), logits), rows))
    return outputs, real.structure


class _Trace:
    """One call of a function on zeros that have the given shapes, and are otherwise like `tensors`."""

    def __init__(
        self,
        function: Callable[..., Any],
        tensors: Sequence[Tensor],
        shapes: Sequence[Sequence[int]] | None = None,
        on_meta: bool = True,
    ) -> None:
        """Without `shapes`, they have the tensors' own shapes and strides. Raises NotTokenWise."""
        self.operators: list[tuple[Operator, dict[str, Any], list[Tensor]]] = []
        """Each with its arguments and its outputs."""
        try:
            with dispatch_modes_off(), saving_nothing():
                self._inputs = [
                    _zeros_like(tensor, shapes[number] if shapes else None, on_meta)
                    for number, tensor in enumerate(tensors)
                ]
                with intercepted_by(self._record):
                    self.outputs, self.structure = tree_flatten(function(*self._inputs))
        except Exception as error:  # If the call itself is wrong, the whole logits will raise that again.
            raise NotTokenWise from error
        require(self.outputs and not any(map(version_of, self._inputs)))
        require(all(type(each) is Tensor and not each.is_complex() for each in self.outputs))

    def is_view(self, output: Tensor) -> bool:
        return any(each.untyped_storage() is output.untyped_storage() for each in self._inputs)

    def describe(self, output: Tensor, dims: Dims, like: Tensor) -> Output:
        is_view, is_input = self.is_view(output), self.structure.is_leaf() and output is self._inputs[0]
        require(is_input or not is_view or len(self._inputs) == 1)
        return Output(output.shape, output.stride(), dims, like, output.requires_grad, is_view, is_input)

    def _record(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = name_of(operator)
        require(name.startswith("aten::") and name not in _MISLEADING and not is_random(operator))
        result = operator(*args, **kwargs)
        self.operators.append((operator, arguments_by_name(operator, args, kwargs), _tensors_in(result)))
        return result


def _is_token_wise(
    operator: Operator, arguments: dict[str, Any], outputs: Sequence[Tensor], marks: Sequence[int]
) -> bool:
    def marked(tensor: Tensor) -> dict[int, int]:
        """Returns the stride of each marked dimension."""
        return {size: step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size in marks}

    inputs = _tensors_in(arguments)
    if not any(map(marked, inputs)):  # It prepares a constant.
        return not any(map(marked, outputs))
    if is_view(operator):
        return all(marked(output) == marked(inputs[0]) for output in outputs)
    if torch.Tag.pointwise in operator.tags or name_of(operator) in _ALSO_POINTWISE:
        return True
    if arguments.get("reduction") == 0:  # A loss that leaves a number for each element.
        return len({each.shape for each in inputs}) == 1
    # What is left has to run along the vocabulary, as `softmax` and `gather` do. These don't broadcast.
    along = leaves_of(arguments.get("dim", arguments.get("dims")))
    runs_along_vocabulary = bool(along) and not any(d is None or inputs[0].shape[d] in marks for d in along)
    lined_up = (
        each.dim() == inputs[0].dim() and len(marked(each)) == len(marks)
        for each in inputs
        if each.dim() > 1 or marked(each)
    )
    return runs_along_vocabulary and all(lined_up)


def _marks_for(tokens: Sequence[int], tensors: Sequence[Tensor]) -> list[int]:
    marks: list[int] = []
    for size in tokens:
        taken = {*marks, *(each for tensor in tensors for each in tensor.shape)}
        marks.append(next(each for each in itertools.count(size + _MARK_OFFSET) if each not in taken))
    return marks


def _zeros_like(tensor: Tensor, shape: Sequence[int] | None, on_meta: bool) -> Tensor:
    settings: Any = {"dtype": tensor.dtype, "device": "meta" if on_meta else tensor.device}
    if shape is not None:
        return torch.zeros(shape, **settings)
    return torch.empty_strided(tensor.shape, tensor.stride(), **settings).requires_grad_(tensor.requires_grad)


def _tensors_in(values: object) -> list[Tensor]:
    return [each for each in leaves_of(values) if isinstance(each, Tensor)]
