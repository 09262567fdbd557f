"""Records how lazy logits are made, and runs that record a tile of tokens at a time."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor

from offload._torch.tensors import version_of
from offload.tiling.logits.head import Head, changed_error, run_or_retry
from offload.tiling.split import TokenSplit
from offload.tiling.tiled_call import TiledCall, values_in_tiles
from offload.tiling.tokens import TokenCall


class _Operation(NamedTuple):
    function: Head | Callable[..., Any]
    arguments: tuple[Hashable, ...]
    """The keys of the inputs and earlier operations whose values the function takes."""


class Recipe:
    """A small program whose values all have a row for each token. Its result is that of its last operation.

    The first input is hidden states. Others are tensors that were combined with the logits, such as labels.
    Each input and operation has a key of its own, so that `p.exp() * p` computes `p` once. A recipe never
    changes.
    """

    def __init__(self, inputs: Mapping[Hashable, Tensor], operations: Mapping[Hashable, _Operation]) -> None:
        self.inputs = dict(inputs)
        self._operations = dict(operations)
        self._versions = list(map(version_of, inputs.values()))
        self.heads = [
            operation.function for operation in operations.values() if isinstance(operation.function, Head)
        ]

    @classmethod
    def of(cls, function: Head | Callable[..., Any], *arguments: "Recipe | Tensor") -> Self:
        """Returns the recipe that applies the function to the rows of tensors, and of other recipes."""
        inputs: dict[Hashable, Tensor] = {}
        operations: dict[Hashable, _Operation] = {}
        for recipe in (each for each in arguments if isinstance(each, Recipe)):
            recipe._check_inputs()
            inputs, operations = inputs | recipe.inputs, operations | recipe._operations
        keys = [
            next(reversed(each._operations)) if isinstance(each, Recipe) else object() for each in arguments
        ]
        inputs |= {key: each for key, each in zip(keys, arguments, strict=True) if isinstance(each, Tensor)}
        return cls(inputs, operations | {object(): _Operation(function, tuple(keys))})

    def select(self, tokens: slice | Tensor) -> "Recipe":
        """Returns the same recipe for some of the tokens, or for another order of them."""
        return self._on_other_inputs(lambda rows: rows[tokens])

    def detached(self) -> "Recipe":
        """Returns a recipe for the same values that passes no gradient on, and holds no graph."""
        return Recipe.of(Tensor.detach, self._on_other_inputs(Tensor.detach))

    def _on_other_inputs(self, convert: Callable[[Tensor], Tensor]) -> "Recipe":
        self._check_inputs()
        # The keys are new, since `logits[1:] - logits[:-1]` runs the same operations on both selections.
        renamed: defaultdict[Hashable, Hashable] = defaultdict(object)
        inputs = {renamed[key]: convert(rows) for key, rows in self.inputs.items()}
        operations = {
            renamed[key]: _Operation(function, tuple(renamed[each] for each in arguments))
            for key, (function, arguments) in self._operations.items()
        }
        return Recipe(inputs, operations)

    def program(self) -> Callable[..., Any]:
        """Returns the recipe as a function of its inputs, which a graph can hold without holding them."""
        operations = {
            key: operation._replace(function=operation.function.function())
            if isinstance(operation.function, Head)
            else operation
            for key, operation in self._operations.items()
        }
        return functools.partial(_run_steps, list(self.inputs), operations)

    def tile_size(self) -> int:
        return min(head.plan.tokens for head in self.heads)

    def split(self) -> TokenSplit:
        return TokenSplit(next(iter(self.inputs.values())).shape[:1], self.tile_size())

    def values(self) -> list[Tensor]:
        """Computes the last operation's results, outside any graph."""
        self._check()
        return values_in_tiles(self.program(), list(self.inputs.values()), self.split())

    def differentiable(self, tile_size: int) -> Tensor:
        """Computes the result as a part of the graph. Its backward runs the tiles again."""
        self._check()
        call = TokenCall((tuple(self.inputs.values()), {}))
        # Only the heads were probed. On a GPU, a later operation such as `cumsum` may add in any order.
        is_exact = call.tensors[0].is_cpu and all(head.plan.is_exact for head in self.heads)
        plan = self.heads[0].plan._replace(tokens=tile_size, is_exact=is_exact)
        tiled = TiledCall(plan, self.program(), call)
        return tiled.connect(call, run_or_retry(tiled, tiled.run, call))

    def _check(self) -> None:
        self._check_inputs()
        for head in self.heads:
            head.check_unchanged()

    def _check_inputs(self) -> None:
        if self._versions != list(map(version_of, self.inputs.values())):
            raise changed_error()


def _run_steps(input_keys: Sequence[Hashable], operations: Mapping[Hashable, Any], *inputs: Tensor) -> Any:
    values = dict(zip(input_keys, inputs, strict=True))
    last_user = {argument: key for key, operation in operations.items() for argument in operation.arguments}
    for key, (function, arguments) in operations.items():
        values[key] = function(*(values[each] for each in arguments))
        values = {each: value for each, value in values.items() if last_user.get(each) is not key}
    return values[key]
